"""Replace, while a loss runs, the calls that would spoil a round's derivatives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from obo_framework import torch_private
from obo_framework.oracle import formulas

_ALWAYS: dict[Any, Callable[..., Tensor]] = {
    torch_private.fused_weight_norm: formulas.weight_norm,
    F.hardsigmoid: formulas.hardsigmoid,
    F.embedding_bag: formulas.embedding_bag,
}
#: PyTorch has no derivative in these losses' weights.
_IF_WEIGHTS_VARY: dict[Any, Callable[..., Tensor]] = {
    F.cross_entropy: formulas.cross_entropy,
    F.nll_loss: formulas.nll_loss,
    F.binary_cross_entropy: formulas.binary_cross_entropy,
    F.binary_cross_entropy_with_logits: formulas.binary_cross_entropy_with_logits,
}
#: The fused norms are fast, and right up to their second derivatives.
_IF_THIRD_ORDER: dict[Any, Callable[..., Tensor]] = {
    F.layer_norm: formulas.layer_norm,
    F.rms_norm: formulas.rms_norm,
    F.group_norm: formulas.group_norm,
    F.batch_norm: formulas.batch_norm,
    F.instance_norm: formulas.instance_norm,
}
_NORMS = {Tensor.norm, torch.norm, torch.linalg.norm, torch.linalg.vector_norm}
_POWERS = {Tensor.__pow__, Tensor.pow, torch.pow, Tensor.square, torch.square}
_WATCHED = {
    *_ALWAYS,
    *_IF_WEIGHTS_VARY,
    *_IF_THIRD_ORDER,
    *_NORMS,
    *_POWERS,
    F.embedding,
    F.linear_cross_entropy,
    torch.autograd.grad,
}


class NeedsThirdOrder(BaseException):
    """A loss differentiates through a fused norm. It is to be called again, with plain ones."""


class Substitutions(TorchFunctionMode):
    """The replacements of one round."""

    def __init__(self) -> None:
        super().__init__()
        self._third_order = self._has_fused_norm = False
        #: The latest Euclidean norm, with the call that made it.
        self._norm: tuple[Tensor, Any, Any] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _WATCHED:
            return self._call(func, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)

    def _call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _POWERS:
            if self._norm and args and args[0] is self._norm[0] and _is_two(args[1:], kwargs):
                return _sum_of_squares(*self._norm)
        elif func in _IF_WEIGHTS_VARY:
            weights = kwargs.get("weight"), kwargs.get("pos_weight")
            if any(weight is not None and weight.requires_grad for weight in weights):
                func = _IF_WEIGHTS_VARY[func]
        elif func in _IF_THIRD_ORDER:
            # With a bias alone, the second derivative is wrong too.
            lone_bias = kwargs.get("weight") is None and kwargs.get("bias") is not None
            if self._third_order or lone_bias:
                func = _IF_THIRD_ORDER[func]
            else:
                self._has_fused_norm = True
        elif func in _NORMS:
            result = func(*args, **kwargs)
            if torch_private.norm_order(result.grad_fn) == 2 and args:
                self._norm = result, args, kwargs
            return result
        elif func is torch.autograd.grad:
            if kwargs.get("create_graph") and self._has_fused_norm and not self._third_order:
                self._third_order = True
                raise NeedsThirdOrder
        elif func is F.embedding:
            kwargs = kwargs | {"sparse": False}
        elif func is F.linear_cross_entropy:
            return self._unchunked(*args, **kwargs)
        else:
            func = _ALWAYS[func]
        return func(*args, **kwargs)

    def _unchunked(self, input: Tensor, matrix: Tensor, target: Tensor, **options: Any) -> Any:
        """The chunked form works out its gradient in the forward pass, without a graph."""
        bias = options.pop("linear_bias", None)
        logits = F.linear(input, matrix.flatten(0, -2), None if bias is None else bias.flatten())
        kept = {k: v for k, v in options.items() if v is not None and k != "options"}
        return self._call(F.cross_entropy, (logits.unflatten(-1, matrix.shape[:-1]), target), kept)

    def forget(self) -> None:
        """Let go of the last evaluation's graph."""
        self._norm = None


def _is_two(rest: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    exponent = rest[0] if rest else kwargs.get("exponent", 2)
    return isinstance(exponent, int | float) and exponent == 2


def _sum_of_squares(norm: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """A squared norm without the root, whose derivatives fail at zero."""
    dim = args[2] if len(args) > 2 else kwargs.get("dim")
    total: Tensor = (
        args[0].abs().square().sum(dim) if args[0].is_complex() else args[0].square().sum(dim)
    )
    return total.reshape(norm.shape).to(norm.dtype)
