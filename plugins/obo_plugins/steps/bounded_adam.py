"""Adam that sets its own step size."""

from typing import NamedTuple

import torch
from torch import Tensor

import obo_framework as obo
from obo_plugins.steps.moments import Clipper, capped, divisor, ratio

#: The step size at the start, which suits most networks and linear models, and the most ever.
FIRST_LR, _MOST_LR = 0.01, 0.05
#: After so many rounds the least step size begins to fall, as one over the root of their number.
_DECAY_ROUNDS = 100
#: The step size grows while the cosine of the gradient with the momentum is above this. Noise
#: alone gives about 0.
_AGREEMENT = 0.05
#: Polyak's bound: to first order, a step takes at most this share of the loss. It is what protects
#: a trained model, a large one, and one on unscaled columns.
_POLYAK = 0.5
#: A gradient is cut to so many times the usual norm. Less would bias batches of one sample.
_CLIP = 10.0


class BoundedAdam(NamedTuple):
    """The state of the rule."""

    clipper: Clipper
    #: Running means of the gradient, of its square, and of the size of the loss.
    mean: obo.Vector
    mean_square: obo.Vector
    loss: Tensor
    lr: Tensor

    @staticmethod
    def first(like: obo.Vector) -> BoundedAdam:
        zeros, zero = torch.zeros_like(like), like.new_zeros(())
        return BoundedAdam(Clipper.first(like), zeros, zeros, zero, zero + FIRST_LR)

    def advance(
        self, gradient: obo.Vector, loss: Tensor, momentum: float, caution: float
    ) -> tuple[obo.Vector, obo.Vector, BoundedAdam]:
        """The step to add to y, the gradient's root mean square, and the new state."""
        gradient, weight, clipper = self.clipper.clip(gradient, _CLIP)
        mean = torch.lerp(self.mean, gradient, weight.clamp_min(1 - momentum))
        mean_square = torch.lerp(self.mean_square, gradient * gradient, weight)
        loss = torch.lerp(self.loss, capped(loss.abs(), _CLIP**2 * self.loss), weight)
        rms = divisor(mean_square.sqrt())
        scaled, scaled_mean = gradient / rms, self.mean / rms
        lengths = scaled.dot(gradient).sqrt() * scaled_mean.dot(self.mean).sqrt()
        cosine = ratio(scaled.dot(self.mean), lengths)
        least = FIRST_LR * (1 + clipper.rounds / _DECAY_ROUNDS).rsqrt()
        lr = (self.lr * torch.exp(cosine - _AGREEMENT)).clamp_max(_MOST_LR).maximum(least)
        length = torch.minimum(lr, _POLYAK * loss / rms.sum()) / -caution
        return length * mean / rms, rms, BoundedAdam(clipper, mean, mean_square, loss, lr)
