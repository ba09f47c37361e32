"""``obo.check`` passes ordinary models, and finds derivatives that are silently wrong."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable

import obo_framework as obo
from pitfall_models import MODELS, Apply, StoresItsSlope, bag, between
from pitfall_tools import assert_identical, q_problem, regression_batch, reweighting


def check(model, problem=None, x=None, shape=(4, 3), size=6, dtype=torch.float32):
    lower, upper = (regression_batch(seed, shape, dtype, size) for seed in (0, 1))
    x = torch.zeros(size) if x is None else x
    return obo.check(problem or reweighting(ridge=0.01), x, model, lower=lower, upper=upper)


@pytest.mark.parametrize("name", MODELS)
def test_sound_float32_models_pass_and_are_unchanged(name):
    model = MODELS[name]()
    before = copy.deepcopy(model.state_dict())
    result = check(model)
    assert result.ok, result
    assert len(result.errors) == 6
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_relu_network_with_many_kinks_raises_no_false_alarm(dtype):
    def block(channels):
        return nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)

    model = nn.Sequential(*block(3), *block(8), nn.Flatten(), nn.Dropout(), nn.Linear(128, 2))
    result = check(model.to(dtype), shape=(3, 16, 16), size=32, dtype=dtype)
    assert result.ok, result


def test_casts_closures_and_autocast_raise_no_false_alarm():
    fixed = nn.Linear(4, 4)

    def mix(a):
        total = torch.zeros(a.shape)
        total += F.softmax(fixed(a).float(), -1, dtype=torch.float32) @ torch.eye(4)
        return total

    with torch.autocast("cpu"):
        result = check(between(Apply(mix)))
    assert result.ok, result


@pytest.mark.parametrize("x", [[0.0, 0.5], [1e-8, 0.999], [1.0, 1e-3]])
def test_x_at_the_edge_of_its_domain_raises_no_false_alarm(x):
    problem = q_problem(lambda x, y: x.sqrt() + (1 - x).sqrt())
    result = obo.check(problem, torch.tensor(x), torch.zeros(2), lower=None, upper=None)
    assert result.ok, result


def test_terms_that_cancel_or_are_missing_raise_no_false_alarm():
    problem = obo.Problem(
        upper=lambda x, y, _: y[0].square().sum() + y[1].square().sum(),
        lower=lambda x, y, _: (y[0] + x).logsumexp(0) - x + y[0] @ y[0],
    )
    result = obo.check(
        problem, torch.ones(()), [torch.randn(5), torch.ones(2)], lower=None, upper=None
    )
    assert result.ok, result


class OnceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        ctx.save_for_backward(a)
        return a.sin()

    @staticmethod
    @once_differentiable
    def backward(ctx, cotangent):
        return ctx.saved_tensors[0].cos() * cotangent


class Float32Only(StoresItsSlope):
    @staticmethod
    def forward(ctx, a):
        if a.dtype is not torch.float32:
            raise RuntimeError("expected float32")
        return StoresItsSlope.forward(ctx, a)


@pytest.mark.parametrize("ridge", [0.01, 4.0])
@pytest.mark.parametrize(
    ("function", "finding"),
    [
        (OnceDifferentiable.apply, "second derivative of the lower loss in y is off"),
        (StoresItsSlope.apply, "second derivative of the lower loss in y is off"),
        (lambda a: a / a.std().item(), "gradient of the lower loss in y is off"),
        (lambda a: a * a.detach(), "gradient of the upper loss in y is off"),
    ],
    ids=["once_differentiable", "stored_slope", "item", "detach"],
)
def test_silently_wrong_derivatives_are_found(function, finding, ridge):
    result = check(between(Apply(function)), reweighting(ridge=ridge))
    assert not result
    assert finding in str(result)
    assert "once_differentiable" in result.explanation


def test_a_wrong_term_that_vanishes_at_the_given_point_is_found():
    problem = obo.Problem(
        upper=q_problem().upper, lower=lambda x, y, _: y**2 - x * y + StoresItsSlope.apply(y)
    )
    result = obo.check(problem, torch.zeros(()), torch.zeros(()), lower=None, upper=None)
    assert [name for name, error in result.errors.items() if error > 1e-4] == [
        "second derivative of the lower loss in y"
    ]


def test_weights_normalised_through_item_are_found():
    def lower(x, model, batch):
        errors = (model(batch[0]) - batch[1]).square().mean(1)
        return x.sigmoid() @ errors / x.sigmoid().sum().item()

    result = check(between(), obo.Problem(upper=reweighting().upper, lower=lower))
    assert "gradient of the lower loss in x is off" in str(result)


def test_a_kernel_without_float64_is_checked_in_its_own_dtype():
    def sound(a):
        if a.dtype is not torch.float32:
            raise RuntimeError("expected float32")
        return a.sin()

    assert check(between(Apply(sound))).ok
    assert "second derivative" in str(check(between(Apply(Float32Only.apply))))


def test_a_stock_layer_that_stops_a_gradient_is_named():
    def look_up(a, table):
        return table((a[..., 0] > 0).long())

    assert "padding_idx" in str(check(between(Apply(look_up, nn.Embedding(2, 4, padding_idx=0)))))


def test_a_missing_or_non_finite_derivative_is_explained():
    assert check(bag()).ok
    margins = between(Apply(lambda a: a * F.multi_margin_loss(a[0], torch.arange(4))))
    assert "multi_margin_loss_backward has no second derivative" in str(check(margins))
    result = check(between(Apply(lambda a: (0 * a).sqrt())))
    assert not result.ok
    assert "is not finite" in str(result)
