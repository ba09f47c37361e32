"""Take pytrees apart and put them together, quickly for the built-in containers."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

#: Makes a tree of new containers from a list of leaves.
type Builder = Callable[[Sequence[Any]], Any]

if frozendict not in pytree.SUPPORTED_NODES:
    # The public function also tells optree, if that is installed, which refuses a type it knows.
    pytree._private_register_pytree_node(
        frozendict,
        lambda table: (list(table.values()), list(table)),
        lambda values, keys: frozendict(zip(keys, values, strict=True)),
        flatten_with_keys_fn=lambda table: (
            [(pytree.MappingKey(key), value) for key, value in table.items()],
            list(table),
        ),
    )


def take_apart(tree: Any) -> tuple[list[Any], Builder]:
    """The leaves of a tree, in pytree order, and the function that builds its like."""
    leaves: list[Any] = []
    return leaves, _visit(tree, leaves)


def _visit(node: Any, leaves: list[Any]) -> Builder:
    kind, start = type(node), len(leaves)
    if kind is Tensor or node is None:
        leaves.append(node)
        return operator.itemgetter(start)
    if kind is tuple or kind is list:
        children = [_visit(child, leaves) for child in node]
        return lambda found: kind([child(found) for child in children])
    if isinstance(node, tuple) and hasattr(kind, "_make") and kind not in pytree.SUPPORTED_NODES:
        fields = [_visit(child, leaves) for child in node]
        return lambda found: kind(*[field(found) for field in fields])
    if kind is dict:
        items = [(key, _visit(child, leaves)) for key, child in node.items()]
        return lambda found: {key: child(found) for key, child in items}
    own, structure = pytree.tree_flatten(node)
    leaves += own
    if structure.is_leaf():
        return operator.itemgetter(start)
    end = len(leaves)
    return lambda found: pytree.tree_unflatten(found[start:end], structure)
