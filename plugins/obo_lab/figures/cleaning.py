"""Figures 1, 2 and 4: hyper-cleaning."""

from collections.abc import Mapping

import attrs

from obo_lab import display, files, plots
from obo_lab.comparison import Comparison
from obo_lab.figures import presentation
from obo_lab.figures.study import Size, Study
from obo_lab.lineup import STANDARD, WINDOWED
from obo_lab.reproduction import Request
from obo_lab.task import Options

_FULL = Size(task={"data": "mnist"}, seeds=5, regret={"every": 20})
_QUICK = Size(
    task={"data": "digits", "rounds": 12, "batch_size": 64},
    seeds=1,
    regret={"every": 4},
    options={"max_steps": 5},
)
_METRICS = ("lower_loss", "test_accuracy")
#: The paper's text gives the setting that is held in each panel, but not those that vary.
_BY_SIZE = [{"window": size, "decay": 0.9} for size in (1, 2, 5, 10)]
_BY_DECAY = [{"window": 5, "decay": decay} for decay in (0.5, 0.7, 0.9)]


def figure1(request: Request) -> None:
    """Standard regret, training loss and accuracy under noise that rises in three steps."""
    study = Study(request, "hyper-cleaning", _FULL, _QUICK)
    presentation.compared(study, "figure1", study.experiments(study.lineup(STANDARD)), _METRICS)


def figure4(request: Request) -> None:
    """Window regret, training loss and accuracy under noise that rises gradually."""
    study = Study(request, "hyper-cleaning", _FULL, _QUICK)
    experiments = study.experiments(
        study.lineup(WINDOWED), task={"drift": "gradual"}, window={"window": 10, "decay": 0.9}
    )
    presentation.compared(study, "figure4", experiments, _METRICS)


def figure2(request: Request) -> None:
    """WOBO's window regret for several w and η, and the running times of Figure 1's algorithms."""
    study = Study(request, "hyper-cleaning", _FULL, _QUICK)
    wobo, *others = study.lineup(["wobo", *STANDARD])
    windows = {_label(window): window for window in _BY_SIZE + _BY_DECAY}
    timed = study.experiments(others, metered=False)
    experiments = [
        attrs.evolve(study.experiments([wobo], window=window)[0], label=label, task=timed[0].task)
        for label, window in windows.items()
    ]
    comparison, times = study.run(experiments), study.run(timed, "timed")
    if not request.ranks.leads:
        return
    title = presentation.caption("Figure 2", experiments[0], comparison)
    presentation.tabulate(comparison, request.out, title)
    times.show("Running times")
    times.write(request.out / "timed", title)
    _fit(comparison, windows, request)
    figure, axes = plots.panels(3)
    for panel, varied in zip(axes, (_BY_SIZE, _BY_DECAY), strict=False):
        runs = {label: comparison.runs[label] for label in map(_label, varied)}
        presentation.draw_regret(panel, runs, experiments[0])
    presentation.draw_times(axes[2], times)
    presentation.save(figure, request.out / "figure2.png", title)


def _label(window: Options) -> str:
    return f"window={window['window']}, decay={window['decay']}"


def _fit(comparison: Comparison, windows: Mapping[str, Options], request: Request) -> None:
    regrets = {
        presentation.mass(windows[label]): sum(found) / len(found)
        for label, found in presentation.final_regrets(comparison).items()
    }
    power = presentation.exponent(regrets)
    display.say(f"WOBO's window regret goes as W^{power:.2f}; Theorem 4.2's bound goes as W^-2.")
    files.write_json(request.out / "exponents.json", {"wobo": power})
