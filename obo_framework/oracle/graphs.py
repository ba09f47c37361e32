"""Read autograd's graphs."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from obo_framework import torch_private

_REARRANGING = ("View", "Reshape", "Split", "Slice", "Cat", "Clone", "ToCopy", "TBack", "Alias")


def edges(output: Tensor) -> Iterator[tuple[Any, int]]:
    """Every ``(node, output number)`` that a backward pass from this tensor would visit."""
    pending, seen = [_edge(output)] if output.requires_grad else [], set()
    while pending:
        node, _ = edge = pending.pop()
        yield edge
        if node not in seen:
            seen.add(node)
            pending += [following for following in node.next_functions if following[0]]


def reached(output: Tensor, tensors: Sequence[Tensor]) -> set[int]:
    """The positions of the tensors that ``output`` depends on. All must require gradients."""
    visited = set(edges(output))
    return {at for at, tensor in enumerate(tensors) if _edge(tensor) in visited}


def has_kink_in(output: Tensor, leaf: Tensor) -> bool:
    """Whether the graph takes the absolute value, or the 1-norm, of the leaf's own entries."""
    kinks = [
        node
        for node, _ in edges(output)
        if node.name().startswith("AbsBackward") or torch_private.norm_order(node) == 1
    ]
    while kinks:
        for node, _ in kinks.pop().next_functions:
            if getattr(node, "variable", None) is leaf:
                return True
            if node and node.name().startswith(_REARRANGING):
                kinks.append(node)
    return False


def _edge(tensor: Tensor) -> tuple[Any, int]:
    if tensor.grad_fn:
        return tensor.grad_fn, tensor.output_nr
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr
