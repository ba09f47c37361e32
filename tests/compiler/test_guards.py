"""Whatever a loss depends on, the compiled round gives the eager result."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import obo_framework as obo
from compile_tools import assert_compiled_is_eager, error, penalised, regression, start
from obo_framework.compiler import torch_private
from obo_plugins import Tolerance

pytestmark = pytest.mark.usefixtures("lowered")


def compare(lower, stream=None, make=start, upper=error, algorithm="aid", **how):
    problem = obo.Problem(upper=upper, lower=lower)
    return assert_compiled_is_eager(problem, algorithm, make, stream or regression(), **how)


@pytest.fixture(params=["shortcut", "plain Dynamo"])
def either_route(request, monkeypatch):
    if request.param == "plain Dynamo":
        monkeypatch.setattr(torch_private, "shortcut", lambda *_: lambda arguments: None)


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize(
    "value_in",
    [lambda n: 1.0 + n // 2, lambda n: n % 2 == 0, lambda n: torch.tensor(1.0 + n)],
    ids=["number", "flag", "new tensor"],
)
def test_a_value_that_the_loss_closes_over(value_in):
    outside = {}
    compare(
        lambda x, y, batch: penalised(x, y, batch) * (1 + outside["factor"]),
        before_round=lambda n, _: outside.update(factor=value_in(n)),
    )


def test_a_number_that_only_a_custom_backward_reads():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, factor):
            ctx.factor = factor
            return value.clone()

        @staticmethod
        def backward(ctx, slope):
            return ctx.factor * slope, None

    outside = {}
    compare(
        lambda x, y, batch: Scaled.apply(penalised(x, y, batch), outside["factor"]),
        before_round=lambda n, _: outside.update(factor=1.0 + n // 2),
    )


def normalised():
    torch.manual_seed(0)
    return start()[0], nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).double()


def fit(x, model, batch):
    return (x.exp() * (model(batch["a"]) - batch["t"][:, None]) ** 2).mean()


def fit_in_eval_mode(x, model, batch):
    mode = model.training
    loss = fit(x, model.eval(), batch)
    model.train(mode)
    return loss


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("upper", [fit, fit_in_eval_mode])
def test_switching_to_eval_mode(upper):
    def switch(number, optimizer):
        assert optimizer.y[1].training == (number != 4)  # As it was left for the last round.
        optimizer.y.train(number != 3)

    compare(fit, make=normalised, upper=upper, algorithm="fsobo", before_round=switch)


def test_a_loss_that_leaves_its_model_in_another_mode_runs_eagerly():
    with pytest.warns(obo.CompileWarning, match="train or eval mode"):
        compare(
            lambda x, model, batch: fit(x, model.train(), batch),
            upper=lambda x, model, batch: fit(x, model.eval(), batch),
            make=normalised,
            algorithm="fsobo",
        )


@pytest.mark.usefixtures("either_route")
def test_one_batch_for_both_levels_at_first():
    stream = regression()
    compare(penalised, [(lower, lower) for lower, _ in stream[:3]] + stream[3:])


def test_a_shorter_last_batch_is_compiled_once(lowered):
    epoch, built = regression(2) + regression(1, rows=5), []
    compare(penalised, epoch * 3, before_round=lambda *_: built.append(len(lowered)))
    assert built[-6] == len(lowered) > 0


def test_a_shorter_batch_passes_through_a_window():
    stream = (regression(4) + regression(1, rows=5)) * 2
    compare(penalised, stream, algorithm=obo.algorithm("wobo-sl", window=3))


def test_the_user_may_overwrite_x_between_rounds():
    compare(penalised, before_round=lambda n, optimizer: optimizer.x.fill_(n / 10))


def branching(x, y, batch):
    return penalised(x, y, batch) * (2 if batch["t"].sum() > 0 else 1)


def masking(x, y, batch):
    return penalised(x, y, batch) + (y["b"] * batch["t"][batch["t"] > 0]).square().sum()


def through_item(x, y, batch):
    return penalised(x, y, batch) * batch["t"].abs().max().item()


def through_numpy(x, y, batch):
    return penalised(x, y, batch) * torch.from_numpy(np.abs(batch["t"].numpy())).mean()


def from_an_array(x, y, batch):
    return penalised(x, y, batch) * torch.from_numpy(batch["array"]).mean()


def with_a_python_draw(x, y, batch):
    return penalised(x, y, batch) * (1 + random.random())


def with_a_new_number_each_round(x, y, batch):
    return penalised(x, y, batch) * batch["number"]


@pytest.mark.parametrize(
    "lower",
    [
        branching,
        masking,
        through_item,
        through_numpy,
        from_an_array,
        with_a_python_draw,
        with_a_new_number_each_round,
    ],
)
def test_what_cannot_be_compiled_runs_eagerly_with_one_warning(lower):
    stream = [
        (low | {"array": np.full(2, 1 + n / 9), "number": 1 + n / 9}, up)
        for n, (low, up) in enumerate(regression(12))
    ]

    def reseed(number, _):
        random.seed(number)

    with pytest.warns(obo.CompileWarning) as caught:
        compare(lower, stream, before_round=reseed)
    assert [warning.category for warning in caught].count(obo.CompileWarning) == 1


def test_a_loss_with_a_side_effect_keeps_having_it():
    log = []

    def upper(x, y, batch):
        log.append(error(x, y, batch))
        return log[-1]

    with pytest.warns(obo.CompileWarning, match="changes Python objects"):
        reports = compare(penalised, upper=upper)
    assert [value.item() for value in log] == [report.upper_loss for report in reports] * 2


def test_itd_through_an_adaptive_loop_runs_eagerly():
    algorithm = obo.Algorithm(inner="gd", inner_stop=Tolerance(0.3), estimator="itd", outer="gd")
    with pytest.warns(obo.CompileWarning, match="not known in advance"):
        compare(penalised, algorithm=algorithm)


def test_a_bad_batch_raises_its_own_error_and_compiling_goes_on(lowered):
    x, y = start()
    optimizer = obo.Optimizer(
        obo.Problem(upper=error, lower=penalised), "aid", x=x, y=y, compile=True
    )
    (lower, upper), *rest = regression()
    optimizer.step(lower=lower, upper=upper)
    with pytest.raises(KeyError):
        optimizer.step(lower={}, upper=upper)
    assert not lowered
    optimizer.step(lower=rest[0][0], upper=upper)
    assert lowered


def test_a_frozen_mapping_runs_eagerly_because_dynamo_cannot_read_one():
    with pytest.warns(obo.CompileWarning):
        compare(penalised, [(frozendict(low), frozendict(up)) for low, up in regression()])
