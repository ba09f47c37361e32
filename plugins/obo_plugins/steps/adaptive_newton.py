"""An inner solver without a step size."""

import math

import attrs
import torch
from torch import Tensor

import obo_framework as obo
from obo_framework import options
from obo_plugins.linear import tracking
from obo_plugins.steps.rounding import rounding_of
from obo_plugins.stopping.tolerance import Tolerance

_RETREATS = Tolerance(0.0, max_steps=8)
_SPREAD_MEMORY = 0.99
#: Entries whose mean square gradient is below this share of the average are all treated alike.
_LEAST_SPREAD = 0.1


@attrs.frozen
class AdaptiveNewton(obo.InnerSolver):
    """A Newton step, damped by as much as the stream is noisy.

    On exact losses it becomes Newton's method. On minibatches it becomes a gradient step, sized by
    the curvature and scaled entry by entry, with Nesterov's momentum. A scout takes those steps,
    which are long enough for a network to learn, and y follows the scout's running mean, which
    averages their noise away. It learns from consecutive rounds, so take one step in each.

    Args:
        caution: The most damping, as a multiple of the curvature. More gives shorter steps.
        momentum: The scout's momentum when the damping is at its most.
        smoothing: The share of the scout's lead that y leaves each round, likewise.
        max_steps: The cap on a step's CG iterations.
    """

    caution: float = options.number(options.POSITIVE, 1.0)
    momentum: float = options.number(options.MOMENTUM, 0.85)
    smoothing: float = options.number(options.MOMENTUM, 0.85)
    max_steps: obo.Setting = options.number(options.COUNT, 100)

    def init(self, vector: obo.Vector, layout: obo.Layout) -> obo.State:
        still = torch.zeros_like(vector)
        return still, still, still, tuple(tracking.first_memory(vector, self.caution))

    def step(
        self, objective: obo.Objective, y: obo.Vector, state: obo.State
    ) -> tuple[obo.Vector, obo.State]:
        lead, velocity, spread, remembered = state
        scout, memory = y + lead, tracking.Memory(*remembered)
        hessian = objective.hessian(scout)
        downhill = -objective.gradient(scout, monitor=False)
        # A running root mean square, kept as a root because the square could underflow.
        spread = torch.hypot(math.sqrt(_SPREAD_MEMORY) * spread, downhill)
        units = 1 + self._noisiness(memory) * (_units(spread) - 1)
        step, memory = tracking.correct(
            lambda u: units * hessian(units * u),
            units * downhill,
            scout / units,
            memory,
            most_caution=self.caution,
            max_steps=self.max_steps,
        )
        step = _shortened(objective, scout, units * step, downhill)
        # A bold step is already complete, and momentum must not repeat it.
        noisiness = self._noisiness(memory)
        velocity = noisiness * (step + self.momentum * velocity)
        lead, left = lead + step + self.momentum * velocity, noisiness * self.smoothing
        move = (1 - left) * lead
        return y + move, (left * lead + memory.foresight * move, velocity, spread, tuple(memory))

    def _noisiness(self, memory: tracking.Memory) -> Tensor:
        """1 at the most damping, and 0 from half of it down."""
        return (2 * memory.caution / self.caution - 1).clamp_min(0)


def _units(spread: obo.Vector) -> obo.Vector:
    """Units for y in which a step is divided by the typical size of each entry's gradient."""
    typical = obo.norm(spread).clamp_min(torch.finfo(spread.dtype).tiny)
    return (len(spread) * (spread / typical).square() + _LEAST_SPREAD).rsqrt().sqrt()


def _shortened(
    objective: obo.Objective, start: obo.Vector, step: obo.Vector, downhill: obo.Vector
) -> obo.Vector:
    """Cut a step only if it backfires: if the loss rises by more than it was to fall."""
    value = objective.value(start)
    ceiling = value + downhill @ step + rounding_of(value, objective.layout)

    def backfired(carry: tuple[obo.Vector]) -> obo.Measure:
        reached = objective.value(start + carry[0], trial=True)
        return obo.Measure((~(reached <= ceiling)).to(start.dtype))

    return obo.loop(lambda carry: (carry[0] / 4,), (step,), _RETREATS, backfired)[0]
