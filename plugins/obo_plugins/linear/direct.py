"""What the solvers that read rows of H have in common."""

from collections.abc import Callable

import torch
from torch import Tensor

import obo_framework as obo
from obo_plugins.stopping.steps import Steps

#: A pure loop copies its result at every step, so rows are gathered in small blocks first.
_BLOCK = 64


class Direct(obo.LinearSolver):
    """A solver whose `start` gives the solution. It ignores the guess and the stopping rule."""

    direct = True

    def step(self, system: obo.LinearSystem, iterate: obo.Iterate) -> obo.Iterate:
        return iterate


def in_float64(tensor: Tensor) -> Tensor:
    """A tensor for factoring. Apple's GPUs have no float64, so theirs goes to the CPU."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def rows_of(system: obo.LinearSystem, indices: Tensor) -> Tensor:
    """These rows of H, at one product each."""
    size = len(system.rhs)

    def row(index: Tensor) -> Tensor:
        return system.apply(system.zero.index_fill(0, index.reshape(1), 1))

    def block(indices: Tensor) -> Tensor:
        return _stack(row, indices, system.rhs.new_zeros(len(indices), size))

    blocks, left_over = divmod(len(indices), _BLOCK)
    pieces = []
    if blocks:
        grouped = indices[: blocks * _BLOCK].view(blocks, _BLOCK)
        pieces += [_stack(block, grouped, system.rhs.new_zeros(blocks, _BLOCK, size)).flatten(0, 1)]
    if left_over:
        pieces += [block(indices[-left_over:])]
    return torch.cat(pieces)


def _stack(function: Callable[[Tensor], Tensor], keys: Tensor, empty: Tensor) -> Tensor:
    """Stack the results for each key, in a loop that the compiler does not have to unroll."""

    def fill(carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        results, at = carry
        return results.index_copy(0, at, function(keys.index_select(0, at)[0])[None]), at + 1

    start = empty, keys.new_zeros(1)
    return obo.loop(fill, start, Steps(len(keys)), lambda carry: obo.Measure(carry[1]))[0]
