"""The batches of a round."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from obo_framework.errors import ProblemError, describe


class Batches(NamedTuple):
    lower: Any
    upper: Any

    def own_copy(self, *, deep: bool = False) -> Batches:
        """A copy with tensors of its own and, if ``deep``, with everything else of its own too."""
        with torch.inference_mode(False):
            return Batches(*pytree.tree_map(lambda leaf: _copy_leaf(leaf, deep), tuple(self)))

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


def is_record(leaf: Any) -> bool:
    """Whether a pytree's leaf is itself a container, as a tokenizer's output or a dataclass is."""
    return type(leaf) is not Tensor and (
        isinstance(leaf, UserDict | SimpleNamespace) or dataclasses.is_dataclass(type(leaf))
    )


def shallow_copy(leaf: Any) -> Any:
    return copy.copy(leaf) if is_record(leaf) else leaf


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, UserDict):
        return {f"[{key!r}]": value for key, value in record.items()}
    if isinstance(record, SimpleNamespace):
        return {f".{name}": value for name, value in vars(record).items()}
    return {f".{f.name}": getattr(record, f.name, None) for f in dataclasses.fields(record)}


def _named(prefix: str, batch: Any) -> Iterator[tuple[str, Tensor]]:
    for path, leaf in pytree.tree_flatten_with_path(batch)[0]:
        if isinstance(leaf, Tensor):
            yield prefix + pytree.keystr(path), leaf
        elif is_record(leaf):
            for suffix, value in _fields(leaf).items():
                yield from _named(prefix + pytree.keystr(path) + suffix, value)


def _copy_leaf(leaf: Any, deep: bool) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    if not deep and not is_record(leaf):
        return leaf
    # Left to itself, deepcopy refuses a tensor with a graph, and copies all the data under a view.
    tensors = {id(t): t.detach().clone() for _, t in _named("", leaf)} if is_record(leaf) else {}
    try:
        return copy.deepcopy(leaf, tensors)
    except TypeError as error:
        if not deep:
            return leaf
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
