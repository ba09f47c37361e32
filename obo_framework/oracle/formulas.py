"""Plain formulas for functions whose higher derivatives in PyTorch are wrong or missing.

Each takes the arguments of the function that it replaces.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    result = F.relu6(input + 3) / 6
    return input.copy_(result) if inplace else result


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    **of_embedding: Any,
) -> Tensor:
    if input.is_nested:
        offsets, include_last_offset, input = input.offsets(), True, input.values()  # type: ignore[attr-defined]
        per_sample_weights = None if per_sample_weights is None else per_sample_weights.values()
    indices = input.flatten()
    places = torch.arange(len(indices), device=indices.device)
    if offsets is None:
        count, bags = len(input), places // input.shape[1]
    else:
        count, bags = len(offsets) - include_last_offset, (offsets <= places[:, None]).sum(1) - 1
    if padding_idx is not None:
        bags = torch.where(indices == padding_idx % len(weight), count, bags)
    rows = F.embedding(indices, weight, **of_embedding | {"sparse": False})
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    pooled = rows.new_zeros(count + 1, rows.shape[1])  # One more bag takes what is in none.
    if mode == "max":
        spread = bags[:, None].expand_as(rows)
        return pooled.scatter_reduce(0, spread, rows, "amax", include_self=False)[:count]
    pooled = pooled.index_add(0, bags, rows)
    if mode == "mean":
        sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))
        pooled = pooled / sizes.clamp_min(1)[:, None]
    return pooled[:count]


def _reduced(losses: Tensor, reduction: str, mass: Tensor | int) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / mass


def nll_loss(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **deprecated: Any,
) -> Tensor:
    """With class weights. For `cross_entropy`, it also takes probabilities and smoothing."""
    axis = min(1, input.dim() - 1)
    if target.is_floating_point():
        target = torch.lerp(target, target.new_full((), 1 / len(weight)), label_smoothing)
        losses = -(input * target).movedim(axis, -1) @ weight
        return _reduced(losses, reduction, losses.numel())
    counted = target != ignore_index
    classes = target.long() * counted
    own, picked = weight[classes] * counted, input.gather(axis, classes.unsqueeze(axis))
    losses = -own * torch.where(counted, picked.squeeze(axis), 0)
    if label_smoothing:
        uniform = counted * (input.movedim(axis, -1) @ weight) / -len(weight)
        losses = torch.lerp(losses, uniform, label_smoothing)
    return _reduced(losses, reduction, own.sum())


def cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    return nll_loss(input.log_softmax(min(1, input.dim() - 1)), target, **options)


def binary_cross_entropy(
    input: Tensor, target: Tensor, *, weight: Tensor, reduction: str = "mean", **deprecated: Any
) -> Tensor:
    losses = weight * F.binary_cross_entropy(input, target, reduction="none")
    return _reduced(losses, reduction, losses.numel())


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: str = "mean",
    **deprecated: Any,
) -> Tensor:
    positive = target if pos_weight is None else pos_weight * target
    losses = -positive * F.logsigmoid(input) - (1 - target) * F.logsigmoid(-input)
    return _reduced(losses if weight is None else weight * losses, reduction, losses.numel())


def _standardized(input: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    centred = input - input.mean(tuple(axes), keepdim=True)
    return centred * (centred.square().mean(tuple(axes), keepdim=True) + eps).rsqrt()


def _affine(values: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    values = values if weight is None else values * weight
    return values if bias is None else values + bias


def _by_channel(values: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return _affine(values.movedim(1, -1), weight, bias).movedim(-1, 1).contiguous()


def layer_norm(
    input: Tensor, shape: Sequence[int], *, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    return _affine(_standardized(input, range(-len(shape), 0), eps), weight, bias)


def rms_norm(input: Tensor, shape: Sequence[int], *, weight: Tensor | None, eps: Any) -> Tensor:
    square = input.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    return _affine(input * (square + eps).rsqrt(), weight, None)


def group_norm(
    input: Tensor, groups: int, *, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    grouped = _standardized(input.reshape(len(input), groups, -1), [2], eps)
    return _by_channel(grouped.view(input.shape), weight, bias)


def batch_norm(input: Tensor, mean: Any, variance: Any, **options: Any) -> Tensor:
    F.batch_norm(input.detach(), mean, variance, **options)  # It advances the statistics.
    axes = [0, *range(2, input.dim())] if options["training"] else None
    return _normalized(input, axes, mean, variance, **options)


def instance_norm(input: Tensor, **options: Any) -> Tensor:
    F.instance_norm(input.detach(), **options)
    axes = range(2, input.dim()) if options["use_input_stats"] else None
    return _normalized(input, axes, options["running_mean"], options["running_var"], **options)


def _normalized(
    input: Tensor, axes: Sequence[int] | None, mean: Any, variance: Any, **options: Any
) -> Tensor:
    if axes is None:
        scale = (variance + options["eps"]).rsqrt()
        standard = _by_channel(input, scale, -mean * scale)
    else:
        standard = _standardized(input, axes, options["eps"])
    return _by_channel(standard, options["weight"], options["bias"])
