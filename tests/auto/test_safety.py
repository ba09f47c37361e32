"""With no options, `auto` does not wreck a model or throw x."""

import attrs
import pytest
import torch
from sklearn.datasets import load_wine
from torch import nn
from torch.nn.functional import cross_entropy

import obo_framework as obo

TRAIN, VALIDATION = 240, 240


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def penalty(model):
    return sum(parameter.square().sum() for parameter in model.parameters())


@attrs.define
class Table:
    """Training rows, then validation rows, then test rows."""

    inputs: torch.Tensor
    labels: torch.Tensor

    @staticmethod
    def of_three_classes(wrong=0, scales=1.0):
        inputs = torch.randn(1500, 6)
        labels = inputs[:, :3].argmax(1)
        labels[:wrong] = (labels[:wrong] + 1) % 3
        return Table(inputs * scales, labels)

    def errors(self, model, rows):
        return cross_entropy(model(self.inputs[rows]), self.labels[rows], reduction="none")

    def tested(self, model):
        return self.errors(model, slice(TRAIN + VALIDATION, None)).mean().item()

    def tune(self, lower, x, model, size, rounds, **keywords):
        problem = obo.Problem(upper=lambda x, m, rows: self.errors(m, rows).mean(), lower=lower)
        optimizer = obo.Optimizer(problem, x=x, y=model, **keywords)
        for _ in range(rounds):
            rows = torch.randint(TRAIN, (size,)), TRAIN + torch.randint(VALIDATION, (size,))
            yield optimizer.step(lower=rows[0], upper=rows[1])

    def weighted(self, strength):
        def lower(x, model, rows):
            return (x[rows].sigmoid() * self.errors(model, rows)).mean() + strength * penalty(model)

        return lower


@pytest.mark.parametrize(("size", "strength"), [(1, 0), (4, 1e-4), (16, 0)])
def test_small_batches_with_little_penalty(size, strength):
    table, model = Table.of_three_classes(wrong=60), nn.Linear(6, 3)
    reports = list(table.tune(table.weighted(strength), torch.zeros(TRAIN), model, size, 500))
    assert table.tested(model) < 0.8  # Chance is 1.1.
    assert not any(report.status for report in reports)


def test_columns_of_very_different_sizes():
    inputs, labels = map(torch.tensor, load_wine(return_X_y=True))
    rows = torch.randint(len(labels), (1000,))
    table, model = Table(inputs[rows].float(), labels[rows]), nn.Linear(13, 3)
    list(table.tune(table.weighted(1e-3), torch.zeros(TRAIN), model, 32, 600))
    assert table.tested(model) < 0.5


def test_a_trained_network_stays_trained_in_every_round():
    table = Table.of_three_classes()
    model = nn.Sequential(
        nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    )
    adam = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(100):
        adam.zero_grad()
        table.errors(model, torch.randint(TRAIN, (32,))).mean().backward()
        adam.step()

    def lower(x, model, rows):
        return table.errors(model, rows).mean() + 1e-4 * x.exp() * penalty(model)

    before = table.tested(model)
    assert max(table.tested(model) for _ in table.tune(lower, torch.zeros(()), model, 32, 300)) < (
        2 * before
    )


def test_a_weighting_network_learns_to_drop_wrong_labels():
    table, model = Table.of_three_classes(wrong=70), nn.Linear(6, 3)
    scorer = nn.Sequential(nn.Linear(1, 20), nn.ReLU(), nn.Linear(20, 1), nn.Sigmoid())

    def lower(scorer, model, rows):
        errors = table.errors(model, rows)
        return (scorer(errors.detach()[:, None])[:, 0] * errors).mean() + 1e-3 * penalty(model)

    list(table.tune(lower, scorer, model, 64, 400))
    easy, hard = scorer(torch.tensor([[0.1], [3.0]]))
    assert hard < easy / 3


