"""Implicit differentiation without a step size or a count."""

from typing import NamedTuple

import attrs
import torch
from torch import Tensor

import obo_framework as obo
from obo_framework import options
from obo_plugins.linear import tracking
from obo_plugins.linear.tracking import Attempt, Tracking
from obo_plugins.steps.moments import Clipper, ratio

#: The share of v that a noisy round forgets. It bounds v where g is flat, and its lag to 20 rounds.
_LEAK = 0.05
#: Along negative curvature v would grow without end, so there it loses this share.
_RETREAT = 0.5
#: The weight of a round in v's momentum, which keeps steps stable at 9 times the curvature seen.
_WEIGHT = 0.2
#: A residual is cut to so many times the usual norm. Few that are not outliers reach it.
_CLIP = 5.0
#: Added to each entry's relative mean square, so that an idle entry gets no endless step.
_FLOOR = 0.01
#: v lies in flat directions. So once in so many rounds, a product measures the stiff ones.
_PERIOD = 16
#: The curvature seen fades over about 100 rounds, as the moments do.
_FADING = 0.99
#: Under steady drift a residual of this share of b is left, since extrapolation removes it.
_SLACK = 0.01


class State(NamedTuple):
    v: obo.Vector
    #: What the next round adds to v before it takes any product.
    lead: obo.Vector
    momentum: obo.Vector
    clipper: Clipper
    #: The latest residual b - H v, and the running mean of its square.
    residual: obo.Vector
    mean_square: obo.Vector
    #: The largest curvature seen of late, in the metric that the mean square gives.
    curvature: Tensor
    tracking: Tracking


@attrs.frozen
class AdaptiveAID(obo.Estimator):
    """Keeps v near the solution of ``H v = ∇y f``, and gives ``∇x f - J v``.

    On minibatches v takes one leaking step a round. On exact losses it is solved for by warm CG.

    Args:
        caution: v's step size is one over this multiple of the curvature.
        max_steps: The cap on a round's CG iterations.
    """

    state_format = 2

    caution: float = options.number(options.POSITIVE, 2.0)
    max_steps: obo.Setting = options.number(options.COUNT, 100)

    def init(self, x: obo.Vector, y: obo.Vector, inner: obo.InnerLoop) -> obo.State:
        zeros, zero = torch.zeros_like(y), y.new_zeros(())
        return State(zeros, zeros, zeros, Clipper.first(y), zeros, zeros, zero, Tracking.first(y))

    def refine(self, site: obo.Site, state: State) -> obo.State:
        lower = site.losses.lower.linearize(site.x, site.y)
        _, rhs = site.losses.upper.gradient(site.x, site.y)
        stream, exact = state.tracking, state.tracking.is_exact()

        def solve(carry: tuple[Tensor, Tensor, Attempt]) -> tuple[Tensor, Tensor, Attempt]:
            residual = rhs - lower.hessian(v := carry[0])
            floor = _SLACK * stream.extrapolation * obo.norm(rhs)
            attempt = tracking.solve(
                lower.hessian, residual, v, stream, max_steps=self.max_steps, floor=floor
            )
            return v + attempt.solved * attempt.step, residual, attempt.judged(attempt.solved)

        def measure(carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            v, curvature = carry
            metric = _metric(state.mean_square)
            direction = torch.where(state.residual.any(), state.residual, rhs) / metric
            seen = _curvature(direction, lower.hessian(direction), metric)
            # With no curvature known, v has not moved yet. This is its first step.
            first = ratio(curvature == 0, self.caution * seen) * direction
            return v + first, torch.maximum(seen, curvature)

        v, unsolved, attempt = obo.when(
            exact, solve, (state.v + state.lead, rhs, stream.no_attempt())
        )
        noisy = ~attempt.solved
        is_due = noisy & (state.clipper.rounds % _PERIOD == 0)
        v, curvature = obo.when(
            is_due, measure, (v, torch.where(noisy, _FADING * state.curvature, state.curvature))
        )
        _, product = lower.products(v)  # One backward pass also gives the direction its J v.
        left = rhs - product
        stream = stream.observe(torch.where(exact, unsolved, left))

        residual, weight, clipper = state.clipper.clip(left, _CLIP)
        mean_square = torch.lerp(state.mean_square, residual * residual, weight)
        metric = _metric(mean_square)
        curvature = torch.maximum(curvature, _curvature(v, product, metric))
        direction = residual / metric
        # Nothing could tell whether the first round was an outlier, so v keeps nothing of it.
        is_first = state.clipper.rounds == 0
        lr = ratio(noisy & ~is_first, self.caution * curvature)
        momentum = torch.lerp(state.momentum, lr * direction, _WEIGHT)
        leak = torch.where(v.dot(product) < 0, _RETREAT, _LEAK).clamp_min(is_first)
        lead = torch.where(noisy, momentum - leak * v, stream.extrapolation * (v - state.v))
        stream = stream.expect(attempt, direction, left)
        return State(v, lead, momentum, clipper, residual, mean_square, curvature, stream)

    def direction(self, site: obo.Site, state: State) -> obo.Vector:
        implicit = site.losses.lower.linearize(site.x, site.y).mixed(state.v)
        return site.losses.upper.gradient(site.x, site.y)[0] - implicit


def _metric(mean_square: obo.Vector) -> obo.Vector:
    """Each entry's root mean square, over that of all."""
    return (ratio(mean_square, mean_square.mean()) + _FLOOR).sqrt()


def _curvature(direction: obo.Vector, product: obo.Vector, metric: obo.Vector) -> Tensor:
    """By how much H stretches a direction."""
    return ratio(product.dot(product / metric), direction.dot(direction * metric)).sqrt()
