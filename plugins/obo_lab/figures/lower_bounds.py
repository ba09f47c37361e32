"""Every algorithm's regret on the two constructions, beside their bounds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes

from obo_lab import display, files, plots
from obo_lab.experiment import Experiment
from obo_lab.figures import presentation
from obo_lab.figures.study import Size, Study
from obo_lab.lineup import STANDARD, WINDOWED
from obo_lab.reproduction import Request
from obo_lab.tasks.lower_bounds import LowerBound, WindowLowerBound

_ALGORITHMS = tuple(dict.fromkeys(STANDARD + WINDOWED))
#: The constructions are not random, so one seed says all.
_FULL, _QUICK = Size(task={"rounds": 100}, seeds=1), Size(task={"rounds": 6}, seeds=1)
_DECAY = 0.99


class Case(NamedTuple):
    """One setting of a construction: its N or W, its bound, and each algorithm's regret."""

    size: float
    bound: float
    regrets: dict[str, float]


def lower_bounds(request: Request) -> None:
    """Regret against the number of blocks N, and window regret against W."""
    blocks = Study(request, LowerBound.name, _FULL, _QUICK)
    windows = Study(request, WindowLowerBound.name, _FULL, _QUICK)
    lineup, standard, windowed = blocks.lineup(_ALGORITHMS), [], []
    for count in (2, 3) if request.quick else (2, 5, 10, 20):
        experiments = blocks.experiments(lineup, task={"blocks": count}, window={"window": 1})
        task = experiments[0].task
        assert isinstance(task, LowerBound)
        regrets = _regrets(blocks, experiments, f"blocks-{count}")
        standard.append(Case(task.dimension, task.bound(), regrets))
    for size in (1, 2) if request.quick else (2, 4, 8, 16):
        experiments = windows.experiments(lineup, window={"window": size, "decay": _DECAY})
        task, meter = experiments[0].task, experiments[0].regret or {}
        assert isinstance(task, WindowLowerBound)
        bound = task.bound(meter["window"], meter["decay"])
        regrets = _regrets(windows, experiments, f"window-{size}")
        windowed.append(Case(presentation.mass(meter), bound, regrets))
    if request.ranks.leads:
        _present(standard, windowed, request, f"Lower bounds: {task.rounds:,} rounds")


def _regrets(study: Study, experiments: Sequence[Experiment], name: str) -> dict[str, float]:
    """The least regret over the seeds, or NaN for an algorithm that failed."""
    comparison = study.run(experiments, name)
    finished = presentation.final_regrets(comparison)
    for label, results in comparison.runs.items():
        for result in results:
            if result.error and study.request.ranks.leads:
                display.say(f"{label}, {name}: {result.error}")
    return {label: min(finished.get(label, [math.nan])) for label in comparison.runs}


def _present(standard: list[Case], windowed: list[Case], request: Request, title: str) -> None:
    kinds = (("regret", "N", standard), ("window regret", "W", windowed))
    figure, axes = plots.panels(2)
    for panel, (kind, symbol, cases) in zip(axes, kinds, strict=True):
        _show(kind, symbol, cases)
        _draw(panel, kind, symbol, cases)
    figure.legend(handles=list(axes[0].lines), loc="outside right center", frameon=False)
    presentation.save(figure, request.out / "lower-bounds.png", title)
    rows = [
        (kind, case.size, label, regret, case.bound)
        for kind, _, cases in kinds
        for case in cases
        for label, regret in case.regrets.items()
    ]
    header = ["kind", "N or W", "algorithm", "regret", "bound"]
    files.write_csv(request.out / "lower-bounds.csv", header, rows)
    files.write_json(request.out / "exponents.json", _exponents(windowed))
    above = sum(regret >= bound for *_, regret, bound in rows)
    display.say(f"{above} of {len(rows)} runs ended at or above their bound.")


def _exponents(cases: Sequence[Case]) -> dict[str, float]:
    return {
        label: presentation.exponent({case.size: case.regrets[label] for case in cases})
        for label in cases[0].regrets
    }


def _show(kind: str, symbol: str, cases: Sequence[Case]) -> None:
    cases = [case._replace(regrets={"(bound)": case.bound} | case.regrets) for case in cases]
    header = ["algorithm", *(f"{symbol} = {case.size:.3g}" for case in cases), "exponent"]
    rows = [
        [label, *(display.number(case.regrets[label]) for case in cases), f"{power:.2f}"]
        for label, power in _exponents(cases).items()
    ]
    display.show_table(kind.capitalize(), header, rows)


def _draw(panel: Axes, kind: str, symbol: str, cases: Sequence[Case]) -> None:
    sizes = [case.size for case in cases]
    for label in cases[0].regrets:
        regrets = [case.regrets[label] for case in cases]
        panel.loglog(sizes, regrets, "o-", markersize=3, linewidth=1.2, label=plots.literal(label))
    panel.loglog(sizes, [case.bound for case in cases], "k--", label="lower bound")
    panel.set_xticks(sizes, [f"{size:.3g}" for size in sizes])
    panel.set_xticks([], minor=True)
    panel.set(xlabel=symbol, ylabel=kind)
