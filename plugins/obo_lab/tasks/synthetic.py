"""The paper's toy problem (section 5.1), whose variation is known exactly."""

from typing import Any

import attrs
import torch
from torch import Tensor

import obo_framework as obo
from obo_framework import options
from obo_lab.task import Context, Preset, Task, Trial

_PAPER = Preset(
    algorithm="aobo",
    shared={"inner_lr": 0.1, "outer_lr": 0.05, "linear_lr": 0.5},
    by_algorithm={"aobo": {"tol": 0.5}, "obbo": {"inner_steps": 10}, "wobo": {"tol": 10.0}},
)
_AMPLITUDE = 1.5


@attrs.frozen(kw_only=True)
class Synthetic(Task):
    """The paper's toy problem, in which each block of rounds tunes another entry of x.

    In block k, f = (1 − exp(−y¹⁰)) tanh(10 x_k) and g = (y − a_k)² / 2, where a_k is ±1.5.

    Args:
        block: B, the rounds in a block.
        period: n, the blocks between changes of the sign of a_k.
    """

    name = "synthetic"
    presets = {"default": _PAPER, "paper": _PAPER}  # noqa: RUF012

    block: int = options.number(options.FIXED_COUNT, 100)
    period: int = options.number(options.FIXED_COUNT, 5)

    def start(self, context: Context) -> Trial:
        return SyntheticTrial(self, context)

    def block_of(self, index: int) -> int:
        """The block, from 1, of round t = index + 1. Round B is the first of block 2."""
        return (index + 1) // self.block + 1

    def target(self, block: int) -> float:
        """a_k, which is y* in that block."""
        return -_AMPLITUDE if -(-block // self.period) % 2 else _AMPLITUDE


def upper(x: Tensor, y: Tensor, entry: Tensor) -> Tensor:
    return ((1 - torch.exp(-(y**10))) * torch.tanh(10 * x[entry])).sum()


def lower(x: Tensor, y: Tensor, target: Tensor) -> Tensor:
    return 0.5 * ((y - target) ** 2).sum()


class SyntheticTrial(Trial):
    def __init__(self, task: Synthetic, context: Context) -> None:
        self._task = task
        self.problem = obo.Problem(upper=upper, lower=lower)
        blocks = task.block_of(task.rounds - 1)
        self.x = context.float64_zeros(blocks)
        self.y = self.x.new_zeros(1)

    def batches(self, index: int) -> tuple[Any, Any]:
        block = self._task.block_of(index)
        entry = torch.tensor([block - 1], device=self.x.device)
        return self.y.new_tensor(self._task.target(block)), entry

    def evaluate(self, completed: int) -> dict[str, float]:
        target = self._task.target(self._task.block_of(completed - 1))
        return {"tracking_error": abs(float(self.y) - target)}
