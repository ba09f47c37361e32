"""A seeded generator of varied tuning problems, each with a test loss that no optimizer sees."""

import math
import random

import attrs
import torch
from torch import nn
from torch.nn import functional as F

import obo_framework as obo

CLASSES, SOURCES, VOCABULARY, LENGTH = 4, 4, 40, 6
VALIDATION, TEST = 400, 1000


@attrs.frozen
class Recipe:
    """One problem. Each field is drawn from `CHOICES`, independently of the others."""

    number: int
    model: str
    loss: str
    tuned: str
    batch: int | None
    samples: int
    features: str
    target_scale: float
    loss_scale: float
    penalty: float
    constrained: bool
    drift: str
    pretrained: bool
    rounds: int

    @property
    def x_matters(self):
        """Whether the training labels are spoilt in a way that this x can undo."""
        return self.tuned not in ("decay", "decay per tensor", "input gains")

    def __str__(self):
        return " ".join(map(str, attrs.astuple(self)))


CHOICES = {
    "model": ["linear", "linear", "mlp", "deep", "conv", "attention", "embedding"],
    "loss": ["cross-entropy", "cross-entropy", "logistic", "squared", "huber"],
    "tuned": [
        "sample weights",
        "source weights",
        "weighting network",
        "weights and decay",
        "decay",
        "decay per tensor",
        "input gains",
    ],
    "batch": [1, 4, 16, 64, 256, None],  # None is the whole set, in every round.
    "samples": [300, 1000],
    "features": ["unit", "unit", "small", "large", "mixed"],
    "target_scale": [1, 1, 0.03, 30],
    "loss_scale": [1, 1, 1e-3, 1e3],
    "penalty": [0, 1e-4, 1e-3, 1e-2],
    "constrained": [False, True],
    "drift": ["none", "none", "turning", "abrupt"],
    "pretrained": [False, False, False, True],
    "rounds": [300, 600],
}


def recipe(number):
    draw = random.Random(number)
    return Recipe(number, **{name: draw.choice(values) for name, values in CHOICES.items()})


class Pooled(nn.Module):
    def forward(self, sequences):
        return sequences.mean(1)


def network(kind, outputs):
    match kind:
        case "linear":
            body = [nn.Linear(16, outputs)]
        case "mlp":
            body = [nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, outputs)]
        case "deep":
            body = [nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()]
            body += [nn.Dropout(0.1), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, outputs)]
        case "conv":
            body = [nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 6, 2), nn.ReLU(), nn.Conv2d(6, 6, 2)]
            body += [nn.ReLU(), nn.Flatten(), nn.Linear(24, outputs)]
        case "attention":
            layer = nn.TransformerEncoderLayer(8, 1, 16, 0.0, batch_first=True)
            body = [nn.Embedding(VOCABULARY, 8), layer, Pooled(), nn.Linear(8, outputs)]
        case "embedding":
            body = [nn.Embedding(VOCABULARY, 16), Pooled(), nn.Linear(16, outputs)]
    return nn.Sequential(*body)


