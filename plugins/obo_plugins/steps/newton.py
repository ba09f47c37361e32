"""Newton's method, for solving the lower problem accurately."""

import attrs
import torch
from torch import Tensor

import obo_framework as obo
from obo_framework import options
from obo_plugins.linear.conjugate_gradient import ConjugateGradient
from obo_plugins.steps.rounding import rounding_of
from obo_plugins.stopping.tolerance import Tolerance

_SUFFICIENT_DECREASE = 1e-4
_BACKTRACKING = Tolerance(0.0, max_steps=40)


@attrs.frozen
class Newton(obo.InnerSolver):
    """Solves ``H d = gradient`` roughly, then halves the step along d until the loss falls."""

    solver: obo.LinearSolver = obo.slot("linear_solver", ConjugateGradient())
    stop: obo.StoppingRule = obo.slot("stopping_rule", Tolerance(relative=1e-3, max_steps=200))
    damping: obo.Setting = options.number(options.NON_NEGATIVE, 0.0)

    def step(
        self, objective: obo.Objective, y: obo.Vector, state: obo.State
    ) -> tuple[obo.Vector, obo.State]:
        hessian = objective.hessian(y)
        gradient, value = objective.gradient(y, monitor=False), objective.value(y)
        system = obo.LinearSystem(lambda v: hessian(v) + self.damping * v, gradient, name=None)
        direction = system.solve(self.solver, self.stop)
        promised = _SUFFICIENT_DECREASE * (gradient @ direction)
        # Near the minimum the decrease is lost in the rounding of the loss.
        rounding = rounding_of(value, objective.layout)

        def shortfall(carry: tuple[Tensor]) -> obo.Measure:
            (length,) = carry
            reached = objective.value(y - length * direction, trial=True)
            enough = reached <= value - length[0] * promised + rounding
            return obo.Measure((~enough).to(y.dtype))

        (length,) = obo.loop(lambda c: (c[0] / 2,), (y.new_ones(1),), _BACKTRACKING, shortfall)
        # A step that was cut to nothing would pass for convergence.
        negligible = torch.finfo(y.dtype).eps ** 0.5 * obo.norm(y)
        whole = obo.norm(direction)
        obo.flag(obo.Status.STALLED, (length[0] * whole <= negligible) & (whole > 100 * negligible))
        return y - length * direction, state
