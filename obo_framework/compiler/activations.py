"""Write slow library functions of float32 on the CPU in terms of quick ones."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

#: For fewer entries the gain is not worth the longer compilation.
_LEAST_ENTRIES = 4096


def tanh(x: Tensor) -> Any:
    """The hyperbolic tangent by one division and one exponential, to a relative 1.5e-7."""
    if x.device.type != "cpu" or x.dtype != torch.float32 or x.numel() < _LEAST_ENTRIES:
        return NotImplemented
    size, square = x.abs(), x * x
    # Near zero the usual form cancels, and five levels of Lambert's continued fraction are exact.
    near = size < 0.625
    above = torch.where(near, size * square * (315 + 14 * square), 2)
    below = torch.where(near, 945 + square * (420 + 15 * square), (2 * size).exp() + 1)
    result = torch.where(near, size, 1) - above / below
    return result.copysign(x)


RULES: Mapping[Any, Callable[..., Any]] = {torch.ops.aten.tanh.default: tanh}
