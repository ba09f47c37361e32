"""Checkpoints of format 1 hold states of an earlier design of `auto`'s parts."""

from pathlib import Path

import pytest
import torch

from auto_fixture import ALGORITHMS, SAVED_AFTER, build, play
from pitfall_tools import assert_identical, through_a_file

SAVED = torch.load(Path(__file__).parents[1] / "fixtures/auto-format-1.pt")


@pytest.mark.parametrize("name", ALGORITHMS)
def test_x_y_and_the_round_count_are_kept_and_the_run_goes_on(name):
    optimizer, saved = build(name), SAVED[name]
    optimizer.load_state_dict(saved)
    assert saved["format"] == 1
    assert optimizer.rounds == SAVED_AFTER
    assert_identical([optimizer.x, optimizer.y], [saved["x"]["x"], saved["y"]["y"]])
    play(optimizer, 400)
    torch.testing.assert_close(optimizer.x, torch.full((2,), 3.0), rtol=0, atol=0.05)


def test_the_state_of_other_parts_is_kept():
    optimizer = build("momentum")
    optimizer.load_state_dict(SAVED["momentum"])
    ours, theirs = (dict(s["state"][1]) for s in (optimizer.state_dict(), SAVED["momentum"]))
    assert theirs["outer"].any()
    assert_identical(ours["outer"], theirs["outer"])


def test_a_checkpoint_of_today_resumes_bit_for_bit():
    whole, resumed = play(build("auto"), 25), build("auto")
    resumed.load_state_dict(through_a_file(whole.state_dict()))
    assert_identical(play(resumed, 25).state_dict(), play(whole, 25).state_dict())
