"""Set `auto` against FSOBO and AOBO with tuned step sizes, and print the figures as Markdown.

    python tests/benchmarks/tuning.py drifting-ridge
    python tests/benchmarks/tuning.py hyper-cleaning --data fashion-mnist --data-dir DIR

The search runs on seed 0 and on the reported metric itself, which favours the tuned methods. It
climbs in half decades until a point beats all 26 neighbours in its grid of three step sizes.
AOBO's tolerance moves too. Further seeds then play the settings that were found.
"""

import argparse
import functools
import itertools
import math
import statistics
import warnings
from typing import NamedTuple

import attrs
import large_x
import processes
import tables
import torch

import obo_framework as obo
from obo_lab.task import Context

STEP_SIZES = "inner_lr", "linear_lr", "outer_lr"
#: AOBO's inner loop never meets a tight tolerance with a bad step size.
AOBO_CAP = 20
#: What f and g are multiplied by.
SCALES = (1e-3, 1), (1e3, 1), (1, 1e-3), (1, 1e3)


class Contest(NamedTuple):
    metric: str
    #: 1 if more is better, and -1 if less is.
    sign: int
    #: Where the search starts: the three step sizes and the tolerance, in half decades.
    start: tuple


CONTESTS = {
    "drifting-ridge": Contest("mean_upper_loss", -1, (-2, -2, 1, 0)),
    "hyper-cleaning": Contest("test_accuracy", 1, (-1, -2, 6, -2)),
    "loss-tuning": Contest("balanced_accuracy", 1, (-1, -3, -1, 0)),
    "representation": Contest("test_accuracy", 1, (-2, -2, -1, -2)),
    "distillation": Contest("test_accuracy", 1, (-2, -2, -1, -4)),
}


class Runs:
    """Plays one algorithm on one seed. Its settings are schedules, so it compiles only once."""

    def __init__(self, task, name, seed):
        self.task, self.values, self.scales = task, {}, torch.ones(2)
        self.names = {"auto": (), "fsobo": STEP_SIZES, "aobo": (*STEP_SIZES, "tol")}[name]
        options = {key: lambda _, key=key: self.values.get(key, 1.0) for key in self.names}
        options |= {"max_steps": AOBO_CAP} if name == "aobo" else {}
        torch.manual_seed(seed)
        self.trial = trial = task.start(Context(seed=seed))
        scales, upper, lower = self.scales, trial.problem.upper, trial.problem.lower
        problem = attrs.evolve(
            trial.problem,
            upper=lambda x, y, batch: scales[0] * upper(x, y, batch),
            lower=lambda x, y, batch: scales[1] * lower(x, y, batch),
        )
        algorithm = obo.algorithm(name, **options)
        self.optimizer = obo.Optimizer(problem, algorithm, x=trial.x, y=trial.y, compile=True)
        self.first_state = self.optimizer.state_dict()

    def score(self, point=(), scales=(1, 1)):
        """The task's metric after a whole run, or the worst possible if the run diverges."""
        contest, upper_losses = CONTESTS[self.task.name], []
        self.values = {name: 10 ** (at / 2) for name, at in zip(self.names, point, strict=True)}
        self.scales.copy_(torch.tensor(scales))
        self.optimizer.load_state_dict(self.first_state)
        try:
            for index in range(self.task.rounds):
                lower, upper = self.trial.batches(index)
                upper_losses.append(self.optimizer.step(lower=lower, upper=upper).upper_loss)
        except obo.NonFiniteError:
            found = -contest.sign * math.inf
        else:
            mean = {"mean_upper_loss": statistics.fmean(upper_losses) / scales[0]}
            found = (mean | self.trial.evaluate(self.task.rounds))[contest.metric]
        processes.progress(f"{self.task.name} {point} {scales}: {found:.4f}")
        return found


def neighbours(point):
    """Those along each axis, and then the rest of the grid of step sizes."""
    moves = [
        move
        for move in itertools.product((0, 1, -1), repeat=len(point))
        if any(move) and not (any(move[:3]) and any(move[3:]))
    ]
    for move in sorted(moves, key=lambda move: sum(map(abs, move))):
        yield tuple(at + by for at, by in zip(point, move, strict=True))


def tune(runs):
    """A point that no neighbour beats, and how many runs it took to find."""
    contest = CONTESTS[runs.task.name]
    merit = functools.cache(lambda point: contest.sign * runs.score(point))
    best = contest.start[: len(runs.names)]
    while better := next((p for p in neighbours(best) if merit(p) > merit(best)), None):
        best = better
    return best, merit.cache_info().currsize


def row(label, settings, scores):
    cells = {f"Seed {seed}": f"{score:.4f}" for seed, score in enumerate(scores)}
    return {"Algorithm": label, "Settings": settings, **cells}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=CONTESTS)
    parser.add_argument("--data")
    parser.add_argument("--data-dir")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--algorithms", nargs="+", default=["auto", "fsobo", "aobo"])
    parser.add_argument("--rescaled", action="store_true", help="also scale f and g for auto")
    settings = parser.parse_args()
    warnings.simplefilter("ignore", obo.SolverWarning)  # Most of a grid is badly tuned.
    data = {name: value for name in ("data", "data_dir") if (value := getattr(settings, name))}
    make = large_x.TASKS.get(settings.task, functools.partial(obo.part, "task", settings.task))
    task, rows = make(**data), []
    for name in settings.algorithms:
        seeds = [Runs(task, name, seed) for seed in range(settings.seeds)]
        if name == "auto":
            for scales in ((1, 1), *(SCALES if settings.rescaled else ())):
                scores = [runs.score(scales=scales) for runs in seeds]
                rows.append(row(name, "f × {:g}, g × {:g}".format(*scales), scores))
        else:
            best, tried = tune(seeds[0])
            scores = [runs.score(best) for runs in seeds]
            found = ", ".join(f"{key}={value:.3g}" for key, value in seeds[0].values.items())
            rows.append(row(name, f"{found} (of {tried} runs)", scores))
    tables.show(settings.task, f"`{CONTESTS[settings.task].metric}`", rows)


if __name__ == "__main__":
    main()
