"""Set `auto` against plain Adam with x frozen, on many generated problems.

    python tests/benchmarks/wide_trial.py tuning
    python tests/benchmarks/wide_trial.py unseen

Change `auto` by the problems of the first half alone. Those of the second are for reporting.
"""

import argparse
import math
import statistics
import warnings

import tables
import torch
from varied_problems import Instance, recipe

import obo_framework as obo

HALVES = {"tuning": range(60), "unseen": range(60, 120)}
ADAM_STEPS = 1e-3, 1e-2


def reference(number):
    """The test loss of plain Adam, at the better of its step sizes."""
    losses = []
    for lr in ADAM_STEPS:
        instance = Instance(recipe(number))
        instance.train_plainly(lr, range(instance.recipe.rounds))
        losses.append(instance.test_loss())
    return min(losses)


def tuned(number, algorithm="auto"):
    """The test loss after a run, and the flags that the run raised."""
    instance, flags = Instance(recipe(number)), set()
    optimizer = obo.Optimizer(instance.problem, algorithm, x=instance.x, y=instance.y)
    try:
        for lower, upper in instance.batches(range(instance.recipe.rounds)):
            flags |= optimizer.step(lower=lower, upper=upper).status
    except obo.NonFiniteError:
        return math.inf, flags | {obo.Status.NONFINITE}
    return instance.test_loss(), flags


def summary(ratios):
    """``ratios`` has each problem's test loss over the reference's, by its number."""
    mattering = [ratio for number, ratio in ratios.items() if recipe(number).x_matters]
    return {
        "Problems": len(ratios),
        "Median ratio": tables.number(statistics.median(ratios.values())),
        "Worst": tables.number(max(ratios.values())),
        "Above 1.25": sum(ratio > 1.25 for ratio in ratios.values()),
        "Above 2": sum(ratio > 2 for ratio in ratios.values()),
        "Below 1, where x matters": f"{sum(r < 1 for r in mattering)} of {len(mattering)}",
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("half", choices=HALVES)
    half = parser.parse_args().half
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", obo.SolverWarning)  # The table has the flags.
    ratios, rows = {}, []
    for number in HALVES[half]:
        loss, flags = tuned(number)
        ratios[number] = loss / reference(number)
        shown = {"Ratio": tables.number(ratios[number]), "Flags": " ".join(sorted(flags))}
        rows.append({"Problem": recipe(number), **shown})
    tables.show("Each problem", "The test loss of `auto` over that of plain Adam.", rows)
    tables.show(f"The {half} half", tables.machine(), [summary(ratios)])


if __name__ == "__main__":
    main()
