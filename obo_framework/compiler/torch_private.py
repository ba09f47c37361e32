"""What leans on the private API of PyTorch's compiler. Each shortcut has a public fallback."""

import contextlib
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo import eval_frame, guards
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext, tracing
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode

from obo_framework.compiler import lowering, panels, scratch
from obo_framework.compiler.recording import Spec

__all__ = ["Shortcut", "TorchDispatchMode", "input_sources", "lower", "shortcut", "side_effects"]

Kernel = Callable[[list[Tensor]], Sequence[Tensor]]

#: From a function's arguments by name, the tensors that its graph takes; None if a guard fails.
Shortcut = Callable[[dict[str, Any]], tuple[Tensor, ...] | None]

_OPTIONS = {
    # Eager's generator, so that a seed fixes a compiled round as it does an eager one.
    "fallback_random": True,
    # A shorter loop ends before threads have met at its barrier.
    "cpp.min_chunk_size": 4096,
}


def side_effects(modules: Sequence[nn.Module]) -> list[str]:
    """The Python objects that the frame being traced would change, but for these modules' modes."""
    output = InstructionTranslator.current_tx().output
    switched = {
        variable.source.name
        for variable, stored in output.side_effects.store_attr_mutations.items()
        if variable.source
        and stored.keys() == {"training"}
        and any(getattr(variable, "value", None) is module for module in modules)
    }
    return [name for name in output.get_replayed_side_effect_source_refs() if name not in switched]


def input_sources(module: fx.GraphModule) -> list[str]:
    """For each input of a graph that Dynamo is building, the expression that fetches it."""
    return [node.meta["grapharg"].source.name for node in module.graph.find_nodes(op="placeholder")]


def shortcut(function: types.FunctionType, sources: Sequence[str]) -> Shortcut:
    """Reach a function's newest graph through its guards alone, without Dynamo's slow wrappers."""
    entries = eval_frame._debug_get_cache_entry_list(function.__code__)
    entry = max(entries, key=lambda entry: entry.compile_id.frame_compile_id or 0)
    scope = {**guards._get_closure_vars(), "G": function.__globals__}
    fetch = eval(f"lambda L: ({', '.join(sources)},)", scope)
    manager = entry.guard_manager
    check = manager.root.check

    def run(arguments: dict[str, Any]) -> Any:
        # Dynamo swaps the manager when an object that it identifies by address dies.
        return fetch(arguments) if entry.guard_manager is manager and check(arguments) else None

    return run


def lower(function: fx.GraphModule, arguments: Sequence[Tensor], *, relayout: bool) -> Kernel:
    """Compile a pure ATen graph. With ``relayout``, its results may have any memory layout."""
    with contextlib.suppress(AttributeError, TypeError):  # The private API has changed.
        return _lower_directly(function, arguments, relayout=relayout)
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=dict(_OPTIONS))
    return lambda values: compiled(*values)


def _lower_directly(
    function: fx.GraphModule, arguments: Sequence[Tensor], *, relayout: bool
) -> Kernel:
    mode = FakeTensorMode(shape_env=ShapeEnv())
    specs = [Spec.of(argument) for argument in arguments]
    options = _OPTIONS | (panels.OPTIONS if panels.is_used_by(function) else {})
    with config.patch(options), tracing(TracingContext(mode)), V.set_fake_mode(mode):
        with mode:
            fakes = [spec.blank() for spec in specs]
            traced = lowering.decompose(function, fakes, select_decomp_table(), relayout=relayout)
        output = traced.graph.output_node()
        results: Any = output.args[0]
        output.meta["user_visible_output_idxs"] = list(range(len(results)))
        output.meta["original_output_strides"] = [node.meta["val"].stride() for node in results]
        compiled: Any = compile_fx_inner(traced, fakes, is_inference=True)
    call: Kernel = compiled.current_callable
    if inspect.ismethod(call):
        call = scratch.keeping_scratch(call)
    expected: Any = function.graph.output_node().args[0]
    if len(results) == len(expected):
        return call

    def checked(values: list[Tensor]) -> Sequence[Tensor]:
        *outputs, out_of_range = call(values)
        if out_of_range.item():
            raise IndexError("An index or a class label in a batch is out of range.")
        return outputs

    return checked
