"""Test the losses' derivatives against finite differences."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

from obo_framework.accurate import accurate_driver, values_of
from obo_framework.batches import Batches
from obo_framework.driver import Driver
from obo_framework.engine import Engine
from obo_framework.errors import ProblemError
from obo_framework.oracle.inspection import Inspection
from obo_framework.oracle.loss import Loss
from obo_framework.oracle.widening import Widened
from obo_framework.problem import Problem
from obo_framework.vectors import Vector, norm

_POINTS = 3
#: Relative step sizes, as powers of the dtype's precision, the most promising first.
_STEPS = (0.4, 0.5, 0.3, 0.6, 0.2)
_CAUSES = (
    "Look for .item(), .detach() or no_grad on the way to the loss, and for a custom "
    "autograd.Function that is once_differentiable or that stores its slope in forward."
)
#: Options of stock layers that change a gradient on purpose.
_STOP_GRADIENTS = ("padding_idx", "max_norm", "scale_grad_by_freq", "n_power_iterations")
_NONFINITE_CAUSES = "Look for a NaN in the batches, and for a root, a norm or a logarithm of zero."


@attrs.frozen
class Check:
    """The result of `check`. It is true if ``ok``, and prints as its explanation.

    Attributes:
        ok: Whether every derivative agrees with finite differences.
        explanation: What was compared, and what to look for if it failed.
        errors: The relative error of each derivative, beyond what rounding explains.
    """

    ok: bool
    explanation: str
    errors: dict[str, float]

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.explanation


def check(problem: Problem, x: Any, y: Any, *, lower: Any, upper: Any) -> Check:
    """Compare the derivatives that a hypergradient needs with finite differences, near (x, y).

    Changes neither x nor y. The losses run in float64, whatever their own dtype: in float32, no
    step is both clear of rounding and short enough to cross no kink of a ReLU network.
    """
    driver = accurate_driver(problem, values_of(x), values_of(y), {})
    batches = Batches.of(lower, upper)
    try:
        try:
            return _compare(driver, batches, Widened(torch.float64))
        except RuntimeError, TypeError:  # A device or a kernel without float64.
            return _compare(driver, batches, None)
    except ProblemError as error:
        return Check(ok=False, explanation=str(error), errors={})


def _compare(driver: Driver, batches: Batches, widened: Widened | None) -> Check:
    inspection = Inspection(driver.x, driver.y)
    with torch.inference_mode(False), torch.enable_grad(), widened or contextlib.nullcontext():
        batches, x, y = batches.own_copy(), driver.x.read(), driver.y.read()
        with inspection.watching(batches), driver.scene(Engine(), 0, inspection) as scene:
            own = [*driver.x.layout.dtypes, *driver.y.layout.dtypes, scene.autocast or y.dtype]
            probe = _Probe(max(torch.finfo(d).eps for d in ([y.dtype] if widened else own)))
            losses = driver.losses(scene, batches)
            # The upper loss first: once the lower has run, it is cut off from what that ignores.
            errors = probe.errors("upper", losses.upper, x, y)
            errors |= probe.errors("lower", losses.lower, x, y)
    inspection.check_reach(x_has_other_use=False)
    lines = [
        f"The {name} is off by {error:.2%} from finite differences."
        if math.isfinite(error)
        else f"The {name} is not finite."
        for name, error in errors.items()
        if error > probe.allowed
    ]
    if not lines:
        worst = max(errors.values())
        return Check(True, f"All derivatives match finite differences, within {worst:.1e}.", errors)
    lines += [
        f"{type(module).__name__} is meant to differ from finite differences, with its {option}."
        for module in (*driver.x.modules, *driver.y.modules)
        for option in _STOP_GRADIENTS
        if getattr(module, option, None) is not None and getattr(module, option) is not False
    ]
    finite = all(map(math.isfinite, errors.values()))
    return Check(False, "\n".join([*lines, _CAUSES if finite else _NONFINITE_CAUSES]), errors)


class _Probe:
    """Finite differences for losses that are computed to the precision ``eps``."""

    def __init__(self, eps: float) -> None:
        self._eps = eps
        self.allowed = min(0.1, max(1e-4, 4 * eps ** (1 / 3)))
        self._generator = torch.Generator("cpu").manual_seed(0)

    def errors(self, level: str, loss: Loss, x: Vector, y: Vector) -> dict[str, float]:
        """The error of each derivative of one loss: the median, since a point may lie on a kink."""
        found = []
        for _ in range(_POINTS):
            point = self._beside(x), self._beside(y)
            if not loss.value(*point).isfinite():
                point = x, y
            found.append(self._first_order(loss, point))
            if level == "lower":
                found[-1] |= self._second_order(loss, point)
        return {
            name.format(f"the {level} loss"): statistics.median(at[name] for at in found)
            for name in found[0]
        }

    def _beside(self, vector: Vector) -> Vector:
        """At a minimiser or at zero, wrong terms often vanish. Signs and the range 0 to 1 stay."""
        share = 0.02 + 0.04 * torch.rand(len(vector), generator=self._generator, device="cpu").to(
            vector
        )
        return torch.where(vector.abs() < 1e-10, share, vector * (1 - share))

    def _direction(self, vector: Vector) -> Vector:
        """Each entry moves in proportion to its size, so none leaves its domain."""
        return vector * torch.randn(len(vector), generator=self._generator, device="cpu").to(vector)

    def _first_order(self, loss: Loss, point: tuple[Vector, Vector]) -> dict[str, float]:
        def value(side: int, along: Vector, step: float) -> tuple[Tensor, Tensor]:
            moved = (p + step * along if at == side else p for at, p in enumerate(point))
            result = loss.value(*moved)
            return result, result.abs()

        errors = {}
        for side, gradient in enumerate(loss.gradient(*point)):
            along = self._direction(point[side])
            errors["gradient of {} in " + "xy"[side]] = self._mismatch(
                functools.partial(value, side, along), gradient @ along
            )
        return errors

    def _second_order(self, loss: Loss, point: tuple[Vector, Vector]) -> dict[str, float]:
        x, y = point
        v = self._direction(y)

        def gradient(side: int, step: float) -> tuple[Tensor, Tensor]:
            both = loss.gradient(x, y + step * v)
            return both[side], norm(both[0]) + norm(both[1])

        names = "mixed second derivative of {}", "second derivative of {} in y"
        products = loss.linearize(x, y).products(v)
        return {
            name: self._mismatch(functools.partial(gradient, side), products[side])
            for side, name in enumerate(names)
        }

    def _mismatch(
        self, function: Callable[[float], tuple[Tensor, Tensor]], claimed: Tensor
    ) -> float:
        """The smallest relative error of a claimed derivative at 0, over a range of step sizes.

        The function also gives the size to which its rounding is proportional. Long steps suffer
        from curvature and kinks, and short ones from rounding. A step at which rounding could
        hide an error does not count.
        """
        resolved = []
        for exponent in _STEPS:
            step = self._eps**exponent
            (ahead, size), (behind, _) = function(step), function(-step)
            measured = (ahead - behind).reshape(-1) / (2 * step)
            scale = torch.maximum(norm(measured), norm(claimed.reshape(-1)))
            rounding = 2 * self._eps * size / step
            if not scale.isfinite():
                resolved.append(math.inf)
            elif scale > 20 * rounding + torch.finfo(scale.dtype).tiny:
                resolved.append(max(0.0, float((norm(measured - claimed) - rounding) / scale)))
                if resolved[-1] <= self.allowed / 10:
                    break
        return min(resolved, default=0.0)
