"""Keep PyTorch on the code paths that have right second derivatives."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from obo_framework import torch_private
from obo_framework.errors import ProblemError
from obo_framework.oracle import graphs


def _plain_weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _plain_hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    result = nn.functional.relu6(input + 3) / 6
    return input.copy_(result) if inplace else result


_PLAIN: dict[Any, Callable[..., Tensor]] = {
    torch_private.fused_weight_norm: _plain_weight_norm,
    nn.functional.hardsigmoid: _plain_hardsigmoid,
}
_MAY_BE_SPARSE = nn.functional.embedding, nn.functional.embedding_bag


def needs_substitutions(module: nn.Module) -> bool:
    """Whether a module is known to call a function that `Substitutions` replaces."""
    return (
        isinstance(module, nn.Hardsigmoid)
        or (isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse)
        or torch_private.has_weight_norm(module)
    )


class Substitutions(TorchFunctionMode):
    """Replaces what would spoil a round's second derivatives. It slows every operation.

    Functions whose second derivative is wrong or missing become plain equivalents. And a tensor
    of y that the lower loss ignores becomes a constant in the upper loss: it does not move with
    x, and a gradient in it would leave H v = b without a solution.
    """

    def __init__(self) -> None:
        super().__init__()
        #: Whether later rounds need this too.
        self.used = False
        self._determined: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _PLAIN:
            func, self.used = _PLAIN[func], True
        elif func in _MAY_BE_SPARSE and kwargs.get("sparse"):
            kwargs, self.used = kwargs | {"sparse": False}, True
        return func(*args, **kwargs)

    def for_upper(self, y: list[Tensor]) -> list[Tensor]:
        """The tensors of y, cut loose if the lower loss has been seen to ignore them."""
        if not self._determined:
            return y
        return [
            tensor if at in self._determined else tensor.detach().requires_grad_()
            for at, tensor in enumerate(y)
        ]

    def observe(self, level: str, loss: Tensor, y: list[Tensor]) -> None:
        """Note which tensors of y a loss depends on."""
        if level == "lower":
            self._determined |= graphs.reached(loss, y)
        elif 0 < len(self._determined) < len(y):
            self.used |= not graphs.reached(loss, y) <= self._determined


_ATTENTION = torch.backends.cuda
#: Getter, setter and wanted value. Only the math backend of attention has a second derivative.
_BACKENDS: list[tuple[Callable[[], Any], Callable[[bool], Any], bool]] = [
    (_ATTENTION.flash_sdp_enabled, _ATTENTION.enable_flash_sdp, False),
    (_ATTENTION.mem_efficient_sdp_enabled, _ATTENTION.enable_mem_efficient_sdp, False),
    (_ATTENTION.cudnn_sdp_enabled, _ATTENTION.enable_cudnn_sdp, False),
    (_ATTENTION.math_sdp_enabled, _ATTENTION.enable_math_sdp, True),
    # Taken only while no gradient is wanted, and it gives other values at padded positions.
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled, False),
]
_CUDNN = (
    lambda: torch.backends.cudnn.enabled,
    lambda enabled: setattr(torch.backends.cudnn, "enabled", enabled),
    False,
)


@contextlib.contextmanager
def twice_differentiable(modules: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    """Turn off fused kernels, and the user's own compilation, which have no double backward."""
    backends = _BACKENDS
    if device.type == "cuda" and any(isinstance(module, nn.RNNBase) for module in modules):
        backends = [*backends, _CUDNN]
    before = [(enable, enabled()) for enabled, enable, _ in backends]
    try:
        for _, enable, wanted in backends:
            enable(wanted)
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and importing is slow.
            with torch.compiler.set_stance("force_eager"):
                yield
        else:
            yield
    finally:
        for enable, previous in before:
            enable(previous)


REENTRANT = (
    "A loss uses reentrant checkpointing, which has no second derivative. "
    "Pass use_reentrant=False to torch.utils.checkpoint.checkpoint."
)
_WAYS_ROUND = {
    "embedding_bag": ("EmbeddingBag", "Use Embedding followed by a sum or a mean"),
    "scaled_dot_product": ("Fused attention", "Leave the choice of its backend to the optimizer"),
}


def explain(error: RuntimeError) -> ProblemError | None:
    """Word an error of autograd in the user's terms, if it is about a missing derivative."""
    message = str(error)
    if "use_reentrant" in message:
        return ProblemError(REENTRANT)
    missing = re.search(r"derivative for '?([\w:]+)'? is not implemented", message)
    if not missing:
        return None
    layer, advice = next(
        (way for key, way in _WAYS_ROUND.items() if key in missing[1]),
        (missing[1], "Write it in simpler operations"),
    )
    return ProblemError(
        f"{layer} has no second derivative in PyTorch. {advice}, or use 'f2sa', which needs none."
    )
