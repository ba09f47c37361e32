"""Walk a composition of parts, and put current values in the place of its schedules."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from obo_framework.options import Range, Setting

#: For a field that is annotated as a setting, and has no range of its own.
_ANY_NUMBER = Range("a finite number", lambda _: True, schedulable=True)

type Path = tuple[str, ...]


class Field(NamedTuple):
    """One setting, or one part, somewhere in a composition."""

    path: Path
    value: Any
    range: Range | None
    #: The kind of part that the field holds, or None if it is a setting.
    kind: str | None

    @property
    def is_part(self) -> bool:
        return self.kind is not None

    @property
    def name(self) -> str:
        return ".".join(self.path)


def _is_setting(annotation: Any) -> bool:
    return annotation is Setting or str(annotation).rpartition(".")[2] == "Setting"


def walk(part: Any, path: Path = ()) -> Iterator[Field]:
    """Yield every field of a part, and of the parts inside it."""
    if not attrs.has(type(part)):
        return
    for field in attrs.fields(type(part)):
        value, kind = getattr(part, field.name), field.metadata.get("kind")
        allowed = field.metadata.get("range", _ANY_NUMBER if _is_setting(field.type) else None)
        yield Field((*path, field.name), value, allowed, kind)
        if kind:
            yield from walk(value, (*path, field.name))


def replace[T](part: T, path: Path, value: Any) -> T:
    """Copy a part with one field replaced, unchecked, because the value may be a tensor."""
    if len(path) > 1:
        value = replace(getattr(part, path[0]), path[1:], value)
    changed = copy.copy(part)
    object.__setattr__(changed, path[0], value)
    return changed


class Timetable[T]:
    """The schedules of a composition."""

    def __init__(self, composition: T) -> None:
        self.composition = composition
        self.fields = [f for f in walk(composition) if f.range and callable(f.value)]

    def values(self, completed: int) -> list[float]:
        """Every schedule's value after so many rounds."""
        if not self.fields:
            return []
        return [f.range.scheduled(f.name, f.value, completed) for f in self.fields if f.range]

    def resolve(self, values: Sequence[Any]) -> T:
        """The composition with these values in the place of its schedules."""
        composition = self.composition
        for field, value in zip(self.fields, values, strict=True):
            composition = replace(composition, field.path, value)
        return composition
