"""Where PyTorch's derivatives are wrong or missing, ours are right, or the first round says so."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import obo_framework as obo
from obo_framework.oracle.substitutions import NeedsThirdOrder, Substitutions
from obo_plugins import GradientDescent, TorchOptim
from pitfall_models import MODELS, Apply, StoresItsSlope, between
from pitfall_tools import feed, relative_error, reweighting

LABELS, BITS = torch.tensor([0, 2, -100, 1]), torch.eye(4, 3).double()
BAGS, OFFSETS = torch.tensor([0, 1, 1, 3, 2]), torch.tensor([0, 2, 2, 5])

#: Functions of a matrix of 4 by 3 and a positive vector of 3.
CALLS = {
    "class weights": lambda a, w: F.cross_entropy(a, LABELS, w),
    "smoothing": lambda a, w: F.cross_entropy(a, LABELS, w, label_smoothing=0.2),
    "probabilities": lambda a, w: F.cross_entropy(a, BITS, w, label_smoothing=0.1),
    "pixels": lambda a, w: F.cross_entropy(a.t()[None], LABELS[None], w, reduction="none"),
    "nll": lambda a, w: nn.NLLLoss(reduction="sum")(a * w, LABELS) + F.nll_loss(a, LABELS, w),
    "binary": lambda a, w: F.binary_cross_entropy(a.sigmoid(), BITS, w),
    "pos_weight": lambda a, w: F.binary_cross_entropy_with_logits(a, BITS, w, pos_weight=w),
    "chunked": lambda a, w: F.linear_cross_entropy(
        a, a[:3] * w, LABELS, options=nn.LinearCrossEntropyOptions()
    ),
    "bags": lambda a, w: F.embedding_bag(BAGS[:4].view(2, 2), a) * w,
    "max bags": lambda a, w: F.embedding_bag(BAGS, a, OFFSETS, mode="max") * w,
    "closed bags": lambda a, w: F.embedding_bag(BAGS, a, OFFSETS, include_last_offset=True) * w,
    "padded bags": lambda a, w: F.embedding_bag(BAGS, a, OFFSETS, padding_idx=1) * w,
    "weighted bags": lambda a, w: F.embedding_bag(
        BAGS[:3], a, OFFSETS[:2], mode="sum", per_sample_weights=w
    ),
    "layer norm": lambda a, w: F.layer_norm(a, (3,), w, w),
    "lone bias": lambda a, w: F.layer_norm(a, (3,), None, w),
    "rms norm": lambda a, w: F.rms_norm(a, (3,), w),
    "group norm": lambda a, w: F.group_norm(a.t()[None], 1, w, w),
    "batch norm": lambda a, w: F.batch_norm(a, None, None, w, w, training=True),
    "frozen batch norm": lambda a, w: F.batch_norm(a, BITS[0], BITS[1] + 1, w, w),
    "instance norm": lambda a, w: F.instance_norm(a.t()[None], weight=w, bias=w),
    "squared norms": lambda a, w: a.norm(2, 0) ** 2 + torch.linalg.vector_norm(w).square(),
    "other norms": lambda a, w: torch.linalg.norm(a, 2) ** 2 + w.norm(3) ** 2 + w.norm() ** 3,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_replaced_call_has_pytorch_s_value_and_right_higher_derivatives(name):
    point = (
        torch.randn(4, 3).double().requires_grad_(),
        (1 + torch.rand(3)).double().requires_grad_(),
    )
    mode, call = Substitutions(), CALLS[name]

    def slopes(*point):
        with mode:
            return torch.autograd.grad(call(*point).sin().sum(), point, create_graph=True)

    try:
        slopes(*point)
    except NeedsThirdOrder:
        assert "norm" in name
    with mode:
        ours = call(*point)
    torch.testing.assert_close(ours, call(*(tensor.detach() for tensor in point)))
    assert torch.autograd.gradgradcheck(slopes, point, fast_mode=True)


def test_a_squared_norm_has_its_curvature_at_zero():
    problem = obo.Problem(
        lower=lambda x, y, _: torch.linalg.norm(y).pow(2) - x * y.sum(),
        upper=lambda x, y, _: y.sum(),
    )
    optimizer = obo.Optimizer(problem, "aid", x=torch.zeros(()), y=torch.zeros(2))
    assert optimizer.step(lower=None, upper=None).hypergradient == pytest.approx(1)


@pytest.mark.parametrize("norm", [nn.LayerNorm(4), nn.BatchNorm1d(4), nn.GroupNorm(1, 4)])
@pytest.mark.parametrize("by_func", [False, True])
def test_a_loss_on_input_derivatives_through_a_norm(norm, by_func):
    model = nn.Sequential(nn.Linear(3, 4), norm, nn.Tanh(), nn.Linear(4, 3))
    norm.track_running_stats = False  # torch.func forbids changing a buffer.

    def loss(x, model, points):
        if by_func:
            slope = torch.func.grad(lambda points: model(points).square().sum())(points)
        else:
            (slope,) = torch.autograd.grad(model(points).square().sum(), points, create_graph=True)
        return (slope - x).square().mean()

    points = torch.randn(5, 3, requires_grad=True)
    problem = obo.Problem(lower=loss, upper=loss)
    result = obo.check(problem, torch.ones(3), model, lower=points, upper=points)
    assert result.ok, result


def warnings_of(model, problem=None, dtype=torch.float32, name="aid"):
    optimizer = obo.Optimizer(
        problem or reweighting(ridge=0.01), name, x=torch.zeros(6), y=model.to(dtype)
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", obo.SolverWarning)
        feed(optimizer, range(2), shape=(4, 3), dtype=dtype)
    return [str(w.message) for w in caught if w.category is obo.SolverWarning]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model", [*MODELS, "dropout", "padding"])
def test_the_first_round_raises_no_false_alarm(model, dtype):
    def look_up(a, table):
        return table((a[..., 0] > 0).long())

    more = {
        "dropout": lambda: between(nn.ReLU(), nn.Dropout(), nn.Linear(4, 4), nn.ReLU()),
        "padding": lambda: between(Apply(look_up, nn.Embedding(2, 4, padding_idx=0))),
    }
    assert warnings_of((MODELS | more)[model](), dtype=dtype) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("function", [StoresItsSlope.apply, lambda a: a / a.norm(dim=0).detach()])
def test_wrong_second_derivatives_give_one_warning(function, dtype):
    (message,) = warnings_of(between(Apply(function)), dtype=dtype)
    assert "second derivatives differ" in message
    assert warnings_of(between(Apply(function)), dtype=dtype, name="darts") == []


@pytest.mark.parametrize(
    "penalty",
    [
        lambda model: model[0].weight.abs().sum(),
        lambda model: nn.utils.parameters_to_vector(model.parameters()).norm(1),
    ],
)
def test_an_l1_penalty_on_y_is_named(penalty):
    plain = reweighting()
    problem = obo.Problem(
        upper=plain.upper, lower=lambda x, y, b: plain.lower(x, y, b) + penalty(y)
    )
    (message,) = warnings_of(between(), problem)
    assert "L1" in message
    assert warnings_of(between(), reweighting(lambda a, b: (a - b).abs())) == []


@pytest.mark.parametrize("kink", [torch.abs, lambda y: y.relu() + (-y).relu()])
def test_a_solve_that_stalls_on_a_kink_is_flagged(kink):
    problem = obo.Problem(
        lower=lambda x, y, _: (y - torch.tensor([3, 0.1])).square().sum() / 2 + x * kink(y).sum(),
        upper=lambda x, y, _: y.sum(),
    )
    with pytest.warns(obo.SolverWarning):
        solution = obo.hypergradient(
            problem, torch.tensor(1.0), torch.tensor([2, 1e-9]), lower=None, upper=None
        )
    assert obo.Status.STALLED in solution.status


def test_a_learned_step_size_that_turns_negative_is_flagged():
    problem = obo.Problem(lower=lambda x, y, _: y**2, upper=lambda x, y, _: y)
    algorithm = obo.algorithm("itd", inner=GradientDescent(obo.Learned("rate")))
    optimizer = obo.Optimizer(problem, algorithm, x={"rate": torch.tensor(-0.01)}, y=torch.ones(()))
    with pytest.warns(obo.SolverWarning, match="log=True"):
        assert obo.Status.NEGATIVE_STEP in optimizer.step(lower=None, upper=None).status


@pytest.mark.parametrize("how", ["autocast", "bfloat16", "reduced products"])
@pytest.mark.parametrize("name", ["darts", "f2sa"])
def test_differences_are_taken_in_float32(name, how, request):
    def run(dtype, autocast=False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(40, 99), nn.Tanh(), nn.Linear(99, 2)).bfloat16().to(dtype)
        optimizer = obo.Optimizer(reweighting(ridge=0.1), name, x=torch.zeros(6), y=model)
        with torch.autocast("cpu", enabled=autocast):
            return feed(optimizer, [0], shape=(40,), dtype=dtype).hypergradient

    expected = run(torch.float32).double()
    if how == "reduced products":
        products, before = torch.backends.mkldnn.matmul, torch.backends.mkldnn.matmul.fp32_precision
        request.addfinalizer(lambda: setattr(products, "fp32_precision", before))
        products.fp32_precision = "bf16"
    dtype = torch.bfloat16 if how == "bfloat16" else torch.float32
    assert relative_error(run(dtype, how == "autocast"), expected) < 0.05


@pytest.mark.parametrize(("name", "fits"), [("Muon", False), ("Adadelta", True), ("Rprop", True)])
def test_a_box_takes_only_optimizers_that_move_each_entry_downhill(name, fits):
    assert (TorchOptim(name).metric() in obo.Box.metrics) == fits
