"""Cut a recording into functions."""

import operator
from typing import NamedTuple

from torch import fx

from obo_framework.compiler.recording import Block, Recording, extract, is_random, source, use


class Segment(NamedTuple):
    function: fx.GraphModule
    inputs: list[fx.Node]
    outputs: list[fx.Node]


def _is_free(node: fx.Node) -> bool:
    """Views and fills are cheaper to repeat where they are used than to pass around."""
    if node.target is source or is_random(node):
        return False
    if node.target is operator.getitem:
        return _is_free(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or not node.all_input_nodes


def cut(recording: Recording) -> dict[Block, Segment]:
    """One function for each block that computes something."""
    order = {node: at for at, node in enumerate(recording.graph.nodes)}
    members: dict[Block, set[fx.Node]] = {}
    exported: set[fx.Node] = set()
    pending: list[tuple[fx.Node, Block | None]] = [
        (value, None) for node in order if node.target is use for value in node.all_input_nodes
    ]
    while pending:
        node, reader = pending.pop()
        if node.target is source:
            continue
        home = reader if reader and _is_free(node) else node.meta["block"]
        if home is not reader:
            exported.add(node)
        if node not in members.setdefault(home, set()):
            members[home].add(node)
            pending += [(value, home) for value in node.all_input_nodes]
    segments = {}
    for block, inside in members.items():
        nodes = sorted(inside, key=order.__getitem__)
        outputs = [node for node in nodes if node in exported and node.meta["block"] is block]
        segments[block] = Segment(*extract(nodes, outputs), outputs)
    return segments
