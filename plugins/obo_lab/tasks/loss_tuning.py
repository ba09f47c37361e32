"""Tuning a logit-adjusted loss while the class imbalance drifts: section 5.3 of the paper."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import obo_framework as obo
from obo_framework import options
from obo_lab.data import Dataset, Samples
from obo_lab.errors import DataError
from obo_lab.task import Context, DataTask, Preset, Trial
from obo_lab.tasks.classifiers import check_model, evaluating, logits_of
from obo_lab.tasks.convnet import classifier

type Batch = tuple[Tensor, Tensor]

#: Steeper than the paper's, whose last phase is so nearly balanced that tuning ends with no gain.
_IMBALANCE = (0.4, 0.5, 0.6, 0.7)
#: A class whose shift is far below the others' gets no gradient, so that the shift drifts on.
#: A scale near zero would let its logit grow unchecked, and the test sees the logits unscaled.
_BOX = {"scale": obo.Box(1, 2.5), "shift": obo.Box(-2.5, 2.5)}
_HELD_OUT = 0.2
#: A network's g has no y*, so the meter spends a budget and its result is an estimate.
_METER = {"max_steps": 1, "linear_steps": 5}
_PAPER = Preset(
    task={
        "channels": 64,
        "imbalance": (0.6, 0.7, 0.8, 0.9),
        "bounded": False,
        "validation_mode": "train",
    },
    algorithm="aobo",
    shared={"inner_lr": 0.1, "linear_lr": 0.001, "outer_lr": 0.001},
    by_algorithm={"aobo": {"linear": "cg"}},
    regret=_METER,
)


def _factors(name: str, value: Any) -> tuple[float, ...]:
    factors = value if isinstance(value, tuple | list) else [value]
    return tuple(options.FRACTION.check(name, factor) for factor in factors)


@attrs.frozen(kw_only=True)
class LossTuning(DataTask):
    """The model trains on logits adjusted to ``σ(scale) * z + shift``; x is those two vectors.

    The upper loss is the plain cross-entropy of validation batches in which all classes are
    equally likely. A part that the data lacks is a fifth of each class of its training samples.

    Args:
        batch_size: The samples that each loss gets in each round.
        imbalance: A factor μ for each of some equal phases, in which class c is drawn in
            proportion to ``μ ** c``. With none, the data keeps its own proportions, which is the
            default for the user's data. The public sets get 0.4, 0.5, 0.6 and 0.7.
        bounded: Whether ``shift`` stays within ±2.5, and ``scale`` between 1 and 2.5.
        validation_mode: The model's mode in the upper loss. In ``"train"``, BatchNorm uses the
            balanced batch's statistics, which hides part of the bias that the test then finds.
        channels: The width of the built-in network.
        model: A network to use instead, from inputs to logits. Each trial trains a copy.
    """

    name = "loss-tuning"
    presets: ClassVar[Mapping[str, Preset]] = {
        "default": Preset(
            algorithm="itd",
            shared={"inner_lr": 0.1, "inner_steps": 1, "outer": "adam", "outer_lr": 0.05},
            regret=_METER,
        ),
        "paper": _PAPER,
        "paper_cifar10": attrs.evolve(
            _PAPER, task={**_PAPER.task, "data": "cifar10", "rounds": 600, "batch_size": 3000}
        ),
    }
    baseline = "with the loss frozen"

    rounds: int = options.number(options.FIXED_COUNT, 400)
    batch_size: int = options.number(options.SIZE, 64)
    imbalance: tuple[float, ...] | None = options.checked(_factors, None)
    bounded: bool = options.switch(True)
    validation_mode: str = options.choice("eval", "train", default="eval")
    channels: int = options.number(options.SIZE, 16)
    model: nn.Module | None = options.checked(check_model, None)

    def start(self, context: Context) -> LossTuningTrial:
        return LossTuningTrial(self, context)

    @property
    def factors(self) -> tuple[float, ...]:
        """The imbalance of each phase."""
        if self.imbalance is not None:
            return self.imbalance
        own = isinstance(self.data, Dataset) or self.data.lower().endswith(".npz")
        return () if own else _IMBALANCE


def lower(x: Mapping[str, Tensor], model: nn.Module, batch: Batch) -> Tensor:
    inputs, labels = batch
    return cross_entropy(x["scale"].sigmoid() * model(inputs) + x["shift"], labels)


def upper(x: Mapping[str, Tensor], model: nn.Module, batch: Batch) -> Tensor:
    inputs, labels = batch
    return cross_entropy(model(inputs), labels)


def deployed_upper(x: Mapping[str, Tensor], model: nn.Module, batch: Batch) -> Tensor:
    """`upper` of the model as it is tested, in evaluation mode."""
    with evaluating(model):
        return upper(x, model, batch)


class _ByClass:
    """Draws batches with given class proportions."""

    def __init__(self, samples: Samples, classes: int) -> None:
        self._samples, labels = samples, samples.labels.cpu()
        self.counts = labels.bincount(minlength=classes)
        self._rows, self._firsts = labels.argsort(stable=True), self.counts.cumsum(0) - self.counts

    def draw(self, weights: Tensor, size: int, generator: torch.Generator) -> Batch:
        labels = torch.multinomial(weights * (self.counts > 0), size, True, generator=generator)
        within = torch.randint(2**62, (size,), generator=generator) % self.counts[labels]
        return self._samples.inputs[self._rows[self._firsts[labels] + within]], labels


def _hold_out(samples: Samples, generator: torch.Generator) -> tuple[Samples, Samples]:
    """Split off a share of every class, so that a rare one is on both sides."""
    order = torch.randperm(len(samples), generator=generator)
    labels, held = samples.labels.cpu()[order], torch.zeros(len(samples), dtype=torch.bool)
    for label in labels.unique():
        rows = order[labels == label]
        if len(rows) < 2:
            raise DataError(
                f"Class {int(label)} has too few samples to set some aside. Give each class at "
                "least three, or give the data its own validation and test parts."
            )
        held[rows[: max(1, round(_HELD_OUT * len(rows)))]] = True
    return samples[~held], samples[held]


class LossTuningTrial(Trial):
    def __init__(self, task: LossTuning, context: Context) -> None:
        self._task, self._context = task, context
        data, classes = task.dataset, task.dataset.classes
        train, validation, test = data.train, data.validation, data.test
        if test is None:
            train, test = _hold_out(train, context.generator("test"))
        if validation is None:
            train, validation = _hold_out(train, context.generator("validation"))
        self._train, self._validation = _ByClass(train, classes), _ByClass(validation, classes)
        self._test = test
        if task.model is None:
            self.y = classifier(train.inputs.float(), classes, task.channels).to(context.device)
        else:
            self.y = copy.deepcopy(task.model).to(context.device)
        like = next(self.y.parameters(), torch.empty(0))
        self.x = {"scale": like.new_ones(classes), "shift": like.new_zeros(classes)}
        self.problem = obo.Problem(
            upper=deployed_upper if task.validation_mode == "eval" else upper,
            lower=lower,
            constraint=_BOX if task.bounded else None,
        )
        self.rank_weight = len(context.bounds(task.batch_size))
        if (shape := logits_of(self.y, self._placed(test.inputs[:2])).shape[1:]) != (classes,):
            raise obo.OptionError(
                f"model must give {classes} logits for a sample, one for each class; "
                f"it gave a shape of {tuple(shape)}."
            )

    def batches(self, index: int) -> tuple[Batch, Batch]:
        task, generator = self._task, self._context.generator("batches", index)
        weights = self._train.counts.double()
        if factors := task.factors:
            factor = factors[index * len(factors) // task.rounds]
            weights = factor ** torch.arange(len(weights), dtype=torch.float64)
        train = self._train.draw(weights, task.batch_size, generator)
        validation = self._validation.draw(torch.ones_like(weights), task.batch_size, generator)
        return self._share(*train), self._share(*validation)

    def _share(self, inputs: Tensor, labels: Tensor) -> Batch:
        context = self._context
        return self._placed(context.share(inputs)), context.share(labels).to(context.device)

    def _placed(self, inputs: Tensor) -> Tensor:
        # The user's model may want its integers as they are, for an embedding.
        cast = inputs.is_floating_point() or self._task.model is None
        return inputs.to(self._context.device, self.x["shift"].dtype if cast else None)

    def evaluate(self, completed: int) -> dict[str, float]:
        labels = self._test.labels.cpu()
        logits = logits_of(self.y, self._placed(self._test.inputs))
        right = (logits.argmax(1).cpu() == labels).double()
        recalls = labels.bincount(right) / labels.bincount()
        return {"balanced_accuracy": float(recalls.nanmean()), "test_accuracy": float(right.mean())}

    def summarize(self) -> dict[str, Any]:
        return {
            "logit_scales": self.x["scale"].sigmoid().tolist(),
            "logit_shifts": self.x["shift"].tolist(),
        }
