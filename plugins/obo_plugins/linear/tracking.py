"""Tell exact losses from noisy ones, and solve the exact ones by CG.

Solving exact losses roughly leaves a lag, and solving a minibatch accurately fits its noise. The
next round tells the two apart. Along a probe direction, its residual loses what was noise, keeps
what was signal, and gains what is steady drift.
"""

from collections.abc import Callable
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

import obo_framework as obo
from obo_plugins.linear.conjugate_gradient import ConjugateGradient
from obo_plugins.steps.moments import ratio

#: Solves begin below the first noise share, and end above the second. Solving pure noise gives 0.5.
_BEGIN, _END = 0.15, 0.3
#: The noise share averages about five rounds, so one lucky minibatch does not pass for exact.
_WEIGHT = 0.2
#: Beyond this, extrapolation would overshoot for long after the drift has turned.
_MOST_EXTRAPOLATION = 0.9
#: Extrapolation fades unless drift renews it, and sooner once there is nothing left to correct.
_FADING, _IDLE_FADING = 0.99, 0.9
#: CG cuts the residual to this share. The warm start carries the rest on to the next round.
_TOLERANCE = 0.03
#: A step below this share of the solution is harmless, and its fate is mostly rounding.
_NEGLIGIBLE = 1e-4
#: The rounds to wait for each product of a failed solve, which so cost half a product a round.
_PATIENCE = 2


class Tracking(NamedTuple):
    """What is known of a stream of systems H u = b."""

    #: The running mean of the share of the residual that the next round did not confirm.
    noise: Tensor
    #: The share of the last move by which the next round starts ahead.
    extrapolation: Tensor
    #: Whether the latest round was solved, and how many must pass before the next try.
    solved: Tensor
    wait: Tensor
    #: A direction, the product with it that an unchanged residual has, and that product's scale.
    probe: obo.Vector
    expected: Tensor
    scale: Tensor

    @staticmethod
    def first(like: obo.Vector) -> Tracking:
        zero = like.new_zeros(())
        return Tracking(
            zero + 0.5, zero, zero > 0, zero, torch.zeros_like(like), zero + 1, zero + 2
        )

    def is_exact(self) -> Tensor:
        return (self.noise < torch.where(self.solved, _END, _BEGIN)) & (self.wait < 1)

    def observe(self, residual: obo.Vector) -> Tracking:
        """Take in a new round's residual, before any correction."""
        lost = ratio(self.expected - self.probe.dot(residual), self.scale).clamp(-1, 2)
        kept = self.extrapolation
        kept = torch.where(self.scale.bool(), _FADING * kept, _IDLE_FADING * kept)
        extrapolation = kept.sub(lost, alpha=_WEIGHT)
        return self._replace(
            noise=torch.lerp(self.noise, lost, _WEIGHT),
            extrapolation=extrapolation.clamp(0, _MOST_EXTRAPOLATION),
        )

    def expect(self, attempt: Attempt, direction: obo.Vector, residual: obo.Vector) -> Tracking:
        """End a round that leaves this residual. Unless it was solved, probe along a direction."""
        probe = torch.where(attempt.solved, attempt.step, direction)
        expected = probe.dot(residual)
        scale = torch.where(attempt.solved, attempt.scale, expected)
        extrapolation = attempt.solved * self.extrapolation
        return Tracking(
            self.noise, extrapolation, attempt.solved, attempt.wait, probe, expected, scale
        )

    def no_attempt(self) -> Attempt:
        return Attempt(torch.zeros_like(self.solved), self.probe, self.scale, self.wait - 1)


class Attempt(NamedTuple):
    """A round's solve of ``H step = residual``."""

    solved: Tensor
    step: obo.Vector
    #: The product of the step with the residual, or zero if the step is negligible.
    scale: Tensor
    wait: Tensor

    def judged(self, is_good: Tensor) -> Attempt:
        """With the caller's verdict. Only a solve that has failed is waited out."""
        solved = self.solved & is_good
        return self._replace(solved=solved, wait=~solved * self.wait)


@attrs.frozen
class _Below(obo.StoppingRule):
    bound: Tensor
    max_steps: obo.Setting

    def done(self, progress: obo.Progress) -> Tensor:
        return progress.residual <= self.bound


type _Carry = tuple[obo.Vector, obo.Iterate, Tensor]


def solve(
    hessian: Callable[[obo.Vector], obo.Vector],
    residual: obo.Vector,
    point: obo.Vector,
    tracking: Tracking,
    *,
    max_steps: obo.Setting,
    floor: Tensor | float = 0.0,
) -> Attempt:
    """Correct a point by CG, down to the noise or the floor. It fails unless H is convex."""
    system, solver = obo.LinearSystem(hessian, residual, name=None), ConjugateGradient()
    # Extrapolation has already removed part of the residual.
    share = torch.maximum(_TOLERANCE / (1 - tracking.extrapolation), tracking.noise.relu().sqrt())

    def step(carry: _Carry) -> _Carry:
        iterate = solver.step(system, carry[1])
        return iterate.solution, iterate, carry[2] + 1

    def measure(carry: _Carry) -> obo.Measure:
        assert carry[1].residual is not None
        return obo.Measure(carry[1].residual, stuck=carry[1].bad_curvature)

    start = solver.start(system, system.zero)
    stop = _Below((share * obo.norm(residual)).clamp_min(floor), max_steps)
    found, last, products = obo.loop(step, (start.solution, start, share * 0), stop, measure)
    assert last.bad_curvature is not None
    matters = obo.norm(found) > _NEGLIGIBLE * obo.norm(point)
    return Attempt(~last.bad_curvature, found, matters * found.dot(residual), _PATIENCE * products)
