"""Differentiate through the steps of an inner solver."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from obo_framework.contracts import State
from obo_framework.engine import current
from obo_framework.oracle.loss import Loss
from obo_framework.vectors import Vector


class _Slope(torch.autograd.Function):
    """The lower gradient, whose own derivative is again asked of the oracle.

    That way ITD's products are counted, averaged over ranks, and taken while each module holds
    the parameters of its own step, as AID's are.
    """

    @staticmethod
    def forward(ctx: Any, loss: Loss, x: Vector, y: Vector) -> Vector:
        with torch.enable_grad():
            ctx.linearization = loss.linearize(x.detach(), y.detach())
        return ctx.linearization.slope.clone()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, cotangent: Vector) -> tuple[None, Vector, Vector | None]:
        if ctx.needs_input_grad[2]:
            mixed, hessian = ctx.linearization.products(cotangent)
            return None, mixed, hessian
        return None, ctx.linearization.mixed(cotangent), None


def differentiable_slope(loss: Loss, x: Vector, y: Vector) -> Vector:
    """The gradient of a loss in y, as a function of x and y."""
    return _Slope.apply(loss, x, y)  # type: ignore[no-any-return]


def _is_real(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


class Trajectory:
    """The last ``depth`` steps of an inner loop, each with a small graph of its own."""

    def __init__(self, depth: int | None) -> None:
        self._steps: deque[tuple[Vector, list[Any], list[Any]]] = deque(maxlen=depth)

    def record(
        self,
        move: Callable[[Vector, Vector, State], tuple[Vector, State]],
        x: Vector,
        y: Vector,
        state: State,
    ) -> tuple[Vector, State]:
        """Take one step, and remember it."""
        current().boundary()
        x = x.detach().requires_grad_()
        inputs, structure = pytree.tree_flatten((y, state))
        if self._steps:  # The start is held constant.
            inputs = [leaf.detach().requires_grad_() if _is_real(leaf) else leaf for leaf in inputs]
        result = move(x, *pytree.tree_unflatten(inputs, structure))
        self._steps.append((x, inputs, pytree.tree_leaves(result)))
        y, state = pytree.tree_map_only(Tensor, Tensor.detach, result)
        current().boundary()
        return y, state

    def pull_back(self, cotangent: Vector) -> Vector | None:
        """The gradient in x of ``cotangent @ y`` at the last y. None if no step was taken."""
        total = None
        cotangents = {0: cotangent}  # By position among the leaves of (y, state).
        for x, inputs, outputs in reversed(self._steps):
            current().boundary()
            live = {at: seed for at, seed in cotangents.items() if outputs[at].requires_grad}
            if not live:
                break
            wanted = [at for at, leaf in enumerate(inputs) if _is_real(leaf) and leaf.requires_grad]
            in_x, *in_inputs = torch.autograd.grad(
                [outputs[at] for at in live],
                [x, *(inputs[at] for at in wanted)],
                list(live.values()),
                retain_graph=True,
                allow_unused=True,
            )
            cotangents = {at: g for at, g in zip(wanted, in_inputs, strict=True) if g is not None}
            if in_x is not None:
                total = in_x if total is None else total + in_x
        current().boundary()
        return total
