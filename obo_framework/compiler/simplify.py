"""Make a recording pure, and remove the work that it repeats or never uses."""

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from obo_framework.compiler import images, panels
from obo_framework.compiler.failures import Untraceable
from obo_framework.compiler.recording import (
    Block,
    Loop,
    Recording,
    Spec,
    extract,
    is_random,
    use,
    used_outside,
)

aten = torch.ops.aten
_IDENTITIES = (aten.detach.default, aten.alias.default)
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)


def simplify(recording: Recording) -> None:
    traced: dict[Hashable, fx.GraphModule] = {}
    for nodes in recording.by_block().values():
        if any(map(_mutates, nodes)):
            _functionalize(recording, nodes, traced)
    _drop_identities(recording)
    _drop_constant_carries(recording)
    if relayout := recording.allows_relayout():
        images.rewrite(recording)
    _hoist_invariants(recording)
    _merge_duplicates(recording)
    if relayout:
        panels.rewrite(recording)
        _hoist_invariants(recording)
        _merge_duplicates(recording)
    _drop_unused(recording)
    for node in recording.graph.nodes:
        if not all(_visible(argument, node) for argument in node.all_input_nodes):
            raise Untraceable("a part uses a value from inside a loop after that loop")


def _mutates(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable


def _visible(value: fx.Node, user: fx.Node) -> bool:
    return bool(value.meta["block"].bodies <= user.meta["block"].bodies)


def _functionalize(
    recording: Recording, nodes: list[fx.Node], traced: dict[Hashable, fx.GraphModule]
) -> None:
    """Replace a block by an equivalent without in-place operations."""
    graph, block, outputs = recording.graph, nodes[0].meta["block"], used_outside(nodes)
    function, inputs = extract(nodes, outputs)
    specs = tuple(node.meta["spec"] for node in inputs)
    if (key := (function.code, specs)) not in traced:
        blanks = [spec.blank() for spec in specs]
        traced[key] = make_fx(torch.func.functionalize(function), tracing_mode="fake")(*blanks)
    pure = traced[key].graph
    if any(_mutates(node) or node.op == "get_attr" for node in pure.nodes):
        raise Untraceable("it changes a tensor from outside in place")
    copies = dict(zip(pure.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(nodes[0]):
        results: Any = graph.graph_copy(pure, copies)
    for original, copy in copies.items():
        if original.op == "call_function":
            value = original.meta.get("val")
            spec = Spec.of(value) if isinstance(value, torch.Tensor) else None
            copy.meta = {"block": block, "spec": spec}
    for old, new in zip(outputs, results, strict=True):
        old.replace_all_uses_with(new)
    for node in reversed(nodes):
        graph.erase_node(node)


def _drop_identities(recording: Recording) -> None:
    relayout = recording.allows_relayout()
    for node in recording.operations():
        if node.target in _IDENTITIES or (relayout and _is_plain_copy(node)):
            node.replace_all_uses_with(node.all_input_nodes[0])
            recording.graph.erase_node(node)
        elif node.target is aten.split_with_sizes_copy.default and relayout:
            node.target = aten.split_with_sizes.default  # Nothing is changed in place any more.
        elif node.target in _VIEWS:  # Faster kernels may give the operand another layout.
            node.target, node.args = aten.reshape.default, node.args[:2]


def _is_plain_copy(node: fx.Node) -> bool:
    """A copy of a vector that only operations read. A result must stay a tensor of its own."""
    return (
        node.target is aten.clone.default
        and not node.kwargs
        and node.meta["spec"].stride == (1,)
        and all(user.target is not use for user in node.users)
    )


class _Carry(NamedTuple):
    """One value that a loop hands from step to step."""

    loop: Loop
    at: int
    carried: fx.Node
    first: fx.Node
    following: fx.Node

    def drop(self) -> None:
        assert self.loop.end is not None
        self.loop.start.update_arg(self.at + 1, None)
        self.loop.end.update_arg(self.at, None)


def _carries(recording: Recording) -> list[_Carry]:
    found = []
    for loop in dict.fromkeys(o for n in recording.graph.nodes for o in n.meta["block"].loops):
        assert loop.end is not None
        ends: Any = zip(loop.carry, loop.start.args[1:], loop.end.args, strict=True)
        found += [_Carry(loop, at, *nodes) for at, nodes in enumerate(ends) if all(nodes)]
    return found


def _drop_constant_carries(recording: Recording) -> None:
    """Read from outside a loop what its body only hands on."""
    for carry in _carries(recording):
        if (
            carry.following.target is aten.clone.default
            and carry.following.args[0] is carry.carried
        ):
            carry.drop()
            carry.carried.replace_all_uses_with(carry.first.all_input_nodes[0])


def _drop_unused(recording: Recording) -> None:
    """Remove what no result depends on, though a loop may feed it to itself."""
    carries = {carry.carried: carry for carry in _carries(recording)}
    handed_on = {node for carry in carries.values() for node in (carry.first, carry.following)}
    edges = {node for carry in carries.values() for node in (carry.loop.start, carry.loop.end)}
    pending = [
        value
        for node in recording.graph.nodes
        if node.target is use
        for value in node.all_input_nodes
        if node not in edges or value not in handed_on
    ]
    needed: set[fx.Node] = set()
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            carry = carries.get(node)
            pending += [carry.first, carry.following] if carry else node.all_input_nodes
    for node, carry in carries.items():
        if node not in needed:
            carry.drop()
    for node in reversed(recording.operations()):
        if not node.users:
            recording.graph.erase_node(node)


def _hoist_invariants(recording: Recording) -> None:
    """Move each operation in front of the outermost loop that does not affect it."""
    landings: dict[tuple[Loop, Block], Block] = {}
    for node in recording.operations():
        block = node.meta["block"]
        varying = {loop for value in node.all_input_nodes for loop in value.meta["block"].loops}
        # Innermost first, up to a branch, which must keep its work.
        free = itertools.takewhile(lambda loop: not loop.is_branch, reversed(block.loops))
        *_, loop = None, *(loop for loop in free if loop not in varying)
        if loop is None or is_random(node):
            continue
        if (loop, block) not in landings:
            # A block for each origin, so that a window's recurring stretches stay equal.
            first = loop.before[0]
            if any(landed is loop for landed, _ in landings):
                loop.before.append(Block(first.loops, first.bodies))
            landings[loop, block] = loop.before[-1]
        node.meta["block"] = landings[loop, block]


def _merge_duplicates(recording: Recording) -> None:
    seen: dict[Hashable, fx.Node] = {}
    for node in recording.operations():
        if is_random(node):
            continue
        # The text tells 1 from 1.0 and 0.0 from -0.0, and names each node uniquely.
        key = node.target, repr(node.args), repr(node.kwargs)
        if key in seen and _visible(seen[key], node):
            node.replace_all_uses_with(seen[key])
            recording.graph.erase_node(node)
        else:
            seen[key] = node
