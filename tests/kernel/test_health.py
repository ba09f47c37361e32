"""A run that fails without a NaN says so, once, and a healthy one says nothing."""

import re
import warnings

import pytest
import torch
from torch.nn.functional import softplus

import obo_framework as obo
from obo_framework import diagnosis


def run(problem, algorithm, x, y, batch=lambda t: None, rounds=60):
    """The last round's status, and every warning."""
    optimizer = obo.Optimizer(problem, algorithm, x=x, y=y)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for t in range(rounds):
            status = optimizer.step(lower=batch(t), upper=batch(t)).status
    return status, [str(warning.message) for warning in caught]


def logistic(x, y, batch):
    return (x.exp() * softplus(batch @ y)).mean()


def samples(t):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(t))


@pytest.mark.parametrize("name", ["fsobo", "darts", "itd", "f2sa"])
def test_a_saturating_loss_that_has_blown_up(name):
    problem = obo.Problem(lower=logistic, upper=logistic)
    algorithm = obo.algorithm(
        name, inner_lr=300, outer_lr=0, **{"inner_steps": 1} if name == "itd" else {}
    )
    status, messages = run(problem, algorithm, torch.zeros(()), torch.zeros(4), samples)
    assert obo.Status.BLOWN_UP in status
    (message,) = messages
    assert "inner_lr" in message


@pytest.mark.parametrize("name", ["auto", "aid"])
@pytest.mark.parametrize(
    "lower",
    [
        lambda x, y, t: (y - x) ** 2 + t,
        lambda x, y, t: (y - x) ** 2 - 100 + 3 * t,
        lambda x, y, t: (y - x - int(t > 20)) ** 2,
        lambda x, y, t: (y - x) ** 2 + 100 * (t == 15),
    ],
    ids=["rising floor", "crossing zero", "a jump", "an outlier"],
)
def test_a_loss_that_rises_for_other_reasons(name, lower):
    problem = obo.Problem(lower=lower, upper=lambda x, y, _: (y - 1) ** 2)
    assert run(problem, name, torch.zeros(()), torch.zeros(()), lambda t: t) == (set(), [])


@pytest.mark.parametrize("name", ["auto", "fsobo", "itd", "darts"])
def test_saturated_weights_are_reported_as_flat(name):
    problem = obo.Problem(
        lower=lambda x, y, _: x.sigmoid() @ (y - 1).square() + y @ y,
        upper=lambda x, y, _: (y - 2).square().sum(),
    )
    status, messages = run(problem, name, torch.full((3,), -200.0), torch.zeros(3))
    assert obo.Status.FLAT in status
    assert messages == [diagnosis.FLAT]


def test_a_lower_loss_without_curvature_is_reported_as_flat():
    problem = obo.Problem(lower=lambda x, y, _: x @ (y - 1).square(), upper=lambda x, y, _: y.sum())
    assert obo.Status.FLAT in run(problem, "auto", torch.zeros(3), torch.zeros(3))[0]


@pytest.mark.parametrize(
    ("lower", "upper"),
    [
        (lambda x, y, _: (y - x).square().sum(), lambda x, y, _: y[0] - y[1]),
        (lambda x, y, _: (y - x).square().sum(), lambda x, y, _: y @ y),
        (lambda x, y, _: y @ y, lambda x, y, _: y.sum() + x**2),
    ],
)
def test_an_optimum_is_not_flat(lower, upper):
    problem = obo.Problem(lower=lower, upper=upper)
    assert run(problem, "aid", torch.zeros(()), torch.zeros(2)) == (set(), [])


def test_a_tensor_of_x_that_no_loss_uses_is_named_once():
    problem = obo.Problem(
        lower=lambda x, y, _: (y - x["lower"]) ** 2, upper=lambda x, y, _: y * x["upper"]
    )
    x = {name: torch.ones(()) for name in ("lower", "idle", "upper")}
    (message,) = run(problem, "auto", x, torch.zeros(()))[1]
    assert re.findall(r"x\['(\w+)'\]", message) == ["idle"]


@pytest.mark.parametrize("name", [e.name for e in obo.registry.installed().entries("algorithm")])
def test_advice_names_only_options_that_the_algorithm_has(name):
    algorithm = obo.algorithm(name)
    advice = [diagnosis.blown_up_message(algorithm)]
    for loop in ("inner", "linear", "pass"):
        advice += [diagnosis.divergence_message(algorithm, loop)]
        advice += [diagnosis.missed_message(algorithm, loop)]
    named = set(re.findall(r"\w+_lr|pace", " ".join(advice)))
    assert named
    assert named <= set(obo.options_of("algorithm", name))
