"""A window's batches give the same round whether they are stacked or taken one by one."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import obo_framework as obo
from compile_tools import assert_compiled_is_eager, error, penalised, play, regression, start

WINDOW = obo.algorithm("wobo-sl", window=3, decay=0.7)


def agree(lower, stream=None, algorithm=WINDOW):
    problem = obo.Problem(upper=error, lower=lower)
    return assert_compiled_is_eager(problem, algorithm, start, stream or regression())


def test_a_stacked_window_is_one_kernel(lowered):
    agree(penalised)
    assert len(lowered) == 1


def test_a_stacked_window_in_generated_code():
    agree(penalised)


def test_the_aux_is_the_newest_batch_s(lowered):
    stream = regression()
    reports = agree(lambda x, y, b: (penalised(x, y, b), {"first": b["t"][0] * 2}), stream)
    assert [r.lower_aux for r in reports] == [{"first": b["t"][0] * 2} for b, _ in stream]
    assert len(lowered) == 1


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return 2 * value

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


@pytest.mark.parametrize(
    "lower",
    [
        lambda x, y, b: penalised(x, y, b | {"a": torch.nn.functional.dropout(b["a"], 0.2)}),
        lambda x, y, b: Doubled.apply(penalised(x, y, b)),
        lambda x, y, b: checkpoint(penalised, x, y, b, use_reentrant=False),
        lambda x, y, b: (penalised(x, y, b), "text"),
    ],
    ids=["dropout", "own function", "checkpoint", "text in the aux"],
)
def test_a_loss_that_cannot_be_mapped_is_still_compiled(lower, lowered):
    agree(lower)
    assert len(lowered) > 1


def test_batches_of_unequal_sizes_are_not_stacked(lowered):
    pairs = zip(regression(3, rows=9), regression(3, rows=6), strict=True)
    agree(penalised, [batches for pair in pairs for batches in pair])
    assert lowered


def test_an_old_batch_that_turns_bad_is_named(lowered):
    edge = torch.tensor(-9.0, dtype=torch.float64)

    def lower(x, y, batch):
        return penalised(x, y, batch) + (batch["mark"] - edge).log()

    def move_edge(number, _):
        edge.fill_(2.5 if number == 4 else -9)

    marked = [(a | {"mark": torch.tensor(n)}, b) for n, (a, b) in enumerate(regression())]
    problem = obo.Problem(upper=error, lower=lower)
    with pytest.raises(obo.NonFiniteError, match=r"lower loss, on the batch of 2 round"):
        play(problem, WINDOW, start, marked, compile=True, before_round=move_edge)
    assert len(lowered) == 1
