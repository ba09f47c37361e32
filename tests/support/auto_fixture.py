"""The runs of `auto`'s parts of which tests/fixtures keeps format-1 checkpoints."""

import attrs
import torch

import obo_framework as obo

SAVED_AFTER = 30
PROBLEM = obo.Problem(
    lower=lambda x, y, _: (y - x).square().sum(), upper=lambda x, y, _: (y - 3).square().sum()
)
ALGORITHMS = {
    "auto": obo.algorithm("auto"),
    "penalty": attrs.evolve(obo.algorithm("auto"), estimator="penalty"),
    "momentum": attrs.evolve(obo.algorithm("auto"), outer=("gd", {"momentum": 0.5})),
}


def build(name):
    return obo.Optimizer(PROBLEM, ALGORITHMS[name], x=torch.zeros(2), y=torch.zeros(2), seed=0)


def play(optimizer, rounds):
    for _ in range(rounds):
        optimizer.step(lower=None, upper=None)
    return optimizer
