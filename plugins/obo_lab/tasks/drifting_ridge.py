"""Ridge regression whose useful features change, with one penalty for each feature."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor

import obo_framework as obo
from obo_framework import options
from obo_lab.task import Context, Preset, Task, Trial

type Batch = tuple[Tensor, Tensor]

#: The range of the logarithm of a penalty. Its top bounds g's curvature, and so the step sizes.
LOWEST, HIGHEST = -6.0, 2.0
_START = math.log(0.1)


@attrs.frozen(kw_only=True)
class DriftingRidge(Task):
    """x holds the logarithms of the penalties, and y the coefficients.

    Args:
        features: The number of independent standard normal inputs.
        useful: How many of them have a true coefficient, of 1 or -1. The rest have 0.
        phases: How many times the true coefficients are drawn, at equal intervals.
        noise: The standard deviation of the noise on the targets.
        batch_size: The fresh samples that each loss gets in each round.
    """

    name = "drifting-ridge"
    presets: ClassVar[Mapping[str, Preset]] = {
        "default": Preset(algorithm="aid", shared={"outer_lr": 5.0})
    }
    baseline = "with the penalties frozen"

    rounds: int = options.number(options.FIXED_COUNT, 900)
    features: int = options.number(options.SIZE, 30)
    useful: int = options.number(options.SIZE, 4)
    phases: int = options.number(options.FIXED_COUNT, 3)
    noise: float = options.number(options.OFFSET, 1.0)
    batch_size: int = options.number(options.SIZE, 32)

    def __attrs_post_init__(self) -> None:
        if self.useful > self.features:
            raise obo.OptionError(
                f"useful must be at most features, which is {self.features}; "
                f"received {self.useful}."
            )

    def start(self, context: Context) -> RidgeTrial:
        return RidgeTrial(self, context)

    def defaults(self, preset: str, algorithm: str) -> dict[str, Any]:
        # The first term is the usual largest eigenvalue of a batch's covariance.
        curvature = (1 + math.sqrt(self.features / self.batch_size)) ** 2 + math.exp(HIGHEST)
        steps = dict.fromkeys(("inner_lr", "linear_lr"), 1 / curvature)
        return steps | super().defaults(preset, algorithm)


def upper(x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    inputs, targets = batch
    return (inputs @ y - targets).square().mean() / 2


def lower(x: Tensor, y: Tensor, batch: Batch) -> Tensor:
    return upper(x, y, batch) + x.exp() @ y.square() / 2


def solution(x: Tensor, batch: Batch) -> Tensor:
    """y*(x), the minimiser of `lower`, in closed form."""
    inputs, targets = batch
    hessian = inputs.T @ inputs / len(inputs) + x.exp().diag()
    found: Tensor = torch.linalg.solve(hessian, inputs.T @ targets / len(inputs))
    return found


class RidgeTrial(Trial):
    def __init__(self, task: DriftingRidge, context: Context) -> None:
        self._task, self._context = task, context
        self.problem = obo.Problem(upper=upper, lower=lower, constraint=obo.Box(LOWEST, HIGHEST))
        self.x = torch.full((task.features,), _START, device=context.device)
        self.y = torch.zeros_like(self.x)
        self.rank_weight = len(context.bounds(task.batch_size))

    def truth(self, index: int) -> Tensor:
        """The true coefficients in a round."""
        task = self._task
        generator = self._context.generator("truth", index * task.phases // task.rounds)
        signs = 2.0 * torch.randint(2, (task.features,), generator=generator) - 1
        return signs * (torch.randperm(task.features, generator=generator) < task.useful)

    def batches(self, index: int) -> tuple[Batch, Batch]:
        train, validation = (
            (self._context.share(inputs), self._context.share(targets))
            for inputs, targets in self._whole_batches(index)
        )
        return train, validation

    def _whole_batches(self, index: int) -> list[Batch]:
        task, device = self._task, self._context.device
        generator = self._context.generator("samples", index)
        inputs = torch.randn(2, task.batch_size, task.features, generator=generator)
        noise = task.noise * torch.randn(2, task.batch_size, generator=generator)
        targets = inputs @ self.truth(index) + noise
        return list(zip(inputs.to(device), targets.to(device), strict=True))

    def evaluate(self, completed: int) -> dict[str, float]:
        index = max(completed - 1, 0)
        best = solution(self.x, self._whole_batches(index)[0])
        return {
            # The inputs are white, so this is also the test error beyond that of the noise.
            "coefficient_error": float((self.y.cpu() - self.truth(index)).square().sum()),
            "tracking_error": float((self.y - best).square().sum()),
        }
