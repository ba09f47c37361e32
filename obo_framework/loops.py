"""The one loop that the kernel and all parts use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from obo_framework.contracts import Joint, Progress, StoppingRule
from obo_framework.engine import agreed, current


class Measure(NamedTuple):
    """How far a loop has got. See `Progress` for the fields that it shares."""

    residual: Tensor
    scale: Tensor | None = None
    #: True if further steps are of no use, whatever the rule says.
    stuck: Tensor | None = None
    joint: Joint | None = None


def loop[C: tuple[Any, ...]](
    step: Callable[[C], C],
    carry: C,
    stop: StoppingRule,
    measure: Callable[[C], Measure],
    *,
    name: str = "",
    taken: int = 0,
    peel: bool = False,
    roll: bool = True,
) -> C:
    """Apply ``step`` until the rule holds, its cap is reached or the residual is not finite.

    Args:
        step: Returns a carry with the same structure, shapes and dtypes.
        carry: A tuple of pytrees, with the vector that is being iterated first.
        stop: When to end.
        measure: Called before each step, if the rule is adaptive.
        name: If given, reaching the cap is reported as a missed tolerance of this loop.
        taken: How many steps came before this call, and count towards the cap.
        peel: Whether the first step is cheaper than the rest, and so compiled apart.
        roll: False if steps leave something behind besides the carry.
    """
    engine = current()
    remaining = stop.max_steps - taken if taken else stop.max_steps
    if not stop.adaptive:
        return engine.repeat(remaining, step, carry, peel=peel, roll=roll)

    def test(state: tuple[C, Any]) -> tuple[Tensor, Any]:
        carry, (steps, first, previous_residual, previous_point) = state
        seen = measure(carry)
        residual = seen.residual.to(first.dtype)
        first = torch.where(steps == taken, residual, first)
        scale = first if seen.scale is None else seen.scale
        progress = Progress(
            residual, scale, steps, carry[0], previous_residual, previous_point, seen.joint
        )
        done = stop.done(progress) | ~(residual < torch.inf)
        if seen.stuck is not None:
            done = done | seen.stuck
        return done, (steps + 1, first, residual, carry[0])

    point = carry[0]
    infinity = point.new_full((), torch.inf)
    steps = point.new_full((), taken, dtype=torch.int64)
    start = carry, (steps, infinity, infinity, torch.full_like(point, torch.inf))
    return engine.until(
        remaining,
        test,
        lambda state, memory: (step(state[0]), memory),
        start,
        name=name,
        roll=roll,
    )[0]


def when[C: tuple[Any, ...]](condition: Tensor, action: Callable[[C], C], carry: C) -> C:
    """``action(carry)`` if the scalar condition is true, and otherwise the carry as it is.

    Unlike ``torch.where``, it skips the work. The action keeps the carry's structure and shapes.
    """
    return current().when(agreed(condition), action, carry)
