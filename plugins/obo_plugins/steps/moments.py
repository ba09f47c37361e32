"""Running averages of a stream of gradients, which no single one can spoil."""

from typing import NamedTuple

import torch
from torch import Tensor

import obo_framework as obo

#: The averages cover about 100 rounds: enough for a steady estimate, few enough to follow drift.
_LEAST_WEIGHT = 0.01


class Clipper(NamedTuple):
    """The state of gradient clipping."""

    rounds: Tensor
    #: The running mean of the squared norm.
    square_norm: Tensor

    @staticmethod
    def first(like: obo.Vector) -> Clipper:
        return Clipper(like.new_zeros(()), like.new_zeros(()))

    def clip(self, gradient: obo.Vector, multiple: float) -> tuple[obo.Vector, Tensor, Clipper]:
        """Cut a gradient to so many times the root mean square of those before it.

        Also gives this round's weight in running averages. The first gradient cannot be judged,
        so the second has the weight 1 too, and replaces it.
        """
        seen = gradient.dot(gradient)
        kept = capped(seen, multiple**2 * self.square_norm)
        weight = self.rounds.reciprocal().clamp(_LEAST_WEIGHT, 1)
        following = Clipper(self.rounds + 1, torch.lerp(self.square_norm, kept, weight))
        return ratio(kept, seen).sqrt() * gradient, weight, following


def capped(value: Tensor, cap: Tensor) -> Tensor:
    """The smaller of the two. A cap of zero stands for one that is not known yet."""
    return torch.where(cap.bool(), torch.minimum(value, cap), value)


def ratio(above: Tensor, below: Tensor) -> Tensor:
    """The quotient, or zero where that is not finite."""
    return (above / below).nan_to_num(0.0, 0.0, 0.0)


def divisor(size: Tensor) -> Tensor:
    """A size, raised to the least that a mean square can tell from zero."""
    return size.clamp_min(torch.finfo(size.dtype).tiny ** 0.5)
