"""Figures 3 and 5: loss tuning."""

import attrs

from obo_lab.figures import presentation
from obo_lab.figures.study import Size, Study
from obo_lab.lineup import STANDARD
from obo_lab.reproduction import Request

_QUICK = Size(
    task={"data": "digits", "rounds": 8, "channels": 8},
    seeds=1,
    regret={"every": 2},
    options={"max_steps": 5},
)
_METRICS = ("lower_loss", "balanced_accuracy")


def figure3(request: Request) -> None:
    """Estimated regret, training loss and balanced accuracy of the CNN on imbalanced MNIST."""
    full = Size(task={"data": "mnist"}, seeds=3, regret={"every": 5})
    study = Study(request, "loss-tuning", full, _QUICK)
    presentation.compared(study, "figure3", study.experiments(study.lineup(STANDARD)), _METRICS)


def figure5(request: Request) -> None:
    """The same on CIFAR-10, in batches of 3,000. The full size needs a GPU."""
    full = Size(task={"data": "cifar10"}, seeds=1, regret={"every": 5})
    quick = attrs.evolve(_QUICK, task={**_QUICK.task, "batch_size": 128})
    study = Study(request, "loss-tuning", full, quick, preset="paper_cifar10")
    presentation.compared(study, "figure5", study.experiments(study.lineup(STANDARD)), _METRICS)
