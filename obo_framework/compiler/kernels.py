"""Compile each distinct segment once: our lowering, Inductor, and then our scratch memory."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from obo_framework.compiler import lowering, panels, scratch, torch_private
from obo_framework.compiler.failures import Mismatch, own_lowering
from obo_framework.compiler.recording import Spec
from obo_framework.compiler.torch_private import Kernel


class Kernels:
    """The compiled functions of one optimizer."""

    def __init__(self) -> None:
        self._compiled: dict[Hashable, Kernel] = {}
        #: Why a function could not be compiled, if one could not.
        self.failure: Exception | None = None
        #: Why functions run as Inductor wrote them, if they do.
        self.mismatch: Mismatch | None = None

    def get(self, function: fx.GraphModule, arguments: list[Tensor], *, relayout: bool) -> Kernel:
        """Compile a pure ATen graph for arguments like these.

        With ``relayout``, its results may have any memory layout. If compiling fails it runs
        uncompiled, so that the round in progress can still end.
        """
        specs = tuple(map(Spec.of, arguments))
        key = function.code, relayout, specs, torch.get_num_threads()
        if key not in self._compiled and self.failure is None:
            try:
                self._compiled[key] = self._compile(function, specs, relayout=relayout)
            except Exception as error:
                self.failure = error
        return self._compiled.get(key, lambda values: function(*values))

    def _compile(
        self, function: fx.GraphModule, specs: Sequence[Spec], *, relayout: bool
    ) -> Kernel:
        # Generated code has room for so many threads, and Inductor's cache must know how many.
        options: dict[str, Any] = {"cpp.threads": torch.get_num_threads()}
        options |= panels.OPTIONS if panels.is_used_by(function) else {}
        with torch_private.inductor(options) as (fake_mode, decompositions):
            with fake_mode, own_lowering():
                fakes = [spec.blank() for spec in specs]
                traced = lowering.decompose(function, fakes, decompositions, relayout=relayout)
            has_verdict = _result_count(traced) > _result_count(function)
            call = torch_private.generate(traced, fakes)
        if all(spec.device.type == "cpu" for spec in specs):
            try:
                call = scratch.keeping_scratch(call)
            except Mismatch as mismatch:
                self.mismatch = mismatch
        return _raising_on_bad_index(call) if has_verdict else call


def _result_count(function: fx.GraphModule) -> int:
    results: Any = function.graph.output_node().args[0]
    return len(results)


def _raising_on_bad_index(call: Kernel) -> Kernel:
    def checked(values: list[Tensor]) -> Sequence[Tensor]:
        *outputs, out_of_range = call(values)
        if out_of_range.item():
            raise IndexError("An index or a class label in a batch is out of range.")
        return outputs

    return checked
