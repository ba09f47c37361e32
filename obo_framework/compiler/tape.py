"""Write down every ATen operation that runs, below autograd, as a node of a graph."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from obo_framework.compiler.failures import Untraceable
from obo_framework.compiler.recording import Block, Spec, is_random, source, use
from obo_framework.engine import HostState
from obo_framework.randomness import states
from obo_framework.torch_private import TorchDispatchMode

aten = torch.ops.aten
_READS_DATA = {Tensor.numpy, Tensor.tolist, Tensor.__array__}
_MAKERS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


def is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor | HostState)


class Tape(TorchDispatchMode):
    """Records into ``block`` while entered. The operations also run, on real tensors."""

    def __init__(self, block: Block, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.block = fx.Graph(), block
        self.constants: dict[fx.Node, Tensor] = {}
        self._outermost, self._device = block, device
        self._nodes = WeakIdKeyDictionary()
        self._varying: set[int] = set()
        self._random_state: list[Tensor] = []
        self._paused = False
        #: Whether the user's code is running, and whether a call of it has only literal values.
        self.in_loss = self.in_literal_call = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def forbid(self, tensors: Iterable[Tensor]) -> None:
        """Never take memory of these tensors for a constant: it differs in other rounds."""
        self._varying.update(t.untyped_storage().data_ptr() for t in tensors if t.numel())

    def bind(self, value: Any, node: fx.Node) -> None:
        self._nodes[value] = node
        if isinstance(value, Tensor):
            if value.layout is not torch.strided or value.is_nested:
                raise Untraceable("it uses a sparse or nested tensor")
            node.meta["spec"] = Spec.of(value)

    def source(self, value: Any) -> fx.Node:
        """A node for a value that the program will be handed."""
        node = self._add(source, (), {})
        if value is not None and value not in self._nodes:
            self.bind(value, node)
        return node

    def use(self, values: Iterable[Any]) -> fx.Node:
        return self._add(use, tuple(self.node(v) if is_tracked(v) else v for v in values), {})

    def node(self, value: Any) -> fx.Node:
        if value not in self._nodes:
            # A part's own tensors are frozen settings. Nothing vouches for those of a loss.
            if (
                not isinstance(value, Tensor)
                or (self.in_loss and value.numel())
                or value.untyped_storage().data_ptr() in self._varying
            ):
                raise Untraceable("it uses a tensor that the guards cannot follow")
            self.constant(value)
        return self._nodes[value]  # type: ignore[no-any-return]

    def constant(self, tensor: Tensor) -> fx.Node:
        with self.graph.inserting_before(None):
            node = self.source(tensor)
        node.meta["block"], self.constants[node] = self._outermost, tensor
        return node

    def _add(self, target: Callable[..., Any], args: Any, kwargs: Any) -> fx.Node:
        node = self.graph.call_function(target, args, kwargs)
        node.meta["block"] = self.block
        return node

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused or func.namespace == "profiler":
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default:  # A literal, as in torch.tensor([1.0, 2.0]).
            if self.in_loss and not self.in_literal_call:
                raise Untraceable("a loss makes a tensor from values that may change")
            self.bind(args[0], self._add(aten.clone.default, (self.constant(args[0].clone()),), {}))
            return args[0]
        _refuse_data_dependence(func, args, kwargs)
        target = func
        if func is aten.native_batch_norm.default and args[3] is not None and args[5]:
            target = aten._native_batch_norm_legit.default  # It admits to changing its statistics.
        node = self._add(target, *pytree.tree_map_only(Tensor, self.node, (args, kwargs)))
        with self._following_generator() if is_random(node) else contextlib.nullcontext():
            result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self.bind(result, node)
        elif isinstance(result, tuple | list):
            for at, item in enumerate(result):
                if isinstance(item, Tensor):
                    self.bind(item, self._add(operator.getitem, (node, at), {}))
        return result

    @contextlib.contextmanager
    def _following_generator(self) -> Iterator[None]:
        """A graph cannot rewind the generator, as checkpointing does to repeat a dropout mask."""
        now = states(self._device)
        if not all(map(torch.equal, now, self._random_state, strict=False)):
            raise Untraceable("it sets the state of the random generator")
        yield
        self._random_state = states(self._device)


def _refuse_data_dependence(func: Any, args: Any, kwargs: Any) -> None:
    depends = torch.Tag.data_dependent_output in func.tags
    if func is aten.index.Tensor:
        depends = any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
    elif torch.Tag.dynamic_output_shape in func.tags:
        depends = kwargs.get("output_size") is None
    if depends:
        raise Untraceable(f"its control flow or a shape depends on data ({func})")
    if kwargs.get("generator") is not None:
        raise Untraceable("it draws from a generator of its own")


class NoPeeking(TorchFunctionMode):
    """Refuses the ways of reading a tensor that bypass the dispatcher."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tape, kwargs = self._tape, kwargs or {}
        if func in _READS_DATA and not tape._paused:
            raise Untraceable(f"it reads a tensor's values with {func.__name__}()")
        outer = tape.in_literal_call
        tape.in_literal_call = tape.in_loss and _is_literal(func, args, kwargs)
        try:
            return func(*args, **kwargs)
        finally:
            tape.in_literal_call = outer


def _is_literal(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether any tensor that this call makes from Python objects is made from plain numbers."""

    def is_plain(value: Any, nested: bool) -> bool:
        if isinstance(value, list | tuple):
            # A tuple of indices may hold tensors, which are used as they are.
            return all(is_plain(v, nested or func in _MAKERS or type(value) is list) for v in value)
        return not nested if isinstance(value, Tensor) else not hasattr(value, "__array__")

    return all(is_plain(value, False) for value in (*args, *kwargs.values()))
