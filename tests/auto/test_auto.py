"""One set of defaults serves exact and noisy streams, at any scale of the losses."""

import math

import pytest
import torch

import obo_framework as obo


def squared_error(x, y, batch):
    return (batch[0] @ y - batch[1]).square().mean() / 2


def ridge(upper_scale=1.0, lower_scale=1.0, **keywords):
    return obo.Problem(
        upper=lambda x, y, batch: upper_scale * squared_error(x, y, batch),
        lower=lambda x, y, b: lower_scale * (squared_error(x, y, b) + x.exp() @ y.square() / 2),
        **keywords,
    )


def ill_conditioned_stream(rounds, size=60):
    """Exact losses whose Hessian has condition number 1,000, with targets that turn slowly."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    spectrum = torch.logspace(0, -3, size, dtype=torch.float64) - 5e-4
    inputs = (size * spectrum).sqrt()[:, None] * torch.linalg.qr(draw(size, size)).Q
    held_out, ends = draw(size, size), draw(2, 2, size)
    for t in range(rounds):
        lower, upper = math.cos(t / 100) * ends[0] + math.sin(t / 100) * ends[1]
        yield (inputs, inputs @ lower), (held_out, held_out @ upper)


def dense_hypergradient(x, lower, upper):
    hessian = lower[0].T @ lower[0] / len(lower[0]) + x.exp().diag()
    y = torch.linalg.solve(hessian, lower[0].T @ lower[1] / len(lower[0]))
    v = torch.linalg.solve(hessian, upper[0].T @ (upper[0] @ y - upper[1]) / len(upper[0]))
    return -x.exp() * y * v


def track(stream):
    """With x frozen, each round's relative error and its number of products."""
    x, y = torch.full((60,), math.log(5e-4)).double(), torch.zeros(60).double()
    optimizer = obo.Optimizer(ridge(), obo.algorithm("auto", pace=0), x=x, y=y)
    for lower, upper in stream:
        exact = dense_hypergradient(x, lower, upper)
        report = optimizer.step(lower=lower, upper=upper)
        yield float((report.hypergradient - exact).norm() / exact.norm()), report.hvps


def test_it_tracks_the_hypergradient_at_condition_number_1000():
    errors, products = zip(*track(ill_conditioned_stream(120)), strict=True)
    assert max(errors[30:]) < 0.05
    # Without extrapolation, each round takes about as many as the hardest one.
    assert sum(products[60:]) / 60 < max(products) / 3


def test_it_sees_that_a_noisy_stream_has_become_exact():
    generator = torch.Generator().manual_seed(1)

    def stream():
        (inputs, targets), upper = next(ill_conditioned_stream(1))
        for t in range(160):
            draws = torch.randn(2, 60, generator=generator, dtype=torch.float64)
            targets = targets + 0.01 * inputs @ draws[0]
            yield (inputs, targets + (t < 60) * draws[1]), upper

    errors, products = zip(*track(stream()), strict=True)
    assert sum(products[30:60]) < sum(products[130:])
    assert max(errors[120:]) < 0.05


def play_on_minibatches(problem, rounds):
    """Only the first 3 of 20 features matter. Returns x, y, the truth and the last report."""
    generator = torch.Generator().manual_seed(0)
    truth = (torch.arange(20) < 3).double()
    x, y = torch.full((20,), -2.0).double(), torch.zeros(20).double()
    optimizer = obo.Optimizer(problem, x=x, y=y)
    for _ in range(rounds):
        inputs = torch.randn(2, 16, 20, generator=generator).double()
        targets = inputs @ truth + torch.randn(2, 16, generator=generator)
        report = optimizer.step(lower=(inputs[0], targets[0]), upper=(inputs[1], targets[1]))
    return x, y, truth, report


def test_on_minibatches_it_averages_the_noise_with_a_few_products_a_round():
    x, y, truth, report = play_on_minibatches(ridge(constraint=obo.Box(-6, 2)), 400)
    assert x[:3].max() < -2 < x[3:].median()
    assert (y - truth).square().sum() < 0.3
    assert report.hvps <= 5


@pytest.mark.parametrize("scales", [(1e-3, 1), (1e3, 1), (1, 1e-3), (1, 1e3)])
def test_scaling_a_loss_changes_nothing(scales):
    torch.testing.assert_close(
        play_on_minibatches(ridge(*scales), 40)[:2], play_on_minibatches(ridge(), 40)[:2]
    )


def test_it_settles_on_a_fixed_problem_that_is_not_quadratic():
    # y* = asinh(x), so f is least at x = sinh(1).
    problem = obo.Problem(
        upper=lambda x, y, _: (y - 1) ** 2, lower=lambda x, y, _: y.cosh() - x * y
    )
    x, y = torch.tensor(0.0), torch.tensor(6.0)
    optimizer = obo.Optimizer(problem, x=x, y=y)
    for _ in range(400):
        assert not optimizer.step(lower=None, upper=None).status
    assert x.item() == pytest.approx(math.sinh(1), abs=1e-3)


def test_a_start_at_which_every_derivative_is_zero_stays_put():
    problem = obo.Problem(upper=lambda x, y, _: y @ y, lower=lambda x, y, _: (y - x) @ (y - x))
    x, y = torch.zeros(3), torch.zeros(3)
    optimizer = obo.Optimizer(problem, x=x, y=y)
    for _ in range(20):
        optimizer.step(lower=None, upper=None)
    assert not x.any()
    assert not y.any()
