"""Read the user's own data from a NumPy ``.npz`` file."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import obo_framework as obo
from obo_lab.data import parts_agree
from obo_lab.data.dataset import Dataset, Samples
from obo_lab.errors import DataError

MAX_BYTES = 2**35
type Array = NDArray[Any]

_ROLES = {
    "inputs": ("x", "inputs", "images", "features", "data"),
    "labels": ("y", "labels", "label", "targets", "target"),
}
_PARTS = {"train": ("train", ""), "validation": ("val", "valid", "validation"), "test": ("test",)}
#: The part and the role of an array, by its name: ``x``, ``x_train``, ``train_images`` and so on.
_MEANINGS = {
    name.strip("_"): (part, role)
    for part, part_words in _PARTS.items()
    for role, role_words in _ROLES.items()
    for a in part_words
    for b in role_words
    for name in (f"{a}_{b}", f"{b}_{a}")
}
_EXPECTED = "x_train and y_train, and optionally x_val and y_val, and x_test and y_test"


def read(path: Path) -> Dataset:
    """The file's arrays as a data set. Labels may be numbers, strings or one-hot rows."""
    try:
        return _dataset(_arrays(path), path.name)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


def _arrays(path: Path) -> dict[tuple[str, str], Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            if (size := sum(member.file_size for member in archive.infolist())) > MAX_BYTES:
                raise DataError(f"It unpacks to {size:,} bytes; the limit is {MAX_BYTES:,}.")
        with np.load(path, allow_pickle=False) as file:
            return {meaning: _array(file, name) for meaning, name in _names(file.files).items()}
    except FileNotFoundError:
        raise DataError("There is no such file.") from None
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"It is truncated or is not an .npz file ({error}).") from None


def _names(names: list[str]) -> dict[tuple[str, str], str]:
    found: dict[tuple[str, str], str] = {}
    for name in names:
        if meaning := _MEANINGS.get(obo.option_key(name)):
            if meaning in found:
                raise DataError(f"{found[meaning]!r} and {name!r} are both {' '.join(meaning)}.")
            found[meaning] = name
    for part in {"train", *(part for part, _ in found)}:
        for role in _ROLES:
            if (part, role) not in found:
                raise DataError(f"It has no {part} {role}. Expected {_EXPECTED}; found {names}.")
    return found


def _array(file: Any, name: str) -> Array:
    try:
        return np.asarray(file[name])
    except (ValueError, MemoryError) as error:
        raise DataError(
            f"The array {name!r} is damaged or holds Python objects, which are never unpickled "
            f"({error}). Save it as numbers, or labels with .astype(str)."
        ) from None


def _dataset(arrays: dict[tuple[str, str], Array], name: str) -> Dataset:
    parts = [part for part in _PARTS if (part, "inputs") in arrays]
    labels = {part: _labels(arrays[part, "labels"], part) for part in parts}
    if len({array.dtype.kind for array in labels.values()}) > 1:
        raise DataError("The labels are numbers in one part and strings in another.")
    labels = parts_agree.labels(labels, {p: arrays[p, "labels"].shape[1:] for p in parts})
    classes = np.unique(np.concatenate(list(labels.values())))
    inputs = parts_agree.inputs({part: _inputs(arrays[part, "inputs"], part) for part in parts})
    samples = {}
    for part in parts:
        try:
            numbered = np.searchsorted(classes, labels[part])
            samples[part] = Samples(torch.from_numpy(inputs[part]), torch.from_numpy(numbered))
        except DataError as error:
            raise DataError(f"In the {part} part: {error}") from None
    return Dataset(
        name=name,
        train=samples["train"],
        validation=samples.get("validation"),
        test=samples.get("test"),
        class_names=[str(label) for label in classes],
    )


def _labels(labels: Array, part: str) -> Array:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    kind = labels.dtype.kind
    if labels.ndim == 1 and kind in "SU":
        return labels if kind == "U" else np.char.decode(labels, "utf-8", "backslashreplace")
    if labels.ndim == 1 and kind in "biuf" and np.isfinite(labels).all() and not (labels % 1).any():
        return labels.astype(np.int64)
    raise DataError(
        f"The {part} labels must be one class for each sample: whole numbers, strings or one-hot "
        f"rows. They are {labels.dtype} of shape {labels.shape}, starting {labels.ravel()[:3]}."
    )


def _inputs(inputs: Array, part: str) -> Array:
    if inputs.dtype.kind not in "biuf" or not inputs.ndim or not inputs.size:
        raise DataError(
            f"The {part} inputs must be numbers; they are {inputs.dtype} {inputs.shape}."
        )
    if inputs.ndim in (1, 3):
        inputs = inputs[:, None]
    elif inputs.ndim == 4 and inputs.shape[3] <= 4 < inputs.shape[1]:
        inputs = inputs.transpose(0, 3, 1, 2)  # Channels were last.
    return inputs
