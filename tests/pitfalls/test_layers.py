"""Real layers give the hypergradient that finite differences give."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import obo_framework as obo
from pitfall_models import EAGER, MODELS, Apply, attention, bag, between, checkpointed, tied
from pitfall_tools import (
    INNER_LR,
    Reference,
    assert_identical,
    both_estimators,
    feed,
    normalised_mlp,
    regression_batch,
    relative_error,
    reweighting,
    second_round,
    squared_error,
)


@contextlib.contextmanager
def falling_back(expected):
    """There must be one warning of an eager round if that is expected, and otherwise none."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", obo.CompileWarning)
        yield
    reasons = [str(w.message) for w in seen if w.category is obo.CompileWarning]
    assert len(reasons) == expected, reasons


def error_of_second_round(build, name, compiled, dtype, criterion=squared_error, wrap=lambda m: m):
    model, twin = build().to(dtype), build().to(dtype)
    problem, x = reweighting(criterion), torch.randn(6, dtype=dtype)
    optimizer = obo.Optimizer(problem, name, x=x, y=wrap(model), compile=compiled)
    feed(optimizer, [0], shape=(4, 3), dtype=dtype)
    twin.load_state_dict(model.state_dict())
    lower, upper = (regression_batch(seed, (4, 3), dtype) for seed in (2, 3))
    expected = getattr(Reference(problem, x, twin, lower, upper), name)()
    report = optimizer.step(lower=lower, upper=upper)
    assert not report.status
    return relative_error(report.hypergradient, expected)


@both_estimators
@pytest.mark.parametrize("model", MODELS)
def test_layers_match_finite_differences(model, name, compiled):
    with falling_back(compiled and model in EAGER):
        assert error_of_second_round(MODELS[model], name, compiled, torch.float64) < 1e-6


@both_estimators
def test_float32_lstm_with_huber_loss(name, compiled):
    def huber(predictions, targets):
        return F.huber_loss(predictions, targets, reduction="none")

    with falling_back(compiled):
        assert error_of_second_round(MODELS["lstm"], name, compiled, torch.float32, huber) < 1e-4


@both_estimators
def test_a_model_that_the_user_compiled(name, compiled):
    with falling_back(compiled):
        error = error_of_second_round(tied, name, compiled, torch.float64, wrap=torch.compile)
    assert error < 1e-6


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="TorchScript ended with torch 2.15")
@both_estimators
def test_a_scripted_model(name):
    def build():
        return between(nn.BatchNorm1d(4))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        assert (
            error_of_second_round(build, name, False, torch.float64, wrap=torch.jit.script) < 1e-6
        )


@both_estimators
def test_weight_norm_in_a_layer_that_the_first_round_skips(name):
    def build():
        layer = parametrizations.weight_norm(nn.Linear(4, 4))
        return between(Apply(lambda a, layer: layer(a) if active else a, layer)).double()

    active, model, problem, x = False, build(), reweighting(), torch.zeros(6).double()
    optimizer = obo.Optimizer(problem, name, x=x, y=model)
    feed(optimizer, [0], shape=(4, 3), dtype=torch.float64)
    active, twin = True, build()
    twin.load_state_dict(model.state_dict())
    lower, upper = (regression_batch(seed, (4, 3), torch.float64) for seed in (2, 3))
    expected = getattr(Reference(problem, x, twin, lower, upper), name)()
    assert relative_error(optimizer.step(lower=lower, upper=upper).hypergradient, expected) < 1e-6


