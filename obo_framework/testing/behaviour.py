"""What every part owes the kernel, whatever it computes. Each check runs a whole algorithm."""

import copy
import gc
import io
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from obo_framework import schedules, settings, torch_private
from obo_framework.composition import Algorithm
from obo_framework.engine import HostState
from obo_framework.errors import CompileWarning, describe
from obo_framework.linear import LinearSystem
from obo_framework.testing.problems import DRIFTING, DriftingRun
from obo_framework.testing.verdicts import relative_error, require
from obo_framework.testing.watching import Call, watched


def _tensors(value: Any) -> Iterator[Tensor]:
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif isinstance(leaf, LinearSystem):
            yield from (leaf.rhs, leaf.zero)
        elif isinstance(leaf, HostState):
            yield from _tensors(dict(leaf))


def inputs_left_alone(algorithm: Algorithm) -> None:
    def watch(call: Call) -> Any:
        def fingerprint(value: Any) -> list[tuple[int, int]]:
            return [(id(tensor), torch_private.version(tensor)) for tensor in _tensors(value)]

        # The tensors are held, so that no new one can take the id of one that was replaced.
        before = {n: (fingerprint(a), list(_tensors(a))) for n, a in call.arguments.items()}
        result = call.run()
        for name, argument in call.arguments.items():
            require(
                fingerprint(argument) == before[name][0],
                f"{call.label} changes its argument {name!r} in place, so a failed round could "
                "not be undone. Return a new value.",
            )
        return result

    DriftingRun(watched(algorithm, watch)).play()


def _outline(value: Any) -> Any:
    return pytree.tree_map(
        lambda a: f"{a.dtype}{list(a.shape)}" if isinstance(a, Tensor) else type(a).__name__, value
    )


def _promises(call: Call, result: Any) -> list[tuple[str, Any, Any]]:
    """What a result consists of, each piece with a value whose outline it must have."""
    given = call.arguments
    match call.kind, call.method:
        case "inner_solver", "step":
            return [("y", result[0], given["y"]), ("state", result[1], given["state"])]
        case "outer_update", "update":
            return [("x", result[0], given["x"]), ("state", result[1], given["state"])]
        case "linear_solver", "start":
            return [("solution", result.solution, given["system"].rhs)]
        case "linear_solver", "step":
            return [("iterate", result, given["iterate"])]
        case "linear_solver", "finish":
            return [("solution", result, given["system"].rhs)]
        case "estimator", "refine":
            return [("state", result, given["state"])]
        case "estimator", "direction":
            return [("direction", result, given["site"].x)]
        case "stopping_rule", "done":
            return [("answer", result, torch.tensor(True))]
        case "window", "losses":
            return [("state", result[1], given["state"])]
        case "window", "average":
            direction = ("direction", result[0], given["direction"])
            return [direction, ("state", result[1], given["state"])]
    return []


def dtype_and_structure_kept(algorithm: Algorithm) -> None:
    def watch(call: Call) -> Any:
        result = call.run()
        for name, found, model in _promises(call, result):
            # A part that starts with no state may build any in its first round.
            require(
                model is None or _outline(found) == _outline(model),
                f"{call.label} returns its {name} as {_outline(found)}; "
                f"it must be {_outline(model)}.",
            )
        return result

    for dtype in (torch.float32, torch.float64):
        DriftingRun(watched(copy.deepcopy(algorithm), watch), dtype=dtype).play()


class _Marker:
    """Lives exactly as long as the autograd node that it is attached to."""


def no_graph_held(algorithm: Algorithm) -> None:
    markers: weakref.WeakSet[_Marker] = weakref.WeakSet()

    def marking(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def marked(x: Tensor, y: dict[str, Tensor], batch: Any) -> Tensor:
            # The graph of every derivative leads back through this node.
            matrix = y["matrix"].clone()
            if matrix.grad_fn is not None:
                matrix.grad_fn.metadata["marker"] = marker = _Marker()  # type: ignore[index]
                markers.add(marker)
            return loss(x, y | {"matrix": matrix}, batch)

        return marked

    def watch(call: Call) -> Any:
        result = call.run()
        if not (algorithm.unrolls and call.kind == "inner_solver"):
            for tensor in _tensors(result):
                require(
                    not tensor.requires_grad,
                    f"{call.label} returns {describe(tensor)}, which requires gradients, so a "
                    "graph would grow from round to round. Detach it.",
                )
        return result

    problem = attrs.evolve(DRIFTING, upper=marking(DRIFTING.upper), lower=marking(DRIFTING.lower))
    run = DriftingRun(watched(algorithm, watch), problem=problem)
    run.play()
    if markers:
        gc.collect()
    require(
        not markers,
        f"{len(markers)} graphs of the losses are alive after their rounds. "
        "Keep vectors from round to round, not losses, objectives or linearisations.",
    )


def exact_resume(algorithm: Algorithm) -> None:
    whole, resumed = DriftingRun(copy.deepcopy(algorithm)), DriftingRun(algorithm)
    whole.play()
    file = io.BytesIO()
    torch.save(whole.optimizer.state_dict(), file)
    expected = whole.play()
    resumed.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    found = resumed.play()
    require(
        torch.equal(found, expected),
        f"A resumed run differs by a relative {relative_error(found, expected):.2g}. Whatever a "
        "part remembers belongs in its state, and random draws must come from torch.",
    )


def compiled_matches_eager(algorithm: Algorithm) -> None:
    # A compiled part gets a scheduled setting as a tensor, so try each setting that way.
    for field in settings.walk(algorithm):
        if field.range and field.range.schedulable and isinstance(field.value, int | float):
            algorithm = settings.replace(algorithm, field.path, schedules.Power(field.value, 0))
    expected = DriftingRun(copy.deepcopy(algorithm)).play()
    with warnings.catch_warnings():
        warnings.simplefilter("error", CompileWarning)
        found = DriftingRun(algorithm, compile=True).play()
    error = relative_error(found, expected)
    require(
        error <= 1e-8,
        f"The compiled run differs from the eager one by a relative {error:.2g}. A part's Python "
        "runs only while the round is recorded, so all that varies must be a tensor in its state.",
    )
