"""A recorded round: one graph of ATen operations, and the control flow around its blocks."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor, fx


def source() -> None:
    """The target of nodes that no block computes: inputs, carries and the results of host calls."""


def use(*values: Any) -> None:
    """The target of nodes that hand values to the control flow."""


class Spec(NamedTuple):
    """All that the compiler assumes of a tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> Spec:
        return Spec(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def blank(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


@attrs.define(eq=False)
class Block:
    """A straight stretch of operations, with what it adds to the ledger."""

    #: The enclosing loops, outermost first, and those of them in whose body (not test) it lies.
    loops: tuple[Loop, ...]
    bodies: frozenset[Loop]
    counts: dict[str, int] = attrs.Factory(dict)
    names: list[str] = attrs.Factory(list)
    readings: fx.Node | None = None
    kept: tuple[fx.Node, Callable[[Sequence[Any]], Any]] | None = None
    kept_specs: list[Spec | None] = attrs.Factory(list)


@attrs.define(eq=False)
class Loop:
    """A loop whose test and body were recorded once. A fixed loop has no test."""

    #: Blocks that run just before it, and receive what does not change from one step to the next.
    before: list[Block]
    #: Uses the count and the first carry.
    start: fx.Node
    name: str = ""
    #: Whether it runs at most once, and often not at all, so that nothing is to be done before it.
    is_branch: bool = False
    carry: list[fx.Node] = attrs.Factory(list)
    test: list[Statement] = attrs.Factory(list)
    done: fx.Node | None = None
    body: list[Statement] = attrs.Factory(list)
    #: Uses the next carry.
    end: fx.Node | None = None


@attrs.define(eq=False)
class HostCall:
    """A call of plain Python between two blocks, from a list of values to a list of values."""

    function: Callable[[list[Any]], list[Any]]
    arguments: fx.Node
    results: list[fx.Node]


type Statement = Block | Loop | HostCall


@attrs.define(eq=False)
class Recording:
    graph: fx.Graph
    statements: list[Statement]
    inputs: list[fx.Node]
    constants: dict[fx.Node, Tensor]
    result: fx.Node

    def operations(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.target not in (source, use)]

    def allows_relayout(self) -> bool:
        """An operation that names strides would misread a tensor whose layout was changed."""
        return not any("as_strided" in str(node.target) for node in self.graph.nodes)

    def by_block(self) -> dict[Block, list[fx.Node]]:
        blocks: dict[Block, list[fx.Node]] = {}
        for node in self.operations():
            blocks.setdefault(node.meta["block"], []).append(node)
        return blocks


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def used_outside(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)
    return [node for node in nodes if not inside.issuperset(node.users)]


def extract(
    nodes: Iterable[fx.Node], outputs: Sequence[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """Copy nodes into a function of their own, and return it with the nodes that it takes.

    Names are given afresh, so that equal stretches have equal code.
    """
    graph, copies, inputs = fx.Graph(), dict[fx.Node, fx.Node](), list[fx.Node]()

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            inputs.append(node)
            copies[node] = graph.placeholder(f"input_{len(inputs)}")
        return copies[node]

    nodes = list(nodes)
    inside = set(nodes)
    for node in nodes:
        for argument in node.all_input_nodes:
            if argument not in inside:
                copy_of(argument)
    for node in nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copy_of)
        copies[node] = graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule({}, graph), inputs