class Instance:
    """The data, the losses and a fresh x and y. Equal recipes give equal instances."""

    def __init__(self, recipe):
        torch.manual_seed(recipe.number)
        self.recipe, self.size = recipe, recipe.samples
        self.classifies = recipe.loss in ("cross-entropy", "logistic")
        outputs = CLASSES if recipe.loss == "cross-entropy" else 1
        self.inputs, self.ends = self._data(self.size + VALIDATION + TEST, outputs)
        self.sources = torch.arange(len(self.inputs)) % SOURCES
        training = torch.arange(len(self.inputs)) < self.size
        self.spoilt = training & (self.sources == 0) & recipe.x_matters
        self.y = network(recipe.model, outputs)
        self.x, constraint = self._hyperparameters()
        constraint = constraint if recipe.constrained else None
        self.problem = obo.Problem(upper=self.upper, lower=self.lower, constraint=constraint)
        if recipe.pretrained:
            self.train_plainly(3e-3, [0] * 200)

    def _data(self, count, outputs):
        """The inputs, and two noisy teachers' scores, between which the stream drifts."""
        if self.recipe.model in ("attention", "embedding"):
            inputs = torch.randint(VOCABULARY, (count, LENGTH))
            hidden = torch.randn(VOCABULARY, 16)[inputs].sum(1) / math.sqrt(LENGTH)
        else:
            hidden = torch.randn(count, 16)
            scales = {"unit": 1, "small": 0.05, "large": 100, "mixed": torch.logspace(-1, 3, 16)}
            inputs = hidden * scales[self.recipe.features]
            if self.recipe.model != "linear":
                hidden = hidden + (hidden @ torch.randn(16, 16) / 4).abs() - 0.8
        scores = hidden @ torch.randn(2, 16, outputs) / 4
        return inputs, scores + 0.3 * torch.randn_like(scores)

    def _hyperparameters(self):
        """x, and the constraint that it may get."""
        weights, tensors = torch.zeros(self.size), len(list(self.y.parameters()))
        match self.recipe.tuned:
            case "sample weights":
                return {"weights": weights}, obo.Ball(2 * math.sqrt(self.size))
            case "source weights":
                shares = torch.full((SOURCES,), 1 / SOURCES if self.recipe.constrained else 0.0)
                return {"sources": shares}, obo.Simplex()
            case "weighting network":
                scorer = nn.Sequential(nn.Linear(1, 16), nn.ReLU(), nn.Linear(16, 1), nn.Sigmoid())
                return {"scorer": scorer}, obo.Box(-3, 3)
            case "weights and decay":
                return {"weights": weights, "decay": torch.zeros(())}, {"weights": obo.Box(-3, 3)}
            case "decay":
                return {"decay": torch.zeros(())}, obo.Box(-5, 5)
            case "decay per tensor":
                return {"decay": torch.zeros(tensors)}, lambda x: {"decay": x["decay"].clamp(-5, 5)}
            case "input gains":
                return {"gains": torch.ones(16)}, obo.Box(0, 2)

    def batch(self, rows, index):
        progress = index / self.recipe.rounds
        angle = {"none": 0, "turning": progress, "abrupt": progress >= 0.5}[self.recipe.drift]
        scores = math.cos(angle) * self.ends[0, rows] + math.sin(angle) * self.ends[1, rows]
        scores = torch.where(self.spoilt[rows, None], -scores, scores)
        return self.inputs[rows], scores, rows

    def batches(self, indices):
        generator, size = torch.Generator().manual_seed(self.recipe.number), self.recipe.batch

        def rows(start, count):
            if size is None:
                return start + torch.arange(count)
            return start + torch.randint(count, (size,), generator=generator)

        for index in indices:
            lower, upper = rows(0, self.size), rows(self.size, VALIDATION)
            yield self.batch(lower, index), self.batch(upper, index)

    def errors(self, x, model, batch):
        """Each sample's loss. Gains multiply the last layer's inputs, or else the first's."""
        inputs, scores, _ = batch
        if "gains" not in x:
            outputs = model(inputs)
        elif inputs.is_floating_point():
            outputs = model(inputs * x["gains"])
        else:
            outputs = model[-1](model[:-1](inputs) * x["gains"][: model[-1].in_features])
        match self.recipe.loss:
            case "cross-entropy":
                return F.cross_entropy(outputs, scores.argmax(1), reduction="none")
            case "logistic":
                return F.softplus(-scores.sign() * outputs)[:, 0]
        criterion = F.mse_loss if self.recipe.loss == "squared" else F.huber_loss
        return criterion(outputs, self.recipe.target_scale * scores, reduction="none")[:, 0]

    def upper(self, x, model, batch):
        return self.recipe.loss_scale * self.errors(x, model, batch).mean()

    def lower(self, x, model, batch):
        errors, rows = self.errors(x, model, batch), batch[2]
        if "weights" in x:
            errors = 2 * x["weights"][rows].sigmoid() * errors
        if "sources" in x:
            shares = x["sources"] if self.recipe.constrained else x["sources"].softmax(0)
            errors = SOURCES * shares[self.sources[rows]] * errors
        if "scorer" in x:
            errors = 2 * x["scorer"](errors.detach()[:, None].log1p())[:, 0] * errors
        squares = torch.stack([parameter.square().sum() for parameter in model.parameters()])
        strength = self.recipe.penalty
        if "decay" in x:
            strength = (strength or 1e-5) * x["decay"].exp()
        return self.recipe.loss_scale * (errors.mean() + (strength * squares).sum())

    def train_plainly(self, lr, indices):
        """Adam on the lower loss, with x frozen."""
        parameters = list(self.y.parameters())
        adam = torch.optim.Adam(parameters, lr, eps=1e-8 * self.recipe.loss_scale, fused=True)
        for lower, _ in self.batches(indices):
            adam.zero_grad()
            self.lower(self.x, self.y, lower).backward(inputs=parameters)
            adam.step()

    @torch.no_grad()
    def test_loss(self):
        rows = self.size + VALIDATION + torch.arange(TEST)
        loss = self.errors(self.x, self.y.eval(), self.batch(rows, self.recipe.rounds - 1)).mean()
        return loss.nan_to_num(math.inf).item()
