"""The batches of a round."""

import copy
import dataclasses
import enum
import io
import itertools
import sys
from collections import UserDict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from obo_framework.errors import ProblemError, describe
from obo_framework.trees import take_apart

_ATOMS = {Tensor, type(None), str, int, float, bool}
#: Their objects are values, like tensors, and are not looked into.
_ARRAY_LIBRARIES = ("torch", "numpy", "scipy", "pandas", "polars", "pyarrow", "PIL")


class Batches(NamedTuple):
    lower: Any
    upper: Any

    @staticmethod
    def of(lower: Any, upper: Any) -> Batches:
        """The user's batches, with each iterator and generator in them made repeatable."""
        if _is_plain(lower) and _is_plain(upper):
            return Batches(lower, upper)
        replays: dict[int, Replay] = {}
        return Batches(*_rebuilt((lower, upper), lambda leaf: _repeatable(leaf, replays)))

    def own_copy(self, *, deep: bool = False) -> Batches:
        """A copy with tensors of its own and, if ``deep``, with everything else of its own too."""
        with torch.inference_mode(False):
            return Batches(*_rebuilt(tuple(self), lambda leaf: _copy_leaf(leaf, deep)))

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor, under the name by which errors refer to it."""
        return dict(
            [*_named("the lower batch", self.lower), *_named("the upper batch", self.upper)]
        )

    def nonfinite(self) -> list[str]:
        """The names of the tensors that hold a NaN or an infinity."""
        return [
            name
            for name, tensor in self.tensors().items()
            if tensor.layout is torch.strided and not tensor.isfinite().all()
        ]


class Replay:
    """An iterator of the user's, from which each evaluation gets the same items."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        (self._start,) = itertools.tee(iterator, 1)

    def again(self) -> Iterator[Any]:
        return map(as_new, itertools.tee(self._start, 1)[0])


def _is_plain(batch: Any) -> bool:
    """The usual batch, told quickly: tensors and numbers in built-in containers."""
    kind = type(batch)
    if kind is tuple or kind is list or kind is dict:
        for item in batch.values() if kind is dict else batch:
            if type(item) not in _ATOMS and not _is_plain(item):
                return False
        return True
    return kind in _ATOMS


def _repeatable(leaf: Any, replays: dict[int, Replay]) -> Any:
    if isinstance(leaf, torch.Generator):
        # Evaluations draw from copies, so the user's own moves on to a new stream.
        start = leaf.clone_state()
        leaf.manual_seed(int(torch.randint(2**62, (), generator=leaf, device=leaf.device)))
        return start
    if not isinstance(leaf, Iterator) or isinstance(leaf, io.IOBase):
        return leaf
    if id(leaf) not in replays:
        replays[id(leaf)] = Replay(leaf)
    return replays[id(leaf)]


def as_new(batch: Any) -> Any:
    """A batch as one evaluation gets it. It shares its tensors, and nothing that holds them."""

    def renewed(leaf: Any) -> Any:
        if isinstance(leaf, torch.Generator):
            return leaf.clone_state()
        return leaf.again() if isinstance(leaf, Replay) else leaf

    return batch if type(batch) in _ATOMS else _rebuilt(batch, renewed)


def _fields(leaf: Any) -> dict[str, Any] | None:
    """The attributes of a pytree's leaf that is itself a record, as a dataclass or a graph is."""
    kind = type(leaf)
    if kind in _ATOMS or isinstance(leaf, Tensor | Iterator | Replay | enum.Enum) or callable(leaf):
        return None
    package = kind.__module__.partition(".")[0]
    is_record = dataclasses.is_dataclass(kind) or kind in (SimpleNamespace, UserDict)
    if not is_record and (package in sys.stdlib_module_names or package in _ARRAY_LIBRARIES):
        return None
    state: Any = object.__getstate__(leaf)  # Its attributes, or those and its slots.
    if state is None:
        return {} if hasattr(leaf, "__dict__") else None
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state)


def _rebuilt(tree: Any, change: Callable[[Any], Any], copies: dict[int, Any] | None = None) -> Any:
    """A tree with new containers and records, around changed leaves."""
    copies = {} if copies is None else copies

    def rebuild(leaf: Any) -> Any:
        if id(leaf) in copies:
            return copies[id(leaf)]
        if (fields := _fields(leaf)) is None:
            return change(leaf)
        try:
            copies[id(leaf)] = record = copy.copy(leaf)
        except TypeError:  # It wraps something that cannot be copied.
            return change(leaf)
        for name, value in fields.items():
            object.__setattr__(record, name, _rebuilt(value, change, copies))
        return record

    leaves, build = take_apart(tree)
    return build(list(map(rebuild, leaves)))


def _named(prefix: str, batch: Any, seen: set[int] | None = None) -> Iterator[tuple[str, Tensor]]:
    seen = set() if seen is None else seen
    for path, leaf in pytree.tree_flatten_with_path(batch)[0]:
        name = prefix + pytree.keystr(path)
        if isinstance(leaf, Tensor):
            yield name, leaf
        elif id(leaf) not in seen and (fields := _fields(leaf)):
            seen.add(id(leaf))
            for field, value in fields.items():
                is_content = isinstance(leaf, UserDict) and field == "data"
                yield from _named(name if is_content else f"{name}.{field}", value, seen)


def _copy_leaf(leaf: Any, deep: bool) -> Any:
    if isinstance(leaf, Tensor):
        # A loss may differentiate in its inputs, as one on a differential equation does.
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    if not deep:
        return leaf
    if isinstance(leaf, Replay):
        raise ProblemError(
            "A window keeps a copy of each batch, so give it a list, not an iterator."
        )
    try:
        return copy.deepcopy(leaf)
    except TypeError as error:
        raise ProblemError(
            f"A window keeps a copy of each batch, but {describe(leaf)} cannot be copied: {error}."
        ) from None


#: The batches of earlier rounds, newest first. None stands for one that was dropped.
type Held = tuple[Batches | None, ...]


def by_age(newest: Batches, held: Held) -> dict[int, Batches]:
    if not held:
        return {0: newest}
    return {age: batches for age, batches in enumerate((newest, *held)) if batches}


def remember(newest: Batches, held: Held, capacity: int) -> Held:
    """What to hold once the round on ``newest`` is over."""
    return (newest.own_copy(deep=True), *held[: capacity - 1]) if capacity else ()
