"""The library alone, as Python 3.15 users write for it."""

import subprocess
import sys
from typing import TYPE_CHECKING, TypedDict, Unpack

import pytest
import torch

import obo_framework as obo
from obo_plugins import TorchOptim
from pitfall_tools import assert_identical, through_a_file

if TYPE_CHECKING:
    from decimal import Decimal


def errors_of(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr


def test_a_round_imports_neither_the_lab_s_libraries_nor_the_compiler():
    script = """
import sys, torch, obo_framework as obo
problem = obo.Problem(lower=lambda x, y, _: (y - x) ** 2, upper=lambda x, y, _: y)
obo.Optimizer(problem, x=torch.ones(()), y=torch.zeros(())).step(lower=None, upper=None)
heavy = {"typer", "rich", "matplotlib", "sklearn", "pooch", "torch._inductor.compile_fx"}
sys.exit(f"Imported: {sorted(heavy & sys.modules.keys())}")
"""
    assert errors_of(script).endswith("Imported: []\n")


def test_without_the_lab_extra_the_command_says_what_to_install():
    script = "import sys; sys.modules['typer'] = None; import obo_lab.__main__ as m; m.main()"
    assert "needs the lab extra" in errors_of(script)


class Options(TypedDict, total=False):
    size: Decimal


def deferred(*, rate: Decimal = 1, **options: Unpack[Options]) -> Decimal:
    return rate, options


def quoted(*, rate: "Decimal" = 1, **options: "Unpack[Options]") -> "Decimal":  # noqa: UP037
    return rate, options


@pytest.mark.parametrize("factory", [deferred, quoted])
def test_a_factory_may_be_annotated_with_names_for_the_type_checker(factory):
    assert obo.call_with_options(factory, {"Rate": 2, "size": 3}, "it") == (2, {"size": 3})
    with pytest.raises(obo.OptionError, match="Did you mean 'size'"):
        obo.call_with_options(factory, {"sise": 3}, "it")


def test_so_may_an_optimizer():
    class Mine(torch.optim.SGD):
        def __init__(self, params: Decimal, lr: float = 0.1):
            super().__init__(params, lr)

        def step(self, closure: Decimal | None = None):
            super().step()

    assert TorchOptim(Mine, 0.2).optimizer is Mine


def test_frozen_mappings_serve_as_x_y_and_batches():
    def run(mapping):
        problem = obo.Problem(
            lower=lambda x, y, batch: (y["b"] - x["a"] * batch["c"]) ** 2,
            upper=lambda x, y, batch: y["b"] * batch["c"],
            constraint=mapping(a=obo.Box(0.99, 2)),
        )
        x, y = mapping(a=torch.ones(())), mapping(b=torch.zeros(()))
        optimizer = obo.Optimizer(problem, obo.algorithm("wobo-sl", window=2), x=x, y=y)
        for value in torch.arange(1.0, 6):
            report = optimizer.step(lower=mapping(c=value), upper=mapping(c=value))
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        assert type(report.hypergradient) is mapping
        return [dict(x), dict(y), dict(report.hypergradient)]

    assert_identical(run(frozendict), run(dict))
