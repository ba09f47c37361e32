"""Run an experiment: its rounds, its checkpoints and its final report."""

import collections
import contextlib
import itertools
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch.utils import _pytree as pytree

import obo_framework as obo
from obo_lab import baseline, display, files
from obo_lab.experiment import Experiment
from obo_lab.folder import FORMAT, SUMMARY, Folder
from obo_lab.ranks import ALONE, Ranks
from obo_lab.result import Result
from obo_lab.stopwatch import Stopwatch
from obo_lab.task import Context, Row
lazy from obo_lab import plots

_COUNTS = ("gradients", "hvps", "inner_steps")
_OVERHEAD = ("data", "evaluation", "logging")


def run(
    experiment: Experiment,
    out: str | Path | None = None,
    *,
    resume: bool = False,
    progress: bool = False,
    ranks: Ranks = ALONE,
) -> Result:
    """Play all the rounds of an experiment.

    Args:
        experiment: What to run.
        out: A new or empty folder for the run's files. Without one, nothing is written.
        resume: Whether to go on with the same run in that folder, from its last checkpoint.
        progress: Whether to show a progress bar.
        ranks: The processes that share each batch. Only the first writes.
    """
    return Run(experiment, ranks, progress=progress).complete(out, resume=resume)


class Run:
    """An experiment in progress. After an error, ``result`` has the rounds that were completed."""

    def __init__(
        self, experiment: Experiment, ranks: Ranks, *, progress: bool = False, plots: bool = True
    ) -> None:
        self._watch = Stopwatch()
        ranks.check_device(experiment.device)
        self._experiment, self._ranks = experiment, ranks
        self._progress, self._plots = progress and ranks.leads, plots and ranks.leads
        context = Context(
            seed=experiment.seed, device=experiment.device, rank=ranks.rank, ranks=ranks.size
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(experiment.seed)
            self._trial = trial = experiment.task.start(context)
        shared: dict[str, Any] = {
            "compile": experiment.compile,
            "process_group": ranks.group,
            "rank_weight": trial.rank_weight,
        }
        self._optimizer = obo.Optimizer(
            trial.problem,
            experiment.algorithm,
            x=trial.x,
            y=trial.y,
            seed=experiment.seed,
            **shared,
        )
        self._meter = None
        if experiment.regret is not None:
            self._meter = obo.Regret(trial.problem, **experiment.regret, **shared)
        self._evaluated: dict[str, float] = {}
        self._folder: Folder | None = None
        self.result = Result(x=trial.x, y=trial.y)

    def complete(self, out: str | Path | None = None, *, resume: bool = False) -> Result:
        """Play the remaining rounds and report. The arguments are those of `run`."""
        if out is None and resume:
            raise obo.OptionError("To resume a run, give its folder.")
        with contextlib.ExitStack() as stack:
            if out is not None:
                self.result.directory = Path(out)
                self._open(Folder(Path(out)), stack, resume=resume)
            self._watch.charge("setup")
            try:
                self._play()
            except obo.Error:
                if self._folder and self._ranks.leads and self.result.rows:
                    self._folder.append(self.result)  # They show how the failure came about.
                raise
            self._finish()
        return self.result

    def rehearse(self) -> None:
        """Take one step and record nothing. The run is of no use afterwards."""
        lower, upper = self._trial.batches(0)
        self._optimizer.step(lower=lower, upper=upper)

    def _open(self, folder: Folder, stack: contextlib.ExitStack, *, resume: bool) -> None:
        def open_and_load() -> dict[str, Any] | None:
            stack.enter_context(folder.opened(self._experiment.to_dict(), resume=resume))
            return folder.load()

        if saved := self._ranks.by_leader(open_and_load):
            self._restore(saved)
        self._ranks.by_leader(lambda: folder.rewind(saved))
        self._folder = folder

    def _restore(self, saved: Mapping[str, Any]) -> None:
        states, ranks = saved["ranks"], self._ranks
        if saved["data"] != self._fingerprint(saved["format"]):
            raise obo.CheckpointError("The data is not what the run was started with.")
        # On another number of ranks, the optimizer refuses a state that has one rank's batches.
        state = states[ranks.rank if len(states) == ranks.size else 0]
        self._optimizer.load_state_dict(state["optimizer"])
        if self._meter:
            self._meter.load_state_dict(state["regret"])
        self.result.rows, self.result.seconds = saved["rows"], saved["seconds"]
        self._evaluated = saved["evaluated"]
        self._watch.accounts.update(saved["accounts"])

    def _fingerprint(self, folder_format: int = FORMAT) -> int | None:
        dataset = getattr(self._experiment.task, "dataset", None)
        return dataset and (
            dataset.fingerprint if folder_format > 1 else dataset.format_1_fingerprint
        )

    def _save(self, folder: Folder) -> None:
        meter = self._meter and self._meter.state_dict()
        own = {"optimizer": self._optimizer.state_dict(), "regret": meter}
        state = {
            # On the CPU, or each rank would open every other's GPU to receive them.
            "ranks": self._ranks.all_gather(
                pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, own)
            ),
            "data": self._fingerprint(),
            "evaluated": self._evaluated,
            "accounts": dict(self._watch.accounts),
        }
        self._ranks.by_leader(lambda: folder.save(self.result, state))

    def _play(self) -> None:
        experiment, rows = self._experiment, self.result.rows
        last = experiment.task.rounds
        with display.progress_bar(experiment.label, last, shown=self._progress) as advance:
            advance(len(rows))
            for completed in range(len(rows) + 1, last + 1):
                self._round(completed)
                if self._folder and (
                    completed % experiment.checkpoint_every == 0 or completed == last
                ):
                    self._save(self._folder)
                advance(completed)
                self._watch.charge("logging")

    def _round(self, completed: int) -> None:
        experiment, trial, result = self._experiment, self._trial, self.result
        charge = self._watch.charge
        lower, upper = trial.batches(completed - 1)
        charge("data")
        row: Row = {"round": completed}
        if self._meter:
            self._meter.update(trial.x, trial.y, lower=lower, upper=upper)
            row["regret"] = self._meter.total
            charge("regret")
        report = self._optimizer.step(lower=lower, upper=upper)
        elapsed = charge("optimizer")
        row["upper_loss"], row["lower_loss"] = report.upper_loss, report.lower_loss
        if completed in (1, experiment.task.rounds) or completed % experiment.evaluate_every == 0:
            self._evaluated = {name: float(v) for name, v in trial.evaluate(completed).items()}
            row |= self._evaluated
            charge("evaluation")
        row.update(gradients=report.gradients, hvps=report.hvps, inner_steps=report.inner_steps)
        row["status"] = " ".join(sorted(report.status)) if report.status else "ok"
        result.rows.append(row)
        result.seconds.append(elapsed + (result.seconds[-1] if result.seconds else 0.0))

    def _finish(self) -> None:
        experiment, result = self._experiment, self.result
        result.summary = summary = self._summary()
        self._watch.charge("summary")
        runs = {experiment.label: [result]}
        if experiment.baseline and (description := experiment.task.baseline):
            control = self._baseline(description)
            runs[description] = [control]
            figures = {k: v for k, v in control.summary.items() if k in self._evaluated}
            summary["baseline"] = {"description": description, **figures}
            self._watch.charge("baseline")
        if self._folder and self._plots:
            self._draw(self._folder.directory, runs)
            self._watch.charge("plots")
        summary |= {"seconds": sum(self._watch.accounts.values()), "time": self._times()}
        if self._folder and self._ranks.leads:
            files.write_json(self._folder.directory / SUMMARY, summary)

    def _times(self) -> dict[str, float]:
        accounts, ends = self._watch.accounts, self.result.seconds
        # Going by the median leaves out compilation, which would flatter the overhead.
        median = statistics.median(b - a for a, b in itertools.pairwise([0.0, *ends]))
        overhead = sum(accounts[name] for name in _OVERHEAD)
        share = overhead / (overhead + median * len(ends))
        return {**accounts, "median_round": median, "overhead_share": share}

    def _summary(self) -> dict[str, Any]:
        experiment, rows = self._experiment, self.result.rows
        summary: dict[str, Any] = {
            "task": experiment.task.name,
            "algorithm": experiment.label,
            "seed": experiment.seed,
            "rounds": len(rows),
            **self._evaluated,
            **self._trial.summarize(),
        }
        if self._meter:
            summary |= {"regret": self._meter.total, "regret_is_estimate": self._meter.is_estimate}
        summary |= {name: sum(row[name] for row in rows) for name in _COUNTS}
        flags = [flag for row in rows if row["status"] != "ok" for flag in row["status"].split()]
        return summary | {"flagged_rounds": dict(collections.Counter(flags))}

    def _baseline(self, description: str) -> Result:
        control = attrs.evolve(
            self._experiment,
            algorithm=baseline.frozen(self._experiment.algorithm),
            label=description,
            recipe=None,
            regret=None,
            compile=False,  # One gradient a round would not repay the compilation.
            baseline=False,
        )
        control_run = Run(control, self._ranks, progress=self._progress)
        try:
            control_run.complete()
        except obo.NonFiniteError as error:  # That is a finding, and must not cost the run itself.
            control_run.result.error = str(error)
        return control_run.result

    def _draw(self, directory: Path, runs: Mapping[str, list[Result]]) -> None:
        metrics = ["regret"] if self._meter else []
        metrics += ["upper_loss", "lower_loss", *self._evaluated]
        plots.overview(directory / "metrics.png", runs, metrics, self._experiment.task.name)
        self._trial.write(directory, self.result.rows)
