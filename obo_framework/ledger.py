"""What a round notes down as it goes, to be read once at its end."""

from typing import Any

import torch
from torch import Tensor


class Ledger:
    """Counts, scalar tensors and kept values.

    Nothing is read from a tensor until the end, so a device is waited for once a round.
    """

    __slots__ = ("counts", "kept", "names", "values")

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self.names: list[str] = []
        self.values: list[Tensor] = []
        #: Pytrees of tensors, of which the last under each name is wanted.
        self.kept: dict[str, Any] = {}

    def count(self, name: str, amount: int = 1) -> None:
        self.counts[name] = self.counts.get(name, 0) + amount

    def note(self, name: str, scalar: Tensor) -> None:
        """Add a reading. One that is not finite makes the round fail, under this name."""
        self.names.append(name)
        self.values.append(scalar.detach() if scalar.requires_grad else scalar)

    def note_each(self, names: list[str], readings: Tensor) -> None:
        """Add several readings from one tensor, which has no graph."""
        self.names += names
        self.values.append(readings)

    def stacked(self) -> Tensor:
        """All the readings as one vector. A compiled segment adds several at a time."""
        values = self.values
        if len(values) == 1 and values[0].dim():
            return values[0]
        if any(value.dim() for value in values):
            return torch.cat([value.reshape(-1) for value in values])
        return torch.stack(values)

    def read(self) -> list[float]:
        values = self.values
        if len(values) == len(self.names) and values[0].is_cpu:  # No device to wait for.
            return [value.item() for value in values]
        return self.stacked().tolist()