@pytest.mark.parametrize("name", ["aid", "itd", "wobo-sl", "oagd", "sogd"])
def test_running_statistics_advance_once_on_the_newest_lower_batch(name, compiled):
    # The norm comes first, so that its statistics depend on the batches alone.
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2))
    stock, problem, x = nn.BatchNorm1d(3), reweighting(), torch.zeros(6)
    algorithm = obo.algorithm(name, **{"window": 2} if name in ("wobo-sl", "oagd") else {})
    optimizer = obo.Optimizer(problem, algorithm, x=x, y=model, compile=compiled)
    regret, running_mean = obo.Regret(problem, 0.1), model[0].running_mean
    for t in range(3):
        lower, upper = regression_batch(2 * t), regression_batch(2 * t + 1)
        regret.update(x, model, lower=lower, upper=upper)
        optimizer.step(lower=lower, upper=upper)
        stock(lower[0])
        torch.testing.assert_close(dict(model[0].named_buffers()), dict(stock.named_buffers()))
    assert model[0].running_mean is running_mean


def test_running_statistics_advance_once_under_checkpointing_and_in_x():
    norm, stock = nn.BatchNorm1d(3, momentum=None), nn.BatchNorm1d(3, momentum=None)

    def loss(x, y, batch):
        return (y(checkpoint(x, batch[0], use_reentrant=False)) - batch[1]).square().mean()

    optimizer = obo.Optimizer(obo.Problem(upper=loss, lower=loss), "aid", x=norm, y=nn.Linear(3, 2))
    feed(optimizer, range(3))
    for t in range(3):
        stock(regression_batch(2 * t)[0])
    torch.testing.assert_close(dict(norm.named_buffers()), dict(stock.named_buffers()))


@both_estimators
def test_statistics_outside_x_and_y_are_refused_unless_they_are_safe(name):
    def first_round(buffers):
        def loss(x, y, batch):
            outputs = torch.func.functional_call(model, y | buffers(), batch[0])
            return (x * outputs - batch[1]).square().mean()

        y = {key: value.detach().clone() for key, value in model.named_parameters()}
        problem = obo.Problem(upper=loss, lower=loss)
        return feed(obo.Optimizer(problem, name, x=torch.ones(()), y=y), [0])

    model = normalised_mlp()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(obo.ProblemError, match="BatchNorm1d in training mode that is in neither"):
        first_round(dict)
    first_round(lambda: {key: value.clone() for key, value in model.named_buffers()})
    model.eval()
    first_round(dict)
    assert_identical(model.state_dict(), before)


def masked_problem():
    """With a mask m, H = 1 + m and J = -(1 + m). So J H⁻¹ = -1 only if they share it."""

    def lower(x, y, batch):
        return ((1 + F.dropout(torch.ones_like(y))) * (y - x) ** 2).sum() / 2

    return obo.Problem(upper=lambda x, y, batch: y.sum(), lower=lower)


def test_a_linear_solve_and_its_mixed_product_share_one_dropout_mask(compiled):
    report = second_round(masked_problem(), "aid", torch.ones(64), torch.zeros(64), compiled)
    torch.testing.assert_close(report.hypergradient, torch.ones(64))


def test_each_unrolled_step_is_differentiated_with_its_own_dropout_mask(compiled):
    # From y = 0 the last y is linear in x, so at x = 1 it equals its own derivative.
    x, y = torch.ones(64), torch.zeros(64)
    algorithm = obo.algorithm("itd", outer_lr=0)
    optimizer = obo.Optimizer(masked_problem(), algorithm, x=x, y=y, compile=compiled)
    results = []
    for _ in range(3):
        y.zero_()
        results.append(optimizer.step(lower=None, upper=None).hypergradient)
        torch.testing.assert_close(results[-1], y)
    assert len(y.unique()) > 2, "Every step drew the same mask."
    assert not torch.equal(results[1], results[2]), "Every round drew the same masks."


def test_checkpointing_repeats_the_dropout_mask(compiled):
    plain = masked_problem()
    problem = obo.Problem(
        upper=plain.upper, lower=lambda *args: checkpoint(plain.lower, *args, use_reentrant=False)
    )
    with falling_back(compiled):
        report = second_round(problem, "aid", torch.ones(64), torch.zeros(64), compiled)
    torch.testing.assert_close(report.hypergradient, torch.ones(64))


