"""Write results so that a file is whole or absent, and never in another run's folder."""

import contextlib
import csv
import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import filelock

from obo_lab.errors import FolderError

#: Where output goes when no folder is named.
RUNS = Path("runs")
LOCK, _PARTIAL = ".lock", ".partial"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file in an error of the disk, which torch.save hides behind one of its own."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror, str(path)) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of ``path`` only once it is complete and on disk."""
    partial = path.with_name(path.name + _PARTIAL)
    try:
        with writing(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    """Write strict JSON, in which a number that is not finite is null."""
    with replacing(path) as file:
        file.write(json.dumps(_finite(value), indent=2).encode() + b"\n")


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a table. Text that a spreadsheet would run as a formula gets a leading quote."""
    with writing(path), path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(_as_text, row) for row in itertools.chain([header], rows))


def append_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> int:
    """Add rows of numbers to a table, wait until they are on disk, and return its length."""
    with writing(path), path.open("a", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows if file.tell() else itertools.chain([header], rows))
        file.flush()
        os.fsync(file.fileno())
        return file.tell()


def _as_text(cell: Any) -> Any:
    if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) and not cell[1:].isdigit():
        return "'" + cell
    return cell


def fresh_folder(stem: str) -> Path:
    """Create ``runs/STEM-N``, with the first N that is free."""
    RUNS.mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (directory := RUNS / f"{safe_name(stem)}-{number}").mkdir()
            break
    return directory


def safe_name(text: str) -> str:
    """A name for a file, from any text."""
    return "".join(c if c.isalnum() or c in "-_=" else "_" for c in text)[:100]


def is_unused(directory: Path) -> bool:
    """Whether a folder holds nothing but, at most, what a killed writer left half done."""
    return all(p.name == LOCK or p.suffix == _PARTIAL for p in directory.iterdir())


@contextlib.contextmanager
def claimed(directory: Path, *, marker: str | None = None, advice: str = "") -> Iterator[None]:
    """Hold a folder against other processes. It must be unused, or have the file ``marker``."""

    def check() -> None:
        if not is_unused(directory) and not (marker and (directory / marker).is_file()):
            raise FolderError(f"{directory} is not empty. Choose another --out{advice}.")

    lock = filelock.FileLock(directory / LOCK, blocking=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        check()  # Before the lock's file appears in a folder that is not ours.
        lock.acquire()
    except filelock.Timeout:
        raise FolderError(f"Another process is writing to {directory}.") from None
    except OSError as error:
        raise FolderError(f"{directory} cannot be used as a folder: {error.strerror}.") from None
    try:
        check()
        yield
    finally:
        lock.release()
