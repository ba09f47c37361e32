"""One of the user's losses on one batch."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from obo_framework.batches import is_record, shallow_copy
from obo_framework.engine import Engine
from obo_framework.errors import ProblemError, describe
from obo_framework.oracle.binding import Binding
from obo_framework.oracle.inspection import Inspection
from obo_framework.oracle.layers import Substitutions, explain
from obo_framework.problem import LossFunction
from obo_framework.randomness import reseed
from obo_framework.torch_private import backward
from obo_framework.trees import take_apart
from obo_framework.variables import Variables
from obo_framework.vectors import Vector


@attrs.frozen(eq=False)
class Scene:
    """What all the evaluations of one round share."""

    x: Variables
    y: Variables
    engine: Engine
    #: The caller's autocast dtype. It applies to the losses, never to the solvers.
    autocast: torch.dtype | None
    substitutions: Substitutions | None
    inspection: Inspection | None
    #: If given, every evaluation starts from this seed, so that dropout keeps one mask.
    repeated_seed: int | None = None


def _within[T](contexts: Sequence[Any], function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call a function inside these contexts. Usually there are none, which costs nothing."""
    if not contexts:
        return function(*args, **kwargs)
    with contexts[0]:
        return _within(contexts[1:], function, *args, **kwargs)


class Evaluation(NamedTuple):
    """A loss's value with its graph, and the leaves that the graph starts from."""

    value: Tensor
    #: The loss on each batch.
    readings: Tensor
    x: Vector
    y: Vector
    #: What must be entered again for a backward pass, which may repeat forward ones.
    surroundings: Sequence[contextlib.AbstractContextManager[Any]]

    def differentiate(
        self,
        output: Tensor,
        inputs: Sequence[Vector],
        cotangent: Vector | None = None,
        **graph_options: bool,
    ) -> list[Vector]:
        """Reverse-mode derivatives, with zeros for whatever the output does not depend on."""
        if not output.requires_grad:
            return [torch.zeros_like(leaf) for leaf in inputs]
        try:
            found = _within(self.surroundings, backward, output, inputs, cotangent, **graph_options)
        except RuntimeError as error:
            if explained := explain(error):
                raise explained from error
            raise
        return [
            torch.zeros_like(leaf) if derivative is None else derivative
            for leaf, derivative in zip(inputs, found, strict=True)
        ]


class Term:
    """The upper or lower loss on the batch of ``age`` rounds ago."""

    def __init__(
        self, scene: Scene, level: str, function: LossFunction, batch: Any, age: int
    ) -> None:
        self.scene, self.level, self.function, self.age = scene, level, function, age
        self.name = f"{level}_loss" + (f"@{age}" if age else "")
        #: The names of its readings in the ledger, one for each batch.
        self.names = [self.name]
        leaves, self._build = take_apart(batch)
        # Autograd refuses to save tensors that were made under inference_mode.
        self._leaves = [
            leaf.clone() if isinstance(leaf, Tensor) and leaf.is_inference() else leaf
            for leaf in leaves
        ]
        self._has_records = any(type(leaf) is not Tensor and is_record(leaf) for leaf in leaves)

    def evaluate(self, x: Vector, y: Vector, *, track_x: bool, noted: bool) -> Evaluation:
        """Call the loss at a point, with a graph from y and, if asked, from x.

        The round ends with the aux and the buffers of its last ``noted`` evaluation.
        """
        scene = self.scene
        if scene.repeated_seed is not None:
            reseed(scene.repeated_seed, scene.y.layout.device)
        x, y = x.detach().requires_grad_(track_x), y.detach().requires_grad_()
        x_tensors, y_tensors = scene.x.layout.tensors(x), scene.y.layout.tensors(y)
        # One rank's graph does not tell what the other ranks' losses depend on.
        observer = None if scene.engine.team else scene.substitutions
        if observer and self.level == "upper":
            y_tensors = observer.for_upper(y_tensors)
        surroundings: list[Any] = [scene.substitutions] if scene.substitutions else []
        binding = None
        if scene.x.modules or scene.y.modules:
            binding = Binding((scene.x, x_tensors), (scene.y, y_tensors))
            surroundings.insert(0, binding)
        forward = (
            [*surroundings, self._autocast(scene.autocast)] if scene.autocast else surroundings
        )
        advancing = binding if noted and self.name == "lower_loss" else None
        value, readings, aux = _within(forward, self._call, x_tensors, y_tensors, advancing)
        if aux and noted and not self.age:
            detached = pytree.tree_map_only(Tensor, Tensor.detach, aux[0])
            scene.engine.ledger.kept[f"{self.level}_aux"] = detached
        if scene.inspection:
            scene.inspection.look(self.level, value, x, y)
            if track_x:
                scene.inspection.look_within_x(value, x_tensors)
            if scene.engine.team:
                scene.inspection.look_within_y(self.level, value, y_tensors)
        if observer:
            observer.observe(self.level, value, y_tensors)
        return Evaluation(value, readings, x, y, surroundings)

    def batch(self) -> Any:
        """The batch in new containers, so that a loss may pop from it."""
        return self._build(
            [*map(shallow_copy, self._leaves)] if self._has_records else self._leaves
        )

    def _values(self, x: Any, y: Any) -> tuple[Tensor, Tensor, tuple[Any, ...]]:
        """The term's value, its readings, and its aux in a tuple if it has one."""
        value, aux = self._checked(self.function(x, y, self.batch()))
        return value, value, aux

    def _call(
        self, x: list[Tensor], y: list[Tensor], advancing: Binding | None
    ) -> tuple[Tensor, Tensor, tuple[Any, ...]]:
        scene = self.scene
        result = self._values(scene.x.arrange(x), scene.y.arrange(y))
        if advancing and (buffers := advancing.advanced_buffers()):
            scene.engine.ledger.kept["buffers"] = buffers
            if (variance := advancing.largest_variance(buffers)) is not None:
                scene.engine.ledger.note("statistics", variance)
        return result

    def _autocast(self, dtype: torch.dtype) -> torch.autocast:
        # The cache would keep a cast of every point that the round visits.
        return torch.autocast(self.scene.y.layout.device.type, dtype, cache_enabled=False)

    def _checked(self, result: Any) -> tuple[Tensor, tuple[Any, ...]]:
        """What the loss returned, as a scalar and a tuple that holds the aux if there is one."""
        device, aux = self.scene.y.layout.device, ()
        if isinstance(result, tuple) and len(result) == 2:
            result, aux = result[0], result[1:]
        if not isinstance(result, Tensor):
            received = describe(result)
        elif result.numel() != 1:
            received = f"a tensor of shape {tuple(result.shape)}. Reduce it with mean() or sum()"
        elif not result.is_floating_point():
            received = f"a tensor of {result.dtype}"
        else:
            value = result.reshape(()) if result.dim() else result
            return value if value.device == device else value.to(device), aux
        raise ProblemError(
            f"The {self.level} loss must return a scalar floating-point tensor, or (scalar, aux); "
            f"it returned {received}."
        )
