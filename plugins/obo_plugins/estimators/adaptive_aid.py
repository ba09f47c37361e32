"""Implicit differentiation without a step size or a count."""

import attrs
import torch

import obo_framework as obo
from obo_framework import options
from obo_plugins.linear import tracking

#: On noise, H is given this share of the damping for good, which keeps v bounded where g is flat.
_LEAK = 0.01


@attrs.frozen
class AdaptiveAID(obo.Estimator):
    """Corrects v every round, by as much as the stream can be believed, and gives ``∇x f - J v``.

    On minibatches v averages over many rounds. On exact losses it is solved for by warm CG.

    Args:
        caution: The most damping, as a multiple of the curvature. More averages over more rounds.
        max_steps: The cap on a round's CG iterations.
    """

    caution: float = options.number(options.POSITIVE, 2.0)
    max_steps: obo.Setting = options.number(options.COUNT, 100)

    def init(self, x: obo.Vector, y: obo.Vector, inner: obo.InnerLoop) -> obo.State:
        still = torch.zeros_like(y)
        return still, still, tuple(tracking.first_memory(y, self.caution))

    def refine(self, site: obo.Site, state: obo.State) -> obo.State:
        before, lead, remembered = state
        v, memory = before + lead, tracking.Memory(*remembered)
        hessian = site.losses.lower.linearize(site.x, site.y).hessian
        _, rhs = site.losses.upper.gradient(site.x, site.y)
        pull = hessian(v) + _LEAK * memory.caution * memory.curvature * v
        # Along negative curvature v would grow without end, so there it is drawn in.
        kept = torch.where(v @ pull < 0, 0.5, 1.0)
        step, memory = tracking.correct(
            hessian,
            rhs - kept * pull,
            v,
            memory,
            most_caution=self.caution,
            max_steps=self.max_steps,
        )
        v = kept * v + step
        return v, memory.foresight * (v - before), tuple(memory)

    def direction(self, site: obo.Site, state: obo.State) -> obo.Vector:
        implicit = site.losses.lower.linearize(site.x, site.y).mixed(state[0])
        return site.losses.upper.gradient(site.x, site.y)[0] - implicit
