"""Choose a kernel for each matrix product on the CPU.

The choice follows from shapes and strides alone, never from timing, so that every process
rounds alike and a resumed run repeats its original.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from obo_framework.compiler.layouts import LANES, is_narrow
from obo_framework.compiler.operators import define

aten = torch.ops.aten

#: Up to so many multiplications, a loop fused with its neighbours beats a call to any library.
_FUSED_UP_TO = 16_384
#: Likewise, if each entry of the result is a short sum.
_SPELLED_OUT_UP_TO = 2_000_000
#: From so many on, oneDNN makes up for its dearer call.
_ONEDNN_FROM = 500_000
#: The lengths of the partial sums in a product with a vector, along memory and across it.
_ROW_BLOCK, _COLUMN_BLOCK = 2048, 32


def _onednn(rows: Tensor, weight: Tensor) -> Any:
    # Inductor knows this operator too, but needlessly copies a transposed weight for it.
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")


linear = define(
    "linear",
    "(Tensor rows, Tensor weight) -> Tensor",
    _onednn,
    lambda rows, weight: rows.new_empty(len(rows), len(weight)),
)


def _dense(matrix: Tensor) -> Tensor:
    return matrix if matrix.t().is_contiguous() else matrix.contiguous()


def _is_ours(matrix: Tensor) -> bool:
    return matrix.device.type == "cpu" and matrix.dtype in (torch.float32, torch.float64)


def _product(left: Tensor, right: Tensor) -> Any:
    if not _is_ours(left):
        return NotImplemented
    work = left.numel() * right.shape[1]
    if work <= _FUSED_UP_TO:
        return (left[:, :, None] * right).sum(1)
    if left.shape[1] < LANES <= right.shape[1] and work <= _SPELLED_OUT_UP_TO:
        # A short sum is a pointwise expression, which fuses with whatever reads it.
        terms = (a[:, None] * b for a, b in zip(left.t(), right.contiguous(), strict=True))
        return functools.reduce(torch.add, terms)
    onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if work < _ONEDNN_FROM or left.dtype != torch.float32 or not onednn:
        return NotImplemented
    # oneDNN wants its first operand row by row. Either side can be that one: copy the less.
    copy_left = 0 if left.is_contiguous() else left.numel()
    copy_right = 0 if right.t().is_contiguous() else right.numel()
    if copy_left > copy_right:
        return linear(right.t().contiguous(), _dense(left)).t()
    product = linear(left.contiguous(), _dense(right.t()))
    return product.t().contiguous().t() if is_narrow(product) else product


def _product_plus(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    product = NotImplemented if scales else _product(left, right)
    if product is NotImplemented:
        return product
    return (
        product + bias
        if product.is_contiguous()
        else (product.t() + bias.expand_as(product).t()).t()
    )


def _matrix_vector(matrix: Tensor, vector: Tensor) -> Any:
    """Add up in blocks, as a long sum would cross pages at each term or spill from registers."""
    block = _ROW_BLOCK if matrix.stride(1) == 1 else _COLUMN_BLOCK
    if not _is_ours(matrix) or matrix.numel() <= _FUSED_UP_TO or len(vector) <= 2 * block:
        return NotImplemented
    terms, whole = matrix * vector, len(vector) // block * block
    blocks = terms.t()[:whole].unflatten(0, (-1, block))
    return blocks.sum(1).sum(0) + terms[:, whole:].sum(1)


RULES: Mapping[Any, Callable[..., Any]] = {
    aten.mv.default: _matrix_vector,
    aten.mm.default: _product,
    aten.addmm.default: _product_plus,
}
