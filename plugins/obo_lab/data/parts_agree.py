"""Bring the parts of a user's file into one form, or refuse them if their meaning is in doubt."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from obo_lab.errors import DataError

type Parts = dict[str, NDArray[Any]]

_SHORT = {"train": "train", "validation": "val", "test": "test"}
#: Parts that differ by such a factor in spread, or by so many spreads in mean, are in other units.
_OTHER_UNITS = 30
#: Fewer rows say little about a part's spread.
_ENOUGH_ROWS = 20
#: A column is shifted if float32 would round it by more than this share of its spread.
_ROUNDING = 1e-3


def labels(parts: Parts, row_shapes: dict[str, tuple[int, ...]]) -> Parts:
    """Labels in the training part's spelling. ``row_shapes`` tells which were one-hot rows."""
    known = np.unique(parts["train"])
    widths = {shape[0] for shape in row_shapes.values() if shape and shape[0] > 1}
    agreed = {}
    for part, array in parts.items():
        array = agreed[part] = _respelled(array, known) if array.dtype.kind == "U" else array
        own = np.unique(array)
        if array.dtype.kind == "U":
            differ = len(own) > 1 and not np.isin(own, known).any()
        else:
            shifted = any(np.array_equal(own + shift, known) for shift in (-1, 1))
            beyond = any(own[0] < 0 or own[-1] >= width for width in widths)
            differ = shifted or beyond or len(widths) > 1
            differ |= len(own) > 1 and not np.isin(own, known).any()
        if differ:
            raise DataError(
                f"y_{_SHORT[part]} has the classes {own[:8].tolist()}, which do not fit those of "
                f"the other parts; y_train has {known[:8].tolist()}. Code all parts alike. "
                "One-hot rows count from 0."
            )
    return agreed


def _respelled(array: NDArray[Any], known: NDArray[Any]) -> NDArray[Any]:
    own, places = np.unique(array, return_inverse=True)
    spellings: dict[str, list[str]] = {}
    for label in known.tolist():
        spellings.setdefault(label.strip().casefold(), []).append(label)
    chosen = []
    for label in own.tolist():
        alike = spellings.get(label.strip().casefold(), [label])
        if label not in alike and len(alike) > 1:
            raise DataError(f"The label {label!r} could be any of y_train's {alike}.")
        chosen.append(label if label in alike else alike[0])
    return np.asarray(np.take(chosen, places))


def inputs(parts: Parts) -> Parts:
    """The inputs as float32 on one scale. Pixels from 0 to 255 are divided by 255."""
    has_pixels = any(array.dtype == np.uint8 for array in parts.values())
    offset = 0 if has_pixels else _offset(parts["train"])
    converted = {}
    for part, array in parts.items():
        fits = np.shape(offset) in ((), array.shape[1:])
        shifted = array - offset if fits and np.any(offset) else array
        converted[part] = np.ascontiguousarray(shifted, np.float32)
        if has_pixels and _is_in_pixels(array, part):
            converted[part] = converted[part] / np.float32(255)
    for part, array in converted.items():
        _check_units(array, converted["train"], part)
    return converted


def _offset(train: NDArray[Any]) -> NDArray[Any] | int:
    """The mean of each column, such as a time stamp, whose differences float32 would lose."""
    if train.dtype.itemsize < 4 or train.dtype == np.float32:
        return 0
    mean, spread = train.mean(0), train.std(0)
    is_lost = (np.finfo(np.float32).eps * np.abs(mean) > _ROUNDING * spread) & (spread > 0)
    return np.asarray(np.where(is_lost, mean, 0))


def _is_in_pixels(array: NDArray[Any], part: str) -> bool:
    if array.dtype == np.uint8:
        return True
    low, high = array.min(), array.max()
    if low >= 0 and high <= 255 and not (array % 1).any():
        return True
    if low >= 0 and high <= 1:
        return False
    raise DataError(
        f"Another part is uint8, from 0 to 255, and x_{_SHORT[part]} is {array.dtype} from {low:g} "
        f"to {high:g}. Save all parts with one dtype and scale."
    )


def _check_units(array: NDArray[Any], train: NDArray[Any], part: str) -> None:
    if min(len(array), len(train)) < _ENOUGH_ROWS or array.shape[1:] != train.shape[1:]:
        return
    # The median column, so that one which drifts, as a date does, is no reason to refuse.
    ours, theirs = (rows[:: 1 + len(rows) // 2000].astype(np.float64) for rows in (array, train))
    with np.errstate(all="ignore"):
        varies = (ours.std(0) > 0) & (theirs.std(0) > 0)
        factors = (ours.std(0) / theirs.std(0))[varies]
        shifts = (np.abs(ours.mean(0) - theirs.mean(0)) / theirs.std(0))[varies]
    if not varies.any():
        return
    factor, shift = np.median(factors), np.median(shifts)
    if max(factor, 1 / factor, shift) > _OTHER_UNITS:
        raise DataError(
            f"x_{_SHORT[part]} is on another scale than x_train: its columns spread {factor:.3g} "
            f"times as far, and lie {shift:.3g} deviations away. Scale all parts alike."
        )