def test_a_seed_fixes_dropout_and_the_global_generator_is_left_alone(compiled):
    def run(seed):
        model = normalised_mlp(dropout=0.5)
        before = torch.get_rng_state()
        optimizer = obo.Optimizer(
            reweighting(), "aid", x=torch.zeros(6), y=model, seed=seed, compile=compiled
        )
        result = feed(optimizer, range(2)).hypergradient
        assert torch.equal(torch.get_rng_state(), before)
        return result

    first = run(1)
    assert torch.equal(run(1), first)
    assert not torch.equal(run(2), first)


def attention_flags():
    cuda = torch.backends.cuda
    enabled = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.math_sdp_enabled
    return [flag() for flag in (*enabled, torch.backends.mha.get_fastpath_enabled)]


def test_the_attention_flags_are_restored_even_after_an_error():
    optimizer = obo.Optimizer(reweighting(), "aid", x=torch.zeros(6), y=between(attention(0.0)))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        before = attention_flags()
        feed(optimizer, [0], shape=(4, 3))
        assert attention_flags() == before
        with pytest.raises(RuntimeError, match="shapes"):
            feed(optimizer, [1], shape=(4, 5))
        assert attention_flags() == before


def test_a_transformer_in_x_gives_the_same_features_to_every_evaluation():
    # With no gradient wanted, PyTorch's fast path would give zeros at the padded positions.
    encoder, y = nn.TransformerEncoder(attention(0.0), 1).eval(), torch.zeros(2, 3, 4)
    inputs, padding = torch.randn(2, 3, 4), torch.tensor([[False, False, True]] * 2)

    def lower(x, y, batch):
        return (y - x(inputs, src_key_padding_mask=padding)).square().sum() / 2

    features = encoder(inputs, src_key_padding_mask=padding).detach()
    second_round(obo.Problem(upper=lambda x, y, _: y.sum(), lower=lower), "aid", encoder, y, False)
    torch.testing.assert_close(y, (1 - (1 - INNER_LR) ** 2) * features)


def first_layer_checkpointed():
    layer = Apply(lambda a, block: checkpoint(block, a, use_reentrant=True), nn.Linear(3, 3))
    return nn.Sequential(layer, between())


@both_estimators
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: checkpointed(nn.Linear(4, 4), reentrant=True), "reentrant.*use_reentrant=False"),
        (first_layer_checkpointed, "reentrant.*use_reentrant=False"),
    ],
)
def test_a_layer_without_a_second_derivative_is_named_with_a_way_round(build, message, name):
    model = build()
    before = copy.deepcopy(model.state_dict())
    optimizer = obo.Optimizer(reweighting(), name, x=torch.zeros(6), y=model)
    with pytest.raises(obo.ProblemError, match=message):
        feed(optimizer, [0], shape=(4, 3))
    assert_identical(model.state_dict(), before)


@both_estimators
@pytest.mark.parametrize("settings", [{}, {"mode": "sum"}, {"sparse": True}])
def test_embedding_bag(settings, name):
    assert error_of_second_round(lambda: bag(**settings), name, False, torch.float64) < 1e-6


@both_estimators
def test_cdist(name):
    def build():
        return between(Apply(lambda a: torch.cdist(a, a + 1)))

    assert error_of_second_round(build, name, False, torch.float64) < 1e-6


@pytest.mark.parametrize("model", ["lstm", "weight_norm", "batch_norm", "tied_weights"])
def test_the_model_is_an_ordinary_model_afterwards(model):
    model = MODELS[model]()
    parameters = list(model.parameters())
    feed(obo.Optimizer(reweighting(), "aid", x=torch.zeros(6), y=model), range(2), shape=(4, 3))
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    inputs, _ = regression_batch(0, (4, 3))
    twin = copy.deepcopy(model)
    assert torch.equal(model(inputs), twin(inputs))
    model(inputs).sum().backward()
    assert all(p.grad is not None for p in parameters)
