"""An inner solver without a step size."""

from typing import NamedTuple

import attrs
import torch
from torch import Tensor

import obo_framework as obo
from obo_framework import options
from obo_plugins.linear import tracking
from obo_plugins.linear.tracking import Attempt, Tracking
from obo_plugins.steps.bounded_adam import FIRST_LR, BoundedAdam
from obo_plugins.steps.rounding import rounding_of

#: The trust radius is so many times the last move, so it spans six decades in 13 good rounds.
_GROWTH = 3.0
#: A Newton step must lower the loss by this share of what its quadratic model promises.
_SUFFICIENT_DECREASE = 0.5
#: If y times the first number leaves less than the second share of the loss, then the minimiser is
#: at infinity, as on separable classes. Newton's method would race there.
_FAR, _VANISHED = 16, 0.01


class State(NamedTuple):
    adam: BoundedAdam
    #: How far ahead of y the next gradient is taken.
    lead: obo.Vector
    #: The trust radius, which bounds each entry of a Newton step.
    radius: Tensor
    tracking: Tracking


class _Move(NamedTuple):
    step: obo.Vector
    lead: obo.Vector
    radius: Tensor
    attempt: Attempt


@attrs.frozen
class AdaptiveNewton(obo.InnerSolver):
    """Adam with averaged iterates on minibatches, and a trust-region Newton step on exact losses.

    It learns from consecutive rounds, so take one step in each.

    Args:
        caution: Divides Adam's step size.
        momentum: Adam's first decay rate.
        smoothing: The decay rate of the running mean of Adam's iterates, which is y.
        max_steps: The cap on a Newton step's CG iterations.
    """

    state_format = 2

    caution: float = options.number(options.POSITIVE, 1.0)
    momentum: float = options.number(options.MOMENTUM, 0.85)
    smoothing: float = options.number(options.MOMENTUM, 0.85)
    max_steps: obo.Setting = options.number(options.COUNT, 100)

    def init(self, vector: obo.Vector, layout: obo.Layout) -> obo.State:
        lead, radius = torch.zeros_like(vector), vector.new_zeros(())
        return State(BoundedAdam.first(vector), lead, radius, Tracking.first(vector))

    def step(
        self, objective: obo.Objective, y: obo.Vector, state: State
    ) -> tuple[obo.Vector, obo.State]:
        point = y + state.lead
        gradient, loss = objective.gradient(point, monitor=False), objective.value(point)
        stream = state.tracking.observe(gradient)
        step, rms, adam = state.adam.advance(gradient, loss, self.momentum, self.caution)
        # Averaging is a lag, which pays only where most of the gradient is noise.
        ahead = state.lead + step
        lead = self.smoothing * (2 * stream.noise - 1).clamp(0, 1) * ahead

        def try_newton(otherwise: _Move) -> _Move:
            hessian = objective.hessian(point)
            attempt = tracking.solve(hessian, gradient, y, stream, max_steps=self.max_steps)
            whole = state.lead - attempt.step
            share = (state.radius.clamp_min(FIRST_LR) / obo.magnitude(whole)).clamp_max(1)
            step = share * whole
            promised = gradient.dot(attempt.step) * (share - share**2 / 2)
            attempt = attempt.judged(_pays(objective, y + step, loss, promised))
            lead = (share == 1) * stream.extrapolation * step
            return _Move(
                torch.where(attempt.solved, step, otherwise.step),
                torch.where(attempt.solved, lead, otherwise.lead),
                attempt.solved * _GROWTH * obo.magnitude(step),
                attempt,
            )

        move = _Move(ahead - lead, lead, torch.zeros_like(loss), stream.no_attempt())
        move = obo.when(stream.is_exact(), try_newton, move)
        y = y + move.step
        objective.hessian(y)  # The estimator wants it next, and it has the gradient in it.
        left = objective.gradient(y, monitor=False)
        return y, State(adam, move.lead, move.radius, stream.expect(move.attempt, left / rms, left))


def _pays(objective: obo.Objective, target: obo.Vector, loss: Tensor, promised: Tensor) -> Tensor:
    reached = objective.value(target, trial=True)
    enough = _SUFFICIENT_DECREASE * promised - rounding_of(loss, objective.layout)
    saturates = objective.value(_FAR * target, trial=True).abs() < _VANISHED * reached.abs()
    return (loss - reached >= enough) & ~saturates
