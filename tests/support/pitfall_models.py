"""Tiny models from (batch, 4, 3) to (batch, 2), each with a layer that has tripped others up."""

import warnings

import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint


class Apply(nn.Module):
    """``function(inputs, *modules)``."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, inputs):
        return self.function(inputs, *self.parts)


class OldStyleCube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        ctx.save_for_backward(a)
        return a**3

    @staticmethod
    def backward(ctx, cotangent):
        return 3 * ctx.saved_tensors[0] ** 2 * cotangent


class StoresItsSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        ctx.slope = a.cos()
        return a.sin()

    @staticmethod
    def backward(ctx, cotangent):
        return ctx.slope * cotangent


def between(*layers):
    """Layers from (batch, 4, 4) to 16 numbers an example, with a linear map on each side."""
    return nn.Sequential(nn.Linear(3, 4), *layers, nn.Tanh(), nn.Flatten(), nn.Linear(16, 2))


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return between(first, nn.Tanh(), second)


def registered_twice():
    shared = nn.Linear(4, 4)
    return between(shared, nn.Tanh(), shared)


def frozen_and_unused():
    skipping = Apply(lambda a, used, unused: used(a), nn.Linear(4, 4), nn.Linear(2, 2))
    skipping.parts[0].requires_grad_(False)
    return between(skipping)


def old_weight_norm():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return between(nn.utils.weight_norm(nn.Linear(4, 4)))


def checkpointed(*layers, reentrant=False):
    block = nn.Sequential(*layers, nn.Tanh())
    return between(Apply(lambda a, block: checkpoint(block, a, use_reentrant=reentrant), block))


def attention(dropout):
    # Norms over four features are sharp enough to make the lower Hessian indefinite.
    return nn.TransformerEncoderLayer(4, 2, 8, dropout, "gelu", layer_norm_eps=1, batch_first=True)


def recurrent(kind):
    return between(Apply(lambda a, rnn: rnn(a)[0], kind(4, 4, batch_first=True)))


def embedding(**settings):
    def look_up(a, table):
        return table((a[..., 0] > 0).long() + (a[..., 1] > 0)).tanh()

    return nn.Sequential(Apply(look_up, nn.Embedding(3, 3, **settings)), between())


def convolutional():
    return between(
        nn.Unflatten(1, (1, 4)),
        nn.Conv2d(1, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
    )


def other_norms():
    return between(
        nn.GroupNorm(2, 4),
        nn.SiLU(),
        nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
        nn.RMSNorm(4),
    )


#: These must compile.
ORDINARY = {
    "batch_norm": convolutional,
    "batch_norm_eval": lambda: convolutional().eval(),
    "other_norms": other_norms,
    "attention": lambda: between(attention(0.0)),
    "attention_eval": lambda: between(attention(0.5)).eval(),
    "tied_weights": tied,
    "registered_twice": registered_twice,
    "frozen_and_unused": frozen_and_unused,
    "weight_norm": lambda: between(parametrizations.weight_norm(nn.Linear(4, 4))),
    "hardsigmoid": lambda: between(nn.Hardsigmoid(inplace=True), nn.Hardswish()),
    "sparse_embedding": lambda: embedding(sparse=True),
    "spectral_norm": lambda: between(parametrizations.spectral_norm(nn.Linear(4, 4))).eval(),
    "old_style_function": lambda: between(Apply(OldStyleCube.apply)),
    "checkpointed_weight_norm": lambda: checkpointed(parametrizations.weight_norm(nn.Linear(4, 4))),
}
#: These run eagerly instead, with one warning.
EAGER = {
    "lstm": lambda: recurrent(nn.LSTM),
    "gru": lambda: recurrent(nn.GRU),
    "old_weight_norm": old_weight_norm,
    "checkpoint": lambda: checkpointed(nn.Linear(4, 4), nn.BatchNorm1d(4)),
}
MODELS = ORDINARY | EAGER


def bag(**settings):
    def pool(a, bags):
        return bags((a[..., 0] > 0).long()).tanh()

    return nn.Sequential(Apply(pool, nn.EmbeddingBag(2, 3, **settings)), nn.Linear(3, 2))
