"""Time a minibatch round of `auto` against one of `fsobo`, in turns, on one thread.

python tests/benchmarks/auto_cost.py
"""

import itertools
import statistics
import time

import tables
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import obo_framework as obo

#: The widths of the layers, the size of a batch, and the number of sample weights.
SHAPES = [((5, 2), 64, 300), ((784, 10), 1000, 45_000), ((784, 256, 256, 10), 256, 45_000)]
TURNS, ROUNDS = 6, 16


def upper(weights, model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def lower(weights, model, batch):
    losses = cross_entropy(model(batch[0]), batch[1], reduction="none")
    penalty = sum(parameter.square().sum() for parameter in model.parameters())
    return (weights[batch[2]].sigmoid() * losses).mean() + 1e-3 * penalty


def ratio(widths, size, count, compile):
    def batch():
        labels, rows = torch.randint(widths[-1], (size,)), torch.randint(count, (size,))
        return torch.randn(size, widths[0]), labels, rows

    def build(name):
        layers = [m for pair in itertools.pairwise(widths) for m in (nn.Linear(*pair), nn.ReLU())]
        x, y = torch.zeros(count), nn.Sequential(*layers[:-1])
        return obo.Optimizer(obo.Problem(upper=upper, lower=lower), name, x=x, y=y, compile=compile)

    def turn(optimizer):
        stream = [(batch(), batch()) for _ in range(ROUNDS)]
        began = time.process_time()
        for train, validation in stream:
            optimizer.step(lower=train, upper=validation)
        return time.process_time() - began

    auto, fsobo = build("auto"), build("fsobo")
    return statistics.median([turn(auto) / turn(fsobo) for _ in range(2 + TURNS)][2:])


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = [
        {"Layers": shape[0], "Batch": shape[1]}
        | {
            mode: tables.judged(ratio(*shape, mode == "Compiled"), at_most=1.25)
            for mode in ("Eager", "Compiled")
        }
        for shape in SHAPES
    ]
    tables.show("A round of `auto` over one of `fsobo`", tables.machine(), rows)
