"""The tables and panels that the figures share."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from obo_lab import display, files, plots
from obo_lab.comparison import Comparison
from obo_lab.experiment import Experiment
from obo_lab.figures.study import Study
from obo_lab.result import Result
from obo_lab.task import DataTask, Options
from obo_plugins import ObjectiveWindow


def compared(
    study: Study, name: str, experiments: Sequence[Experiment], metrics: Sequence[str]
) -> None:
    """Run a figure with panels for the regret, each of these metrics, and the running time."""
    comparison = study.run(experiments)
    if not study.request.ranks.leads:
        return
    title = caption(name.replace("figure", "Figure "), experiments[0], comparison)
    tabulate(comparison, study.request.out, title)
    figure, axes = plots.panels(len(metrics) + 2, 2)
    draw_regret(axes[0], comparison.runs, experiments[0])
    for panel, metric in zip(axes[1:], metrics, strict=False):
        plots.draw(panel, comparison.runs, metric)
        _interleave(panel)
    draw_times(axes[-1], comparison)
    save(figure, study.request.out / f"{name}.png", title)


def _interleave(panel: Axes) -> None:
    """Put markers at other places on each curve, so that curves which coincide can be seen."""
    for at, line in enumerate(panel.lines):
        line.set(marker="os^Dv"[at % 5], markersize=4, markevery=(0.2 * at / len(panel.lines), 0.2))


def caption(name: str, experiment: Experiment, comparison: Comparison) -> str:
    """A title that states the size of what was run."""
    task, every = experiment.task, _sampling(experiment)
    seeds = len(next(iter(comparison.runs.values())))
    facts = [task.dataset.name] if isinstance(task, DataTask) else []
    facts += [f"{task.rounds:,} rounds", f"{seeds} seed{'s' * (seeds > 1)}"]
    facts += [f"regret sampled every {every} rounds"] if every > 1 else []
    return f"{name}: {task.name}, {', '.join(facts)}"


def tabulate(comparison: Comparison, directory: Path, title: str) -> None:
    """Print and save the comparison, its ranking by regret, and the rounds that were flagged."""
    comparison.show(title)
    comparison.write(directory, title)
    if rows := ranking(comparison):
        header = ["algorithm", "regret", "above the lowest (%)", "its deviation", "seeds won"]
        files.write_csv(directory / "ranking.csv", header, rows)
        shown = [list(map(display.number, row)) for row in rows]
        display.show_table("Regret, compared seed by seed", header, shown)
    for label, results in comparison.runs.items():
        flags = [result.summary.get("flagged_rounds", {}) for result in results]
        rounds = sum(len(result.rows) for result in results)
        for flag in sorted({flag for counts in flags for flag in counts}):
            count = sum(counts.get(flag, 0) for counts in flags)
            display.say(f"{label}: {flag} in {count:,} of {rounds:,} rounds.")


def final_regrets(comparison: Comparison) -> dict[str, list[float]]:
    """The regret with each seed, of those that finished with all of them."""
    return {
        label: [result.summary["regret"] for result in results]
        for label, results in comparison.runs.items()
        if all("regret" in result.summary for result in results)
    }


def ranking(comparison: Comparison) -> list[list[str | float | int]]:
    """From the lowest mean regret up.

    All share each seed's stream, so differences within a seed show gaps that the spread between
    seeds would hide.
    """
    regrets = final_regrets(comparison)
    labels = sorted(regrets, key=lambda label: sum(regrets[label]))
    table = np.array([regrets[label] for label in labels])
    if not table.any():
        return []
    excess = 100 * (table - table[0]) / table[0].mean()
    wins = (table == table.min(0)).sum(1)
    return [
        [label, float(own.mean()), float(gap.mean()), float(gap.std(ddof=len(gap) > 1)), int(won)]
        for label, own, gap, won in zip(labels, table, excess, wins, strict=True)
    ]


def mass(window: Options) -> float:
    """W."""
    return ObjectiveWindow(window["window"], window["decay"]).mass()


def exponent(regret_by_mass: Mapping[float, float]) -> float:
    """The p of the least-squares fit of ``regret = c * W ** p`` on logarithmic axes."""
    points = [(w, regret) for w, regret in regret_by_mass.items() if regret > 0]
    if len(points) < 2:
        return float("nan")
    masses, regrets = np.log(points).T
    return float(np.polyfit(masses, regrets, 1)[0])


def draw_times(panel: Axes, comparison: Comparison) -> None:
    """A bar for each algorithm's own time, in the colour of its curves."""
    for at, label in enumerate(comparison.runs):
        mean, spread = comparison.figures(label).get("seconds", (np.nan, 0))
        panel.bar(plots.literal(label), mean, yerr=spread or None, color=f"C{at % 10}")
    panel.set_ylabel("optimizer seconds")


def draw_regret(panel: Axes, runs: Mapping[str, list[Result]], experiment: Experiment) -> None:
    """Draw regret at the end of each sampling interval, between which its estimate may fall."""
    every = _sampling(experiment)
    thinned = {
        label: [attrs.evolve(r, rows=r.rows[every - 1 : -1 : every] + r.rows[-1:]) for r in results]
        for label, results in runs.items()
    }
    plots.draw(panel, thinned, "regret")
    if panel.lines:  # There are none if every run failed.
        _interleave(panel)
        panel.legend(frameon=False, fontsize="small")
        finals = [np.asarray(line.get_ydata())[-1] for line in panel.lines]
        if max(finals) > 100 * min(finals) > 0:
            panel.set_yscale("log")


def _sampling(experiment: Experiment) -> int:
    return int((experiment.regret or {}).get("every", 1))


def save(figure: Figure, path: Path, title: str) -> None:
    figure.suptitle(plots.literal(title))
    with files.writing(path):
        figure.savefig(path)
