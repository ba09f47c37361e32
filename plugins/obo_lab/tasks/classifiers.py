"""What the tasks on labelled data need of a classifier."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import obo_framework as obo

#: The variance along the first principal axis after normalising. It is that of MNIST's pixels.
_TOP_VARIANCE = 5.0
_SAMPLE, _POWER_STEPS, _CHUNK = 2000, 20, 1000


def check_model(name: str, value: Any) -> nn.Module:
    if not isinstance(value, nn.Module):
        raise obo.OptionError(f"{name} must be a torch.nn.Module; received {obo.describe(value)}.")
    return value


def linear_classifier(inputs: Tensor, classes: int) -> nn.Module:
    """A linear map from such inputs to logits, which starts at zero."""
    layer = nn.Linear(inputs[0].numel(), classes, dtype=inputs.dtype)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return nn.Sequential(nn.Flatten(), layer)


def normalizer(inputs: Tensor) -> Callable[[Tensor], Tensor]:
    """Centres and scales inputs, so that one step size suits a linear classifier on any data."""
    mean = inputs.mean(0)
    scale = torch.ones_like(mean)
    if inputs.dim() <= 2:  # The columns of a table have units of their own; pixels share one.
        deviation = inputs.std(0, correction=0)
        scale = 1 / deviation.where(deviation > torch.finfo(mean.dtype).eps * mean.abs(), 1)
    sample = (inputs[:: max(1, len(inputs) // _SAMPLE)] - mean) * scale
    variance = _top_variance(sample.reshape(len(sample), -1))
    scale *= (_TOP_VARIANCE / variance) ** 0.5 if variance > 0 else 1
    return lambda raw: (raw - mean).mul_(scale)


def _top_variance(rows: Tensor) -> float:
    direction = rows[rows.norm(dim=1).argmax()]
    for _ in range(_POWER_STEPS):
        direction = nn.functional.normalize(rows.T @ (rows @ direction), dim=0)
    return float((rows @ direction).square().mean())


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode. Afterwards each layer gets its own mode back."""
    modes = [(layer, layer.training) for layer in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for layer, training in modes:
            layer.training = training


def logits_of(model: nn.Module, inputs: Tensor) -> Tensor:
    """The model's outputs in evaluation mode."""
    with evaluating(model), torch.no_grad():
        return torch.cat([model(chunk) for chunk in inputs.split(_CHUNK)])
