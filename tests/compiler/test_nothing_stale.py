"""A compiled round replays nothing that has changed since it was recorded."""

import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import obo_framework as obo
from compile_tools import assert_compiled_is_eager, error, penalised, regression, start


def model_and_x():
    torch.manual_seed(0)
    return torch.zeros(4).double(), nn.Sequential(nn.Linear(4, 4), nn.Tanh()).double()


def fit(x, model, batch):
    return (model(batch["a"]) - x - batch["t"][:, None]).square().mean()


@pytest.mark.parametrize(
    "factor",
    [
        lambda batch: torch.tensor([batch["t"][0], batch["t"][1]]).sum(),
        lambda batch: batch["t"].new_tensor([[batch["t"].mean()]]).sum(),
        lambda batch: batch["t"][np.random.permutation(9)[:3]].sum(),
        lambda batch: torch.as_tensor(np.random.rand(2)).sum(),
    ],
)
def test_a_constant_that_may_change_keeps_the_round_eager(factor, lowered):
    problem = obo.Problem(upper=lambda x, y, b: error(x, y, b) * factor(b), lower=penalised)
    with pytest.warns(obo.CompileWarning):
        assert_compiled_is_eager(
            problem, "fsobo", start, regression(), before_round=lambda n, _: n or np.random.seed(0)
        )


@pytest.mark.parametrize(
    ("add", "stays_compiled"),
    [
        (lambda model: model[0].register_forward_hook(lambda m, a, out: out / 2), True),
        (lambda model: model.register_forward_pre_hook(lambda m, a: a[0] + 1), True),
        (lambda model: model[0].bias.register_hook(lambda gradient: 0 * gradient), False),
    ],
)
def test_a_hook_that_is_added_later(add, stays_compiled, lowered):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", obo.CompileWarning)
        assert_compiled_is_eager(
            obo.Problem(upper=fit, lower=fit),
            "fsobo",
            model_and_x,
            regression(),
            before_round=lambda n, optimizer: n == 3 and add(optimizer.y),
        )
    assert any(w.category is obo.CompileWarning for w in caught) != stays_compiled


def test_another_number_of_threads_gets_code_of_its_own(lowered):
    before = torch.get_num_threads()
    try:
        assert_compiled_is_eager(
            obo.Problem(upper=error, lower=penalised),
            "fsobo",
            start,
            regression(),
            before_round=lambda n, _: torch.set_num_threads(1 + n // 3),
        )
    finally:
        torch.set_num_threads(before)
    assert len(lowered) == 2


def test_an_aux_has_the_layout_that_the_loss_gave_it(lowered):
    def upper(x, model, batch):
        return fit(x, model, batch), [outputs := model(batch["a"]), (2 * outputs).t()]

    x, y = model_and_x()
    optimizer = obo.Optimizer(obo.Problem(upper=upper, lower=fit), "fsobo", x=x, y=y, compile=True)
    for lower, batch in regression(2, rows=70):
        aux = optimizer.step(lower=lower, upper=batch).upper_aux
        assert [tensor.stride() for tensor in aux] == [(4, 1), (1, 4)]


#: From features of 9 by 4, the batch and the surroundings, to such features.
OPERATIONS = [
    lambda h, batch, outside: h.tanh() * outside["number"],
    lambda h, batch, outside: h + outside["tensor"],
    lambda h, batch, outside: h.flip(1) if outside["flag"] else h.softmax(1),
    lambda h, batch, outside: h[outside["order"]],
    lambda h, batch, outside: h * torch.tensor(outside["list"], dtype=h.dtype),
    lambda h, batch, outside: outside["layer"](h),
    lambda h, batch, outside: h - torch.stack([batch["t"].mean(), *h[0, 1:]]),
    lambda h, batch, outside: h * torch.tensor([batch["t"][0], 1, 2, 3]),
    lambda h, batch, outside: h.cumsum(0) / 3,
    lambda h, batch, outside: torch.where(batch["a"] > 0, h, h.sin()),
    lambda h, batch, outside: h @ h.t() @ h / 20,
    lambda h, batch, outside: nn.functional.layer_norm(h, (4,)),
    lambda h, batch, outside: h.clone().index_fill_(1, outside["order"][:1] % 4, 0.5),
    lambda h, batch, outside: h + torch.as_tensor(outside["array"]),
]
CHANGES = [
    lambda outside, n: outside.update(number=1 + n / 7),
    lambda outside, n: outside["tensor"].add_(0.1),
    lambda outside, n: outside.update(tensor=torch.full((4,), n / 5).double()),
    lambda outside, n: outside.update(flag=not outside["flag"]),
    lambda outside, n: outside.update(order=outside["order"].roll(1)),
    lambda outside, n: outside["list"].append(outside["list"].pop(0)),
    lambda outside, n: outside["layer"].register_forward_hook(lambda m, a, out: out + 0.1),
    lambda outside, n: setattr(outside["layer"], "negative_slope", n / 10),
    lambda outside, n: outside["array"].fill(n / 3),
]


@pytest.mark.filterwarnings("ignore::obo_framework.CompileWarning")
@pytest.mark.filterwarnings("ignore::obo_framework.SolverWarning")
@pytest.mark.parametrize("seed", range(10))
def test_any_loss_under_any_changes_gives_the_eager_result(seed, lowered):
    draw, outside = random.Random(seed), {}
    chosen = draw.sample(range(len(OPERATIONS)), 3)
    steps = [OPERATIONS[at] for at in chosen]
    changes = {3: draw.sample(CHANGES, 6), 4: CHANGES}

    def loss(x, model, batch):
        features = model(batch["a"])
        for step in steps:
            features = step(features, batch, outside)
        return (features - x).square().mean()

    def before_round(number, _):
        if not number:
            outside.update(
                number=1.0, tensor=torch.zeros(4).double(), flag=False, list=[1, 2, 3, 4]
            )
            outside.update(order=torch.arange(9), layer=nn.LeakyReLU(), array=np.zeros(4))
        for change in changes.get(number, ()):
            change(outside, number)

    problem = obo.Problem(upper=loss, lower=loss)
    assert_compiled_is_eager(
        problem, "fsobo", model_and_x, regression(6), before_round=before_round
    )
    # The list of tensors and the array are all that keeps a loss from being compiled.
    assert bool(lowered) == (not {7, 13} & set(chosen))
