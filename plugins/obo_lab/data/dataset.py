"""Labelled samples in memory."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from obo_lab.errors import DataError

MAX_CLASSES = 100_000


@attrs.frozen(eq=False)
class Samples:
    """Inputs with a row for each sample, and their classes as whole numbers from 0."""

    inputs: Tensor = attrs.field(converter=torch.as_tensor)
    labels: Tensor = attrs.field(converter=torch.as_tensor)

    def __attrs_post_init__(self) -> None:
        inputs, labels = self.inputs, self.labels
        if labels.dim() != 1 or not len(labels) or inputs.shape[:1] != labels.shape:
            raise DataError(
                "There must be at least one sample, and one label for each; received inputs of "
                f"shape {tuple(inputs.shape)} and labels of shape {tuple(labels.shape)}."
            )
        if labels.is_floating_point() or not 0 <= labels.min() <= labels.long().max() < MAX_CLASSES:
            raise DataError(
                f"Labels must be integers from 0 to {MAX_CLASSES - 1:,}; received {labels.dtype} "
                f"from {labels.min().item()} to {labels.max().item()}."
            )
        # A sum is the cheap test; only if it fails are the rows searched.
        if inputs.is_floating_point() and not inputs.sum().isfinite():
            rows = (~inputs.reshape(len(inputs), -1).isfinite().all(1)).nonzero()
            if len(rows):
                raise DataError(
                    f"The inputs must be finite; {len(rows)} rows have a NaN or an infinity, "
                    f"the first being row {int(rows[0])}."
                )
        object.__setattr__(self, "labels", labels.long())

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Tensor) -> Samples:
        return Samples(self.inputs[rows], self.labels[rows])


def _samples(value: Any) -> Any:
    return Samples(*value) if isinstance(value, tuple | list) else value


@attrs.frozen(eq=False, kw_only=True, repr=False)
class Dataset:
    """The parts of a data set, each a `Samples` or a pair of inputs and labels.

    The public sets have float32 images in [0, 1], shaped (samples, channels, height, width).

    Args:
        train: What y learns from.
        validation: Samples whose labels can be trusted.
        test: Samples that are only ever scored.
        name: What results call the data.
        clean: Whether the training labels can be trusted too.
        class_names: What each label stood for in the user's file.
    """

    train: Samples = attrs.field(converter=_samples)
    validation: Samples | None = attrs.field(default=None, converter=_samples)
    test: Samples | None = attrs.field(default=None, converter=_samples)
    name: str = "tensors"
    clean: bool = False
    class_names: Sequence[str] = ()

    def __attrs_post_init__(self) -> None:
        shapes = {name: tuple(part.inputs.shape[1:]) for name, part in self.parts.items()}
        if len(set(shapes.values())) > 1:
            raise DataError(f"The samples of all parts must have one shape; they have {shapes}.")
        if self.classes < 2:
            raise DataError("There must be at least two classes; every label is the same.")

    @property
    def parts(self) -> dict[str, Samples]:
        """Those of the three parts that exist."""
        parts = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: part for name, part in parts.items() if part is not None}

    @property
    def classes(self) -> int:
        """The number of classes."""
        return 1 + max(int(part.labels.max()) for part in self.parts.values())

    @functools.cached_property
    def fingerprint(self) -> int:
        """A checksum of all the data, to tell data sets apart."""
        checksum = zlib.crc32(repr(list(self.class_names)).encode())
        for name, part in self.parts.items():
            checksum = zlib.crc32(f"{name} {tuple(part.inputs.shape)}".encode(), checksum)
            for tensor in (part.labels, part.inputs):
                content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
                checksum = zlib.crc32(content.numpy().data, checksum)
        return checksum

    @property
    def format_1_fingerprint(self) -> int:
        """What run folders of format 1 hold: a checksum of the labels and each input's maximum."""
        checksum = 0
        for part in self.parts.values():
            for column in (part.labels, part.inputs.detach().reshape(len(part), -1).amax(1)):
                checksum = zlib.crc32(column.cpu().double().numpy().tobytes(), checksum)
        return checksum

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(part)} {name}" for name, part in self.parts.items())
        return f"<Dataset {self.name}: {sizes}>"
