"""The step size that each ``torch.optim`` optimizer gives a steady gradient, entry by entry.

A constraint must be applied in that metric, or x settles at the wrong point.
"""

from collections.abc import Callable
from typing import Any

import torch

type Table = dict[str, Any]


def unscaled(group: Table, moments: Table) -> Any:
    """For any other optimizer. Only a box may follow it, and a box ignores the step."""
    return group["lr"]


def _sgd(group: Table, moments: Table) -> Any:
    gain = (1 - group["dampening"]) / (1 - group["momentum"]) if group["momentum"] else 1.0
    return group["lr"] * gain


def _adam(group: Table, moments: Table) -> Any:
    square = moments["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
    unbiased = square / (1 - group["betas"][1] ** float(moments["step"]))
    return group["lr"] / (unbiased.sqrt() + group["eps"])


def _rmsprop(group: Table, moments: Table) -> Any:
    square = moments["square_avg"] - (moments["grad_avg"] ** 2 if group["centered"] else 0)
    return group["lr"] / (1 - group["momentum"]) / (square.sqrt() + group["eps"])


def _adagrad(group: Table, moments: Table) -> Any:
    lr = group["lr"] / (1 + (float(moments["step"]) - 1) * group["lr_decay"])
    return lr / (moments["sum"].sqrt() + group["eps"])


STEP_SIZES: dict[type, Callable[[Table, Table], Any]] = {
    torch.optim.SGD: _sgd,
    torch.optim.Adam: _adam,
    torch.optim.AdamW: _adam,
    torch.optim.RMSprop: _rmsprop,
    torch.optim.Adagrad: _adagrad,
}
