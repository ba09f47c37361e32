"""One of the user's losses on one batch."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from obo_framework.batches import as_new
from obo_framework.engine import Engine
from obo_framework.errors import ProblemError, describe
from obo_framework.oracle import graphs
from obo_framework.oracle.binding import Binding
from obo_framework.oracle.inspection import Inspection
from obo_framework.oracle.layers import explain
from obo_framework.oracle.substitutions import NeedsThirdOrder, Substitutions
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
    inspection: Inspection | None
    #: If given, every evaluation starts from this seed, so that dropout keeps one mask.
    repeated_seed: int | None = None
    substitutions: Substitutions = attrs.Factory(Substitutions)
    #: The positions of the tensors of y that a lower loss of this round has used.
    determined: set[int] = attrs.Factory(set)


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
        self._has_objects = any(type(leaf) is not Tensor for leaf in leaves)
        self._is_traced = False

    def evaluate(self, x: Vector, y: Vector, *, track_x: bool, noted: bool) -> Evaluation:
        """Call the loss at a point, with a graph from y and, if asked, from x.

        The round ends with the aux and the buffers of its last ``noted`` evaluation.
        """
        try:
            return self._evaluate(x, y, track_x=track_x, noted=noted)
        except NeedsThirdOrder:
            return self._evaluate(x, y, track_x=track_x, noted=noted)
        finally:
            self.scene.substitutions.forget()

    def _evaluate(self, x: Vector, y: Vector, *, track_x: bool, noted: bool) -> Evaluation:
        scene = self.scene
        if scene.repeated_seed is not None:
            reseed(scene.repeated_seed, scene.y.layout.device)
        # What a module caches of x must show a graph, or it would be kept as a constant.
        track_x = track_x or bool(scene.x.modules or scene.x.guests)
        x, y = x.detach().requires_grad_(track_x), y.detach().requires_grad_()
        x_tensors, y_tensors = scene.x.stand_ins(x), scene.y.stand_ins(y)
        if self.level == "upper" and 0 < len(scene.determined) < len(y_tensors):
            # A tensor that the lower loss ignores does not move with x, and a gradient in it would
            # leave H v = b without a solution. So it is a constant here.
            for at in set(range(len(y_tensors))) - scene.determined:
                attributes = vars(y_tensors[at])
                y_tensors[at] = y_tensors[at].detach().requires_grad_()
                vars(y_tensors[at]).update(attributes)
        surroundings: list[Any] = [scene.substitutions]
        binding = None
        if scene.x.modules or scene.y.modules:
            binding = Binding((scene.x, x_tensors), (scene.y, y_tensors))
            surroundings.insert(0, binding)
        forward = (
            [*surroundings, self._autocast(scene.autocast)] if scene.autocast else surroundings
        )
        advances = noted and self.name == "lower_loss"
        value, readings, aux = _within(forward, self._call, x_tensors, y_tensors, binding, advances)
        if aux and noted and not self.age:
            detached = pytree.tree_map_only(Tensor, Tensor.detach, aux[0])
            scene.engine.ledger.kept[f"{self.level}_aux"] = detached
        if scene.inspection:
            scene.inspection.look(self.level, value, x, y)
            if track_x:
                scene.inspection.look_within_x(value, x_tensors)
            if scene.engine.team:
                scene.inspection.look_within_y(self.level, value, y_tensors)
        if self.level == "lower" and not self._is_traced:
            self._is_traced = True
            # One rank's graph does not tell what the other ranks' losses depend on.
            if len(scene.determined) < len(y_tensors) > 1 and not scene.engine.team:
                scene.determined.update(graphs.reached(value, y_tensors))
        return Evaluation(value, readings, x, y, surroundings)

    def batch(self) -> Any:
        """The batch in new containers and objects, so that no evaluation changes another's."""
        return self._build([*map(as_new, self._leaves)] if self._has_objects else self._leaves)

    def _values(self, x: Any, y: Any) -> tuple[Tensor, Tensor, tuple[Any, ...]]:
        """The term's value, its readings, and its aux in a tuple if it has one."""
        value, aux = self._checked(self.function(x, y, self.batch()))
        return value, value, aux

    def _call(
        self, x: list[Tensor], y: list[Tensor], binding: Binding | None, advances: bool
    ) -> tuple[Tensor, Tensor, tuple[Any, ...]]:
        scene, ledger = self.scene, self.scene.engine.ledger
        arguments = scene.x.arrange(x), scene.y.arrange(y)
        if binding:
            binding.refresh_derived_weights()
        result = scene.engine.call_loss(self._values, *arguments)
        if binding and advances:
            if buffers := binding.advanced_buffers():
                ledger.kept["buffers"] = buffers
                if (variance := binding.largest_variance(buffers)) is not None:
                    ledger.note("statistics", variance)
            if changes := binding.other_changes():
                scene.engine.run_eagerly("a module changes its attributes")
                ledger.kept["attributes"] = changes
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
