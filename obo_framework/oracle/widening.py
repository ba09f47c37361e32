"""Evaluate the user's losses in a wider dtype than their own, without touching their objects."""

from typing import Any

import torch
from torch import Tensor

from obo_framework.torch_private import TorchDispatchMode, argument_writes


class Widened(TorchDispatchMode):
    """While entered, no operation computes in a floating-point dtype narrower than ``dtype``.

    It works below autograd, so it also covers backward passes, autocast, a model's own casts and
    the tensors in closures.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        writes = argument_writes(func)
        written = {name for name, is_written in writes.items() if is_written}
        args = [
            value if name in written else self._widen(value)
            for name, value in zip(writes, args, strict=False)
        ]
        kwargs = {k: v if k in written else self._widen(v) for k, v in kwargs.items()}
        result = func(*args, **kwargs)
        return result if written else self._widen(result)

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(self._widen(value.dtype))
        if isinstance(value, list):
            return [self._widen(item) for item in value]
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return value if value.itemsize >= self._dtype.itemsize else self._dtype
        return value
