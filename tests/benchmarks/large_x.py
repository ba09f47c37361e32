"""Two problems in which x is large: a hidden layer, and made-up training images."""

import attrs
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import obo_framework as obo
from obo_lab.streams import Stream
from obo_lab.task import DataTask, Trial

BATCH_SIZE, WIDTH, RIDGE = 256, 64, 0.01


def penalty(model):
    return RIDGE / 2 * sum(parameter.square().sum() for parameter in model.parameters())


class Classification(Trial):
    """A stream of flattened, centred images for each loss. Subclasses give ``logits``."""

    def __init__(self, task, context):
        train, test = task.dataset.train, task.dataset.test
        centre = train.inputs.mean(0)
        inputs, self.test_inputs = ((part.inputs - centre).flatten(1) for part in (train, test))
        self.test_labels, self.features = test.labels, inputs.shape[1]
        columns = {"inputs": inputs, "labels": train.labels}
        self.streams = [Stream(columns, BATCH_SIZE, context, level) for level in ("lower", "upper")]

    def batches(self, index):
        return [stream.batch(index) for stream in self.streams]

    def upper(self, x, y, batch):
        return cross_entropy(self.logits(x, y, batch["inputs"]), batch["labels"])

    def evaluate(self, completed):
        hits = self.logits(self.x, self.y, self.test_inputs).argmax(1) == self.test_labels
        return {"test_accuracy": hits.double().mean().item()}


class Features(Classification):
    def __init__(self, task, context):
        super().__init__(task, context)
        self.x = nn.Sequential(nn.Linear(self.features, WIDTH), nn.ReLU())
        self.y = nn.Linear(WIDTH, task.dataset.classes)
        self.problem = obo.Problem(upper=self.upper, lower=self.lower)

    def logits(self, x, y, inputs):
        return y(x(inputs))

    def lower(self, x, y, batch):
        return self.upper(x, y, batch) + penalty(y)


class Prototypes(Classification):
    def __init__(self, task, context):
        super().__init__(task, context)
        self.x = 0.1 * torch.randn(task.dataset.classes, self.features)
        self.y = nn.Linear(self.features, task.dataset.classes)
        self.problem = obo.Problem(upper=self.upper, lower=self.lower)

    def logits(self, x, y, inputs):
        return y(inputs)

    def lower(self, x, y, batch):
        return cross_entropy(y(x), torch.arange(len(x))) + penalty(y)


@attrs.frozen(kw_only=True)
class Representation(DataTask):
    """x is a hidden layer, and y the classifier on top of it. Both losses see minibatches."""

    name = "representation"

    def start(self, context):
        return Features(self, context)


@attrs.frozen(kw_only=True)
class Distillation(DataTask):
    """x is one made-up image of each class, and the linear classifier y learns from those alone."""

    name = "distillation"

    def start(self, context):
        return Prototypes(self, context)


TASKS = {task.name: task for task in (Representation, Distillation)}
