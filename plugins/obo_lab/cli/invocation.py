"""The options of a command, as layers of configuration."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

import obo_framework as obo
from obo_lab.configuration import assignment
from obo_lab.tables import Table, read_toml

MAX_SEEDS = 10_000
_FLAGS = ("algorithm", "preset", "seed", "compile", "device", "regret")
_TASK_FLAGS = {"task": "name", "data": "data", "data_dir": "data_dir", "rounds": "rounds"}


@attrs.frozen(kw_only=True)
class Invocation:
    """What was typed.

    Attributes:
        files: Each ``--config`` file, by its path.
        typed: The layers that override the files: the flags, and then each ``--set``.
        algorithms: The names to compare.
        seeds: ``--seeds`` as it was typed.
    """

    files: dict[str, Table]
    typed: list[Table]
    algorithms: list[str]
    seeds: str | None
    out: Path | None
    resume: bool
    timeout: float

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Invocation:
        """From the parameters of a command. None stands for one that was left out."""
        given = {name: value for name, value in given.items() if value is not None}
        flags = {name: given[name] for name in _FLAGS if name in given}
        flags["task"] = {key: given[name] for name, key in _TASK_FLAGS.items() if name in given}
        names = (name for text in given.get("algorithms", ()) for name in _items(text))
        return cls(
            files={str(path): read_toml(path) for path in given.get("configs", ())},
            typed=[flags, *map(assignment, given.get("assignments", ()))],
            algorithms=list(names),
            seeds=given.get("seeds"),
            out=given["out"].expanduser() if "out" in given else None,
            resume=given["resume"],
            timeout=given["timeout"],
        )

    def seed_list(self, first: int, count: int) -> list[int]:
        """The seeds that were listed, or so many from the first, by default ``count``."""
        items = [str(count)] if self.seeds is None else _items(self.seeds)
        if items and all(item.isdecimal() and len(item) <= 20 for item in items):
            numbers = [int(item) for item in items]
            if len(numbers) == 1 and 1 <= numbers[0] <= MAX_SEEDS:
                return list(range(first, first + numbers[0]))
            if 1 < len(numbers) == len(set(numbers)):
                return numbers
        raise obo.OptionError(
            f"--seeds must be a count from 1 to {MAX_SEEDS:,}, or different seeds such as 0,5,7; "
            f"received {self.seeds!r}."
        )


def _items(text: str) -> list[str]:
    return re.findall(r"[^,\s]+", text)
