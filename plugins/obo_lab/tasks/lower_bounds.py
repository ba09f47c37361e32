"""The constructions of appendices B.3 and C.4 of arXiv 2602.06457.

Each keeps moving the upper loss to a coordinate that no derivative has touched yet. An algorithm
that starts at zero and moves within the span of past derivatives is still at zero there.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor

import obo_framework as obo
from obo_framework import options
from obo_lab.task import Context, Preset, Task, Trial
from obo_plugins import ObjectiveWindow

WINDOW = {"window": 10, "decay": 0.9}


@attrs.frozen(kw_only=True)
class _Construction(Task):
    """``f = scale * (σ(x[k]) + σ(y[k]))`` and ``g = curvature * ‖y - y*(x)‖² / 2``."""

    scale: float = options.number(options.POSITIVE, 1.0)
    curvature: float = options.number(options.POSITIVE, 1.0)

    @property
    def dimension(self) -> int:
        """The size of x and of y. The rounds are shared out equally among the coordinates k."""
        raise NotImplementedError

    def solution(self, x: Tensor) -> Tensor:
        """y*(x)."""
        raise NotImplementedError

    def start(self, context: Context) -> Trial:
        return _Trial(self, context)

    def defaults(self, preset: str, algorithm: str) -> dict[str, Any]:
        # Theorem 3.1's largest steps: 1 / L of g, and 1 / 2L of F, with |σ''| below 0.1.
        inner = 1 / self.curvature
        steps = {"inner_lr": inner, "linear_lr": inner, "outer_lr": 2.5 / self.scale}
        return steps | super().defaults(preset, algorithm)


@attrs.frozen(kw_only=True)
class LowerBound(_Construction):
    """The standard regret's construction: ``blocks`` equal blocks of rounds, and y*(x) = x."""

    name = "lower-bound"
    presets: ClassVar[Mapping[str, Preset]] = dict.fromkeys(
        ("default", "paper"), Preset(algorithm="aobo")
    )

    rounds: int = options.number(options.FIXED_COUNT, 200)
    blocks: int = options.number(options.SIZE, 10)

    @property
    def dimension(self) -> int:
        return min(self.blocks, self.rounds)

    def solution(self, x: Tensor) -> Tensor:
        return x

    def bound(self) -> float:
        """The least regret: the first round of each block has a hypergradient of scale / 2."""
        return self.dimension * self.scale**2 / 4


@attrs.frozen(kw_only=True)
class WindowLowerBound(_Construction):
    """The window regret's construction: a new coordinate every round, and y*(x) = σ(x) / √T."""

    name = "window-lower-bound"
    presets: ClassVar[Mapping[str, Preset]] = dict.fromkeys(
        ("default", "paper"), Preset(algorithm="wobo", shared=WINDOW, regret=WINDOW)
    )

    rounds: int = options.number(options.SIZE, 50)

    @property
    def dimension(self) -> int:
        return self.rounds

    def solution(self, x: Tensor) -> Tensor:
        return x.sigmoid().div(self.dimension**0.5)

    def bound(self, window: int, decay: float) -> float:
        """The least regret on this window: the newest round adds scale / 4W to the gradient."""
        mass = ObjectiveWindow(window, decay).mass()
        return self.rounds * (self.scale / (4 * mass)) ** 2


class _Trial(Trial):
    def __init__(self, task: _Construction, context: Context) -> None:
        def upper(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
            return task.scale * (x[k].sigmoid() + y[k].sigmoid()).sum()

        def lower(x: Tensor, y: Tensor, batch: None) -> Tensor:
            return task.curvature / 2 * (y - task.solution(x)).square().sum()

        self._task = task
        self.problem = obo.Problem(upper=upper, lower=lower)
        self.x = context.float64_zeros(task.dimension)
        self.y = torch.zeros_like(self.x)

    def batches(self, index: int) -> tuple[None, Tensor]:
        k = index * self._task.dimension // self._task.rounds
        return None, torch.tensor([k], device=self.x.device)
