"""The Nyström approximation."""

import attrs
import torch
from torch import Tensor

import obo_framework as obo
from obo_framework import options
from obo_plugins.linear.direct import Direct, in_float64, rows_of


@attrs.frozen
class Nystrom(Direct):
    """Solves ``(Cᵀ A⁻¹ C + rho I) v = b``, for random rows C of H and their square block A.

    The rows are drawn anew for each solve. Curvature in A that is not positive is left out, and
    negative curvature is flagged.

    Args:
        rank: How many rows, at one product each. A rank above the size of y takes them all.
        rho: The curvature assumed in the directions that the rows miss. By default it is the mean
            size of A's eigenvalues, or next to nothing when no row is missing.
    """

    rank: int = options.number(options.FIXED_COUNT, 10)
    rho: float | None = options.number(options.POSITIVE, None)

    def start(self, system: obo.LinearSystem, guess: obo.Vector) -> obo.Iterate:
        # On the host, because a compiled graph would draw other rows than an eager round.
        indices = obo.agreed(obo.on_host(_draw, system.rhs, self.rank))
        rows = rows_of(system, indices)
        solution, negative = obo.on_host(_solve, rows, indices, system.rhs, self.rho)
        return obo.Iterate(solution, bad_curvature=negative)


def _draw(rhs: Tensor, rank: int) -> Tensor:
    return torch.randperm(len(rhs))[:rank].to(rhs.device)


def _solve(rows: Tensor, indices: Tensor, rhs: Tensor, rho: float | None) -> tuple[Tensor, Tensor]:
    if not rows.isfinite().all():  # For the kernel to report; LAPACK would raise its own error.
        return torch.full_like(rhs, torch.nan), rhs.new_zeros((), dtype=torch.bool)
    rows, b = in_float64(rows), in_float64(rhs)
    values, vectors = torch.linalg.eigh(rows[:, indices.to(rows.device)])
    rounding = len(indices) * torch.finfo(rhs.dtype).eps * values.abs().max()
    kept = values > rounding
    if rho is None:
        complete = len(indices) == len(b) and kept.all()
        rho = float(1e-8 * values[0] if complete else values.abs().mean()) or 1.0
    # Cᵀ A⁻¹ C = root rootᵀ. Unlike Woodbury's formula on A itself, this survives a singular A.
    root = rows.T @ (vectors[:, kept] / values[kept].sqrt())
    basis, singular, _ = torch.linalg.svd(root, full_matrices=False)
    along = basis.T @ b
    solution = basis @ (along / (singular.square() + rho))
    if len(singular) < len(b):
        solution = solution + (b - basis @ along) / rho
    return solution.to(rhs.dtype).to(rhs.device), (values[0] < -rounding).to(rhs.device)
