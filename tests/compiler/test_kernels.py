"""The generated code, with each rewrite that it goes through, against eager."""

import io

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import obo_framework as obo
from compile_tools import assert_compiled_is_eager, error, penalised, regression, start
from obo_framework.compiler import images

ROWS, FEATURES, CLASSES = 1500, 60, 7


def labelled(rounds, rows, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)

    def batch():
        inputs = torch.randn(rows, *shape, generator=generator, dtype=dtype)
        return inputs, torch.randint(CLASSES, (rows,), generator=generator), torch.arange(rows)

    return [(batch(), batch()) for _ in range(rounds)]


def weighted(weights, model, batch):
    losses = cross_entropy(model(batch[0]), batch[1], reduction="none")
    ridge = sum(p.square().sum() for p in model.parameters())
    return (weights[batch[2]].sigmoid() * losses).mean() + 2 * ridge


CLEANING = obo.Problem(upper=lambda _, model, b: cross_entropy(model(b[0]), b[1]), lower=weighted)
ADAPTIVE = obo.algorithm("aobo", tol=0.05, linear="cg", linear_steps=2, outer_lr=1e5)


def classifier():
    torch.manual_seed(0)
    return torch.zeros(ROWS), nn.Linear(FEATURES, CLASSES)


def test_tall_products_in_adaptive_loops():
    stream = labelled(4, ROWS, FEATURES)
    reports = assert_compiled_is_eager(CLEANING, ADAPTIVE, classifier, stream, tolerance=1e-4)
    assert len({report.inner_steps for report in reports}) > 1


def test_a_compiled_run_resumes_bit_for_bit_and_its_reports_stay_its_own():
    def build():
        x, y = classifier()
        return obo.Optimizer(CLEANING, ADAPTIVE, x=x, y=y, compile=True)

    whole, resumed, file, first = build(), build(), io.BytesIO(), None
    for number, (lower, upper) in enumerate(labelled(5, ROWS, FEATURES)):
        report = whole.step(lower=lower, upper=upper)
        if number == 1:
            first = report, report.hypergradient
            torch.save(whole.state_dict(), file)
            resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        elif number > 1:
            resumed.step(lower=lower, upper=upper)
    assert torch.equal(whole.x, resumed.x)
    assert torch.equal(first[0].hypergradient, first[1])


@pytest.mark.parametrize("column", [1, 2], ids=["label", "index"])
def test_an_index_out_of_range_is_an_error_and_changes_nothing(column):
    x, y = classifier()
    optimizer = obo.Optimizer(CLEANING, ADAPTIVE, x=x, y=y, compile=True)
    *good, (lower, upper) = labelled(3, ROWS, FEATURES)
    for pair in good:
        optimizer.step(lower=pair[0], upper=pair[1])
    before = x.clone()
    lower[column][-1] = 10**6
    with pytest.raises(IndexError, match="1000000"):
        optimizer.step(lower=lower, upper=upper)
    assert torch.equal(x, before)


def convolutional(layers, channels=1):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv2d(channels, 4, 3, padding=1), nn.ReLU(), *layers(), nn.Flatten()
        )
        features = model(torch.zeros(2, channels, 11, 9)).shape[1]
        return torch.zeros(6).double(), model.append(nn.Linear(features, CLASSES)).double()

    stream = labelled(3, 6, channels, 11, 9, dtype=torch.float64)
    algorithm = obo.algorithm("aid", linear="gd", linear_steps=2)
    return assert_compiled_is_eager(CLEANING, algorithm, make, stream, tolerance=1e-9)


def test_convolutions_and_pooling():
    convolutional(
        lambda: [nn.MaxPool2d(2), nn.BatchNorm2d(4), nn.Conv2d(4, 3, (3, 2), padding=(1, 0))]
    )


@pytest.mark.parametrize(
    ("layers", "rewritten"),
    [
        (lambda: [nn.MaxPool2d((2, 3))], True),
        (lambda: [nn.MaxPool2d(3, stride=2, padding=1)], False),
        (lambda: [nn.MaxPool2d(2, ceil_mode=True)], False),
        (lambda: [nn.MaxPool2d(2), nn.Conv2d(4, 4, 2, stride=2, groups=2)], True),
        (lambda: [nn.Conv2d(4, 2, 3, dilation=2), nn.AvgPool2d(2)], False),
        (lambda: [nn.ConvTranspose2d(4, 2, 3, padding=1), nn.Tanh()], False),
    ],
)
def test_other_image_layers(layers, rewritten, lowered):
    convolutional(layers, channels=3)
    targets = {node.target for function in lowered for node in function.graph.nodes}
    assert images.convolve in targets
    assert (images.pool_maxima in targets) == rewritten


def test_without_a_cxx_compiler_the_round_runs_eagerly():
    def lower(x, y, batch):
        return 1.234 * penalised(x, y, batch)  # A round that no other test has left in the cache.

    with (
        torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}),
        pytest.warns(obo.CompileWarning) as caught,
    ):
        assert_compiled_is_eager(
            obo.Problem(upper=error, lower=lower), "fsobo", start, regression()
        )
    assert [warning.category for warning in caught].count(obo.CompileWarning) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_cuda():
    stream = torch.utils._pytree.tree_map(torch.Tensor.cuda, labelled(4, ROWS, FEATURES))

    def make():
        x, y = classifier()
        return x.cuda(), y.cuda()

    assert_compiled_is_eager(CLEANING, ADAPTIVE, make, stream, tolerance=1e-4)
