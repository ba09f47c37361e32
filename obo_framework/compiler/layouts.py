"""Give tensors the memory layouts on which CPU kernels run fastest."""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

#: A row shorter than this does not fill a vector register.
LANES = 16
_REDUCTIONS = (aten.sum.dim_IntList, aten.amax.default, aten.amin.default, aten.mean.dim)
_PICKS = (aten.gather.default, aten.scatter.value)


def is_narrow(value: Any) -> bool:
    """Whether this is a tall matrix with short rows, as logits are."""
    if not isinstance(value, Tensor) or value.dim() != 2 or value.device.type != "cpu":
        return False
    return 1 < value.shape[1] < LANES and value.shape[0] >= 4 * LANES


def _transposed(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.dim() == 0:
        return value
    return value[:, None] if value.dim() == 1 else value.t()


def _one_for_each_row(matrix: Tensor, dim: int, index: Tensor) -> bool:
    """Whether an index picks one entry of each row of real numbers, as class labels do."""
    return dim % 2 == 1 and index.shape == (len(matrix), 1) and matrix.is_floating_point()


def in_best_layout(target: Any, args: tuple[Any, ...], kwargs: Any, result: Any) -> Any:
    """Do an operation, on narrow matrices transposed, so that loops run along their long side.

    ``result`` is an example of what it gives. Views become reshapes, which accept any layout.
    """
    if target is aten.view.default:
        return args[0].reshape(args[1])
    if kwargs.get("memory_format") is torch.contiguous_format:
        return target(*args, **kwargs)  # State has this layout in every round, compiled or not.
    if torch.Tag.pointwise in getattr(target, "tags", ()) and is_narrow(result):
        return target(*map(_transposed, args), **kwargs).t()
    if target in _PICKS and is_narrow(args[0]) and _one_for_each_row(*args[:3]):
        # A mask fuses with its neighbours, where an indexed load or store is done entry by entry.
        matrix, _, index = args[:3]
        picked = torch.arange(matrix.shape[1])[:, None] == index.t()
        if target is aten.gather.default:
            return torch.where(picked, matrix.t(), 0).sum(0, True, dtype=matrix.dtype).t()
        return torch.where(picked, args[3], matrix.t()).t()
    if target in _REDUCTIONS and is_narrow(args[0]) and len(args[1] or ()) == 1:
        return target(args[0].t(), [1 - args[1][0] % 2], *args[2:], **kwargs).t()
    return target(*args, **kwargs)
