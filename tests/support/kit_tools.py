"""Spare the tests of compiled rounds the C++ build, which takes seconds for each."""

import os

from obo_framework.compiler import scratch, torch_private
from obo_framework.compiler.recording import Spec

#: If this is set, nothing is skipped. ``tox -e inductor`` sets it.
GENERATE = "OBO_TEST_GENERATE_CODE"


def skip_code_generation(monkeypatch):
    """Run every step of ours, and then interpret the graph that Inductor would have been given."""
    if not os.environ.get(GENERATE):
        monkeypatch.setattr(torch_private, "generate", _interpreted)
        monkeypatch.setattr(scratch, "keeping_scratch", lambda call: call)


def _interpreted(traced, fakes):
    """Like generated code, it takes its arguments and gives its results in fixed layouts."""
    takes = list(map(Spec.of, fakes))
    gives = [Spec.of(node.meta["val"]) for node in traced.graph.output_node().args[0]]

    def call(values):
        assert list(map(_layout, map(Spec.of, values))) == list(map(_layout, takes))
        return [
            result if result.stride() == spec.stride else _laid_out(result, spec)
            for result, spec in zip(traced(*values), gives, strict=True)
        ]

    return call


def _layout(spec):
    strides = [step for step, size in zip(spec.stride, spec.shape, strict=True) if size > 1]
    return spec.shape, strides, spec.dtype


def _laid_out(result, spec):
    return spec.blank().copy_(result)
