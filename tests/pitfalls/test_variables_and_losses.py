"""What x, y and the losses may be, and what is refused."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import obo_framework as obo
from obo_plugins import Adam, TorchOptim
from pitfall_tools import (
    Reference,
    both_estimators,
    feed,
    normalised_mlp,
    q_implicit_term,
    q_problem,
    regression_batch,
    relative_error,
    reweighting,
    second_round,
    tensors_in,
)


@both_estimators
@pytest.mark.parametrize(("x_shape", "y_shape"), [((), ()), ((1,), (1,)), ((), (1, 1))])
@pytest.mark.parametrize("slope", [0, 3])
def test_problem_q(x_shape, y_shape, slope, name, compiled):
    x, y = torch.full(x_shape, 2.0), torch.ones(y_shape)
    report = second_round(q_problem(lambda x, y: slope * x), name, x, y, compiled)
    expected = torch.full(x_shape, slope + q_implicit_term(name))
    torch.testing.assert_close(report.hypergradient, expected)


def test_a_loss_of_one_entry_counts_as_a_scalar(compiled):
    problem = obo.Problem(upper=lambda x, y, _: y**2 / 2, lower=lambda x, y, _: y**2 - x * y)
    report = second_round(problem, "aid", torch.tensor([2.0]), torch.tensor([1.0]), compiled)
    assert report.hypergradient.tolist() == [0.5]


@both_estimators
@pytest.mark.parametrize(
    ("upper", "lower", "direct", "implicit"),
    [
        (lambda x, y, _: y**2 / 2 + 3 * x, lambda x, y, _: (y - 1) ** 2, 3, 0),
        (lambda x, y, _: y**2 / 2, lambda x, y, _: (y - 1) ** 2 + x**2, 0, 0),
        (lambda x, y, _: 3 * x, lambda x, y, _: y**2 - x * y, 3, 0),
        (lambda x, y, _: y, lambda x, y, _: y**2 - x * y, 0, 1),
        (lambda x, y, _: torch.ones(()), lambda x, y, _: y**2 - x * y, 0, 0),
    ],
    ids=["g_without_x", "g_separable", "f_without_y", "f_is_y", "f_constant"],
)
def test_missing_terms_are_zero(upper, lower, direct, implicit, name, compiled):
    x, y = torch.tensor(2.0), torch.tensor(1.0)
    report = second_round(obo.Problem(upper=upper, lower=lower), name, x, y, compiled)
    assert float(report.hypergradient) == pytest.approx(direct + implicit * q_implicit_term(name))


@both_estimators
@pytest.mark.parametrize("weight", [None, 1.0], ids=["in_neither_loss", "in_the_upper_loss"])
def test_a_tensor_that_the_lower_loss_ignores(weight, name, compiled):
    def upper(x, y, batch):
        return y["q"] ** 2 / 2 + (weight * y["spare"].square().sum() if weight else 0)

    x = {"q": torch.tensor(2.0), "spare": torch.ones(2), "empty": torch.ones(0), "none": None}
    y = {"q": torch.tensor(1.0), "spare": torch.ones(3)}
    problem = obo.Problem(upper=upper, lower=lambda x, y, _: y["q"] ** 2 - x["q"] * y["q"])
    report = second_round(problem, name, x, y, compiled)
    expected = x | {"q": torch.tensor(q_implicit_term(name)), "spare": torch.zeros(2)}
    torch.testing.assert_close(report.hypergradient, expected)
    assert not report.status
    assert torch.equal(y["spare"], torch.ones(3))


@both_estimators
def test_a_loss_finds_parameters_where_the_model_has_them(name, compiled):
    def lower(x, y, batch):
        (weight,) = (p for p in y.parameters() if isinstance(p, nn.Parameter))
        return weight**2 - x.get_parameter("w") * weight

    x, y = (nn.ParameterDict({"w": torch.tensor(value)}) for value in (2.0, 1.0))
    problem = obo.Problem(upper=lambda x, y, _: y.get_parameter("w") ** 2 / 2, lower=lower)
    report = second_round(problem, name, x, y, compiled)
    assert float(report.hypergradient["w"]) == pytest.approx(q_implicit_term(name))


@both_estimators
def test_one_tensor_twice_in_x_adds_its_contributions(name, compiled):
    problem = obo.Problem(
        upper=lambda x, y, _: y**2 / 2, lower=lambda x, y, _: y**2 - (x[0] + x[1]) * y
    )
    shared = torch.tensor(1.0)
    report = second_round(problem, name, [shared, shared], torch.tensor(1.0), compiled)
    assert float(report.hypergradient[0]) == pytest.approx(2 * q_implicit_term(name))


def first_round(problem, x, y, name="aid", batch=None):
    return obo.Optimizer(problem, name, x=x, y=y).step(lower=batch, upper=batch)


def shared_layer():
    layer = nn.Linear(2, 2)
    return layer, nn.Sequential(layer)


def buffer_in_y():
    model = nn.BatchNorm1d(2)
    return model.running_mean, model


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (lambda: ({}, torch.ones(1)), "x is empty"),
        (lambda: (torch.ones(0), torch.ones(1)), "x is empty"),
        (lambda: (torch.ones(1), nn.Linear(1, 1).requires_grad_(False)), "y is empty"),
        (lambda: (t := torch.ones(1), {"w": t}), r"x and y\['w'\] are the same tensor"),
        (lambda: (t := torch.ones(4), t[2:]), "x and y .* share memory"),
        (shared_layer, "y is empty"),
        (buffer_in_y, r"x is the same tensor as y\['running_mean'\]"),
        (lambda: (torch.tensor([2]), torch.ones(1)), "x must .* integer .*int64"),
        (lambda: (torch.ones(1), [torch.ones(1) * 1j]), r"y\['0'\] must have a real"),
        (lambda: (torch.ones(1), torch.ones(1, device="meta")), "y must .* device meta"),
        (lambda: (2.0, torch.ones(1)), "x must be a tensor.*2.0"),
        (lambda: (torch.ones(1), nn.Linear(1, 1).parameters()), "y must be a tensor.*generator"),
        (lambda: (torch.ones(1, requires_grad=True) * 2, torch.ones(1)), "x was computed"),
        (lambda: (torch.ones(1), nn.LazyLinear(1)), "lazy"),
    ],
)
def test_unusable_variables_are_named(variables, message):
    with pytest.raises(obo.ProblemError, match=message):
        first_round(q_problem(), *variables())


@both_estimators
@pytest.mark.parametrize(
    ("upper", "lower", "message"),
    [
        (lambda x, y, _: y.sum(), lambda x, y, _: y @ y, "x reaches neither loss"),
        (lambda x, y, _: y.sum(), lambda x, y, _: y @ x.detach(), "x reaches neither loss"),
        (lambda x, y, _: y.sum(), lambda x, y, _: x @ x, "y does not reach the lower loss"),
        (lambda x, y, _: y, lambda x, y, _: (y - x) @ y, r"upper loss must .* shape \(2,\)"),
        (lambda x, y, _: y.sum(), lambda x, y, _: y * x, r"lower loss must .* shape \(2,\)"),
        (lambda x, y, _: y.sum().item(), lambda x, y, _: (y - x) @ y, "upper loss must .*float"),
        (lambda x, y, _: None, lambda x, y, _: (y - x) @ y, "upper loss must .*None"),
        (lambda x, y, _: y.argmax(), lambda x, y, _: (y - x) @ y, "upper loss must .*int64"),
        (lambda x, y, _: y.sum(), lambda x, y, b: (y - x) @ y * b.div_(2), "batch in place"),
    ],
)
def test_unusable_losses_are_named_before_anything_changes(upper, lower, message, name):
    x, y, batch = torch.ones(2), torch.zeros(2), torch.ones(())
    with pytest.raises(obo.ProblemError, match=message):
        first_round(obo.Problem(upper=upper, lower=lower), x, y, name, batch)
    assert (x.tolist(), y.tolist(), batch.item()) == ([1, 1], [0, 0], 1)


def test_a_batch_on_another_device_is_named():
    problem = obo.Problem(upper=q_problem().upper, lower=lambda x, y, b: (y * b[0] - x) @ y)
    with pytest.raises(obo.ProblemError, match=r"device cpu, but the lower batch\[0\] is on meta"):
        first_round(problem, torch.ones(2), torch.zeros(2), batch=[torch.ones(2, device="meta")])


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_loss_that_takes_x_from_a_closure_is_refused(requires_grad):
    weights, y = torch.tensor(2.0, requires_grad=requires_grad), torch.tensor(1.0)
    with pytest.raises(obo.ProblemError, match="upper loss uses x through a reference of its own"):
        first_round(q_problem(lambda x, y: 3 * weights), weights, y)
    assert (
        first_round(q_problem(lambda x, y: 3 * weights.detach()), weights, y).hypergradient == 0.5
    )
    assert weights.requires_grad is requires_grad


@both_estimators
def test_a_frozen_layer_keeps_every_bit(name, compiled):
    model = normalised_mlp()
    before = copy.deepcopy(model.state_dict())
    model[0].requires_grad_(False)
    algorithm = obo.algorithm(name, inner=Adam(weight_decay=0.1))
    optimizer = obo.Optimizer(reweighting(), algorithm, x=torch.zeros(6), y=model, compile=compiled)
    feed(optimizer, range(10))
    assert torch.equal(model[0].weight, before["0.weight"])
    assert torch.equal(model[0].bias, before["0.bias"])
    assert not torch.equal(model[4].weight, before["4.weight"])
    assert max(t.numel() for t in tensors_in(optimizer.state_dict()["state"])) == 8 + 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model[0].requires_grad_(), "was unfrozen"),
        (lambda model: model[4].requires_grad_(False), "was replaced or frozen"),
        (lambda model: model.double(), "changed its dtype"),
        (lambda model: model.load_state_dict(model.state_dict(), assign=True), "was replaced"),
    ],
)
def test_a_model_that_changes_under_the_optimizer_is_refused(change, message):
    model = normalised_mlp()
    model[0].requires_grad_(False)
    optimizer = obo.Optimizer(reweighting(), "aid", x=torch.zeros(6), y=model)
    feed(optimizer, [0])
    change(model)
    with pytest.raises(obo.ProblemError, match=message):
        feed(optimizer, [1])


@both_estimators
def test_values_set_between_rounds_are_used(name, compiled):
    x, y = torch.tensor(7.0), torch.tensor(-3.0)
    optimizer = obo.Optimizer(q_problem(), name, x=x, y=y, compile=compiled)
    optimizer.step(lower=None, upper=None)
    x.fill_(2), y.fill_(1)
    report = optimizer.step(lower=None, upper=None)
    assert float(report.hypergradient) == pytest.approx(q_implicit_term(name))


@both_estimators
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_round_under_no_grad_or_inference_mode(mode, name, compiled):
    problem = obo.Problem(upper=q_problem().upper, lower=lambda x, y, one: y**2 - x * y * one)
    x, y = torch.tensor(2.0), torch.tensor(1.0)
    with mode():
        report = second_round(problem, name, x, y, compiled, lower=torch.ones(()))
    assert float(report.hypergradient) == pytest.approx(q_implicit_term(name))
    assert not x.is_inference()


@pytest.mark.parametrize(
    "outer", [Adam(0.1), TorchOptim("Adam", 0.1)], ids=["built_in", "torch_optim"]
)
@pytest.mark.parametrize(
    ("cost", "constraint", "start", "optimum"),
    [
        (lambda x: x @ torch.tensor([1.0, 2, 3]), obo.Simplex(), [1 / 3] * 3, [1.0, 0, 0]),
        (lambda x: x @ torch.tensor([0.0, 1, -1]), obo.Simplex(), [1 / 3] * 3, [0.0, 0, 1]),
        (lambda x: x @ torch.tensor([1.0, 10]), obo.Ball(1), [0.0, -0.9], [-0.0995, -0.995]),
        (lambda x: ((x - 5) ** 2).sum() / 2, obo.L1(2), [2.8], [3.0]),
        (lambda x: x @ torch.tensor([1.0, -10]), obo.Box(-1, 2), [0.0, 1.0], [-1.0, 2.0]),
    ],
    ids=["simplex", "simplex_with_a_free_entry", "ball", "l1", "box"],
)
def test_adam_outside_settles_at_the_constrained_optimum(
    cost, constraint, start, optimum, outer, compiled
):
    x, y = torch.tensor(start), torch.zeros(())
    problem = obo.Problem(
        upper=lambda x, y, _: cost(x), lower=lambda x, y, _: y**2, constraint=constraint
    )
    algorithm = obo.algorithm("fsobo", outer=outer)
    optimizer = obo.Optimizer(problem, algorithm, x=x, y=y, compile=compiled)
    for _ in range(150):
        optimizer.step(lower=None, upper=None)
    torch.testing.assert_close(x, torch.tensor(optimum), rtol=0, atol=5e-3)


@pytest.mark.parametrize(
    ("outer", "constraint"),
    [(Adam(), obo.Projection(lambda x: x.clamp(0, 1))), (TorchOptim("Adadelta"), obo.Simplex())],
)
def test_a_pair_that_would_settle_elsewhere_is_refused(outer, constraint):
    algorithm = obo.algorithm("aid", outer=outer)
    with pytest.raises(obo.OptionError, match="wrong point"):
        obo.Optimizer(q_problem(constraint=constraint), algorithm, x=torch.ones(1), y=torch.ones(1))


@pytest.mark.parametrize("steps", [1, 20])
def test_unrolled_adam_where_a_gradient_is_exactly_zero(steps, compiled):
    # The first entry starts at its minimiser. The second shows that the others do not notice.
    def hypergradient(x, y):
        settings = {"inner": Adam(0.01), "inner_steps": steps}
        return second_round(q_problem(), "itd", x, y, compiled, **settings).hypergradient

    both = hypergradient(torch.tensor([2.0, 2.0]), torch.tensor([1.0, 0.0]))
    assert both[0] == 0
    torch.testing.assert_close(both[1], hypergradient(torch.tensor(2.0), torch.tensor(0.0)))


@both_estimators
@pytest.mark.parametrize("how", ["bfloat16", "autocast", "autocast_in_the_model"])
def test_half_precision_works_and_the_state_stays_float32(how, name, compiled):
    def build():
        return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))

    dtype = torch.bfloat16 if how == "bfloat16" else torch.float32
    model, twin, x, seen = build().to(dtype), build(), torch.zeros(6, dtype=dtype), set()
    if how == "autocast_in_the_model":
        model.forward = torch.autocast("cpu")(model.forward)
    if not compiled:
        model[2].register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    algorithm = obo.algorithm(name, outer="adam")
    optimizer = obo.Optimizer(reweighting(), algorithm, x=x, y=model, compile=compiled)
    context = torch.autocast("cpu") if how == "autocast" else contextlib.nullcontext()
    with context:
        feed(optimizer, [0], dtype=dtype)
    seen.clear()  # The first round also tests its derivatives, in float64.
    twin.load_state_dict(model.state_dict())
    lower, upper = regression_batch(2, dtype=dtype), regression_batch(3, dtype=dtype)
    expected = getattr(Reference(reweighting(), x, twin, lower, upper), name)()
    with context:
        report = optimizer.step(lower=lower, upper=upper)
    assert 1e-4 < relative_error(report.hypergradient, expected) < 0.05
    assert compiled or seen == {torch.bfloat16}
    state = tensors_in(optimizer.state_dict()["state"])
    assert {t.dtype for t in state if t.is_floating_point()} == {torch.float32}
    assert {t.dtype for t in (x, *model.parameters())} == {dtype}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_steps_below_the_resolution_of_half_precision_add_up(dtype, compiled):
    problem = obo.Problem(upper=lambda x, y, _: x + 0 * y, lower=lambda x, y, _: y * y / 2)
    x, y = torch.ones((), dtype=dtype), torch.ones((), dtype=dtype)
    algorithm = obo.algorithm("fsobo", inner_lr=2e-4, outer_lr=2e-4)
    optimizer = obo.Optimizer(problem, algorithm, x=x, y=y, compile=compiled)
    for _ in range(100):
        optimizer.step(lower=None, upper=None)
    assert [float(x), float(y)] == pytest.approx([0.98, 0.98], abs=0.004)
    x.fill_(0.5)
    optimizer.step(lower=None, upper=None)
    assert float(x) == pytest.approx(0.5, abs=0.001)


@both_estimators
def test_x_and_y_may_differ_in_dtype(name, compiled):
    x, y = torch.tensor(2.0, dtype=torch.float64), torch.tensor(1.0)
    report = second_round(q_problem(), name, x, y, compiled)
    assert float(report.hypergradient) == pytest.approx(q_implicit_term(name))
    assert (report.hypergradient.dtype, y.dtype) == (torch.float64, torch.float32)


def test_aux_comes_back_detached(compiled):
    problem = obo.Problem(
        upper=lambda x, y, _: (y**2 / 2, {"y": y * 1, "note": "kept"}), lower=q_problem().lower
    )
    report = second_round(problem, "aid", torch.tensor(2.0), torch.tensor(1.0), compiled)
    assert report.upper_aux == {"y": 1.0, "note": "kept"}
    assert not report.upper_aux["y"].requires_grad
    assert report.lower_aux is None
