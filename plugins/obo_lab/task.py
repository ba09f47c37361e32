"""The contract of a task: a family of problems with a stream of batches and sound defaults."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import attrs
import numpy as np
import torch
from torch import Tensor

import obo_framework as obo
from obo_framework import options
from obo_lab import data as datasets

type Options = Mapping[str, Any]
#: The metrics of one round. Those of `Trial.evaluate` are only in the rounds that were evaluated.
type Row = dict[str, Any]


@attrs.frozen(kw_only=True)
class Preset:
    """A set of defaults. Whatever the user gives overrides them.

    Args:
        task: Options of the task.
        algorithm: The algorithm to run if none is named.
        shared: Options for every algorithm that takes them, third-party ones included.
        by_algorithm: Options for single algorithms, over the shared ones.
        regret: Options of the regret meter.
    """

    task: Options = attrs.field(factory=dict)
    algorithm: str = "fsobo"
    shared: Options = attrs.field(factory=dict)
    by_algorithm: Mapping[str, Options] = attrs.field(factory=dict)
    regret: Options = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class Context:
    """Where, and with what randomness, a task is to be played."""

    seed: int = 0
    device: torch.device = attrs.field(default=torch.device("cpu"), converter=torch.device)
    rank: int = 0
    ranks: int = 1

    def float64_zeros(self, size: int) -> torch.Tensor:
        """For a task whose figures need float64, which some devices lack."""
        try:
            return torch.zeros(size, dtype=torch.float64, device=self.device)
        except TypeError:
            raise obo.OptionError(
                f"This task needs float64, which the device {self.device} lacks. Use the CPU."
            ) from None

    def generator(self, purpose: str, index: int = 0) -> torch.Generator:
        """A CPU generator that depends only on the seed and the arguments, so not on the rank."""
        entropy = np.random.SeedSequence([self.seed, zlib.crc32(purpose.encode()), index])
        return torch.Generator().manual_seed(int(entropy.generate_state(1, np.uint64)[0]))

    def bounds(self, size: int) -> range:
        """The rows of a batch of this size that fall to this rank."""
        if size < self.ranks:
            raise obo.OptionError(f"A batch of {size} cannot be shared among {self.ranks} ranks.")
        return range(size * self.rank // self.ranks, size * (self.rank + 1) // self.ranks)

    def share(self, batch: Tensor) -> Tensor:
        """This rank's rows of a batch."""
        rows = self.bounds(len(batch))
        return batch[rows.start : rows.stop]


class Trial:
    """A task set up for one run. A subclass sets the attributes and defines `batches`.

    A trial keeps no state besides x and y, which is why a run can be resumed at any round.

    Attributes:
        problem: The losses and the constraint.
        x: The upper variable, which the optimizer updates in place.
        y: The lower variable, likewise.
        rank_weight: The size of this rank's share of a batch, if batches are shared out.
    """

    problem: obo.Problem
    x: Any
    y: Any
    rank_weight: float = 1.0

    def batches(self, index: int) -> tuple[Any, Any]:
        """The lower and the upper batch of round ``index``, from 0: a pure function of it."""
        raise NotImplementedError

    def evaluate(self, completed: int) -> dict[str, float]:
        """Metrics of x and y after so many rounds, always under the same names."""
        return {}

    def summarize(self) -> dict[str, Any]:
        """More entries for the summary, computed once after the last round."""
        return {}

    def write(self, directory: Path, rows: Sequence[Row]) -> None:
        """Add the task's own files and plots to a finished run's folder."""


@attrs.frozen(kw_only=True)
class Task:
    """The options of a task. A subclass adds fields, and defines `start`."""

    name: ClassVar[str]
    #: It must have ``"default"``. The published settings go under ``"paper"``.
    presets: ClassVar[Mapping[str, Preset]] = {"default": Preset()}
    #: If set, a run also trains y with x frozen, and reports that under this description.
    baseline: ClassVar[str | None] = None

    rounds: int = options.number(options.FIXED_COUNT, 1000)

    def start(self, context: Context) -> Trial:
        """A fresh trial. The global generator is seeded meanwhile, for modules to start from."""
        raise NotImplementedError

    def defaults(self, preset: str, algorithm: str) -> dict[str, Any]:
        """An algorithm's options here. Override this where they depend on the task's options."""
        chosen = self.presets[preset]
        return {**chosen.shared, **chosen.by_algorithm.get(algorithm, {})}

    def regret_defaults(self, preset: str) -> Options:
        """The regret meter's options here. Override this likewise."""
        return self.presets[preset].regret


@attrs.frozen(kw_only=True)
class DataTask(Task):
    """A task on labelled data.

    Args:
        data: The name of a data set, the path of an ``.npz`` file, or a `Dataset`.
        data_dir: The folder that has the data set's files, or is to get them.
    """

    data: str | datasets.Dataset = options.checked(datasets.check_source, "digits")
    data_dir: str | None = options.checked(datasets.check_folder, None)

    @functools.cached_property
    def dataset(self) -> datasets.Dataset:
        """The data, read once for all the trials of this task."""
        return datasets.load(self.data, self.data_dir)
