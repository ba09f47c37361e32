"""Lend modules other parameters for a while."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from obo_framework import torch_private
from obo_framework.variables import Slot, Variables, overlaps_itself


class Binding:
    """While entered, the modules of x and y hold given parameters and scratch buffers.

    ``torch.func.functional_call`` ends its swap with the forward pass, but activation
    checkpointing runs modules again during the backward passes. So this can be entered again.
    """

    def __init__(self, *pairs: tuple[Variables, Sequence[Tensor]]) -> None:
        self._buffers = [slot for variables, _ in pairs for slot in variables.buffers]
        self._scratch = [slot.get().detach().clone() for slot in self._buffers]
        self._lent: list[tuple[Slot, Tensor]] = [
            (slot, tensors[at]) for variables, tensors in pairs for slot, at in variables.trained
        ]
        self._lent += zip(self._buffers, self._scratch, strict=True)
        self._originals = [(slot, slot.get()) for slot, _ in self._lent]

    def __enter__(self) -> None:
        try:
            for slot, tensor in self._lent:
                slot.table[slot.key] = tensor
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: Any) -> None:
        try:
            self._restore()
        except BaseException:  # Ctrl-C must not leave the user's model half restored.
            self._restore()
            raise

    def _restore(self) -> None:
        for slot, tensor in self._originals:
            slot.table[slot.key] = tensor

    def advanced_buffers(self) -> dict[int, Tensor]:
        """Copies of the buffers that the forward pass may have changed, by position."""
        advanced = {}
        for at, (slot, scratch) in enumerate(zip(self._buffers, self._scratch, strict=True)):
            now = slot.get()
            # Batch norm updates its statistics without marking them as changed.
            suspect = slot.module.training and now is not None and now.is_floating_point()
            changed = now is not scratch or torch_private.version(now) > 0
            if now is not None and (changed or suspect):
                advanced[at] = now.detach().clone()
        return advanced

    def largest_variance(self, advanced: dict[int, Tensor]) -> Tensor | None:
        """Running statistics can overflow, or take in a NaN, beside a finite loss."""
        variances = [t for at, t in advanced.items() if self._buffers[at].key == "running_var"]
        return torch.cat([t.reshape(-1) for t in variances]).amax() if variances else None


def write_buffer(slot: Slot, value: Tensor) -> None:
    """Give a buffer a new value, in place where that is possible."""
    buffer = slot.get()
    fits = buffer.shape == value.shape and buffer.dtype == value.dtype
    if fits and not buffer.is_inference() and not overlaps_itself(buffer):
        buffer.detach().copy_(value)
    else:
        slot.table[slot.key] = value
