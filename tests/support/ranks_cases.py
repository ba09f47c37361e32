"""What the ranks do in the tests. Most cases also run alone, on the joined batches."""

import contextlib
import datetime
import io
import math
import os
import warnings
from unittest import mock

import attrs
import torch
import torch.distributed as dist
from torch import nn

import obo_framework as obo
import ranks_problem as shared
from obo_framework.compiler import torch_private
from obo_framework.driver import Driver
from obo_plugins import GradientDescent
from ranks_problem import PROBLEM, ROUNDS, ROWS, batches, flat, optimizer, sharing, variables


def scalar(number):
    return torch.tensor(float(number), dtype=torch.float64)


def error_of(function, *arguments, **keywords):
    """The exception that a call raises, or None."""
    try:
        function(*arguments, **keywords)
    except Exception as error:
        return error
    return None


def record(playing, report):
    """All that must be the same on every rank after a round."""
    return {
        "point": flat(playing.x, playing.y),
        "hypergradient": torch.cat(list(report.hypergradient.values())),
        "losses": torch.tensor([report.upper_loss, report.lower_loss], dtype=torch.float64),
        "counts": torch.tensor(
            [playing.rounds, report.inner_steps, report.passes, report.gradients, report.hvps]
        ),
        "flags": torch.tensor([flag in report.status for flag in obo.Status]),
    }


