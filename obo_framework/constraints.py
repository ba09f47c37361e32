"""Constraints on x, and penalties with a proximal map."""

import contextlib
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from obo_framework import options
from obo_framework.contracts import Metric
from obo_framework.engine import current, on_host
from obo_framework.errors import OptionError, ProblemError, describe, unknown
from obo_framework.vectors import Layout, Vector, magnitude, norm, path_name, within_ball


class Constraint(ABC):
    """A convex set or penalty, given by its proximal map."""

    #: The kinds of outer step after which `prox` is right.
    metrics: ClassVar[tuple[Metric, ...]] = ("scalar", "diagonal")
    #: Whether it acts on each entry by itself.
    separable: ClassVar[bool] = False

    @abstractmethod
    def prox(self, x: Vector, step: Any, layout: Layout) -> Vector:
        """Minimise ``penalty(u) + sum((u - x) ** 2 / step) / 2``. The step may be a vector."""

    def check(self, layout: Layout) -> None:  # noqa: B027
        """Raise `OptionError` if the constraint does not fit these tensors."""


def _is_vector(step: Any) -> bool:
    return isinstance(step, Tensor) and step.dim() > 0


def _relative(step: Vector) -> Vector:
    """A projection depends only on the ratios of the step sizes."""
    return (step / magnitude(step)).clamp_min(torch.finfo(step.dtype).eps ** 2)


def _bound(name: str, value: Any) -> float | Tensor:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if not math.isnan(value):
            return float(value)
    elif isinstance(value, list | tuple) or hasattr(value, "__array__"):
        with contextlib.suppress(TypeError, ValueError):
            bound = torch.as_tensor(value, dtype=torch.float64, device="cpu")
            if not bound.isnan().any():
                kept = value if isinstance(value, Tensor) else bound
                return kept.detach().clone()
    raise OptionError(f"{name} must be a number or an array, not NaN; received {describe(value)}.")


@attrs.frozen(eq=False)
class Box(Constraint):
    """``low <= x <= high``. Each bound is a number, or a tensor that broadcasts to x."""

    metrics: ClassVar[tuple[Metric, ...]] = ("scalar", "diagonal", "entrywise")
    separable = True

    low: float | Tensor = options.checked(_bound, -math.inf)
    high: float | Tensor = options.checked(_bound, math.inf)

    def __attrs_post_init__(self) -> None:
        try:
            crossed = bool(torch.as_tensor(self.low > self.high).any())
        except RuntimeError as error:
            raise OptionError(f"The bounds of a Box do not fit each other: {error}") from None
        if crossed:
            raise OptionError(f"Box needs low <= high; received {self.low} and {self.high}.")

    def check(self, layout: Layout) -> None:
        for bound in (self.low, self.high):
            try:
                _spread(bound, layout)
            except RuntimeError:
                raise OptionError(
                    f"A Box bound of shape {tuple(torch.as_tensor(bound).shape)} does not "
                    f"broadcast to x, which has the shapes {[tuple(s) for s in layout.shapes]}."
                ) from None

    def prox(self, x: Vector, step: Any, layout: Layout) -> Vector:
        return x.clamp_min(_spread(self.low, layout)).clamp_max(_spread(self.high, layout))


def _spread(bound: float | Tensor, layout: Layout) -> Any:
    if not isinstance(bound, Tensor):
        return bound
    return layout.join([bound.to(layout.dtype).to(layout.device).expand(s) for s in layout.shapes])


@attrs.frozen
class Ball(Constraint):
    """``‖x‖ <= radius``, over all the tensors that it is applied to together."""

    radius: float = options.number(options.POSITIVE, 1.0)

    def prox(self, x: Vector, step: Any, layout: Layout) -> Vector:
        if _is_vector(step):
            x = self._shrink(x, _relative(step))
        return within_ball(x, self.radius)

    def _shrink(self, x: Vector, step: Vector) -> Vector:
        """Find the multiplier for which x / (1 + multiplier * step) lies on the sphere."""

        # Newton's method on 1/‖u‖, which is concave in the multiplier, rises to the root.
        def improve(multiplier: Tensor) -> Tensor:
            damping = 1 + multiplier * step
            length = norm(x / damping).clamp_min(self.radius)
            rate = ((x / damping / length) ** 2 * step / damping).sum()
            tiny = torch.finfo(x.dtype).tiny
            return multiplier + (length / self.radius - 1) / rate.clamp_min(tiny)

        return x / (1 + current().repeat(20, improve, x.new_zeros(())) * step)


@attrs.frozen
class Simplex(Constraint):
    """``x >= 0`` and ``sum(x) = total``, over all the tensors that it is applied to together."""

    total: float = options.number(options.POSITIVE, 1.0)

    def prox(self, x: Vector, step: Any, layout: Layout) -> Vector:
        # The answer is max(x - level * step, 0). Entries reach zero in the order of x / step.
        if _is_vector(step):
            step = _relative(step)
        else:  # Starting from the top entry keeps a huge x from swallowing the total in rounding.
            x, step = x - x.max(), torch.ones_like(x)
        order = (x / step).argsort(descending=True)
        widths = step[order].cumsum(0)
        for _ in range(2):  # The second pass recovers what a high level lost in rounding.
            x = x - step * ((x[order].cumsum(0) - self.total) / widths).max()
        return x.clamp_min(0)


@attrs.frozen
class L1(Constraint):
    """The penalty ``strength * sum(abs(x))``."""

    separable = True

    strength: float = options.number(options.OFFSET, 1.0)

    def prox(self, x: Vector, step: Any, layout: Layout) -> Vector:
        excess: Vector = x.abs() - self.strength * step
        return x.sign() * excess.clamp_min(0)


