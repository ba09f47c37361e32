"""The user's x or y: tensors, pytrees and modules, seen as one vector."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from obo_framework import torch_private
from obo_framework.errors import ProblemError, describe
from obo_framework.trees import take_apart
from obo_framework.vectors import Layout, Vector, path_name


class Slot(NamedTuple):
    """One entry of a module's table of parameters or of buffers."""

    name: str
    module: nn.Module
    table: dict[str, Any]
    key: str

    def get(self) -> Any:
        return self.table[self.key]


class Variables:
    """The tensors to optimise in x or y, and the means to lend a loss other values for them."""

    def __init__(self, value: Any, role: str, senior: Variables | None = None) -> None:
        """Whatever the modules here share with ``senior`` belongs to that."""
        self.value, self.role, self._senior = value, role, senior
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.trained: list[tuple[Slot, int]] = []
        self.frozen: list[Slot] = []
        #: The places in another variable's modules where a tensor of this one sits.
        self.guests: list[tuple[Slot, int]] = []
        self._buffer_tables: list[tuple[str, nn.Module, dict[str, Any]]] = []
        self._names: list[str] = []
        self._position: dict[int, int] = {}
        named, _ = pytree.tree_flatten_with_path(value)
        _, self._build = take_apart(value)
        self._leaves = [leaf for _, leaf in named]
        self._template = [self._add(path_name(path), leaf) for path, leaf in named]
        if not any(tensor.numel() for tensor in self.tensors):
            raise ProblemError(
                f"{role} is empty: it must hold a tensor, or a module with a parameter that "
                f"requires gradients; received {describe(value)}."
            )
        self.layout = Layout(
            dict(zip(self._names, self.tensors, strict=True)),
            self._build(self._template),
        )
        self.buffers = self._find_buffers()
        #: Whether some tensor is in half precision.
        self.is_narrow = any(dtype.itemsize < 4 for dtype in self.layout.dtypes)

    def _add(self, name: str, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return self._add_tensor(name or self.role, leaf)
        if isinstance(leaf, nn.Module):
            return self._add_module(name, leaf)
        if leaf is not None:
            raise ProblemError(
                f"{self.label(name)} must be a tensor, a module or a pytree of them; "
                f"received {describe(leaf)}."
            )
        return None

    def _add_tensor(self, name: str, tensor: Tensor) -> int:
        if id(tensor) not in self._position:
            if fault := _fault_of(tensor):
                raise ProblemError(f"{self.label(name)} {fault}.")
            if name in self._names:
                raise ProblemError(f"Two tensors of {self.role} are both called {name!r}.")
            self._position[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
            self._names.append(name)
        return self._position[id(tensor)]

    def _add_module(self, prefix: str, root: nn.Module) -> dict[str, int]:
        positions: dict[str, int] = {}
        for path, module in root.named_modules():
            self._refuse_wrappers(module)
            if (senior := self._senior) and module in senior.modules:
                continue
            first_sight = module not in self.modules
            self.modules += [module] * first_sight
            parameters = torch_private.parameter_table(module)
            for key, parameter in parameters.items():
                slot = Slot(_dotted(prefix, path, key), module, parameters, key)
                if senior and id(parameter) in senior._position:
                    senior.guests += [(slot, senior._position[id(parameter)])] * first_sight
                elif parameter is not None and parameter.requires_grad:
                    position = self._add_tensor(slot.name, parameter)
                    self.trained += [(slot, position)] * first_sight
                    if position not in positions.values():
                        positions[_dotted(path, key)] = position
                elif parameter is not None and first_sight:
                    self.frozen.append(slot)
            if first_sight:
                table = torch_private.buffer_table(module)
                self._buffer_tables.append((_dotted(prefix, path), module, table))
        return positions

    def _find_buffers(self) -> list[Slot]:
        return [
            Slot(_dotted(path, key), module, table, key)
            for path, module, table in self._buffer_tables
            for key in table.keys()  # noqa: SIM118  A scripted module's table is not iterable.
            if table[key] is not None
        ]

    def find_new_buffers(self) -> None:
        """A module may make a buffer when it first runs."""
        if self._buffer_tables:
            self.buffers = self._find_buffers()

    def _refuse_wrappers(self, module: nn.Module) -> None:
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise ProblemError(
                f"{self.role} is wrapped in {type(module).__name__}, whose reduction does not see "
                "hypergradients. Pass the model inside it (model.module), and "
                "process_group=torch.distributed.group.WORLD."
            )
        if isinstance(module, nn.SyncBatchNorm):
            raise ProblemError(
                f"{self.role} has a SyncBatchNorm, which has no second derivative. Use BatchNorm."
            )

    def is_of(self, value: Any) -> bool:
        """Whether a value consists of the very tensors and modules that this was built from."""
        return list(map(id, pytree.tree_leaves(value))) == list(map(id, self._leaves))

    def label(self, name: str) -> str:
        """How errors refer to one tensor."""
        return self.role if name in ("", self.role) else f"{self.role}[{name!r}]"

    def stand_ins(self, vector: Vector) -> list[Tensor]:
        """Tensors with a vector's values, and the attributes and hooks of the user's own."""
        tensors = self.layout.copies(vector)
        for tensor, original in zip(tensors, self.tensors, strict=True):
            if attributes := vars(original):
                vars(tensor).update(attributes)
            for hook in torch_private.gradient_hooks(original) if tensor.requires_grad else ():
                tensor.register_hook(
                    lambda gradient, hook=hook: None if gradient is None else hook(gradient)
                )
        return tensors

    def arrange(self, tensors: Sequence[Tensor]) -> Any:
        """The user's structure with these tensors in it. Modules stay as they are.

        The tensors that modules are lent pass for parameters, as ``get_parameter`` demands.
        """
        for _, at in (*self.trained, *self.guests):
            torch_private.pass_for_parameter(tensors[at])
        leaves = [
            tensors[at] if isinstance(at, int) else leaf
            for at, leaf in zip(self._template, self._leaves, strict=True)
        ]
        return self._build(leaves)

    def read(self, master: Vector | None = None) -> Vector:
        """The current values, as a new vector.

        ``master`` is the vector last written to them. Where half precision has only rounded it,
        it is taken instead, so that steps too small for that dtype still add up.
        """
        values = [tensor.detach() for tensor in self.tensors]
        if master is not None:
            values = list(map(_unrounded, values, self.layout.split(master), strict=False))
        return self.layout.join(values)

    def master(self, vector: Vector) -> Vector | None:
        """What to keep of a new value for the next `read`."""
        return vector if self.is_narrow else None

    def named_contents(self) -> dict[str, Tensor]:
        """Every tensor that the losses can reach through this variable, optimised or not."""
        others = {slot.name: slot.get() for slot in (*self.frozen, *self.buffers)}
        return dict(zip(self.layout.names, self.tensors, strict=True)) | others

    def contents(self) -> list[Tensor]:
        return list(self.named_contents().values())

    def check_unchanged(self) -> None:
        """Refuse to go on if the set of tensors to optimise is no longer the one first seen."""
        layout = self.layout
        for slot, at in self.trained:
            if slot.table[slot.key] is not self.tensors[at] or not self.tensors[at].requires_grad:
                raise self._changed(slot.name, "was replaced or frozen")
        for slot, at in self.guests:
            if slot.table[slot.key] is not self.tensors[at]:
                raise self._changed(layout.names[at], "was replaced")
        for slot in self.frozen:
            if slot.table[slot.key].requires_grad:
                raise self._changed(slot.name, "was unfrozen")
        for at, tensor in enumerate(self.tensors):
            if (
                tensor.dtype is not layout.dtypes[at]
                or tensor.shape != layout.shapes[at]
                or tensor.device != layout.device
            ):
                raise self._changed(layout.names[at], "changed its dtype, shape or device")

    def _changed(self, name: str, what: str) -> ProblemError:
        return ProblemError(
            f"{self.label(name)} {what} after the optimizer was built. Build a new optimizer."
        )


def _unrounded(value: Tensor, master: Tensor) -> Tensor:
    if value.dtype.itemsize >= 4:
        return value
    info, value = torch.finfo(value.dtype), value.to(master.dtype)
    rounding = info.eps / 2 * value.abs().clamp_min(info.tiny)
    return torch.where((master - value).abs() <= rounding, master, value)


def _dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _fault_of(tensor: Tensor) -> str | None:
    if nn.parameter.is_lazy(tensor):
        return "belongs to a lazy module that has not run yet: call the module once first"
    if not tensor.is_floating_point():
        return f"must have a real floating-point dtype, not the integer or other {tensor.dtype}"
    if tensor.layout is not torch.strided or tensor.is_meta:
        return f"must be dense and hold data; it is {tensor.layout} on the device {tensor.device}"
    return why_read_only(tensor)


def why_read_only(tensor: Tensor) -> str | None:
    """Why a dense tensor cannot be updated in place, if so."""
    if not tensor.is_leaf:
        return "was computed from other tensors, so it cannot be updated: pass .detach().clone()"
    if tensor.is_inference():
        return "was made under inference_mode, so it cannot be updated: pass .clone()"
    if overlaps_itself(tensor):
        return "is an expanded view, so it cannot be updated: pass .clone()"
    return None


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether several entries are one place in memory, as after ``expand``."""
    return any(step == 0 and n > 1 for step, n in zip(tensor.stride(), tensor.shape, strict=True))


def check_apart(x: Variables, y: Variables) -> None:
    """Refuse variables that are on several devices, or that share memory."""
    spans = []
    fixed = {
        id(slot.get()): variables.label(slot.name)
        for variables in (x, y)
        for slot in (*variables.frozen, *variables.buffers)
    }
    for variables in (x, y):
        for name, tensor in zip(variables.layout.names, variables.tensors, strict=True):
            if tensor.device != x.layout.device:
                raise ProblemError(
                    f"All of x and y must be on one device; {x.label(x.layout.names[0])} is on "
                    f"{x.layout.device} and {variables.label(name)} on {tensor.device}."
                )
            if id(tensor) in fixed:
                raise ProblemError(
                    f"{variables.label(name)} is the same tensor as {fixed[id(tensor)]}, which is "
                    "frozen or a buffer, so no gradient would reach it through that module."
                )
            # Strided views may interleave without touching, so only their start is compared.
            length = tensor.nbytes if tensor.is_contiguous() else 1
            if tensor.numel():
                spans.append((tensor.data_ptr(), length, variables.label(name)))
    for (start, length, first), (following, _, second) in itertools.pairwise(sorted(spans)):
        if following < start + length:
            raise ProblemError(
                f"{first} and {second} are the same tensor or share memory. A tensor belongs to x "
                "or to y, not both; to tie weights within one, use the same tensor object."
            )