def play(seat, playing, numbers=range(ROUNDS), cut=None, rows=ROWS):
    stream = (batches(seat, number, cut or ROWS // 2, rows) for number in numbers)
    return [record(playing, playing.step(**pair)) for pair in stream]


def run(seat, name, options=None, numbers=range(ROUNDS), cut=None, rows=ROWS, **keywords):
    return play(seat, optimizer(seat, name, options, cut=cut, **keywords), numbers, cut, rows)


def regret(seat, cut, **keywords):
    playing = optimizer(seat, "fsobo", cut=cut)
    meter = obo.Regret(PROBLEM, 0.2, **sharing(seat, cut), **keywords)
    terms = []
    for number in range(4):
        pair = batches(seat, number, cut)
        terms.append(meter.update(playing.x, playing.y, **pair))
        playing.step(**pair)
    return torch.tensor([*terms, meter.total, meter.inexact], dtype=torch.float64)


def hypergradient(seat, cut, seeds=(0, 0)):
    start = variables(seeds[seat.rank or 0])
    found = obo.hypergradient(PROBLEM, **start, **batches(seat, 0, cut), **sharing(seat, cut))
    return flat(found.hypergradient, found.y)


def local_hessians(seat, options):
    """H is 1 on one rank and 3 on the other, b is 1 and J is -1, so the hypergradient is v."""
    problem = obo.Problem(lower=lambda x, y, h: h * y**2 / 2 - x * y, upper=lambda x, y, _: y)
    algorithm = obo.algorithm("aid", **options)
    playing = obo.Optimizer(problem, algorithm, x=scalar(0), y=scalar(0), **sharing(seat))
    return playing.step(lower=scalar(1 + 2 * seat.rank), upper=None).hypergradient.item()


def one_rank_starts_at_its_minimum(seat):
    problem = obo.Problem(
        lower=lambda x, y, centre: (y - x - centre) ** 2 / 2, upper=lambda x, y, _: y**2
    )
    algorithm = obo.algorithm("aobo", tol=0.01, inner_lr=0.5)
    playing = obo.Optimizer(problem, algorithm, x=scalar(0), y=scalar(0), **sharing(seat))
    return playing.step(lower=scalar(2 * seat.rank), upper=None).inner_steps, playing.y.item()


def exchanges(seat, name, options, **keywords):
    """The report's counts in a round with a full window, and the entries of each collective."""
    playing, sizes = optimizer(seat, name, options, **keywords), []
    play(seat, playing, range(3))

    def counting(collective):
        def counted(tensor, **more):
            sizes.append(tensor.numel())
            return collective(tensor, **more)

        return counted

    for collective in ("all_reduce", "broadcast"):
        seat.patch.setattr(dist, collective, counting(getattr(dist, collective)))
    report = playing.step(**batches(seat, 3))
    return report.gradients + report.hvps, report.inner_steps, sizes


@attrs.frozen
class RoundsOtherwise(GradientDescent):
    """An outer step whose last bits depend on the rank, as they may on the processor."""

    def update(self, *arguments):
        x, state = super().update(*arguments)
        return x * (1 + 1e-15 * dist.get_rank()), state


def unlike_processors(seat):
    algorithm = attrs.evolve(optimizer(seat, "fsobo").algorithm, outer=RoundsOtherwise(0.2))
    return play(seat, obo.Optimizer(PROBLEM, algorithm, **variables(), **sharing(seat)))


def with_a_bad_round(seat, name, options, spoil, level, at, **keywords):
    """What a round that is spoilt on rank 1 gives, and the rounds around it."""
    playing = optimizer(seat, name, options, **keywords)
    before, bad = play(seat, playing, range(at)), batches(seat, 99)
    if seat.rank == 1:
        spoil(bad[level])
    try:
        result = playing.step(**bad).status
    except Exception as error:
        result = error
    return result, before + play(seat, playing, range(at, ROUNDS))


def put_nan(batch):
    batch["rows"][0, 0] = math.nan


def drop_targets(batch):
    del batch["targets"]


def failing_derivative(seat, order):
    """Rank 1's lower loss raises in its first or its second backward pass, in one round."""
    armed = False

    def trip(gradient, depth=1):
        if armed and depth == order:
            raise MemoryError
        if gradient.requires_grad and depth == 1:
            gradient.register_hook(lambda second: trip(second, 2))

    def lower(x, y, batch):
        y = y * 1
        y.register_hook(trip)
        return shared.lower(x, y, batch)

    playing = optimizer(seat, "aid", problem=attrs.evolve(PROBLEM, lower=lower))
    before = play(seat, playing, range(2))
    armed = seat.rank == 1
    error = error_of(playing.step, **batches(seat, 99))
    armed = False
    return error, before + play(seat, playing, range(2, ROUNDS))


def old_batch_turns_nonfinite(seat):
    """Rank 1's part of the second batch is NaN from the fourth round on."""
    spoilt = False

    def lower(x, y, batch):
        return shared.lower(x, y, batch) * (math.nan if spoilt and "marked" in batch else 1)

    problem = attrs.evolve(PROBLEM, lower=lower)
    playing = optimizer(seat, "wobo-sl", {"window": 4}, problem, on_nonfinite="skip")
    records = []
    for number in range(ROUNDS):
        pair, spoilt = batches(seat, number), number >= 3
        if number == 1 and seat.rank != 0:
            pair["lower"]["marked"] = True
        records.append(record(playing, playing.step(**pair)))
    return records


def interrupted(seat):
    """Rank 1 is interrupted and tries to go on, while rank 0 waits for it."""
    armed = False

    def upper(x, y, batch):
        if armed:
            raise KeyboardInterrupt
        return shared.upper(x, y, batch)

    playing = optimizer(seat, "fsobo", problem=attrs.evolve(PROBLEM, upper=upper))
    play(seat, playing, range(2))
    if seat.rank == 0:
        seat.group.set_timeout(datetime.timedelta(seconds=1))
        return [error_of(play, seat, playing, [2])], flat(playing.x, playing.y)
    armed = True
    with contextlib.suppress(KeyboardInterrupt):
        play(seat, playing, [2])
    armed = False
    errors = [error_of(play, seat, playing, [3]), error_of(hypergradient, seat, 4)]
    return errors, flat(playing.x, playing.y)


def killed(seat, folder):
    """Rank 1 dies in the middle of the fourth round, after both have saved three."""
    armed = False

    def upper(x, y, batch):
        if armed:
            os.kill(os.getpid(), 9)
        return shared.upper(x, y, batch)

    playing = optimizer(seat, "wobo-sl", {"window": 3}, attrs.evolve(PROBLEM, upper=upper))
    play(seat, playing, range(3))
    torch.save(playing.state_dict(), folder / f"{seat.rank}.pt")
    armed = seat.rank == 1
    return error_of(play, seat, playing, [3]), playing.state_dict()


def resumed_from(seat, folder):
    playing = optimizer(seat, "wobo-sl", {"window": 3})
    playing.load_state_dict(torch.load(folder / f"{seat.rank}.pt"))
    return play(seat, playing, range(playing.rounds, ROUNDS))


def snapshot(seat, name, options, rounds):
    playing, file = optimizer(seat, name, options), io.BytesIO()
    play(seat, playing, range(rounds))
    torch.save(playing.state_dict(), file)
    return file.getvalue()


def resumed(seat, name, options, snapshots):
    playing = optimizer(seat, name, options)
    playing.load_state_dict(torch.load(io.BytesIO(snapshots[seat.rank or 0])))
    return play(seat, playing, range(playing.rounds, ROUNDS))


def refusal(seat, case, *arguments, **keywords):
    return error_of(case, seat, *arguments, **keywords)


def built_with(seat, on_rank_1):
    """The error when rank 1 builds its optimizer otherwise, and a run in that group afterwards."""
    keywords = {"name": "aid"} | (on_rank_1 if seat.rank == 1 else {})
    return error_of(optimizer, seat, **keywords), run(seat, "aid")


def edited_on_one_rank(seat):
    playing = optimizer(seat, "fsobo")
    before = play(seat, playing, range(2))
    playing.y.mul_(1 + seat.rank)
    error = error_of(play, seat, playing, [2])
    playing.y.div_(1 + seat.rank)
    return error, before + play(seat, playing, range(2, ROUNDS))


def compiled(seat, name, options, obstacle=None, **keywords):
    """A compiled run, its warnings, and whether its last round was eager."""
    problem = PROBLEM
    if seat.rank == 1 and obstacle == "no compiler":

        def missing(*_, **__):
            raise OSError("no C++ compiler")

        seat.patch.setattr(torch_private, "generate", missing)
    if seat.rank == 1 and obstacle == "a branch":
        problem = attrs.evolve(PROBLEM, lower=branching_lower)
    playing = optimizer(seat, name, options, problem, keywords.get("cut"), compile=True)
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always", obo.CompileWarning)
        records = play(seat, playing, range(ROUNDS - 1), **keywords)
        spy = mock.create_autospec(Driver.play_eagerly, side_effect=Driver.play_eagerly)
        seat.patch.setattr(Driver, "play_eagerly", spy)
        records += play(seat, playing, [ROUNDS - 1], **keywords)
    messages = [str(w.message) for w in given if w.category is obo.CompileWarning]
    return records, messages, spy.called


def branching_lower(x, y, batch):
    return shared.lower(x, y, batch) * (1 if y.abs().max() < 100 else 2)


def reshaped_on_one_rank(seat, **keywords):
    """In the fourth round, rank 1 alone has a batch of another shape, with the same mean."""
    playing = optimizer(seat, "aid", **keywords)
    rows = [ROWS * (2 if (seat.rank, number) == (1, 3) else 1) for number in range(ROUNDS)]
    return [play(seat, playing, [number], rows=rows[number])[0] for number in range(ROUNDS)]


def network(seat, *middle):
    torch.manual_seed(seat.rank or 0)
    model = nn.Sequential(nn.Linear(shared.FEATURES, 3), *middle, nn.Tanh(), nn.Linear(3, 1))
    model[0].bias.requires_grad_(False)
    model.register_buffer("mask", torch.rand(3) < 0.5)
    model.register_buffer("codes", torch.randint(100, (3,), dtype=torch.int16))
    return model.double()


def network_error(x, model, batch):
    return (model(batch["rows"])[:, 0] - batch["targets"]).square().mean()


def network_lower(x, model, batch):
    return network_error(x, model, batch) + x.exp() * sum(
        p.square().sum() for p in model.parameters()
    )


NETWORK_PROBLEM = obo.Problem(lower=network_lower, upper=network_error)


def train(seat, model, problem=NETWORK_PROBLEM):
    playing = optimizer(seat, "aid", {"inner_lr": 0.05}, problem, x=scalar(0.5), y=model)
    for number in range(3):
        playing.step(**batches(seat, number))
    return {"x": playing.x, **model.state_dict()}


def trained_network(seat, *middle):
    return train(seat, network(seat, *middle))


def with_a_sparse_buffer(seat):
    model = network(seat)
    model.register_buffer("graph", torch.eye(3).to_sparse())
    return train(seat, model)


def calling_a_ddp_wrapper(seat):
    """y is the model inside the wrapper, but the losses still call the wrapper."""
    model = nn.Sequential(*network(seat))
    called = (
        nn.parallel.DistributedDataParallel(model, process_group=seat.group)
        if seat.group
        else model
    )
    problem = obo.Problem(
        lower=lambda x, _, batch: network_lower(x, called, batch),
        upper=lambda x, _, batch: network_error(x, called, batch),
    )
    return train(seat, model, problem)


def wrapped_in_ddp(seat):
    """The error for the wrapper, and the result for what the error says to pass."""
    wrapper = nn.parallel.DistributedDataParallel(
        nn.Sequential(*network(seat)), process_group=seat.group
    )
    return error_of(train, seat, wrapper), train(seat, wrapper.module)


def with_a_spare_tensor(seat, lower_users):
    """The hypergradient when the lower loss of only some ranks uses a tensor of y."""

    def lower(x, y, uses_spare):
        return (y["main"] - x) ** 2 + ((y["spare"] - x) ** 2 if uses_spare else 0)

    problem = obo.Problem(lower=lower, upper=lambda x, y, _: y["main"] + y["spare"])
    y = {"main": scalar(0), "spare": scalar(0)}
    keywords = {"lower": seat.rank in lower_users, "upper": None, **sharing(seat)}
    return obo.hypergradient(problem, scalar(1), y, **keywords).hypergradient.item()