@attrs.frozen
class Proximal(Constraint):
    """Your own proximal map, ``function(x, step)``.

    It gets and returns x's structure (for a module, a dict by parameter name), and always runs
    as plain Python.
    """

    metrics = ("scalar",)

    function: Callable[..., Any] = options.function("x")

    def _call(self, x: Any, step: float) -> Any:
        return self.function(x, step)

    def prox(self, x: Vector, step: Any, layout: Layout) -> Vector:
        def apply(x: Vector, step: Any) -> Vector:
            size = float(step[0] if _is_vector(step) else step)  # All its entries are equal.
            result = self._call(layout.to_tree(layout.tensors(x.clone())), size)
            try:
                tensors = layout.from_tree(result)
                if [tensor.shape for tensor in tensors] == layout.shapes:
                    return layout.join(tensors).detach()
            except ValueError, AttributeError:
                pass
            raise ProblemError(
                f"The constraint must return x's structure, with shapes "
                f"{[tuple(shape) for shape in layout.shapes]}; it returned {describe(result)}."
            )

        return on_host(apply, x, step)


@attrs.frozen
class Projection(Proximal):
    """Your own Euclidean projection, ``function(x)``. A bare function is taken as one."""

    def _call(self, x: Any, step: float) -> Any:
        return self.function(x)


def as_constraints(value: Any) -> Any:
    """Check a constraint, or a pytree of them with None for a free tensor."""

    def convert(leaf: Any) -> Constraint | None:
        if leaf is None or isinstance(leaf, Constraint):
            return leaf
        if callable(leaf) and not isinstance(leaf, type):
            return Projection(leaf)
        raise OptionError(
            "constraint must be a Box, Ball, Simplex, L1, Projection or Proximal, a projection "
            f"function, or a pytree of these; received {describe(leaf)}."
        )

    return pytree.tree_map(convert, value)


class Feasible:
    """A problem's constraints, applied to the vector of one x."""

    def __init__(self, constraints: Any, layout: Layout) -> None:
        self.layout = layout
        self._whole = constraints if isinstance(constraints, Constraint) else None
        self.is_identity = not any(pytree.tree_leaves(constraints))
        #: Each constraint on some of the tensors, with their positions and their own layout.
        self._partial: list[tuple[Constraint, list[int], Layout]] = []
        if self._whole:
            self._whole.check(layout)
            return
        for path, constraint in pytree.tree_flatten_with_path(constraints)[0]:
            if constraint is not None:
                positions, own_layout = self._tensors_under(path_name(path))
                constraint.check(own_layout)
                self._partial.append((constraint, positions, own_layout))
        taken = [at for _, positions, _ in self._partial for at in positions]
        if twice := sorted({layout.names[at] for at in taken if taken.count(at) > 1}):
            raise OptionError(f"constraint: each tensor takes one, but {twice} have several.")

    def _tensors_under(self, name: str) -> tuple[list[int], Layout]:
        """The tensor of this name, or else those of the submodule or branch of this name."""
        layout = self.layout
        positions = [at for at, n in enumerate(layout.names) if f"{n}.".startswith(f"{name}.")]
        if not positions:
            raise OptionError("constraint: " + unknown("tensor of x", name, layout.names))
        blanks = {
            layout.names[at].removeprefix(f"{name}."): torch.empty(
                layout.shapes[at], dtype=layout.dtype, device=layout.device
            )
            for at in positions
        }
        template = 0 if name in layout.names else {key: at for at, key in enumerate(blanks)}
        return positions, Layout(blanks, template)

    def _constraints(self) -> list[Constraint]:
        return [self._whole] if self._whole else [constraint for constraint, *_ in self._partial]

    def check_metric(self, metric: Metric, update: str) -> None:
        """Refuse an outer update that would come to rest at the wrong point."""
        for constraint in self._constraints():
            if metric not in constraint.metrics:
                raise OptionError(
                    f"{update} preconditions its step in a way that the constraint "
                    f"{type(constraint).__name__} cannot follow, so x would settle at the wrong "
                    "point. Use gradient descent as the outer update"
                    + (", or a Box." if metric in Box.metrics else ".")
                )

    def admissible(self, steps: Vector) -> Vector:
        if self._whole:
            return steps if self._whole.separable else steps.amin().expand_as(steps)
        coupled = [positions for each, positions, _ in self._partial if not each.separable]
        if not coupled:
            return steps
        pieces = self.layout.split(steps)
        for positions in coupled:
            smallest = self.layout.join([pieces[at] for at in positions]).amin()
            for at in positions:
                pieces[at] = smallest.expand_as(pieces[at])
        return self.layout.join(pieces)

    def __call__(self, x: Vector, step: Any) -> Vector:
        if self._whole:
            return self._whole.prox(x, step, self.layout)
        if not self._partial:
            return x
        pieces = self.layout.split(x)
        steps = self.layout.split(step) if _is_vector(step) else None
        for constraint, positions, layout in self._partial:
            own_step = layout.join([steps[at] for at in positions]) if steps else step
            moved = constraint.prox(layout.join([pieces[at] for at in positions]), own_step, layout)
            for at, piece in zip(positions, layout.split(moved), strict=True):
                pieces[at] = piece
        return self.layout.join(pieces)

    def gradient_mapping(self, x: Vector, direction: Vector, lr: Any) -> Vector:
        """``(x - prox(x - lr * direction)) / lr``, which is zero where x is stationary."""
        if self.is_identity:
            return direction
        lr = lr + torch.finfo(x.dtype).tiny  # A schedule may reach zero.
        stepped = x - lr * direction
        landed = self(stepped, lr)
        # Where the constraint is idle the answer is exact, however small the step is beside x.
        return torch.where(landed == stepped, direction, (x - landed) / lr)
