"""Lend modules other parameters for a while."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils import _pytree as pytree

from obo_framework import torch_private
from obo_framework.variables import Slot, Variables, overlaps_itself

#: A change to one entry of a module's attributes or buffers: the table, the key and the value.
type Change = tuple[dict[str, Any], str, Any]


class Binding:
    """While entered, the modules of x and y hold given parameters and scratch buffers.

    Afterwards they have their own again, and every attribute that they had. So no evaluation sees
    what another has cached.

    ``torch.func.functional_call`` ends its swap with the forward pass, but activation
    checkpointing runs modules again during the backward passes. So this can be entered again.
    """

    def __init__(self, *pairs: tuple[Variables, Sequence[Tensor]]) -> None:
        self._modules = [module for variables, _ in pairs for module in variables.modules]
        self._buffers = [slot for variables, _ in pairs for slot in variables.buffers]
        self._scratch = [slot.get().detach().clone() for slot in self._buffers]
        self._lent: list[tuple[Slot, Tensor]] = [
            (slot, tensors[at])
            for variables, tensors in pairs
            for slot, at in (*variables.trained, *variables.guests)
        ]
        self._lent += zip(self._buffers, self._scratch, strict=True)
        self._originals = [(slot, slot.get()) for slot, _ in self._lent]
        tables = [t for m in self._modules for t in (vars(m), torch_private.buffer_table(m))]
        self._tables = [(table, table.copy()) for table in tables if isinstance(table, dict)]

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
        for table, before in self._tables:
            mode = table.get("training")  # A loss that switches the mode means it to last.
            table.update(before)
            if len(table) > len(before):
                for key in table.keys() - before.keys():
                    del table[key]
            if mode is not None:
                table["training"] = mode

    def refresh_derived_weights(self) -> None:
        """Pruning and the older norms keep a weight that only the next forward pass would renew."""
        for module in self._modules:
            for hook in torch_private.pre_hooks(module):
                if isinstance(hook, SpectralNorm):
                    setattr(module, hook.name, hook.compute_weight(module, False))
                elif isinstance(hook, BasePruningMethod | WeightNorm):
                    hook(module, ())

    def other_changes(self) -> list[Change]:
        """The attributes that were set and the buffers that were made, unless they have a graph."""
        known = {(id(slot.table), slot.key) for slot in self._buffers}
        return [
            (table, key, value)
            for table, before in self._tables
            if len(table) != len(before)
            or any(map(operator.is_not, table.values(), before.values(), strict=True))
            for key, value in table.items()
            if value is not before.get(key)
            and key != "training"
            and (id(table), key) not in known
            and not any(getattr(leaf, "requires_grad", False) for leaf in pytree.tree_leaves(value))
        ]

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
