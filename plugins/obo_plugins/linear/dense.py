"""A direct solve with the whole matrix."""

import attrs
import torch
from torch import Tensor

import obo_framework as obo
from obo_plugins.linear.direct import Direct, in_float64, rows_of

MAX_UNKNOWNS = 10_000


@attrs.frozen
class Dense(Direct):
    """Forms H, at one product for each entry of y, and factors it in float64.

    If H is not positive definite, its eigenvalues are taken by size, those near zero are left
    out, and the report has the curvature flag.
    """

    def start(self, system: obo.LinearSystem, guess: obo.Vector) -> obo.Iterate:
        size = len(system.rhs)
        if size > MAX_UNKNOWNS:
            raise obo.OptionError(
                f"The linear solver 'dense' takes a y of at most {MAX_UNKNOWNS:,} entries; "
                f"this one has {size:,}. Use 'cg' or 'nystrom'."
            )
        matrix = rows_of(system, torch.arange(size, device=system.rhs.device))
        solution, indefinite = obo.on_host(_solve, matrix, system.rhs)
        return obo.Iterate(solution, bad_curvature=indefinite)


def _solve(matrix: Tensor, rhs: Tensor) -> tuple[Tensor, Tensor]:
    wide, b = in_float64(matrix), in_float64(rhs)[:, None]
    factor, failed = torch.linalg.cholesky_ex(wide)
    if not matrix.isfinite().all():  # For the kernel to report; LAPACK would raise its own error.
        solution = torch.full_like(b, torch.nan)
    elif failed:
        values, vectors = torch.linalg.eigh(wide)
        sizes = values.abs()
        kept = sizes > len(rhs) * torch.finfo(rhs.dtype).eps * sizes.max()
        solution = vectors[:, kept] / sizes[kept] @ (vectors[:, kept].T @ b)
    else:
        solution = torch.cholesky_solve(b, factor)
    return solution[:, 0].to(rhs.dtype).to(rhs.device).contiguous(), (failed > 0).to(rhs.device)
