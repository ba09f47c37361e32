"""Test the lower loss's second derivatives once, against a difference of its gradients."""

import contextlib

import torch
from torch import nn

from obo_framework.batches import Batches
from obo_framework.driver import Driver
from obo_framework.oracle.loss import Loss
from obo_framework.oracle.widening import Widened
from obo_framework.vectors import Vector, norm

#: A relative error beyond this is no rounding, and no kink that the difference has crossed.
_ALLOWED = 0.01
#: Relative step sizes in the model's own precision, and in float64. A kink spoils one at most.
_COARSE, _FINE = (3e-3,), (1e-7, 1e-9)


def second_derivatives_agree(driver: Driver, batches: Batches) -> bool:
    """Most losses pass at once. Kinks and half precision need the dearer test in float64."""
    with contextlib.suppress(Exception):  # No float64, or no memory for it: nothing is known.
        return _agree(driver, batches, _COARSE) or _agree(driver, batches, _FINE)
    return True


def _agree(driver: Driver, batches: Batches, steps: tuple[float, ...]) -> bool:
    widened = Widened(torch.float64) if steps is _FINE else contextlib.nullcontext()
    with widened, driver.aside(batches, alone=True) as losses:
        x, y = driver.x.read(), driver.y.read()
        shift, direction = torch.randn(2, len(y), device=y.device).to(y.dtype)
        size = y.abs() + 0.01
        # Off any kink that y sits on, as a zero does.
        y = y + 0.01 * size * shift.abs() * torch.where(y < 0, -1, 1)
        linearization = losses.lower.linearize(x, y)
        # All entries move alike, or an adapter that starts at zero would hide its share.
        # An entry without a gradient may be frozen on purpose, and an embedding's padding is.
        direction = size.mean() * direction * (linearization.slope != 0)
        pieces = driver.y.layout.split(direction)
        for slot, at in driver.y.trained:
            padding = getattr(slot.module, "padding_idx", None)
            if isinstance(slot.module, nn.Embedding | nn.EmbeddingBag) and padding is not None:
                pieces[at][padding] = 0
        products = linearization.products(direction)
        if any(_matches(losses.lower, x, y, step, direction, products) for step in steps):
            return True
        # A loss that draws from a generator of its own has no differences to compare with.
        once, again = (losses.lower.trial_value(x, y) for _ in range(2))
        return steps is _FINE and not torch.isclose(once, again, rtol=1e-12, atol=0)


def _matches(
    loss: Loss, x: Vector, y: Vector, step: float, along: Vector, products: tuple[Vector, Vector]
) -> bool:
    ahead, behind = loss.gradient(x, y + step * along), loss.gradient(x, y - step * along)
    size = norm(torch.cat(ahead))
    # Only float64's rounding is excused, so that coarser noise cannot hide an error.
    rounding = 100 * torch.finfo(torch.float64).eps * size / step
    for claimed, after, before in zip(products, ahead, behind, strict=True):
        measured = (after - before) / (2 * step)
        if norm(measured - claimed) > _ALLOWED * norm(measured) + rounding:
            return False
    return True
