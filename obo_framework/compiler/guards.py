"""Ask Dynamo what the losses depend on, without running them."""

import contextlib
import types
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from obo_framework.batches import Batches
from obo_framework.compiler import torch_private
from obo_framework.compiler.failures import Mismatch, Untraceable
from obo_framework.problem import Problem
from obo_framework.variables import Variables

MAX_CASES = 8
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)

#: What the losses return in the place of each tensor that they would have computed.
COMPUTED = sentinel("COMPUTED")


class Probe(NamedTuple):
    #: Equal for calls in which the losses do the same operations on tensors of the same kind.
    case: int
    #: The tensors that the losses read, from the batches, closures, modules and anywhere else.
    tensors: tuple[Tensor, ...]
    #: What the lower and the upper loss return, with `COMPUTED` in it. None if that is all of it.
    returned: tuple[Any, Any] | None = None


def _call_losses(problem: dict[str, Any], owned: Any, lower: Any, upper: Any) -> Any:
    for tensor in owned:
        tensor.dim()  # Touching a tensor puts a guard on it, even if no loss reads it.
    modules, returned = problem["modules"], []
    modes = [module.training for module in modules]
    for loss, batch in ((problem["lower"], lower), (problem["upper"], upper)):
        returned.append(loss(problem["x"], problem["y"], batch))
        # A loss may switch modes if it switches back. Otherwise this is a side effect to refuse.
        if modes != [module.training for module in modules]:
            problem["train or eval mode"].append(loss)
    return tuple(returned)


class Guards:
    """Runs Dynamo's guards on the losses, with a backend that only notes its arguments."""

    def __init__(self, problem: Problem, x: Variables, y: Variables) -> None:
        # Dynamo looks into a custom backward only if the inputs require gradients.
        x_like, y_like = ([t.detach().requires_grad_() for t in v.tensors] for v in (x, y))
        self.stand_ins = [*x_like, *y_like]
        for stand_in, tensor in zip(self.stand_ins, (*x.tensors, *y.tensors), strict=True):
            if not isinstance(tensor, torch.nn.Parameter):
                stand_in.__dict__ = vars(tensor)  # Shared, so that guards see later changes.
        self._modules = [*x.modules, *y.modules]
        self._problem = {
            "upper": problem.upper,
            "lower": problem.lower,
            "x": x.arrange(x_like),
            "y": y.arrange(y_like),
            "modules": self._modules,
            "train or eval mode": [],
        }
        #: Why every round goes through Dynamo itself, if it does.
        self.mismatch: Mismatch | None = None
        self._sources: list[list[str]] = []
        self._shortcuts: list[tuple[int, torch_private.Shortcut]] = []
        self._seen: tuple[int, tuple[Tensor, ...]] | None = None
        # Dynamo keeps its cache on the code object, which optimizers must not share.
        self._function = types.FunctionType(_call_losses.__code__.replace(), dict(globals()))
        self._call = torch.compile(  # type: ignore[call-overload]
            self._function,
            backend=self._note_case,
            fullgraph=True,
            dynamic=False,
            recompile_limit=MAX_CASES + 1,
        )

    def probe(self, owned: list[Tensor], batches: Batches) -> Probe:
        arguments = {
            "problem": self._problem,
            "owned": owned,
            "lower": batches.lower,
            "upper": batches.upper,
        }
        for case, shortcut in self._shortcuts:
            if (tensors := shortcut(arguments)) is not None:
                return Probe(case, tensors)
        known, self._seen = len(self._sources), None
        # Dynamo's own warnings would only repeat the one that the user is given. Catching them
        # resets Python's record of warnings already shown, so it is not done in every round.
        routine = len(self._shortcuts) < known
        with (
            contextlib.nullcontext() if routine else warnings.catch_warnings(action="ignore"),
            torch_private.guarding_hooks(),
        ):
            returned = self._call(**arguments)
        seen, self._seen = self._seen, None
        if seen is None:
            raise Untraceable("Dynamo is turned off")
        probe = Probe(*seen, returned)
        if probe.case == known and all(leaf is COMPUTED for leaf in pytree.tree_leaves(returned)):
            self._add_shortcut(probe, arguments)
        return probe

    def _add_shortcut(self, probe: Probe, arguments: dict[str, Any]) -> None:
        """Keep a shortcut only if it works, and finds just what Dynamo found."""
        try:
            shortcut = torch_private.shortcut(self._function, self._sources[probe.case], arguments)
            if list(map(id, shortcut(arguments) or ())) == list(map(id, probe.tensors)):
                self._shortcuts.append((probe.case, shortcut))
        except Mismatch as mismatch:
            self.mismatch = mismatch
        except NameError, SyntaxError:
            pass  # An input that only Dynamo's own code can make, such as a random number.

    def _note_case(self, module: fx.GraphModule, examples: list[Any]) -> Any:
        case = len(self._sources)
        if case == MAX_CASES:
            raise Untraceable(
                f"the losses changed more than {MAX_CASES} times. A shape, or a Python number that "
                "they read, keeps changing: pad the batches, and pass numbers as tensors"
            )
        if effects := torch_private.side_effects(self._modules):
            raise Untraceable(f"a loss changes Python objects ({', '.join(effects[:3])})")
        if any(isinstance(n.meta.get("example_value"), _NUMBERS) for n in module.graph.nodes):
            raise Untraceable("a loss turns a tensor into a Python number")
        self._sources.append(torch_private.input_sources(module))
        results: Any = module.graph.output_node().args[0]
        outputs = (COMPUTED,) * len(results)

        def note(*tensors: Tensor) -> tuple[object, ...]:
            self._seen = case, tensors
            return outputs

        return note
