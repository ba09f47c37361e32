"""Online hyper-cleaning (the paper's section 5.2): learn a weight for each training sample."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import obo_framework as obo
from obo_framework import options
from obo_lab.data import Samples
from obo_lab.errors import DataError
from obo_lab.streams import Stream
from obo_lab.task import Context, DataTask, Options, Preset, Row, Trial
from obo_lab.tasks.classifiers import check_model, linear_classifier, logits_of, normalizer
from obo_lab.tasks.noise import auc, check_rates, corruptions, rate_at
lazy from obo_lab.tasks import cleaning_report

type Batch = Mapping[str, Tensor]
_CLASS = options.Range("a whole number, 0 or above", lambda n: n >= 0, whole=True)

# Here ``outer_lr`` is for each training sample: see `HyperCleaning.defaults`.
_DEFAULT = Preset(
    shared={"inner_lr": 0.5, "linear_lr": 0.1, "outer_lr": 0.03},
    by_algorithm={
        "aobo": {"tol": 0.05},
        "wobo": {"tol": 2.0, "max_steps": 20},
        "oagd": {"linear_steps": 5},
        # These see only a few steps of y's response to x, so their hypergradients are smaller.
        "itd": {"outer_lr": 0.15},
        "obbo": {"outer_lr": 0.15},
        "darts": {"outer_lr": 0.75},
    },
)
_REGRET_SAMPLES = 100
_PAPER = Preset(
    task={"weighting": "logits", "normalize": False, "rounds": 3000, "batch_size": 1000},
    algorithm="aobo",
    shared={"inner_lr": 0.05, "linear_lr": 0.01, "outer_lr": 0.05, "linear_steps": 5, "tol": 0.1},
)


class Splits(NamedTuple):
    """The data as the task uses it."""

    #: Where in the data set's training part the samples of ``train`` are.
    rows: Tensor
    train: Samples
    #: None if no labels can be trusted.
    validation: Samples | None
    test: Samples | None


@attrs.frozen(kw_only=True)
class HyperCleaning(DataTask):
    """Learn a weight for each training sample, so that wrong labels stop harming a classifier.

    Args:
        batch_size: The samples in each batch. By default 1,000, or a quarter of a smaller set.
        weighting: Whether σ(w) multiplies a sample's ``"loss"``, or its ``"logits"``.
        noise: ``"targeted"`` turns labels into ``target_class``, and ``"uniform"`` into any other
            class. The default is targeted for a public data set, and ``"none"`` for the user's.
        noise_rates: The shares of corrupted samples that the stream goes through.
        drift: ``"stepped"`` holds each rate for an equal phase. ``"gradual"`` moves from one
            to the next, a little every 20 rounds.
        target_class: The label that targeted noise gives.
        ridge: The lower loss has the penalty ``ridge * ‖y‖² / 2``.
        normalize: Whether to centre and scale the inputs. By default, unless a model is given.
        model: A module from inputs to logits, which each run copies. By default it is linear.
    """

    name = "hyper-cleaning"
    presets = {"default": _DEFAULT, "paper": _PAPER}  # noqa: RUF012
    baseline = "without cleaning"

    rounds: int = options.number(options.FIXED_COUNT, 3000)
    batch_size: int | None = options.number(options.SIZE, None)
    weighting: str = options.choice("loss", "logits", default="loss")
    noise: str | None = options.choice("targeted", "uniform", "none", default=None)
    noise_rates: tuple[float, ...] = options.checked(check_rates, (0.1, 0.2, 0.3))
    drift: str = options.choice("stepped", "gradual", default="stepped")
    target_class: int = options.number(_CLASS, 1)
    ridge: float = options.number(options.OFFSET, 1e-3)
    normalize: bool | None = options.choice(True, False, default=None)
    model: nn.Module | None = options.checked(check_model, None)

    @property
    def added_noise(self) -> str:
        """The noise in effect."""
        return self.noise or ("targeted" if self.dataset.clean else "none")

    @functools.cached_property
    def splits(self) -> Splits:
        """Where the labels are taken to be right, a quarter is held out for validation."""
        dataset = self.dataset
        train, validation, test = dataset.train, dataset.validation, dataset.test
        if len(train) < 4:
            raise DataError(f"At least 4 training samples are needed; there are {len(train)}.")
        rows = torch.arange(len(train))
        if validation is None and (dataset.clean or self.added_noise != "none"):
            shuffled = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))
            held_out, rows = shuffled[: len(train) // 4], shuffled[len(train) // 4 :].sort().values
            train, validation = train[rows], train[held_out]
        if self.model is None and not train.inputs.is_floating_point():
            raise DataError(f"The linear model needs float inputs; they are {train.inputs.dtype}.")
        if not (self.model is None if self.normalize is None else self.normalize):
            return Splits(rows, train, validation, test)
        normal = normalizer(train.inputs)
        others = (part and Samples(normal(part.inputs), part.labels) for part in (validation, test))
        return Splits(rows, Samples(normal(train.inputs), train.labels), *others)

    def start(self, context: Context) -> Trial:
        return CleaningTrial(self, context)

    def defaults(self, preset: str, algorithm: str) -> dict[str, Any]:
        chosen = super().defaults(preset, algorithm)
        if preset == "default":
            # A weight's gradient is 1/batch and it is in batch/samples of the rounds.
            chosen["outer_lr"] = round(chosen["outer_lr"] * len(self.splits.train), 6)
        return chosen

    def regret_defaults(self, preset: str) -> Options:
        # One accurate solve costs as much as hundreds of rounds.
        return {"every": math.ceil(self.rounds / _REGRET_SAMPLES)}


def validation_loss(weights: Tensor, model: nn.Module, batch: Batch) -> Tensor:
    return cross_entropy(model(batch["inputs"]), batch["labels"])


def robust_loss(weights: Tensor, model: nn.Module, batch: Batch) -> Tensor:
    """The chance of a wrong draw from the prediction, for validation on untrusted labels.

    The cross-entropy of such labels is lowest when they are all fitted, so it would clean nothing.
    """
    losses = cross_entropy(model(batch["inputs"]), batch["labels"], reduction="none")
    return 1 - torch.exp(-losses).mean()


@attrs.frozen
class WeightedLoss:
    """The lower loss."""

    weighting: str
    ridge: float

    def __call__(self, weights: Tensor, model: nn.Module, batch: Batch) -> Tensor:
        logits, trust = model(batch["inputs"]), weights[batch["index"]].sigmoid()
        if self.weighting == "logits":
            loss = cross_entropy(trust[:, None] * logits, batch["labels"])
        else:
            loss = (trust * cross_entropy(logits, batch["labels"], reduction="none")).mean()
        return loss + self.ridge / 2 * sum(p.square().sum() for p in model.parameters())


class CleaningTrial(Trial):
    def __init__(self, task: HyperCleaning, context: Context) -> None:
        _, train, validation, test = task.splits
        classes, device, kind = task.dataset.classes, context.device, task.added_noise
        if kind == "targeted" and task.target_class >= classes:
            raise obo.OptionError(
                f"target_class must be from 0 to {classes - 1}; received {task.target_class}."
            )
        self._task, self._labels = task, train.labels.to(device)
        self._test = test and Samples(test.inputs.to(device), test.labels.to(device))
        self._thresholds, self._corrupted = corruptions(
            self._labels, classes, kind, task.target_class, context.generator("noise")
        )
        size = task.batch_size or min(1000, math.ceil(len(train) / 4))
        columns = {"inputs": train.inputs, "index": torch.arange(len(train))}
        self._lower = Stream(columns, size, context, "lower")
        self._upper = Stream(attrs.asdict(validation or train), size, context, "upper")
        self.rank_weight = len(self._lower.rows)
        self._labels_at = functools.lru_cache(maxsize=1)(self._corrupt)
        model = linear_classifier(train.inputs, classes) if task.model is None else task.model
        self.y = copy.deepcopy(model).to(device)
        dtype = torch.float64 if train.inputs.dtype == torch.float64 else torch.float32
        self.x = torch.zeros(len(train), dtype=dtype, device=device)
        self.problem = obo.Problem(
            upper=robust_loss if validation is None else validation_loss,
            lower=WeightedLoss(task.weighting, task.ridge),
        )

    def _corrupt(self, rate: float) -> Tensor:
        return torch.where(self._thresholds < rate, self._corrupted, self._labels)

    def labels(self, index: int) -> Tensor:
        """Every training sample's label in a round."""
        task = self._task
        return self._labels_at(rate_at(index, task.rounds, task.noise_rates, task.drift))

    def batches(self, index: int) -> tuple[Batch, Batch]:
        lower = self._lower.batch(index)
        lower["labels"] = self.labels(index).index_select(0, lower["index"])
        return lower, self._upper.batch(index)

    def evaluate(self, completed: int) -> dict[str, float]:
        metrics, trust = {}, self.x.sigmoid()
        if self._test is not None:
            hits = logits_of(self.y, self._test.inputs).argmax(1) == self._test.labels
            metrics["test_accuracy"] = int(hits.sum()) / len(hits)
        if self._task.added_noise == "none":
            return metrics | {"mean_weight": float(trust.mean())}
        wrong = self.labels(completed - 1) != self._labels
        return metrics | {
            "right_label_weight": float(trust[~wrong].mean()),
            "wrong_label_weight": float(trust[wrong].mean()),
        }

    def summarize(self) -> dict[str, Any]:
        task = self._task
        summary: dict[str, Any] = {"data": task.dataset.name}
        if task.splits.validation is None:
            summary["validation"] = "none given: a robust loss on the training labels stood in"
        if task.added_noise != "none":
            labels = self.labels(task.rounds - 1)
            wrong, target = labels != self._labels, labels == task.target_class
            summary["noise_auc"] = auc(-self.x, wrong)
            if task.added_noise == "targeted":  # The label alone gives most of these away.
                summary["noise_auc_in_target_class"] = auc(-self.x[target], wrong[target])
        return summary

    def write(self, directory: Path, rows: Sequence[Row]) -> None:
        task = self._task
        labels = self.labels(task.rounds - 1).cpu()
        wrong = None if task.added_noise == "none" else labels != self._labels.cpu()
        names = task.dataset.class_names or range(task.dataset.classes)
        named = [names[label] for label in labels.tolist()]
        cleaning_report.write_weights(directory, self.x.cpu(), task.splits.rows, named, wrong)
        cleaning_report.plot_weights(directory, self.x.cpu(), rows, wrong)