def test_a_scalar_beside_many_weights_moves_no_faster_than_alone():
    table = Table.of_three_classes(wrong=60)

    def lower(x, model, rows):
        return table.weighted(1e-2 * x["decay"].exp())(x["weights"], model, rows)

    x = {"weights": torch.zeros(30_000), "decay": torch.zeros(())}
    path = torch.stack([x["decay"].clone() for _ in table.tune(lower, x, nn.Linear(6, 3), 64, 200)])
    assert path.diff().abs().max() < 0.4
    assert x["weights"][:60].mean() < -0.5 < 0 < x["weights"][60:TRAIN].mean()


def test_separable_classes_in_one_batch_are_not_chased_to_infinity():
    table, model = Table.of_three_classes(), nn.Linear(6, 3)
    problem = obo.Problem(upper=lambda x, m, r: table.errors(m, r).mean(), lower=table.weighted(0))
    optimizer = obo.Optimizer(problem, x=torch.zeros(TRAIN), y=model)
    for _ in range(200):
        optimizer.step(lower=torch.arange(60), upper=TRAIN + torch.arange(VALIDATION))
    assert table.tested(model) < 1.1


def test_exact_losses_on_columns_of_very_different_sizes():
    inputs = torch.randn(100, 3) * torch.tensor([3e3, 1, 0.1])
    best = torch.tensor([1e-3, 2, -5])

    def error(x, y, _):
        return (inputs @ (y - best)).square().mean()

    problem = obo.Problem(upper=error, lower=lambda x, y, _: x.exp() * error(x, y, _))
    optimizer = obo.Optimizer(problem, x=torch.zeros(()), y=torch.zeros(3))
    for _ in range(100):
        optimizer.step(lower=None, upper=None)
    torch.testing.assert_close(optimizer.y, best, rtol=1e-2, atol=0)


def following(x, constraint=None):
    """y follows x plus the lower batch, and f wants it at the upper batch."""
    problem = obo.Problem(
        lower=lambda x, y, shift: (y - x - shift).square().sum(),
        upper=lambda x, y, target: (y - target).square().sum(),
        constraint=constraint,
    )
    return obo.Optimizer(problem, x=x, y=torch.zeros_like(x))


def soft_threshold(x, step):
    return x.sign() * (x.abs() - step).relu()


@pytest.mark.parametrize(
    ("start", "target", "constraint", "best"),
    [
        ([0.0, 0.0], [-500, 0.4], obo.Box(-0.5, 0.5), [-0.5, 0.4]),
        ([0.25] * 4, [50.5, 50.3, 50.2, 0], obo.Simplex(), [0.5, 0.3, 0.2, 0]),
        ([0.0, 0.0], [30, 40], obo.Ball(1), [0.6, 0.8]),
        ([1.0, 1.0], [2, 0.2], obo.L1(1), [1.5, 0]),
        ([1.0, 1.0], [2, 0.2], obo.Proximal(soft_threshold), [1.5, 0]),
        ([0.0, 0.0], [-500, 0.4], obo.Projection(torch.relu), [0, 0.4]),
        ([4000.0], [5000], None, [5000]),
        ([1e-3], [3e-3], None, [3e-3]),
    ],
)
def test_x_settles_at_the_optimum(start, target, constraint, best):
    optimizer = following(torch.tensor(start), constraint)
    for _ in range(500):
        optimizer.step(lower=0, upper=torch.tensor(target))
    best = torch.tensor(best).float()
    torch.testing.assert_close(optimizer.x, best, rtol=0, atol=0.01 * best.abs().max())


@pytest.mark.parametrize("level", ["lower", "upper"])
@pytest.mark.parametrize("noise", [0.0, 0.3])
@pytest.mark.parametrize("when", [0, 60])
def test_an_outlier_throws_nothing_and_is_forgotten(level, noise, when):
    optimizer, path = following(torch.zeros(3)), []
    for number in range(400):
        batches = {"lower": noise * torch.randn(3), "upper": 2 + noise * torch.randn(3)}
        batches[level] += 1e6 * (number == when)
        optimizer.step(**batches)
        path.append(torch.cat([optimizer.x, optimizer.y]))
    assert torch.stack(path).diff(dim=0).abs().max() < 1
    torch.testing.assert_close(optimizer.x, torch.full((3,), 2.0), rtol=0, atol=0.3)
