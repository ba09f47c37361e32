"""Fetch published files once, and verify them."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import pooch
from rich import progress
from rich.console import Console

from obo_lab.errors import DataError

CACHE_VARIABLE = "OBO_DATA_DIR"
_TIMEOUT_SECONDS, _RETRIES = 30, 2


def cache() -> Path:
    """The folder under which downloads are kept."""
    return Path(os.environ.get(CACHE_VARIABLE) or pooch.os_cache("obo-framework"))


class _Bar:
    """A Rich bar behind the interface that Pooch drives."""

    def __init__(self, display: progress.Progress, name: str) -> None:
        self.total = 0
        self._display, self._task = display, display.add_task(name)

    def update(self, amount: int) -> None:
        self._display.update(self._task, total=self.total or None, advance=amount)

    def reset(self) -> None:
        self._display.update(self._task, completed=0)

    def close(self) -> None:
        self._display.refresh()


def fetch(address: str, checksums: Mapping[str, str], directory: Path) -> None:
    """Download files into a folder. A file appears there only whole and verified."""
    pooch.get_logger().setLevel("WARNING")
    columns = (*progress.Progress.get_default_columns(), progress.DownloadColumn())
    with progress.Progress(*columns, console=Console(stderr=True)) as display:
        for name, checksum in checksums.items():
            downloader = pooch.HTTPDownloader(_Bar(display, name), timeout=_TIMEOUT_SECONDS)
            # Pooch tries again after a wrong checksum, or any error of the connection or server.
            source = pooch.create(
                directory, address, registry={name: checksum}, retry_if_failed=_RETRIES
            )
            try:
                _give_usual_mode(Path(source.fetch(name, downloader=downloader)))
            except (OSError, ValueError) as error:
                reason = _reason(error)
                missing = [name for name in checksums if not (directory / name).exists()]
                raise DataError(
                    f"Could not download {address}{name} ({reason}). Put these files from "
                    f"{address} in {directory}, or give their folder with --data-dir: "
                    f"{', '.join(missing)}."
                ) from error


def _reason(error: Exception) -> str:
    if type(error) is ValueError:
        return "it has the wrong checksum"
    response = getattr(error, "response", None)
    detail = getattr(error, "strerror", None)
    if response is not None:
        detail = f"{response.status_code} {response.reason}"
    return f"{type(error).__name__}: {detail}" if detail else type(error).__name__


def _give_usual_mode(path: Path) -> None:
    """A download begins as a temporary file, which only its owner may read."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        (sample := Path(folder) / "sample").touch()
        shutil.copymode(sample, path)
