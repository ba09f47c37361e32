"""An outer step that does not depend on the scale of the hypergradient."""

from typing import NamedTuple

import attrs
import torch
from torch import Tensor

import obo_framework as obo
from obo_framework import options
from obo_plugins.steps.moments import Clipper, divisor, ratio

#: A hypergradient is cut to so many times the usual norm. Few that are not outliers reach it.
_CLIP = 5.0
#: The longest move of a scalar, in typical moves. It matches the clipping.
_LONGEST = 5.0
#: An entry of a tensor of n has n ** 0.25 times the room of a scalar, up to this. It may be seldom
#: in a batch, and it changes the losses less.
_MOST_ROOM = 4.0
#: What a constraint cancels counts for this share at least, or steps would outgrow the precision.
_FLOOR = 1e-4
#: The most that its spread adds to a tensor's scale. A layer's weights move together, and add up.
_WEIGHT_SCALE = 0.05
#: The rounds between reviews. They outlast the lag of v, and an odd number shows any bouncing.
_PERIOD = 15
#: The cosine between two periods' displacements that leaves the gain as it is. It is 0 for a
#: random walk, and -0.5 for an x that has arrived and only jitters.
_NEUTRAL = -0.15
#: Small enough for x to settle to five digits, and nine good periods from full speed.
_LEAST_GAIN = 1e-4
#: A steady hypergradient is divided by so many times its recent mean. y and v lag behind x, and
#: at more than half the pace a scalar overshoots before they can tell.
_STEADY = 2.0
#: The weight of a round in that mean.
_RECENT = 0.1
#: Within this share of that mean, a mapping repeats itself. Noise does so once in 20 rounds.
_ALIKE = 0.3


class Review(NamedTuple):
    """What is revised once a period."""

    #: Scale times gain, for each entry of x.
    unit: obo.Vector
    #: For each tensor of x, the largest scale that it has had, and its gain.
    scales: Tensor
    gains: Tensor
    #: x at the last review, and how far it had come since the one before.
    anchor: obo.Vector
    displacement: obo.Vector


class State(NamedTuple):
    clipper: Clipper
    #: Running means of the gradient mapping, over about ten rounds, and of its square.
    mean: obo.Vector
    mean_square: obo.Vector
    review: Review
    room: obo.Vector


@attrs.frozen
class Normalized(obo.OuterUpdate):
    """RMSprop on the gradient mapping, with steps in proportion to each tensor's own scale.

    An entry typically moves by ``lr`` times that scale in a round, and never by more than 5
    times as much if it is a scalar, or 20 times in a large tensor. A tensor that swings to and
    fro is slowed down.
    """

    state_format = 2
    lr_option = "pace"

    lr: obo.Setting = options.number(options.NON_NEGATIVE, 0.04)

    def init(self, vector: obo.Vector, layout: obo.Layout) -> obo.State:
        zeros, scales = torch.zeros_like(vector), _scales(vector, layout)
        scales = torch.where(scales > 0, scales, 1)
        review = Review(_spread(scales, layout), scales, torch.ones_like(scales), vector, zeros)
        room = vector.new_tensor(layout.sizes).pow(0.25).clamp_max(_MOST_ROOM)
        return State(Clipper.first(vector), zeros, zeros, review, _spread(room, layout))

    def update(
        self,
        x: obo.Vector,
        direction: obo.Vector,
        state: State,
        prox: obo.Prox,
        layout: obo.Layout,
    ) -> tuple[obo.Vector, obo.State]:
        gradient, weight, clipper = state.clipper.clip(direction, _CLIP)
        is_due = clipper.rounds % _PERIOD == 0
        review = obo.when(is_due, lambda last: _reviewed(last, x, layout), state.review)
        typical, size = self.lr * review.unit, gradient.abs()
        steady, recent = (_STEADY / state.room).clamp_min(1), state.mean.abs()
        usual = torch.maximum(state.mean_square.sqrt(), steady * recent)
        usual = torch.where(usual > 0, usual, size)
        step = prox.admissible(typical / divisor(usual))
        mapping, move = gradient, -step * gradient
        if not prox.is_identity:
            move = prox(x + move, step) - x
            mapping = -ratio(move, step)
            mapping = torch.where(mapping.abs() < _FLOOR * size, _FLOOR * gradient, mapping)
        longest = _LONGEST * state.room * typical
        # Cutting a move short may leave the constraint's set. A step of zero only projects.
        x = prox(x + move.clamp(-longest, longest), 0.0)
        mean = torch.lerp(state.mean, mapping, weight.clamp_min(_RECENT))
        # A mapping that repeats itself shows its size at once, and an old peak can be forgotten.
        repeats = (mapping - state.mean).abs() < _ALIKE * recent
        weight = torch.where(repeats, weight.clamp_min(2 * _RECENT), weight)
        mean_square = torch.lerp(state.mean_square, mapping.square(), weight)
        return x, State(clipper, mean, mean_square, review, state.room)


def _scales(x: obo.Vector, layout: obo.Layout) -> Tensor:
    """Each tensor's mean plus its spread, up to 1. Beyond 10, a tenth of its size."""
    scales = []
    for piece in layout.split(x):
        mean = piece.mean()
        spread = (piece - mean).square().mean().sqrt()
        small = (mean.abs() + spread.clamp_max(_WEIGHT_SCALE)).clamp_max(1)
        scales.append(torch.maximum(small, torch.hypot(mean, spread) / 10))
    return torch.stack(scales).nan_to_num(0.0)  # An empty tensor has no mean.


def _spread(values: Tensor, layout: obo.Layout) -> obo.Vector:
    return layout.join([v.expand(n) for v, n in zip(values, layout.sizes, strict=True)])


def _reviewed(last: Review, x: obo.Vector, layout: obo.Layout) -> Review:
    displacement = x - last.anchor
    pairs = zip(layout.split(displacement), layout.split(last.displacement), strict=True)
    cosines = torch.stack([ratio((a * b).sum(), a.norm() * b.norm()) for a, b in pairs])
    gains = (last.gains * torch.exp(cosines - _NEUTRAL)).clamp(_LEAST_GAIN, 1)
    scales = torch.maximum(last.scales, _scales(x, layout))
    return Review(_spread(scales * gains, layout), scales, gains, x, displacement)
