"""Follow the solution of H u = b from round to round, as far as each round can be believed.

A round's system may be exact, or one noisy minibatch. Solving the first roughly leaves a lag, and
solving the second accurately fits noise. The next round tells which it was: it disowns half or
more of a step that fitted noise, and none of a step that followed the truth. So each correction
is damped, and the damping rises and falls with the share of the last one that was disowned.

If instead the next round asks for the same step again, the solution is drifting steadily. Later
rounds then start ahead by a share of the last move, and have much less to correct.
"""

from collections.abc import Callable
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

import obo_framework as obo
from obo_plugins.linear.conjugate_gradient import ConjugateGradient

type Operator = Callable[[obo.Vector], obo.Vector]

#: The share of a step that may be disowned before the damping rises.
_BEARABLE = 0.2
_LEAST_CAUTION = 1e-6
#: Beyond the most caution, doubt builds up by this factor in a round, to so many times as much.
#: A few lucky minibatches in a row then do not pass for an exact stream.
_SAVING, _RESERVE = 1.3, 100
#: Below this caution the stream is taken to be exact, and its drift is extrapolated.
_EXACT = 1e-3
_MOST_FORESIGHT = 0.9
#: However exact the system, one round cuts its residual only to this share...
_REDUCTION = 0.03
#: ...or to what an error of this share of the solution leaves along the stiffest direction.
_NEGLIGIBLE = 1e-5


class Memory(NamedTuple):
    #: A running mean of ‖H r‖ / ‖r‖ over the residuals r. Zero before the first.
    curvature: Tensor
    #: The last step's damping, as a multiple of the curvature.
    caution: Tensor
    #: The caution that the evidence calls for, which may exceed the most that is applied.
    doubt: Tensor
    #: A running mean of the share of each step that the next round disowned.
    disowned: Tensor
    #: The last step, scaled to a product of 1 with its residual, and the product expected now.
    probe: Tensor
    expected: Tensor
    #: The share of the last move by which the next round starts ahead.
    foresight: Tensor


def first_memory(like: obo.Vector, caution: float) -> Memory:
    zero, doubt = like.new_zeros(()), like.new_full((), caution)
    # Doubt comes first: bold early steps would throw a network far from where it learns well.
    return Memory(zero, doubt, doubt, zero + 1, torch.zeros_like(like), zero, zero)


@attrs.frozen
class _Below(obo.StoppingRule):
    bound: Tensor
    max_steps: obo.Setting

    def done(self, progress: obo.Progress) -> Tensor:
        return progress.residual <= self.bound


def correct(
    hessian: Operator,
    residual: obo.Vector,
    solution: obo.Vector,
    memory: Memory,
    *,
    most_caution: float,
    max_steps: obo.Setting,
) -> tuple[obo.Vector, Memory]:
    """The correction to a solution whose residual b - H u is given, and the new memory."""
    tiny = torch.finfo(residual.dtype).tiny
    disowned = (memory.expected - memory.probe @ residual).clamp(-1, 2)
    foresight = (memory.foresight - 0.2 * disowned).clamp(0, _MOST_FORESIGHT)
    disowned = torch.lerp(memory.disowned, disowned, 0.3)
    change = torch.exp((7 * (disowned - _BEARABLE)).clamp(-1.4, 1.4))
    ceiling = (_SAVING * memory.doubt).clamp(most_caution, _RESERVE * most_caution)
    doubt = torch.minimum(memory.doubt * change, ceiling).clamp_min(_LEAST_CAUTION)
    caution = doubt.clamp_max(most_caution)

    # One product measures the curvature and gives a first step. On noise, that is all.
    size = obo.norm(residual)
    unit = residual / size.clamp_min(tiny)
    bent = hessian(unit)
    seen = obo.norm(bent)
    curvature = torch.where(memory.curvature > 0, torch.lerp(memory.curvature, seen, 0.1), seen)
    curvature = torch.where(size > 0, curvature, memory.curvature)
    damping = caution * torch.maximum(curvature, seen / 2)
    along = unit @ bent
    stiffness = along.abs() + damping
    length = torch.where(stiffness > tiny, size / stiffness, 0)

    rest = obo.LinearSystem(
        lambda u: hessian(u) + damping * u, residual - length * (bent + damping * unit), name=None
    )
    # Foresight acts as momentum, which removes a lag so many times sooner.
    floor = _NEGLIGIBLE * curvature * obo.norm(solution) / (1 - foresight)
    solver = ConjugateGradient()
    iterate = obo.loop(
        lambda iterate: solver.step(rest, iterate),
        solver.start(rest, rest.zero),
        _Below(torch.maximum((2 * caution).clamp_min(_REDUCTION) * size, floor), max_steps),
        lambda iterate: obo.Measure(iterate.residual, stuck=iterate.bad_curvature),  # type: ignore[arg-type]
    )
    assert iterate.bad_curvature is not None
    step = length * unit + iterate.solution

    concave = (along < 0) | iterate.bad_curvature
    doubt = torch.where(concave, 16 * doubt, doubt)
    foresight = torch.where(doubt < _EXACT, foresight, 0)
    gain = residual @ step
    probe = torch.where(gain > tiny, step / gain, 0)
    # Damping leaves a residual of damping * step, which an unchanged system would show again.
    expected = damping * (probe @ step)
    return step, Memory(curvature, caution, doubt, disowned, probe, expected, foresight)
