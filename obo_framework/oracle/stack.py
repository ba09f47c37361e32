"""One of the user's losses on several batches at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from obo_framework.oracle.term import Term

#: Beyond so many entries in all, a stack leaves the cache, and one batch at a time is faster.
_MOST_ENTRIES = 2**22


class Stack(Term):
    """A weighted sum of terms, newest first, mapped over their stacked batches by ``vmap``.

    It raises whatever ``vmap`` does for a loss that cannot be mapped, as one with dropout.
    """

    def __init__(self, weighted: Sequence[tuple[float, Term]]) -> None:
        weights, terms = zip(*weighted, strict=True)
        newest = terms[0]
        batch = pytree.tree_map(lambda *each: torch.stack(each), *(t.batch() for t in terms))
        super().__init__(newest.scene, newest.level, newest.function, batch, newest.age)
        self.names = [term.name for term in terms]
        layout = newest.scene.y.layout
        self._weights = torch.tensor(weights, dtype=layout.dtype, device=layout.device)

    def _values(self, x: Any, y: Any) -> tuple[Tensor, Tensor, tuple[Any, ...]]:
        def one(batch: Any) -> tuple[Tensor, tuple[Any, ...]]:
            return self._checked(self.function(x, y, batch))

        each, aux = torch.vmap(one)(self.batch())
        each = each.to(self._weights.dtype)
        return (self._weights * each).sum(), each.detach(), pytree.tree_map(lambda a: a[0], aux)


def can_stack(terms: Sequence[Term]) -> bool:
    """Whether terms are one function on batches that differ only in their tensors' values."""
    newest, scene = terms[0], terms[0].scene
    if len(terms) == 1 or scene.autocast or scene.x.buffers or scene.y.buffers:
        return False
    leaves = pytree.tree_leaves([term.batch() for term in terms])
    return (
        all(type(leaf) is Tensor for leaf in leaves)
        and 0 < sum(leaf.numel() for leaf in leaves) <= _MOST_ENTRIES
        and all(type(term) is Term and _outline(term) == _outline(newest) for term in terms)
    )


def _outline(term: Term) -> Any:
    leaves, structure = pytree.tree_flatten(term.batch())
    return term.level, structure, [(leaf.shape, leaf.dtype, leaf.device) for leaf in leaves]
