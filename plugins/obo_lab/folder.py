"""A run's folder: its configuration, its metrics and its checkpoint."""

import contextlib
import csv
import io
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w
import torch

import obo_framework as obo
from obo_lab import files
from obo_lab.errors import FolderError
from obo_lab.result import Result
from obo_lab.tables import differences, read_toml

CONFIG, METRICS, TIMING = "config.toml", "metrics.csv", "timing.csv"
CHECKPOINT, SUMMARY = "checkpoint.pt", "summary.json"
FORMAT = 2
#: These may change when a run is resumed, because they do not change what is computed.
_FREE = {"compile", "device", "baseline", "checkpoint_every", "label", "task.data_dir"}


def differing(directory: Path, config: Mapping[str, Any]) -> list[str]:
    """How the run in a folder differs from one with this configuration."""
    found = differences(read_toml(directory / CONFIG), config)
    return [f"{path} was {a!r} and is now {b!r}" for path, a, b in found if path not in _FREE]


class Folder:
    """Writes a run as it goes.

    The rows are appended to two tables, and the checkpoint notes how long those were. Whatever a
    killed run wrote after its last checkpoint is cut off when it is resumed.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._written = 0

    @contextlib.contextmanager
    def opened(self, config: Mapping[str, Any], *, resume: bool) -> Iterator[None]:
        """Hold the folder for a new run, or for the same run again."""
        marker, advice = (CONFIG, "") if resume else (None, ", or go on with --resume")
        with files.claimed(self.directory, marker=marker, advice=advice):
            if not (self.directory / CONFIG).exists():
                with files.replacing(self.directory / CONFIG) as file:
                    tomli_w.dump(config, file)
            elif found := differing(self.directory, config):
                raise FolderError(f"{self.directory} holds another run: {'; '.join(found)}.")
            try:
                yield
            except obo.Error:
                if {path.name for path in self.directory.iterdir()} <= {CONFIG, files.LOCK}:
                    (self.directory / CONFIG).unlink()  # Nothing ran, so the folder is free again.
                raise

    def load(self) -> dict[str, Any] | None:
        """The last checkpoint, with the ``rows`` and ``seconds`` up to it. Changes nothing."""
        path = self.directory / CHECKPOINT
        if not path.exists():
            return None
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums.
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"bad checksum of {damaged}")
            saved: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
            version, lengths = saved["format"], saved["lengths"]
        except zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, KeyError, TypeError:
            raise obo.CheckpointError(
                f"{path} is truncated, damaged or not a run's checkpoint. Restore it, or delete "
                "it to start the run again."
            ) from None
        if version not in range(1, FORMAT + 1):
            raise obo.CheckpointError(
                f"{path} has format {version!r}; this release reads up to {FORMAT}."
            )
        metrics, timing = (self._read(name, lengths[name]) for name in (METRICS, TIMING))
        return saved | {"rows": metrics, "seconds": [row["seconds"] for row in timing]}

    def _read(self, name: str, length: int) -> list[dict[str, Any]]:
        path = self.directory / name
        try:
            content = path.read_bytes()[:length]
            if len(content) == length:
                rows = csv.DictReader(io.StringIO(content.decode(), newline=""))
                return [{k: _value(k, text) for k, text in row.items() if text} for row in rows]
        except FileNotFoundError, ValueError, TypeError, csv.Error:
            pass
        raise obo.CheckpointError(
            f"{path} no longer has the rows that it had at the checkpoint. Restore it, or delete "
            f"{CHECKPOINT} to start the run again."
        )

    def rewind(self, saved: Mapping[str, Any] | None) -> None:
        """Cut the tables back to a checkpoint, or to nothing."""
        self._written = len(saved["rows"]) if saved else 0
        for name in (METRICS, TIMING):
            with (self.directory / name).open("ab") as file:
                file.truncate(saved["lengths"][name] if saved else 0)

    def append(self, result: Result) -> dict[str, int]:
        """Put the new rows on disk, and return the lengths of the tables."""
        first, self._written = self._written, len(result.rows)
        columns = list(result.rows[0])
        metrics = (map(row.get, columns) for row in result.rows[first:])
        timing = enumerate(result.seconds[first:], first + 1)
        return {
            METRICS: files.append_csv(self.directory / METRICS, columns, metrics),
            TIMING: files.append_csv(self.directory / TIMING, ["round", "seconds"], timing),
        }

    def save(self, result: Result, state: Mapping[str, Any]) -> None:
        """Write the new rows, and then a checkpoint."""
        lengths = self.append(result)
        with files.replacing(self.directory / CHECKPOINT) as file:
            torch.save({"format": FORMAT, "lengths": lengths, **state}, file)


def _value(column: str, text: str) -> Any:
    if column == "status":
        return text
    return int(text) if text.lstrip("-").isdigit() else float(text)
