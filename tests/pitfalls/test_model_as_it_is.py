"""A loss sees the user's model and batch as they are, in every evaluation and every round."""

import copy
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import obo_framework as obo
from pitfall_tools import assert_identical, feed, regression_batch, reweighting

PLAIN = reweighting()


def found(problem, model, lower=None, upper=None):
    """The hypergradient of a second round, on a copy of the model."""
    lower = lower or (lambda: regression_batch(0))
    optimizer = obo.Optimizer(problem, "aid", x=torch.zeros(6), y=model)
    for _ in range(2):
        report = optimizer.step(lower=lower(), upper=upper or regression_batch(1))
    return report.hypergradient


def layer():
    torch.manual_seed(0)
    return nn.Linear(3, 2)


def with_lower(lower):
    return obo.Problem(upper=PLAIN.upper, lower=lower)


def test_attributes_of_parameters_and_of_plain_tensors(compiled):
    x, y = torch.tensor(2.0), nn.ParameterList([torch.ones(()), torch.ones(())])
    x.factor, y[1].curvature = 3.0, 4.0

    def lower(x, y, _):
        return sum(getattr(p, "curvature", 1.0) * p**2 / 2 - x.factor * x * p for p in y)

    problem = obo.Problem(lower=lower, upper=lambda x, y, _: y[0] + y[1])
    optimizer = obo.Optimizer(problem, "aid", x=x, y=y, compile=compiled)
    for factor in (3.0, 3.0, 5.0):
        x.factor = factor
        assert optimizer.step(lower=None, upper=None).hypergradient == pytest.approx(1.25 * factor)


def test_a_gradient_hook_keeps_entries_frozen():
    model = layer()
    before, mask = model.weight.detach().clone(), torch.tensor([[1.0, 0, 1], [0, 1, 1]])
    model.weight.register_hook(lambda gradient: gradient * mask)
    found(PLAIN, model)
    assert torch.equal(model.weight != before, mask.bool())


def test_parameters_are_aligned_whatever_comes_before_them():
    def lower(x, y, _):
        return y[0] @ y[0] + (torch.view_as_complex(y[1]) - x).abs().square().sum()

    problem = obo.Problem(lower=lower, upper=lambda x, y, _: y[1].sum())
    y = [torch.ones(3), torch.ones(2, 2)]
    solution = obo.hypergradient(problem, torch.zeros(()), y, lower=None, upper=None)
    assert solution.hypergradient == pytest.approx(2)


def test_an_embedding_whose_bound_is_not_reached():
    def run(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(6, 3, **options), nn.Linear(3, 2))
        batch = torch.arange(6), torch.randn(6, 2)
        problem = with_lower(lambda x, y, b: x.sigmoid() @ (y(b[0]) - b[1]).square().sum(1))
        return found(problem, model, lambda: batch, batch)

    torch.testing.assert_close(run(max_norm=50.0), run())


