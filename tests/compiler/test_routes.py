"""Each fast route is taken with the installed torch, and left safely with one that differs."""

import subprocess
import sys

import pytest
import torch
from torch.nn.functional import cross_entropy

import obo_framework as obo
from compile_tools import assert_compiled_is_eager, error, penalised, play, regression, start
from obo_framework.compiler import guards, images, lowering, panels, scratch, torch_private

SMALL = obo.Problem(upper=error, lower=penalised)


def spy(monkeypatch, owner, name):
    """The list of what a function returns from now on."""
    results, function = [], getattr(owner, name)

    def noting(*arguments, **keywords):
        results.append(function(*arguments, **keywords))
        return results[-1]

    monkeypatch.setattr(owner, name, noting)
    return results


def test_temporaries_are_allocated_once(monkeypatch):
    rewritten = spy(monkeypatch, scratch, "keeping_scratch")
    assert_compiled_is_eager(SMALL, "fsobo", start, regression(3))
    (call,) = rewritten
    assert any(isinstance(call.__globals__.get(n), torch.Tensor) for n in call.__code__.co_names)


def test_later_rounds_check_the_guards_without_entering_dynamo(monkeypatch, lowered):
    probes = spy(monkeypatch, guards.Guards, "probe")
    play(SMALL, "fsobo", start, regression(5), compile=True)
    assert [probe.returned is None for probe in probes] == [False, True, True, True]


def play_a_wide_layer_and_a_head():
    def upper(x, y, batch):
        return cross_entropy((batch[0] @ x).tanh() @ y, batch[1])

    def make():
        torch.manual_seed(0)
        return torch.randn(64, 128) / 8, torch.zeros(128, 7)

    problem = obo.Problem(upper=upper, lower=lambda x, y, b: upper(x, y, b) + y.square().sum())
    batch = torch.randn(256, 64), torch.randint(7, (256,))
    assert_compiled_is_eager(problem, "aid", make, [(batch, batch)] * 2, tolerance=1e-4)


def test_large_operations_take_our_kernels(monkeypatch, lowered):
    traced = spy(monkeypatch, lowering, "decompose")
    play_a_wide_layer_and_a_head()
    code = "".join(function.code for function in traced)
    assert ("obo_framework.linear" in code) == torch.backends.mkldnn.is_available()
    assert "aten.tanh" not in code
    has_registers = torch.backends.cpu.get_cpu_capability() == "AVX512"
    assert any(map(panels.is_used_by, lowered)) == has_registers


def one_warning(match):
    with pytest.warns(obo.CompileWarning, match=match) as caught:
        assert_compiled_is_eager(SMALL, "fsobo", start, regression(4))
    assert [warning.category for warning in caught].count(obo.CompileWarning) == 1


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("compile_fx_inner", "runs eagerly"),
        ("select_decomp_table", "runs eagerly"),
        ("InstructionTranslator", "runs eagerly"),
        ("eval_frame", "slower route"),
    ],
)
def test_private_api_that_has_changed(name, outcome, monkeypatch):
    monkeypatch.setattr(torch_private, name, None)
    one_warning(f"{outcome}.* does not fit this release")


def test_a_wrapper_that_cannot_be_rewritten_runs_as_it_is(monkeypatch):
    generate = torch_private.generate

    def with_a_branch(*arguments):
        call = generate(*arguments)

        def wrapper(values):
            if values:
                return call(values)
            return []

        return wrapper

    monkeypatch.setattr(torch_private, "generate", with_a_branch)
    one_warning("slower route.* code that Inductor writes")


@pytest.mark.parametrize(("owner", "name"), [(lowering, "_or_else"), (images, "rewrite")])
def test_a_fault_in_our_own_lowering_is_named_as_ours(owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, None)
    one_warning(r"own lowering failed at \w+\.py:\d+ with TypeError: 'NoneType'")


TWO_ROUNDS = """
import torch, obo_framework as obo
problem = obo.Problem(lower=lambda x, y, _: (y - x) ** 2, upper=lambda x, y, _: y)
optimizer = obo.Optimizer(problem, "fsobo", x=torch.ones(()), y=torch.zeros(()), compile=True)
for _ in range(2):
    optimizer.step(lower=None, upper=None)
print(f"{optimizer.y:.4f}")
"""


def errors_of(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "0.1899\n", done.stderr
    return done.stderr


def test_a_private_import_that_is_gone():
    renamed = "import torch._inductor.compile_fx as module; del module.compile_fx_inner"
    errors = errors_of(renamed + TWO_ROUNDS)
    assert errors.count("CompileWarning") == 1
    assert "does not fit this release" in errors


def test_a_first_compiled_run_is_silent_beside_a_cuda_toolkit(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert errors_of(TWO_ROUNDS) == ""
