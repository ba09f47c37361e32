"""What leans on the private API of PyTorch's compiler. A change in it raises `Mismatch`."""

import contextlib
import logging
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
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

from obo_framework.compiler.failures import private_api

type Kernel = Callable[[list[Tensor]], Sequence[Tensor]]

#: From a function's arguments by name, the tensors that its graph takes; None if a guard fails.
type Shortcut = Callable[[dict[str, Any]], tuple[Tensor, ...] | None]

_OPTIONS = {
    # Eager's generator, so that a seed fixes a compiled round as it does an eager one.
    "fallback_random": True,
    # A shorter loop ends before threads have met at its barrier.
    "cpp.min_chunk_size": 4096,
}


@private_api("Dynamo's record of side effects")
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


@private_api("Dynamo's record of inputs")
def input_sources(module: fx.GraphModule) -> list[str]:
    """For each input of a graph that Dynamo is building, the expression that fetches it."""
    return [node.meta["grapharg"].source.name for node in module.graph.find_nodes(op="placeholder")]


def shortcut(
    function: types.FunctionType, sources: Sequence[str], example: dict[str, Any]
) -> Shortcut:
    """Reach a function's newest graph through its guards alone, without Dynamo's slow wrappers."""
    with private_api("Dynamo's cache of guards"):
        entries = eval_frame._debug_get_cache_entry_list(function.__code__)
        entry = max(entries, key=lambda entry: entry.compile_id.frame_compile_id or 0)
        scope = {**guards._get_closure_vars(), "G": function.__globals__}
        manager = entry.guard_manager
        check = manager.root.check
        check(example)
    fetch = eval(f"lambda L: ({', '.join(sources)},)", scope)

    def run(arguments: dict[str, Any]) -> Any:
        # Dynamo swaps the manager when an object that it identifies by address dies.
        return fetch(arguments) if entry.guard_manager is manager and check(arguments) else None

    return run


def guarding_hooks() -> Any:
    """Left to itself, Dynamo does not notice a hook that is added to a module later."""
    with private_api("Dynamo's configuration"):
        return torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)


def without_autograd[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call a function as under ``torch.no_grad()``, which would add 3% to a small round."""
    enabled = torch.is_grad_enabled()
    try:
        torch._C._set_grad_enabled(False)
        return function(*arguments)
    finally:
        torch._C._set_grad_enabled(enabled)


@contextlib.contextmanager
def inductor(options: Mapping[str, Any]) -> Iterator[tuple[Any, Mapping[Any, Any]]]:
    """Set Inductor up. Gives the mode in which to trace for it, and its decompositions."""
    with contextlib.ExitStack() as stack:
        with private_api("Inductor's configuration"):
            mode = FakeTensorMode(shape_env=ShapeEnv())
            stack.enter_context(config.patch(_OPTIONS | dict(options)))
            stack.enter_context(tracing(TracingContext(mode)))
            stack.enter_context(V.set_fake_mode(mode))
            table = select_decomp_table()
        stack.enter_context(_no_word_of_cuda())
        yield mode, table


@contextlib.contextmanager
def _no_word_of_cuda() -> Iterator[None]:
    """Looking for C++ headers, PyTorch remarks on a CUDA toolkit that has no GPU to go with it."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("No CUDA runtime is found")

    logger = logging.getLogger("torch.utils.cpp_extension")
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)


@private_api("Inductor's entry point")
def generate(traced: fx.GraphModule, fakes: Sequence[Tensor]) -> Kernel:
    """Generate and build the code of a graph, whose results keep the strides they have in it."""
    output = traced.graph.output_node()
    results: Any = output.args[0]
    output.meta["user_visible_output_idxs"] = list(range(len(results)))
    output.meta["original_output_strides"] = [node.meta["val"].stride() for node in results]
    compiled: Any = compile_fx_inner(traced, fakes, is_inference=True)
    return compiled.current_callable  # type: ignore[no-any-return]