@pytest.mark.parametrize(
    "wrap", [lambda m: prune.l1_unstructured(m, "weight", 2), nn.utils.weight_norm]
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_derived_weight_is_current_before_the_forward_pass(wrap):
    def before(x, y, batch):
        return y.weight.square().sum() + PLAIN.lower(x, y, batch)

    def after(x, y, batch):
        return PLAIN.lower(x, y, batch) + y.weight.square().sum()

    torch.testing.assert_close(*(found(with_lower(f), wrap(layer())) for f in (before, after)))


class Remembering(nn.Linear):
    """It caches a function of its weight, counts its calls, and makes a buffer when first run."""

    doubled, calls = None, 0

    def forward(self, inputs):
        if self.doubled is None:
            self.doubled = 2 * self.weight
        if not hasattr(self, "seen"):
            self.register_buffer("seen", torch.zeros(()))
        self.calls += 1
        self.seen += len(inputs)
        return F.linear(inputs, self.doubled / 2, self.bias)


def test_a_module_s_caches_stay_current_and_its_state_advances_once_a_round():
    torch.manual_seed(0)
    model = Remembering(3, 2)
    torch.testing.assert_close(found(PLAIN, model), found(PLAIN, layer()))
    assert (model.doubled, model.calls, model.seen) == (None, 2, 12)


def test_a_cache_in_x_s_module_stays_current():
    def run(kind):
        torch.manual_seed(0)
        x, y = kind(3, 3), nn.Linear(3, 2)

        def loss(x, y, batch):
            return (y(x(batch[0])) - batch[1]).square().mean()

        feed(obo.Optimizer(obo.Problem(lower=loss, upper=loss), "darts", x=x, y=y), range(3))
        return x.weight

    torch.testing.assert_close(run(Remembering), run(nn.Linear))


def test_a_generator_in_a_batch_repeats_within_a_round_and_moves_on_between_rounds():
    generator, rounds = torch.Generator().manual_seed(0), []

    def lower(x, y, generator):
        rounds[-1].add(draw := torch.rand((), generator=generator).item())
        return (y - draw * x) ** 2

    problem = obo.Problem(lower=lower, upper=lambda x, y, _: y)
    optimizer = obo.Optimizer(problem, "aid", x=torch.ones(()), y=torch.zeros(()))
    for _ in range(3):
        rounds.append(set())
        optimizer.step(lower=generator, upper=None)
    assert list(map(len, rounds)) == [1, 1, 1]
    assert len(set.union(*rounds)) == 3


def test_a_cache_that_outlives_an_evaluation_is_refused():
    cache = {}

    def lower(x, y, batch):
        return PLAIN.lower(x, y, batch) + cache.setdefault("bias", y.bias + 1).sum()

    with pytest.raises(obo.ProblemError, match="cached tensor"):
        found(with_lower(lower), layer())


@pytest.mark.parametrize("part", ["parameter", "frozen parameter", "submodule"])
def test_x_may_be_part_of_y_s_model(part, compiled):
    def run(inside):
        torch.manual_seed(0)
        first, second = nn.Linear(3, 3, bias=False), nn.Linear(3, 2)
        first.requires_grad_(part != "frozen parameter")
        x = first if part == "submodule" else first.weight

        def loss(x, y, batch):
            weight = None if inside else x.weight if part == "submodule" else x
            outputs = y(batch[0] if inside else F.linear(batch[0], weight))
            return (outputs - batch[1]).square().mean()

        y = nn.Sequential(first, second) if inside else second
        problem = obo.Problem(lower=loss, upper=loss)
        feed(obo.Optimizer(problem, "fsobo", x=x, y=y, compile=compiled), range(3))
        return first.weight, second.weight

    torch.testing.assert_close(run(True), run(False))


class Graph:
    def __init__(self, inputs, targets):
        self.nodes, self.targets, self.cache = {"inputs": 2 * inputs}, targets, []


class Slotted:
    __slots__ = ("graph",)

    def __init__(self, *batch):
        self.graph = Graph(*batch)


def halving(graph):
    graph.nodes["inputs"] = graph.nodes["inputs"] / 2
    graph.cache.append(graph.targets)
    return graph.nodes["inputs"], sum(graph.cache)


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (Graph, halving),
        (Slotted, lambda batch: halving(batch.graph)),
        (lambda *batch: iter(batch), tuple),
        (
            lambda *batch: {"stream": itertools.cycle(batch)},
            lambda b: (next(b["stream"]), next(b["stream"])),
        ),
        (lambda *batch: (Graph(*batch) for _ in "a"), lambda batch: halving(next(batch))),
    ],
    ids=["object", "slots", "iterator", "endless", "generator"],
)
def test_every_evaluation_sees_the_same_batch(make, read):
    problem = with_lower(lambda x, y, batch: PLAIN.lower(x, y, read(batch)))
    ours = found(problem, layer(), lambda: make(*regression_batch(0)))
    torch.testing.assert_close(ours, found(PLAIN, layer()))


def test_a_window_asks_for_a_list_in_the_place_of_an_iterator():
    problem = with_lower(lambda x, y, batch: PLAIN.lower(x, y, tuple(batch)))
    optimizer = obo.Optimizer(problem, "wobo-sl", x=torch.zeros(6), y=layer())
    with pytest.raises(obo.ProblemError, match="a list, not an iterator"):
        optimizer.step(lower=iter(regression_batch(0)), upper=regression_batch(1))


def test_points_that_require_gradients_pass_through_a_window_and_a_checkpoint():
    def loss(x, model, points):
        (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        return (slope - x).square().mean()

    algorithm, points = obo.algorithm("wobo-sl", window=2), torch.ones(4, 3, requires_grad=True)
    optimizer = obo.Optimizer(
        obo.Problem(lower=loss, upper=loss), algorithm, x=torch.ones(3), y=layer()
    )
    for _ in range(3):
        assert optimizer.step(lower=points, upper=points).hypergradient.all()
        optimizer.load_state_dict(optimizer.state_dict())
    assert points.grad is None


@pytest.mark.parametrize("late", ["a head drops out", "hardsigmoid", "sparse embedding"])
def test_a_round_does_not_depend_on_the_rounds_that_the_process_has_seen(late):
    def lower(x, y, now):
        loss = (y["a"] - x).square().sum()
        if now != "a head drops out":
            loss = loss + (y["b"] - x).square().sum()
        if now == "sparse embedding":
            return loss + F.embedding(torch.tensor([0]), y["a"], sparse=True).square().sum()
        return loss + (F.hardsigmoid(y["a"]).square().sum() if now == "hardsigmoid" else 0)

    problem = obo.Problem(lower=lower, upper=lambda x, y, _: (y["a"] + y["b"] - 1).square().sum())
    y = {"a": torch.zeros(1, 1), "b": torch.zeros(1, 1)}
    first, resumed = (
        obo.Optimizer(problem, "aid", x=torch.ones(()), y=copy.deepcopy(y)) for _ in "ab"
    )
    first.step(lower=None, upper=None)
    resumed.load_state_dict(first.state_dict())
    with warnings.catch_warnings(action="error"):
        for optimizer in (first, resumed):
            assert not optimizer.step(lower=late, upper=None).status
    assert_identical(first.state_dict(), resumed.state_dict())
