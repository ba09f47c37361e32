"""The flat vectors that parts work on, and their relation to the user's tensors."""

import fnmatch
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from obo_framework.errors import OptionError, unknown

#: All entries of x, or of y, as one 1-D tensor. Never changed in place.
type Vector = Tensor


def norm(vector: Vector) -> Tensor:
    """The Euclidean norm, right even where the squares would underflow or overflow."""
    largest = magnitude(vector)
    return largest * torch.linalg.vector_norm(vector / largest)  # type: ignore[no-any-return]


def magnitude(vector: Vector) -> Tensor:
    """The largest absolute entry, kept above zero so that it can be divided by."""
    return vector.abs().amax().clamp_min(torch.finfo(vector.dtype).tiny)


def within_ball(vector: Vector, radius: float) -> Vector:
    """The nearest vector whose norm is at most ``radius``."""
    return vector * (radius / norm(vector).clamp_min(radius))


def same(a: Vector, b: Vector) -> bool:
    """Whether two vectors are one and the same, however often they were detached."""
    return a is b or (a.data_ptr() == b.data_ptr() and a.stride() == b.stride())


class Layout:
    """Where each named tensor of x, or of y, lies in its vector.

    The vector has the widest dtype among the tensors, and at least float32.
    """

    def __init__(self, tensors: dict[str, Tensor], template: Any = 0) -> None:
        """``template`` is the user's structure, with each tensor's position in its place."""
        self.names = list(tensors)
        self.shapes = [tensor.shape for tensor in tensors.values()]
        self.dtypes = [tensor.dtype for tensor in tensors.values()]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.dtype = functools.reduce(torch.promote_types, self.dtypes, torch.float32)
        self.device = next(iter(tensors.values())).device
        self._positions, self._structure = pytree.tree_flatten(template)
        # Complex numbers may be stored as pairs, which must start at an even place.
        starts = itertools.accumulate(self.sizes, initial=0)
        self._misaligned_pairs = [
            at
            for at, (shape, start) in enumerate(zip(self.shapes, starts, strict=False))
            if start % 2 and len(shape) > 1 and shape[-1] == 2
        ]
        self._needs_cast = any(dtype != self.dtype for dtype in self.dtypes)

    def split(self, vector: Vector) -> list[Tensor]:
        """Views of a vector with the shapes of the tensors, in the vector's dtype."""
        if len(self.sizes) == 1:
            return [vector if len(self.shapes[0]) == 1 else vector.view(self.shapes[0])]
        pieces = vector.split_with_sizes(self.sizes)
        return [
            piece if len(shape) == 1 else piece.view(shape)
            for piece, shape in zip(pieces, self.shapes, strict=True)
        ]

    def tensors(self, vector: Vector) -> list[Tensor]:
        """As `split`, in the dtypes of the user's tensors."""
        pieces = self.split(vector)
        if self._needs_cast:
            return [piece.to(dtype) for piece, dtype in zip(pieces, self.dtypes, strict=True)]
        return pieces

    def copies(self, vector: Vector) -> list[Tensor]:
        """As `tensors`, each in memory of its own: aligned, and free to be changed in place."""
        if len(self.sizes) == 1:
            return self.tensors(vector.clone())
        pieces: Any = torch.split_with_sizes_copy(vector, self.sizes)  # type: ignore[func-returns-value]
        shaped = [p if len(s) == 1 else p.view(s) for p, s in zip(pieces, self.shapes, strict=True)]
        for at in self._misaligned_pairs:
            shaped[at] = shaped[at] * 1  # So that its derivatives get memory of their own too.
        return (
            list(map(Tensor.to, shaped, self.dtypes, strict=True)) if self._needs_cast else shaped
        )

    def join(self, tensors: Sequence[Tensor]) -> Vector:
        """A new vector with the entries of these tensors."""
        joined = torch.cat([t if t.dim() == 1 else t.reshape(-1) for t in tensors])
        return joined if joined.dtype is self.dtype else joined.to(self.dtype)

    def to_tree(self, tensors: Sequence[Tensor]) -> Any:
        """Arrange tensors as the user did. A module becomes a dict by parameter name."""
        leaves = [None if at is None else tensors[at] for at in self._positions]
        return pytree.tree_unflatten(leaves, self._structure)

    def from_tree(self, tree: Any) -> list[Tensor]:
        """The inverse of `to_tree`."""
        found = dict(zip(self._positions, self._structure.flatten_up_to(tree), strict=True))
        return [found[at] for at in range(len(self.names))]

    def matching(self, pattern: str) -> list[int]:
        """The positions of the tensors with this name, under this prefix, or fitting this glob."""
        positions = [
            at
            for at, name in enumerate(self.names)
            if fnmatch.fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")
        ]
        if not positions:
            raise OptionError(unknown("tensor name", pattern, self.names))
        return positions


def path_name(path: Sequence[Any]) -> str:
    """A pytree path as a dotted name, in the manner of ``named_parameters``."""
    return ".".join(
        str(getattr(key, "key", getattr(key, "name", getattr(key, "idx", key)))) for key in path
    )
