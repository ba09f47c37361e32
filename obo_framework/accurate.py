"""One accurate hypergradient, for the regret meter and for people who keep their own loop."""

import contextlib
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from obo_framework import diagnosis, registry
from obo_framework.batches import Batches
from obo_framework.composition import algorithm
from obo_framework.driver import Driver, Played
from obo_framework.oracle.widening import Widened
from obo_framework.problem import Problem
from obo_framework.report import Report, missed_loops, report_of
from obo_framework.status import Status
from obo_framework.variables import Variables, why_read_only


@attrs.define(eq=False)
class Solution(Report):
    """A `Report` that also has ``y``, the minimiser found, shaped as the hypergradient is."""

    y: Any = attrs.field(repr=False)


def accurate_driver(
    problem: Problem, x: Any, y: Any, settings: Mapping[str, Any], **keywords: Any
) -> Driver:
    """A driver whose rounds solve both subproblems to the precision of their dtype."""
    exact = algorithm(registry.DEFAULTS["accurate"], outer_lr=0, **settings)
    return Driver(problem, exact, x, y, repeat_masks=True, **keywords)


def is_narrow(x: Variables, y: Variables) -> bool:
    """Whether the losses would run in half precision, in which no solve can be accurate."""
    return x.is_narrow or y.is_narrow or torch.is_autocast_enabled(x.layout.device.type)


def solve(driver: Driver, batches: Mapping[int, Batches], completed: int, seed: int) -> Played:
    with Widened(torch.float32) if is_narrow(driver.x, driver.y) else contextlib.nullcontext():
        return driver.play(batches, driver.initial_state(), completed, seed)


def values_of(variables: Any) -> Any:
    """x or y for a function that only reads it, and so can take what an optimizer cannot."""

    def own(tensor: Tensor) -> Tensor:
        usable = tensor.layout is not torch.strided or not why_read_only(tensor)
        return tensor if usable else copies.setdefault(id(tensor), tensor.detach().clone())

    copies: dict[int, Tensor] = {}
    with torch.inference_mode(False):
        return pytree.tree_map_only(Tensor, own, variables)


def hypergradient(
    problem: Problem,
    x: Any,
    y: Any,
    *,
    lower: Any,
    upper: Any,
    max_steps: int | None = None,
    linear_steps: int | None = None,
    damping: float | None = None,
    process_group: Any = None,
    rank_weight: float = 1.0,
) -> Solution:
    """Solve for y* starting from y, and report the hypergradient there. Changes neither x nor y.

    Args:
        problem: The two losses.
        x: Where to take the hypergradient.
        y: Where to start looking for y*.
        lower: The lower loss's batch.
        upper: The upper loss's batch.
        max_steps: The cap on Newton steps.
        linear_steps: The cap on the iterations of each linear solve.
        damping: Added to the diagonal of H in the hypergradient's linear system.
        process_group: As for `Optimizer`.
        rank_weight: As for `Optimizer`.
    """
    settings = {"max_steps": max_steps, "linear_steps": linear_steps, "damping": damping}
    driver = accurate_driver(
        problem,
        values_of(x),
        values_of(y),
        settings,
        process_group=process_group,
        rank_weight=rank_weight,
    )
    batches = Batches.of(lower, upper)
    played = solve(driver, {0: batches}, 0, 0 if driver.team else torch.initial_seed())
    if played.fault:
        raise diagnosis.nonfinite_error(driver.algorithm, played.fault, batches)
    layout, report = driver.y.layout, report_of(played, driver.x.layout)
    messages = [
        *diagnosis.of_the_losses(driver, played, batches),
        *map(diagnosis.inaccurate_message, missed_loops(played.outcome.ledger.counts)),
        *(text for flag, text in diagnosis.OF_FLAGS.items() if flag in report.status),
    ]
    messages += [diagnosis.BAD_CURVATURE] if Status.BAD_CURVATURE in report.status else []
    diagnosis.warn_once(messages, set())
    fields = [getattr(report, field.name) for field in attrs.fields(Report)]
    return Solution(*fields, layout.to_tree(layout.tensors(played.outcome.y)))  # type: ignore[call-arg]
