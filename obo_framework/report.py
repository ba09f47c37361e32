"""What a round tells its caller."""

import math
from typing import Any

import attrs

from obo_framework.driver import Played
from obo_framework.engine import MISSED
from obo_framework.status import Status
from obo_framework.vectors import Layout, Vector


@attrs.define(eq=False)
class Report:
    """The result of one round.

    Attributes:
        upper_loss: f on this round's batch, where the round last evaluated it.
        lower_loss: g, likewise.
        inner_steps: The steps taken on y, over all passes.
        passes: How many times x was stepped.
        gradients: The gradient evaluations, each of one loss on one batch.
        hvps: The products with second derivatives (H v, J v or both), each on one batch.
        inner_residual: The norm of the lower gradient at the new y, if the round computed it.
        linear_residual: The norm of H v - b after the last solve, if the round computed it.
        status: A set of `Status` flags. It is empty on success.
        upper_aux: The second value that f returned, detached, or None.
        lower_aux: The second value that g returned, likewise.
    """

    upper_loss: float
    lower_loss: float
    inner_steps: int
    passes: int
    gradients: int
    hvps: int
    inner_residual: float | None
    linear_residual: float | None
    status: frozenset[Status]
    upper_aux: Any = attrs.field(repr=False)
    lower_aux: Any = attrs.field(repr=False)
    _direction: Vector = attrs.field(repr=False)
    _layout: Layout = attrs.field(repr=False)

    @property
    def hypergradient(self) -> Any:
        """The direction given to the outer step, shaped like x; for a module, a dict by name."""
        return self._layout.to_tree(self._layout.tensors(self._direction.clone()))


def report_of(played: Played, layout: Layout, extra: frozenset[Status] = frozenset()) -> Report:
    outcome, readings, (last, _, _, _), _, flags = played
    counts, kept, status = outcome.ledger.counts, outcome.ledger.kept, flags | extra
    if MISSED in counts:
        status |= {Status.MISSED_TOLERANCE}
    return Report(
        readings[last["upper_loss"]] if "upper_loss" in last else math.nan,
        readings[last["lower_loss"]] if "lower_loss" in last else math.nan,
        counts.get("inner_steps", 0),
        counts["passes"],
        counts.get("gradients", 0),
        counts.get("hvps", 0),
        readings[last["inner_residual"]] if "inner_residual" in last else None,
        readings[last["linear_residual"]] if "linear_residual" in last else None,
        status,
        kept.get("upper_aux"),
        kept.get("lower_aux"),
        outcome.direction,
        layout,
    )


def missed_loops(counts: dict[str, int]) -> list[str]:
    """The names of the loops that ended at their cap."""
    return [name.partition(":")[2] for name in counts if name.startswith(f"{MISSED}:")]
