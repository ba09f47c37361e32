"""Plots of runs. They use no global Matplotlib state, so they need no display."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from obo_lab import files
from obo_lab.result import Result
from obo_lab.task import Row

type Against = Literal["round", "seconds"]
type Curve = NDArray[np.float64]
#: A metric of every round is drawn as so many averages, because single batches are noisy.
_POINTS = 150


def panels(count: int, columns: int = 3) -> tuple[Figure, list[Axes]]:
    """A figure with so many panels, in rows."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(4.8 * columns, 3.6 * rows), dpi=110, layout="constrained")
    axes = [figure.add_subplot(rows, columns, at + 1) for at in range(count)]
    for panel in axes:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def literal(text: str) -> str:
    """Keep Matplotlib from reading text as mathematics, or from hiding it in a legend."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def series(rows: Sequence[Row], metric: str) -> tuple[NDArray[np.int64], Curve]:
    """The rounds in which a metric was recorded, and its values."""
    found = [row for row in rows if row.get(metric) is not None]
    rounds = np.array([row["round"] for row in found], dtype=np.int64)
    return rounds, np.array([row[metric] for row in found], dtype=np.float64)


def _curve(result: Result, metric: str, against: Against) -> tuple[Curve, Curve]:
    rounds, values = series(result.rows, metric)
    places = rounds.astype(float) if against == "round" else np.array(result.seconds)[rounds - 1]
    if not metric.endswith("_loss") or len(values) < 2 * _POINTS:
        return places, values
    starts = np.linspace(0, len(values), _POINTS + 1).astype(int)
    places, values = np.add.reduceat([places, values], starts[:-1], axis=1) / np.diff(starts)
    return places, values


def draw(
    panel: Axes, runs: Mapping[str, Sequence[Result]], metric: str, against: Against = "round"
) -> None:
    """Draw each label's mean over its finished runs, in a band of one standard deviation."""
    colors = colormaps["tab10"]
    for at, (label, results) in enumerate(runs.items()):
        curves = [_curve(result, metric, against) for result in results if not result.error]
        if not curves or not len(curves[0][0]):
            continue
        places, values = np.mean([c[0] for c in curves], axis=0), np.array([c[1] for c in curves])
        mean, color, style = values.mean(0), colors(at % 10), ("-", "--", ":")[at // 10 % 3]
        panel.plot(places, mean, style, color=color, label=literal(label), linewidth=1.4)
        if len(curves) > 1:
            spread = values.std(0, ddof=1)
            panel.fill_between(places, mean - spread, mean + spread, color=color, alpha=0.15, lw=0)
    panel.set_xlabel("round" if against == "round" else "optimizer seconds")
    panel.set_ylabel(literal(metric.replace("_", " ")))


def overview(
    path: Path,
    runs: Mapping[str, Sequence[Result]],
    metrics: Sequence[str],
    title: str,
    against: Against = "round",
) -> None:
    """Save a figure with a panel for each metric, and one legend."""
    figure, axes = panels(len(metrics), 2 if len(metrics) == 4 else 3)
    for panel, metric in zip(axes, metrics, strict=True):
        draw(panel, runs, metric, against)
    lines = {str(line.get_label()): line for panel in axes for line in panel.lines}
    if lines and len(runs) > 1:
        figure.legend(lines.values(), lines, loc="outside right upper", frameon=False)
    figure.suptitle(literal(title))
    with files.writing(path):
        figure.savefig(path)
