"""Checks of the losses that are too slow for every round, and so run in the first."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from obo_framework import torch_private
from obo_framework.batches import Batches
from obo_framework.distributed import Team
from obo_framework.errors import ProblemError
from obo_framework.oracle import graphs
from obo_framework.oracle.layers import REENTRANT
from obo_framework.oracle.strays import refusing_stray_statistics
from obo_framework.variables import Variables

_UNSEEN_CHECKPOINT = "None of the inputs have requires_grad=True"


class Inspection:
    """Looks through the graphs of a round for mistakes that would give wrong results silently."""

    def __init__(self, x: Variables, y: Variables) -> None:
        self._tensors = [*x.tensors, *y.tensors]
        self._modules = {*x.modules, *y.modules}
        self._originals = {
            id(tensor): variables.label(name)
            for variables in (x, y)
            for name, tensor in zip(variables.layout.names, variables.tensors, strict=True)
        }
        #: The points of earlier evaluations, by their ids.
        self._earlier: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        #: Whether the lower loss has a penalty like ``y.abs().sum()``.
        self.has_kink = False
        self._device = x.layout.device
        self.reached: set[tuple[str, str]] = set()
        self._y_labels = [y.label(name) for name in y.layout.names]
        self._x_labels = [x.label(name) for name in x.layout.names]
        self._within_x: set[int] = set()
        self._within_y: dict[str, set[int]] = {"lower": set(), "upper": set()}

    def look(self, level: str, loss: Tensor, x: Tensor, y: Tensor) -> None:
        """Note which of x and y a loss depends on."""
        for node, _ in graphs.edges(loss):
            if node.name() == "CheckpointFunctionBackward":
                raise ProblemError(REENTRANT)
            leaf = getattr(node, "variable", None)
            if id(leaf) in self._originals:
                raise ProblemError(
                    f"The {level} loss uses {self._originals[id(leaf)]} through a reference of its "
                    "own, such as a closure or a plain list, which keeps the old value. Take it "
                    "from the loss's arguments, and keep parameters in a ParameterList. If a "
                    "constant is meant, use .detach()."
                )
            if leaf is x or leaf is y:
                self.reached.add((level, "x" if leaf is x else "y"))
            elif id(leaf) in self._earlier:
                raise ProblemError(
                    f"The {level} loss uses a cached tensor that an earlier call made from x or "
                    "y. Losses are called at several points in a round, so compute it in each "
                    "call, or cache it in an attribute of the module or of the batch."
                )
        self._earlier.update({id(x): x, id(y): y})
        if level == "lower" and not self.has_kink:
            self.has_kink = graphs.has_kink_in(loss, y)

    def look_within_x(self, loss: Tensor, x: list[Tensor]) -> None:
        """Note which tensors of x a loss depends on."""
        self._within_x |= graphs.reached(loss, x)

    def unreached_in_x(self, otherwise_used: set[int], team: Team | None) -> list[str]:
        """The tensors of x that no loss has used, on any rank."""
        used: list[Any] = [
            at in self._within_x | otherwise_used for at in range(len(self._x_labels))
        ]
        used = team.spread(used)[1] if team else used
        return [label for label, is_used in zip(self._x_labels, used, strict=True) if not is_used]

    def look_within_y(self, level: str, loss: Tensor, y: list[Tensor]) -> None:
        """Note which tensors of y a loss depends on."""
        self._within_y[level] |= graphs.reached(loss, y)

    def check_y_is_determined(self, team: Team) -> None:
        """Refuse a tensor of y that only the upper loss uses, which leaves H v = b unsolvable.

        One process makes it a constant. A rank cannot, as another's lower loss may use it.
        """
        count = len(self._y_labels)
        _, used = team.spread(
            [at in seen for seen in self._within_y.values() for at in range(count)]
        )
        for label, by_lower, by_upper in zip(
            self._y_labels, used[:count], used[count:], strict=True
        ):
            if by_upper and not by_lower:
                team.raise_on_all(
                    ProblemError(
                        f"The upper loss uses {label}, and the lower loss does so on no rank. "
                        "Freeze it, move it to x, or add a penalty on it to the lower loss."
                    )
                )

    def check_reach(self, *, x_has_other_use: bool) -> None:
        """Refuse a problem in which x or y does nothing."""
        advice = "A loss must use its arguments, without detach(), item() or no_grad."
        if not x_has_other_use and not {("lower", "x"), ("upper", "x")} & self.reached:
            raise ProblemError(f"x reaches neither loss, so it has no hypergradient. {advice}")
        if ("lower", "y") not in self.reached:
            raise ProblemError(f"y does not reach the lower loss, so it has no minimiser. {advice}")

    @contextlib.contextmanager
    def watching(self, batches: Batches) -> Iterator[None]:
        """Refuse losses that change their batch, or that checkpoint out of autograd's sight."""
        versions = {name: (t, torch_private.version(t)) for name, t in batches.tensors().items()}
        with (
            warnings.catch_warnings(),
            self._originals_in_sight(),
            refusing_stray_statistics(self._modules),
        ):
            warnings.filterwarnings("error", _UNSEEN_CHECKPOINT)
            try:
                yield
            except UserWarning as warning:
                if _UNSEEN_CHECKPOINT in str(warning):
                    raise ProblemError(REENTRANT) from None
                raise
            except RuntimeError as error:
                if "device" in str(error):
                    self._check_devices(batches, error)
                raise
        for name, (tensor, version) in versions.items():
            if torch_private.version(tensor) != version:
                raise ProblemError(
                    f"A loss changes {name} in place. Losses are called several times on each "
                    "batch, so they must leave it alone: write a = a / 255, not a /= 255."
                )

    @contextlib.contextmanager
    def _originals_in_sight(self) -> Iterator[None]:
        """A tensor shows in a graph only if it requires gradients."""
        hidden = [tensor for tensor in self._tensors if not tensor.requires_grad]
        try:
            for tensor in hidden:
                tensor.requires_grad_()
            yield
        finally:
            for tensor in hidden:
                tensor.requires_grad_(False)

    def _check_devices(self, batches: Batches, cause: RuntimeError) -> None:
        for name, tensor in batches.tensors().items():
            if tensor.device != self._device:
                raise ProblemError(
                    f"x and y are on the device {self._device}, but {name} is on "
                    f"{tensor.device}, and a loss failed with: {cause}"
                ) from cause
