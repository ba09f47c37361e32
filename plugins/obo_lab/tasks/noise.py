"""Label noise whose rate changes over the rounds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy from sklearn.metrics import roc_auc_score

import obo_framework as obo
from obo_framework import options

#: Under gradual drift the rate changes once in so many rounds.
GRADUAL_STEP = 20
_RATE = options.Range("a number from 0 to 1", lambda n: 0 <= n <= 1)


def check_rates(name: str, value: Any) -> tuple[float, ...]:
    """One rate, or a list of them."""
    rates = value if isinstance(value, list | tuple) else [value]
    if not rates:
        raise obo.OptionError(f"{name} must have at least one rate; received {value!r}.")
    return tuple(_RATE.check(name, rate) for rate in rates)


def rate_at(index: int, rounds: int, rates: Sequence[float], drift: str) -> float:
    """The rate in a round: each for an equal phase, or in small steps from one to the next."""
    if drift == "stepped":
        return rates[min(index, rounds - 1) * len(rates) // rounds]
    progress = index // GRADUAL_STEP / max((rounds - 1) // GRADUAL_STEP, 1)
    return float(np.interp(progress * (len(rates) - 1), range(len(rates)), rates))


def corruptions(
    labels: Tensor, classes: int, kind: str, target: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """For each sample, the rate above which it is corrupted, and the label that it then gets."""
    thresholds = torch.rand(len(labels), generator=generator).to(labels.device)
    if kind == "targeted":
        return thresholds, torch.full_like(labels, target)
    if kind == "uniform":
        shifts = torch.randint(1, classes, labels.shape, generator=generator)
        return thresholds, (labels + shifts.to(labels.device)) % classes
    return thresholds, labels


def auc(scores: Tensor, wrong: Tensor) -> float | None:
    """The area under the ROC curve of scores for wrong labels, if both kinds of label occur."""
    if wrong.all() or not wrong.any():
        return None
    return float(roc_auc_score(wrong.cpu().numpy(), scores.cpu().numpy()))
