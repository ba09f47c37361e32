"""Notice a run that has failed without a NaN: its lower loss has blown up, or is flat.

The readings of each round only raise a suspicion, since drift and a moving x also change them.
A few extra evaluations then settle it.
"""

import math
from typing import NamedTuple

import torch

from obo_framework.batches import Batches
from obo_framework.driver import Driver, Played
from obo_framework.oracle.inspection import Inspection
from obo_framework.status import Status
from obo_framework.vectors import Vector, norm

#: Losses are judged as means over blocks of so many rounds.
_BLOCK = 10
#: A loss has blown up if it exceeds another by this many times the size of that one...
_EXCESS = 4.0
#: ...and stays up if it keeps this share of its height from one block to the next.
_STAYS = 0.8
#: A derivative below this share of its loss is no derivative.
_FLAT = 1e-12


class Health(NamedTuple):
    """What is remembered of the losses. The sums are over the present block."""

    #: The highest level of the lower loss that is known to be harmless.
    harmless: float | None = None
    #: The last block's mean, if that was far above.
    suspect: float | None = None
    lower_sum: float = 0.0
    #: The lower loss at the y that the run started from, and at y = 0, in a suspect block.
    start_sum: float = 0.0
    origin_sum: float = 0.0
    #: Whether no round of the block has given x a gradient.
    idle: bool = True
    blown_up: bool = False
    flat: bool = False

    def flags(self) -> set[Status]:
        raised = {Status.BLOWN_UP: self.blown_up, Status.FLAT: self.flat}
        return {flag for flag, holds in raised.items() if holds}


class Watch:
    """Follows the health of one optimizer's rounds."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._start = driver.y.read()

    def follow(self, before: Health, played: Played, batches: Batches, completed: int) -> Health:
        """The health after a round that has not been committed yet."""
        readings, last = played.readings, played.places.last
        if "lower_loss" not in last:
            return before
        harmless, suspect, lower_sum, start_sum, origin_sum, idle, blown_up, flat = before
        if harmless is None:
            harmless = readings[played.outcome.ledger.names.index("lower_loss")]
        lower_sum += readings[last["lower_loss"]]
        upper = readings[last["upper_loss"]] if "upper_loss" in last else 0.0
        if readings[last["hypergradient"]] > _FLAT * abs(upper):
            idle = flat = False
        if suspect is not None and not blown_up:
            at_start, at_origin = self._other_losses(batches)
            start_sum, origin_sum = start_sum + at_start, origin_sum + at_origin
        if (completed + 1) % _BLOCK:
            return Health(harmless, suspect, lower_sum, start_sum, origin_sum, idle, blown_up, flat)
        mean = lower_sum / _BLOCK
        if suspect is not None:
            stays = mean - harmless >= _STAYS * (suspect - harmless)
            if not blown_up:
                best = min(start_sum, origin_sum) / _BLOCK
                blown_up = stays and _exceeds(mean, best)
                harmless = harmless if _exceeds(mean, best) else max(harmless, mean)
        is_high = _exceeds(mean, harmless)
        flat = idle and (flat or self._is_flat(batches))
        return Health(harmless, mean if is_high else None, blown_up=blown_up and is_high, flat=flat)

    def _other_losses(self, batches: Batches) -> list[float]:
        with self._driver.aside(batches) as losses:
            x = self._driver.x.read()
            values = [losses.lower.trial_value(x, y) for y in (self._start, 0 * self._start)]
        return [value if math.isfinite(value) else math.inf for value in map(float, values)]

    def _is_flat(self, batches: Batches) -> bool:
        """Whether f wants another y, and g gives x no means to bring that about."""
        driver = self._driver
        inspection = Inspection(driver.x, driver.y)
        with driver.aside(batches, inspection) as losses:
            x, y = driver.x.read(), driver.y.read()
            wanted = losses.upper.slope(x, y)
            if not wanted.any():
                return False
            # By differences, since some algorithms are for losses with no second derivative.
            shift = _unit(wanted) + _unit(torch.randn(len(y), device="cpu").to(y)) / 2
            here = losses.lower.gradient(x, y)
            size = max(1.0, abs(float(losses.lower.value(x, y))))
            there = losses.lower.gradient(x, y + 0.01 * norm(y).clamp_min(1) * shift)
            in_x, in_y = (norm(a - b) <= _FLAT * size for a, b in zip(here, there, strict=True))
            return bool(in_y or (in_x and ("lower", "x") in inspection.reached))


def _exceeds(value: float, other: float) -> bool:
    return value - other > _EXCESS * abs(other)


def _unit(vector: Vector) -> Vector:
    return vector / norm(vector)
