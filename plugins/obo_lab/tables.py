"""Nested tables of options: reading, layering and comparing them."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import obo_framework as obo

MAX_BYTES = 2**20
type Table = dict[str, Any]


def read_toml(path: Path) -> Table:
    """A TOML file, with or without a byte-order mark."""
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise obo.OptionError(f"{path} has {size:,} bytes; the limit is {MAX_BYTES:,}.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise obo.OptionError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise obo.OptionError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise obo.OptionError(f"{path} is nested too deeply.") from None
    except tomllib.TOMLDecodeError as error:
        raise obo.OptionError(
            f"{path} is not valid TOML: {error}. Text needs quotes, a path with backslashes needs "
            "'single' ones, and numbers are written as 0.5."
        ) from None


def respelled(table: Mapping[str, Any], path: str) -> Table:
    """A table whose own keys have their standard spelling."""
    spelled: Table = {}
    for key, value in table.items():
        if (name := obo.option_key(key)) in spelled:
            raise obo.OptionError(f"{path} has {name!r} twice, in two spellings.")
        spelled[name] = value
    return spelled


def layered(base: Mapping[str, Any], over: Mapping[str, Any]) -> Table:
    """One table over another. A subtable that names another thing replaces the old one whole."""
    merged = dict(base)
    spellings = {obo.option_key(key): key for key in base}
    for typed, value in over.items():
        key = spellings.get(obo.option_key(typed), typed)
        old = merged.get(key)
        if isinstance(value, Mapping) and isinstance(old, str) and "schedule" not in value:
            old = {"name": old}
        if isinstance(value, Mapping) and isinstance(old, Mapping) and not _renames(old, value):
            value = layered(old, value)
        merged[key] = value
    return merged


def _renames(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return any(
        key in old and key in new and obo.option_key(str(old[key])) != obo.option_key(str(new[key]))
        for key in ("name", "schedule")
    )


def differences(
    old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """The dotted path and both values of everything that differs."""
    for key in {**old, **new}:
        a, b = old.get(key), new.get(key)
        if isinstance(a, Mapping) and isinstance(b, Mapping):
            yield from differences(a, b, f"{prefix}{key}.")
        elif a != b:
            yield prefix + key, a, b
