"""Turn state and batches into what ``torch.load`` accepts by default, and back, without pickle.

Tensors, strings, numbers and None stand for themselves. Everything else becomes a tuple that
starts with its kind.
"""

import collections
import dataclasses
import datetime
import enum
import pathlib
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from obo_framework.engine import HostState
from obo_framework.errors import CheckpointError, describe

_ATOMS = (str, bytes, int, float, complex, bool, type(None), torch.Size, torch.dtype)
_SEQUENCES: dict[str, Any] = {
    kind.__name__: kind for kind in (tuple, list, set, frozenset, collections.deque)
}
_MAPPINGS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (dict, frozendict, collections.OrderedDict, collections.Counter, HostState)
}
_TIMES: dict[str, Any] = {
    kind.__name__: kind for kind in (datetime.datetime, datetime.date, datetime.time)
}
_RANGES: dict[str, Any] = {kind.__name__: kind for kind in (range, slice)}


def encode(value: Any, home: torch.device) -> Any:
    """A snapshot of a value. Tensors that are not on the ``home`` device are marked as such."""

    def each(items: Any) -> list[Any]:
        return [encode(item, home) for item in items]

    def pairs(mapping: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
        return list(zip(each(mapping.keys()), each(mapping.values()), strict=True))

    kind = type(value)
    if kind in _ATOMS:
        return value
    if isinstance(value, Tensor):
        if value.requires_grad:
            return "requires_grad", encode(value.detach(), home)
        copy = value.clone()
        return copy if value.device == home else ("cpu", copy.cpu())
    if kind in _SEQUENCES.values():
        return kind.__name__, each(value)
    if kind in _MAPPINGS.values():
        return kind.__name__, pairs(value)
    if kind in _TIMES.values():
        return kind.__name__, value.isoformat()
    if kind in _RANGES.values():
        return kind.__name__, each((value.start, value.stop, value.step))
    if kind is types.SimpleNamespace:
        return "namespace", pairs(vars(value))
    if isinstance(value, pathlib.PurePath):
        return "path", str(value)
    if kind.__module__ == "numpy" and hasattr(value, "dtype"):
        is_array = kind.__name__ == "ndarray"
        if value.dtype.kind in "biufcmM":
            data = torch.from_numpy(value.reshape(-1).copy().view("uint8"))
            return "numpy", value.dtype.str, list(value.shape), is_array, data
        if value.dtype.kind in "SUO":
            items = each(value.reshape(-1).tolist())
            return "numpy", value.dtype.str, list(value.shape), is_array, items
    where = kind.__module__, kind.__qualname__
    if isinstance(value, enum.Enum):
        return "enum", *where, value.name
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", *where, list(value._fields), each(value)
    if dataclasses.is_dataclass(kind):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return "dataclass", *where, pairs(fields)
    if isinstance(value, Mapping):
        return "mapping", *where, pairs(value)
    raise CheckpointError(
        f"A checkpoint cannot hold {describe(value)}. Batches that a window keeps, and state, may "
        "have tensors, arrays, numbers, strings, dates and paths, in containers or dataclasses."
    )


def decode(value: Any, home: torch.device) -> Any:
    """The inverse of `encode`, perhaps for another home. It shares no tensor with its argument."""

    def each(items: Any) -> list[Any]:
        return [decode(item, home) for item in items]

    def table(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
        return dict(map(each, pairs))

    known: Any
    match value:
        case Tensor():
            return value.detach().to(home, copy=True)
        case ("requires_grad", tensor):
            return decode(tensor, home).requires_grad_()
        case ("cpu", Tensor() as tensor):
            return tensor.detach().to("cpu", copy=True)
        case (str(kind), list(items)) if kind in _SEQUENCES:
            return _SEQUENCES[kind](each(items))
        case (str(kind), list(items)) if kind in _MAPPINGS:
            return _MAPPINGS[kind](table(items))
        case (str(kind), str(text)) if kind in _TIMES:
            return _TIMES[kind].fromisoformat(text)
        case (str(kind), list(items)) if kind in _RANGES:
            return _RANGES[kind](*each(items))
        case ("namespace", list(items)):
            return types.SimpleNamespace(**table(items))
        case ("path", str(text)):
            return pathlib.Path(text)
        case ("numpy", dtype, shape, is_array, data):
            if isinstance(data, Tensor):
                array = data.cpu().numpy().copy().view(dtype)
            else:
                array = torch.zeros(len(data)).numpy().astype(dtype)
                for at, item in enumerate(each(data)):
                    array[at] = item
            return array.reshape(shape) if is_array else array[0]
        case ("enum", module, name, member):
            return _require(module, name, enum.Enum)[member]
        case ("namedtuple", module, name, fields, items):
            known = _loaded_class(module, name, tuple)
            if known is None or list(getattr(known, "_fields", ())) != fields:
                build: Any = collections.namedtuple
                known = build(name.rpartition(".")[2], fields)
            return tuple.__new__(known, each(items))
        case ("dataclass", module, name, items):
            known = _require(module, name, object)
            if dataclasses.is_dataclass(known):
                instance = object.__new__(known)  # type: ignore[arg-type]
                for field, item in table(items).items():
                    object.__setattr__(instance, field, item)
                return instance
        case ("mapping", module, name, items):
            known = _loaded_class(module, name, collections.UserDict)
            return (known or _loaded_class(module, name, collections.OrderedDict) or dict)(
                table(items)
            )
        case _ if type(value) in _ATOMS:
            return value
    raise CheckpointError(f"The checkpoint is damaged: it has the entry {describe(value)}.")


def _loaded_class(module: str, name: str, base: type) -> Any:
    """Look among the modules already imported: a file must not be able to import anything."""
    found: Any = sys.modules.get(module)
    for attribute in name.split("."):
        found = getattr(found, "__dict__", {}).get(attribute)
    return found if isinstance(found, type) and issubclass(found, base) else None


def _require(module: str, name: str, base: type) -> Any:
    if (found := _loaded_class(module, name, base)) is None:
        raise CheckpointError(
            f"The checkpoint holds a {module}.{name}. Define that class at the top level of its "
            "module, and import it before loading."
        )
    return found
