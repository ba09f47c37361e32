"""A recorded round is the eager round, whether its loops are written out or kept."""

import pytest
import torch

import obo_framework as obo
from compile_tools import assert_compiled_is_eager, error, penalised, play, regression, start
from obo_framework.compiler import recorder
from obo_framework.oracle import stack
from obo_framework.schedules import Power

PROBLEM = obo.Problem(upper=error, lower=penalised, constraint=obo.Box(-0.31, 0.41))
SETTINGS = {"window": 3, "inner_steps": 3, "linear_lr": 0.1, "inner_lr": 0.1}
BUILT_IN = [
    entry.name
    for entry in obo.registry.installed().entries("algorithm")
    if entry.provider == obo.registry.BUILT_IN
]


@pytest.fixture(params=["written out", "kept"])
def loops(request, monkeypatch, lowered):
    if request.param == "kept":
        monkeypatch.setattr(recorder, "_SMALL_INPUTS", 0)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_algorithm(name, loops, lowered):
    settings = {k: v for k, v in SETTINGS.items() if k in obo.options_of("algorithm", name)}
    settings |= {"wobo": {"tol": 1.0}}.get(name, {})
    assert_compiled_is_eager(
        PROBLEM, obo.algorithm(name, **settings), start, regression(), tolerance=1e-8
    )
    assert lowered


@pytest.mark.parametrize("linear", ["gd", "neumann", "cg"])
@pytest.mark.parametrize("warm_start", [False, True])
def test_every_linear_solver_makes_the_same_products(linear, warm_start, loops):
    algorithm = obo.algorithm("aid", linear=linear, linear_steps=3, warm_start=warm_start)
    assert_compiled_is_eager(PROBLEM, algorithm, start, regression())


def test_an_adaptive_loop_may_take_no_step_or_reach_its_cap(lowered):
    algorithm = obo.algorithm("aobo", tol=lambda t: 1e9 if t % 2 else 0.0, max_steps=3)
    with pytest.warns(obo.SolverWarning):
        reports = assert_compiled_is_eager(PROBLEM, algorithm, start, regression())
    assert [report.inner_steps for report in reports] == [3, 0, 3, 0, 3]


def test_schedules_do_not_recompile(loops, lowered):
    algorithm = obo.algorithm(
        "aid",
        inner_lr=Power(0.1, -0.5),
        inner_steps=Power(1, 1),
        linear_steps=Power(1, 0.5),
        outer_lr=Power(1, -1),
    )
    built = []
    reports = assert_compiled_is_eager(
        PROBLEM, algorithm, start, regression(7), before_round=lambda *_: built.append(len(lowered))
    )
    assert [report.inner_steps for report in reports] == [1, 2, 3, 4, 5, 6, 7]
    assert built[-5] == len(lowered) > 0


def test_itd_follows_a_scheduled_number_of_steps(lowered):
    algorithm = obo.algorithm("itd", inner_steps=Power(1, 1), truncate=3)
    assert_compiled_is_eager(PROBLEM, algorithm, start, regression())


@pytest.mark.parametrize(
    ("name", "option"), [("wobo-sl", "window"), ("oagd", "window"), ("itd", "inner_steps")]
)
def test_recurring_stretches_are_compiled_once(name, option, lowered, monkeypatch):
    monkeypatch.setattr(stack, "_MOST_ENTRIES", 0)
    counts = []
    for length in (5, 15):
        lowered.clear()
        play(PROBLEM, obo.algorithm(name, **{option: length}), start, regression(17), compile=True)
        counts.append(len(lowered))
    assert counts[0] == counts[1] > 0


def test_work_that_does_not_depend_on_y_is_done_once(loops, lowered):
    def lower(x, y, batch):
        return penalised(x, y, {**batch, "a": (batch["a"] * x).erf()})

    problem = obo.Problem(upper=error, lower=lower)
    assert_compiled_is_eager(problem, obo.algorithm("aid", inner_steps=4), start, regression())
    holders = [f for f in lowered if "aten.erf" in f.code]
    assert len(holders) == 1
    assert holders[0].code.count("aten.erf") == 1
    assert holders[0] is lowered[0]


def test_in_place_operations_and_literals_in_a_loss(loops):
    def lower(x, y, batch):
        features = batch["a"] * y["w"]
        features[:, 1] = features[:, 0].tanh()
        features += torch.tensor([0.1, 0.2, 0.3, 0.4], dtype=torch.float64)
        return penalised(x, y, batch) + features.mul(2).relu_().square().mean()

    problem = obo.Problem(upper=error, lower=lower)
    assert_compiled_is_eager(problem, obo.algorithm("aid", inner_steps=3), start, regression())


def test_aux_is_this_round_s(lowered):
    def upper(x, y, batch):
        return error(x, y, batch), {"first": batch["t"][0] * 2, "name": batch["name"]}

    stream = [
        (lower, upper | {"name": f"part {n}"}) for n, (lower, upper) in enumerate(regression())
    ]
    _, reports = play(obo.Problem(upper=upper, lower=penalised), "aid", start, stream, compile=True)
    for report, (_, batch) in zip(reports, stream, strict=True):
        assert report.upper_aux == {"first": batch["t"][0] * 2, "name": batch["name"]}
    assert lowered
