"""Several algorithms over several seeds, on identical streams."""

import collections
import contextlib
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import obo_framework as obo
from obo_lab import display, files, plots
from obo_lab.errors import DataError, FolderError
from obo_lab.experiment import Experiment
from obo_lab.folder import SUMMARY
from obo_lab.ranks import ALONE, Ranks
from obo_lab.result import Result
from obo_lab.runner import Run

_PER_ROUND = ("round", "gradients", "hvps", "inner_steps", "status")


@attrs.frozen
class Comparison:
    """The results of each experiment, by its label, in the order of the seeds."""

    runs: dict[str, list[Result]]

    @property
    def metrics(self) -> list[str]:
        """What was recorded along the way: regret, the losses and the task's own metrics."""
        firsts = [result.rows[0] for runs in self.runs.values() for result in runs if result.rows]
        return [
            name
            for name in dict.fromkeys(k for row in firsts for k in row)
            if name not in _PER_ROUND
        ]

    def figures(self, label: str) -> dict[str, tuple[float, float]]:
        """The mean and the standard deviation of each final figure, over the finished runs."""
        values = collections.defaultdict(list)
        for result in self.runs[label]:
            if result.error:
                continue
            final: dict[str, Any] = (
                {"regret": None} | result.summary | {"seconds": result.seconds[-1]}
            )
            for name, value in final.items():
                if isinstance(value, float) or name in ("gradients", "hvps"):
                    values[name].append(value)
        return {
            name: (float(np.mean(found)), float(np.std(found, ddof=1)) if len(found) > 1 else 0.0)
            for name, found in values.items()
        }

    def show(self, title: str) -> None:
        """Print the table, and why any run ended early."""
        figures = {label: self.figures(label) for label in self.runs}
        columns = list(dict.fromkeys(name for row in figures.values() for name in row))
        rows = [
            [label, self._finished(label), *(_cell(row.get(name)) for name in columns)]
            for label, row in figures.items()
        ]
        header = ["algorithm", "finished", *(name.replace("_", " ") for name in columns)]
        display.show_figures(title, header, rows)
        results = [(label, result) for label, runs in self.runs.items() for result in runs]
        if any(result.summary.get("regret_is_estimate") for _, result in results):
            display.say(
                "Regret is an estimate: rounds were sampled, or a solve used up its budget."
            )
        for label, result in results:
            if result.error:
                display.say(f"{label}, seed {result.summary['seed']}: {result.error}")

    def _finished(self, label: str) -> str:
        return f"{sum(not result.error for result in self.runs[label])}/{len(self.runs[label])}"

    def write(self, directory: Path, title: str) -> None:
        """Save the table, every run's summary, and the plots against rounds and against time."""
        figures = {label: self.figures(label) for label in self.runs}
        files.write_csv(
            directory / "comparison.csv",
            ["algorithm", "finished", "figure", "mean", "standard_deviation"],
            (
                [label, sum(not result.error for result in self.runs[label]), name, *pair]
                for label, row in figures.items()
                for name, pair in row.items()
            ),
        )
        summaries: dict[str, Any] = {
            label: [result.summary | {"error": result.error} for result in results]
            for label, results in self.runs.items()
        }
        files.write_json(directory / SUMMARY, summaries)
        if self.metrics:
            plots.overview(directory / "by-round.png", self.runs, self.metrics, title)
            plots.overview(directory / "by-time.png", self.runs, self.metrics, title, "seconds")


def _cell(figure: tuple[float, float] | None) -> str:
    if figure is None:
        return "-"
    mean, spread = figure
    if spread <= 1e-12 * abs(mean):  # Equal figures, but for the rounding of their mean.
        return display.number(mean)
    return f"{display.number(mean)} ± {display.number(float(f'{spread:.2g}'))}"


def compare(
    experiments: Sequence[Experiment],
    seeds: Iterable[int] = (0, 1, 2),
    out: str | Path | None = None,
    *,
    resume: bool = False,
    progress: bool = False,
    ranks: Ranks = ALONE,
) -> Comparison:
    """Run each experiment with each seed. A run that fails does not end the others.

    Args:
        experiments: What to compare. Their labels must differ.
        seeds: One seed gives every experiment the same start and the same stream.
        out: A folder under which each run keeps its metrics and checkpoint.
        resume: Whether to go on with the runs in that folder.
        progress: Whether to show a progress bar for each run.
        ranks: The processes among which the runs are dealt out. All get the whole result.
    """
    labels = [experiment.label for experiment in experiments]
    if len(set(labels)) < len(labels):
        raise obo.OptionError(f"The experiments' labels must differ; received {labels}.")
    jobs = [
        (at, attrs.evolve(experiment, seed=seed, baseline=False))
        for seed in seeds
        for at, experiment in enumerate(experiments)
    ]
    if ranks.size > 1:  # Runs of one algorithm take about as long as each other.
        jobs.sort(key=lambda job: job[0])
    runs: dict[str, list[Result]] = {label: [] for label in labels}
    for experiment in experiments:
        _rehearse(experiment)
    # Ranks meet after each wave, so that none waits longer than one run for the others.
    for first in range(0, len(jobs), ranks.size):
        wave, mine = jobs[first : first + ranks.size], None
        if ranks.rank < len(wave):
            at, experiment = wave[ranks.rank]
            name = f"{at + 1}-{files.safe_name(experiment.label)}/seed-{experiment.seed}"
            folder = None if out is None else Path(out, name)
            mine = _attempt(experiment, folder, resume=resume, progress=progress and ranks.leads)
        for (_, experiment), result in zip(wave, ranks.all_gather(mine), strict=False):
            assert result is not None
            runs[experiment.label].append(result)
    return Comparison(runs)


def _rehearse(experiment: Experiment) -> None:
    """Play a round off the clock, or the first algorithm would pay for PyTorch's lazy imports."""
    # Whatever goes wrong here goes wrong again in the real run, which reports it.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        Run(attrs.evolve(experiment, compile=False, regret=None), ALONE).rehearse()


def _attempt(experiment: Experiment, out: Path | None, *, resume: bool, progress: bool) -> Result:
    result = Result()
    try:
        run = Run(experiment, ALONE, progress=progress, plots=False)
        result = run.result
        run.complete(out, resume=resume)
    except DataError, FolderError, obo.CheckpointError:
        raise
    except Exception as error:  # A third party's part may raise anything.
        result.error = f"{type(error).__name__}: {error}"
        result.summary = {"seed": experiment.seed, "rounds": len(result.rows)}
    return attrs.evolve(result, x=None, y=None)
