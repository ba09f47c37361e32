"""Multiply a large matrix by a narrow one, as a linear head does, many times in a round.

The large matrix is copied once into panels of as many rows as a vector register has lanes. A
product is then written as one sum for each narrow column and stream of panels. Inductor fuses
these into one loop that reads memory in order and keeps every sum in a register. Libraries repack
their operands at each call, and a call to one splits the kernel around it.
"""

import math
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx
from torch.nn import functional

from obo_framework.compiler.layouts import LANES
from obo_framework.compiler.recording import Recording

aten = torch.ops.aten

#: How many sums fit in the registers of AVX-512 beside the operands, and in how many streams.
_MOST_SUMS, _MOST_STREAMS = 24, 2
#: Below so many multiplications, the copy and the longer compilation gain nothing.
_LEAST_WORK = 100_000
#: Inductor adds up longer sums in stages, which do not stay in registers.
_LONGEST_SUM = 4096
#: Outside a loop, so many products repay the copy...
_LEAST_USES = 3
#: ...and one does for a matrix of up to so many entries, whose copy is cheaper than a call.
_CHEAP_COPY = 2**17

#: The settings under which Inductor makes one loop of fused multiply-adds from a product.
OPTIONS = {"cpp.max_horizontal_fusion_size": 32, "cpp.enable_floating_point_contract_flag": "fast"}


def pack(matrix: Tensor, transposed: bool) -> Tensor:
    """A matrix as (panels, columns, lanes), with rows of zeros to fill each stream's last panel."""
    matrix = matrix.t() if transposed else matrix
    whole, missing = len(matrix) // LANES * LANES, -len(matrix) % (LANES * _MOST_STREAMS)
    # Padding all of it would put a mask on every load.
    pieces = [matrix[:whole]]
    if missing:
        pieces.append(functional.pad(matrix[whole:], (0, 0, 0, missing)))
    return torch.cat([p.unflatten(0, (-1, LANES)).transpose(1, 2).contiguous() for p in pieces])


def multiply(
    panels: Tensor, narrow: Tensor, bias: Tensor | None, rows: int, streams: int, on_left: bool
) -> Tensor:
    """``bias + matrix @ narrow`` if the packed matrix was ``on_left``, or else the reverse."""
    factors = narrow.t() if on_left else narrow
    sums = [(part * row[:, None]).sum(1) for row in factors for part in panels.chunk(streams)]
    product = torch.cat(sums).view(len(factors), -1)[:, :rows]
    if bias is not None:
        product = product + (bias.expand(rows, len(factors)).t() if on_left else bias)
    return product.t() if on_left else product


def is_used_by(function: fx.GraphModule) -> bool:
    return any(node.target is multiply for node in function.graph.nodes)


class _Use(NamedTuple):
    product: fx.Node
    narrow: fx.Node
    on_left: bool


def rewrite(recording: Recording) -> None:
    """Pack each large matrix that several products share.

    Hoisting and merging afterwards leave one copy for the whole round.
    """
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return  # With fewer registers the loop spills, and oneDNN is faster.
    shared: dict[tuple[fx.Node, bool], list[_Use]] = {}
    for node in recording.operations():
        if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
            left, right = cast(tuple[fx.Node, fx.Node], node.args[-2:])
            for large, narrow, on_left in ((left, right, True), (right, left, False)):
                if _suits(large, narrow, on_left):
                    key = _without_transposes(large, not on_left)
                    shared.setdefault(key, []).append(_Use(node, narrow, on_left))
    for (matrix, transposed), uses in shared.items():
        own_loops = set(matrix.meta["block"].loops)
        loops = {loop for use in uses for loop in use.product.meta["block"].loops} - own_loops
        in_loop = any(not loop.is_branch for loop in loops)
        cheap = math.prod(matrix.meta["spec"].shape) <= _CHEAP_COPY
        if in_loop or cheap or len(uses) >= _LEAST_USES:
            for use in uses:
                _replace(recording.graph, use, matrix, transposed)


def _suits(large: fx.Node, narrow: fx.Node, on_left: bool) -> bool:
    shape, _, dtype, device = large.meta["spec"]
    rows, inner = shape if on_left else shape[::-1]
    width = narrow.meta["spec"].shape[on_left]
    return bool(
        (dtype, device.type) == (torch.float32, "cpu")
        and width < LANES <= inner <= _LONGEST_SUM
        and rows >= 4 * LANES
        and rows * inner * width >= _LEAST_WORK
    )


def _without_transposes(node: fx.Node, transposed: bool) -> tuple[fx.Node, bool]:
    while node.target is aten.t.default:
        node, transposed = node.all_input_nodes[0], not transposed
    return node, transposed


def _replace(graph: fx.Graph, use: _Use, matrix: fx.Node, transposed: bool) -> None:
    node = use.product
    with graph.inserting_before(node):
        panels = graph.call_function(pack, (matrix, transposed))
    panels.meta["block"] = node.meta["block"]
    shape = node.meta["spec"].shape
    rows, width = shape if use.on_left else shape[::-1]
    streams = _MOST_STREAMS if width * _MOST_STREAMS <= _MOST_SUMS else 1
    bias = node.args[0] if node.target is aten.addmm.default else None
    node.target, node.args = multiply, (panels, use.narrow, bias, rows, streams, use.on_left)
