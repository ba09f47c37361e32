"""Two ranks follow the one-process run on the joined batches."""

import pytest
import torch
from torch import nn

import obo_framework as obo
import ranks_cases as cases
from ranks_checks import assert_follow, assert_identical
from ranks_pair import ALONE
from ranks_problem import FEATURES

ALGORITHMS = [entry.name for entry in obo.registry.installed().entries("algorithm")]
ADAM = (
    "torch",
    {"optimizer": "Adam", "scheduler": "StepLR", "scheduler_options": {"step_size": 2}},
)
VARIANTS = [
    ("aid", {"linear_tol": 1e-3, "linear_steps": 20}),
    ("aid", {"linear": "dense"}),
    ("aid", {"linear": "neumann"}),
    ("aid", {"linear": ("nystrom", {"rank": 2})}),
    ("aid", {"inner": "newton", "inner_lr": None}),
    ("aid", {"outer": ADAM, "inner": ("torch", {"optimizer": "SGD", "momentum": 0.5})}),
    ("aobo", {"tol": 1e-3}),
    ("itd", {"inner": "adam", "inner_lr": 0.05, "truncate": 3}),
    ("wobo", {"window": 3, "tol": 0.3, "order": "simultaneous"}),
    ("wobo-sl", {"window": 3}),
    ("sobow", {"window": 3}),
    ("oagd", {"window": 3}),
    ("obbo", {"window": 3}),
]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm(pair, name):
    options = {"tol": 1.0} if name == "wobo" else {}
    assert_follow(pair.run(cases.run, name, options), cases.run(ALONE, name, options))


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_other_parts_with_unequal_shares(pair, name, options):
    assert_follow(pair.run(cases.run, name, options, cut=3), cases.run(ALONE, name, options))


def test_the_comparison_notices_wrong_weights(pair):
    results = pair.run(cases.run, "aid", cut=3, rank_weight=1)
    with pytest.raises(AssertionError, match="not close"):
        assert_follow(results, cases.run(ALONE, "aid"))


@pytest.mark.parametrize("window", [1, 3])
def test_regret(pair, window):
    assert_follow(pair.run(cases.regret, 3, window=window), cases.regret(ALONE, 3, window=window))


def test_hypergradient(pair):
    assert_follow(pair.run(cases.hypergradient, 3), cases.hypergradient(ALONE, 3))


@pytest.mark.parametrize("linear", ["cg", "dense"])
def test_hessians_are_averaged_and_not_local_solutions(pair, linear):
    assert pair.run(cases.local_hessians, {"linear": linear}) == pytest.approx([0.5, 0.5])


def test_a_rank_that_meets_the_tolerance_by_itself_goes_on(pair):
    # The mean gradient starts at 1 and halves with each step.
    assert pair.run(cases.one_rank_starts_at_its_minimum) == [(7, 1 - 2**-7)] * 2


def test_ranks_that_round_differently_stay_identical(pair):
    assert_follow(pair.run(cases.unlike_processors), cases.run(ALONE, "fsobo"))


@pytest.mark.parametrize(
    "case", [cases.trained_network, cases.with_a_sparse_buffer, cases.calling_a_ddp_wrapper]
)
def test_a_model_with_frozen_parameters_and_buffers(pair, case):
    with torch.random.fork_rng():
        assert_follow(pair.run(case), case(ALONE))


def test_batch_norm_statistics_are_each_ranks_own(pair):
    first, second = pair.run(cases.trained_network, nn.BatchNorm1d(3))
    for name in ("1.running_mean", "1.running_var"):
        assert not torch.equal(first.pop(name), second.pop(name))
    assert_identical(first, second)


def test_a_ddp_wrapper_is_refused_with_advice_that_works(pair):
    errors, results = zip(*pair.run(cases.wrapped_in_ddp), strict=True)
    for error in errors:
        assert isinstance(error, obo.ProblemError)
        assert "model.module" in str(error)
        assert "process_group" in str(error)
    with torch.random.fork_rng():
        alone = cases.trained_network(ALONE)
    assert_follow(results, {name: alone[name] for name in results[0]})


#: One exchange begins a round and one ends it.
AROUND = 2


@pytest.mark.parametrize(
    ("name", "options"),
    [("fsobo", {}), ("soba", {}), ("aid", {"inner_steps": 3}), ("itd", {"inner_steps": 3})],
)
def test_one_collective_per_evaluation(pair, name, options):
    for evaluations, _, sizes in pair.run(cases.exchanges, name, options):
        assert len(sizes) == evaluations + AROUND


def test_what_fsobo_sends(pair):
    nx, ny = 2 * FEATURES, FEATURES
    for *_, sizes in pair.run(cases.exchanges, "fsobo", {}):
        assert sorted(sizes) == sorted([8, ny + 3, ny + 3, nx + ny + 3, ny + 1, nx + 1, 6])


def test_a_window_of_losses_is_added_up_before_it_is_sent(pair):
    for evaluations, _, sizes in pair.run(cases.exchanges, "wobo-sl", {"window": 3}):
        assert (evaluations, len(sizes)) == (3 * 5, 5 + AROUND)


def test_an_adaptive_loop_adds_one_vote_per_test(pair):
    for evaluations, steps, sizes in pair.run(cases.exchanges, "aobo", {"tol": 0.01}):
        assert steps > 1
        assert sizes.count(1) == steps + 1
        assert len(sizes) == evaluations + steps + 1 + AROUND


def test_a_tensor_of_y_that_only_one_ranks_lower_loss_uses(pair):
    assert pair.run(cases.with_a_spare_tensor, [1]) == pytest.approx([2, 2])


def test_a_tensor_of_y_that_only_the_upper_loss_uses_is_refused(pair):
    for error in pair.run(cases.refusal, cases.with_a_spare_tensor, []):
        assert isinstance(error, obo.ProblemError)
        assert "y['spare']" in str(error)
