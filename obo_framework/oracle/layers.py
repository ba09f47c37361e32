"""Keep PyTorch on the code paths that have right second derivatives."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from obo_framework.errors import ProblemError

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


@contextlib.contextmanager
def full_float32(device: torch.device) -> Iterator[bool]:
    """Turn off TF32 and its like. Gives whether any was on."""
    backends: Any = torch.backends
    on_device = {
        "cuda": (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn),
        "cpu": (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn),
    }
    before = [(kernels, kernels.fp32_precision) for kernels in on_device.get(device.type, ())]
    reduced = [(kernels, was) for kernels, was in before if was not in ("ieee", "none")]
    try:
        for kernels, _ in reduced:
            kernels.fp32_precision = "ieee"
        yield bool(reduced)
    finally:
        for kernels, was in reduced:
            kernels.fp32_precision = was


REENTRANT = (
    "A loss uses reentrant checkpointing, which has no second derivative. "
    "Pass use_reentrant=False to torch.utils.checkpoint.checkpoint."
)
_WAYS_ROUND = {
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
