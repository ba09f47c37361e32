"""An inner solver without a step size."""

import attrs
import torch
from torch import Tensor

import obo_framework as obo
from obo_framework import options
from obo_plugins.linear import tracking
from obo_plugins.steps.rounding import rounding_of
from obo_plugins.stopping.tolerance import Tolerance

_RETREATS = Tolerance(0.0, max_steps=8)


@attrs.frozen
class AdaptiveNewton(obo.InnerSolver):
    """A Newton step, damped by as much as the stream is noisy.

    On exact losses it becomes Newton's method. On minibatches it becomes a gradient step sized by
    the curvature, with momentum: a scout takes those steps, which are long enough for a network
    to learn, and y follows the scout's running mean, which averages their noise away.
    It learns from consecutive rounds, so take one step in each.

    Args:
        caution: The most damping, as a multiple of the curvature. More gives shorter steps.
        momentum: The scout's momentum when the damping is at its most.
        smoothing: The share of the scout's lead that y leaves each round, likewise.
        max_steps: The cap on a step's CG iterations.
    """

    caution: float = options.number(options.POSITIVE, 1.0)
    momentum: float = options.number(options.MOMENTUM, 0.8)
    smoothing: float = options.number(options.MOMENTUM, 0.8)
    max_steps: obo.Setting = options.number(options.COUNT, 100)

    def init(self, vector: obo.Vector, layout: obo.Layout) -> obo.State:
        still = torch.zeros_like(vector)
        return still, still, tuple(tracking.first_memory(vector, self.caution))

    def step(
        self, objective: obo.Objective, y: obo.Vector, state: obo.State
    ) -> tuple[obo.Vector, obo.State]:
        lead, velocity, memory = state
        scout = y + lead
        hessian = objective.hessian(scout)
        downhill, value = -objective.gradient(scout, monitor=False), objective.value(scout)
        step, memory = tracking.correct(
            hessian,
            downhill,
            scout,
            tracking.Memory(*memory),
            most_caution=self.caution,
            max_steps=self.max_steps,
        )
        noisiness = (2 * memory.caution / self.caution - 1).clamp_min(0)
        # Rounding may raise the loss a little. Only a bold step that backfires is cut.
        rounding = rounding_of(value, objective.layout)
        ceiling = value + downhill @ step + rounding

        def backfired(carry: tuple[Tensor]) -> obo.Measure:
            reached = objective.value(scout + carry[0], trial=True)
            return obo.Measure((~(reached <= ceiling)).to(y.dtype))

        (step,) = obo.loop(lambda carry: (carry[0] / 4,), (step,), _RETREATS, backfired)
        velocity = step + noisiness * self.momentum * velocity
        lead, left = lead + velocity, noisiness * self.smoothing
        move = (1 - left) * lead
        return y + move, (left * lead + memory.foresight * move, velocity, tuple(memory))
