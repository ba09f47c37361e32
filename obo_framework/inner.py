"""The lower loss as inner solvers see it, and the loop that runs them."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

from obo_framework import settings
from obo_framework.contracts import InnerSolver, State, StoppingRule
from obo_framework.engine import current, flag
from obo_framework.errors import OptionError
from obo_framework.loops import Measure, loop
from obo_framework.oracle.loss import Loss
from obo_framework.schedules import Learned
from obo_framework.status import Status
from obo_framework.unrolling import Trajectory, differentiable_slope
from obo_framework.vectors import Layout, Vector, norm


@attrs.frozen(eq=False)
class Objective:
    """The lower loss as a function of y alone. Asking again at the same y costs nothing."""

    _loss: Loss
    _x: Vector
    #: Where each named tensor lies in y.
    layout: Layout
    _name: str

    def value(self, y: Vector, *, trial: bool = False) -> Tensor:
        """The loss. ITD treats it as a constant.

        At a ``trial`` point, which the solver may reject, a loss that is not finite is no error.
        """
        return self._loss.trial_value(self._x, y) if trial else self._loss.value(self._x, y)

    def gradient(self, y: Vector, *, monitor: bool = True) -> Vector:
        """The gradient. ITD differentiates through it.

        Its norm is watched for divergence, unless a solver with its own safeguard opts out.
        """
        if self._x.requires_grad:
            slope = differentiable_slope(self._loss, self._x, y)
        else:
            slope = self._loss.slope(self._x, y)
        if monitor:
            current().ledger.note(f"{self._name}_trail", torch.linalg.vector_norm(slope))
        return slope

    def hessian(self, y: Vector) -> Callable[[Vector], Vector]:
        """The product with the Hessian at y. Ask before `gradient`, which is then free."""
        return self._loss.linearize(self._x, y).hessian


@attrs.frozen(eq=False)
class InnerLoop:
    """An algorithm's inner solver with its stopping rule."""

    solver: InnerSolver
    stop: StoppingRule | None
    x_layout: Layout
    y_layout: Layout

    def init(self, y: Vector) -> State:
        """The solver's first state."""
        return self.solver.init(y, self.y_layout)

    def run(
        self,
        loss: Loss,
        x: Vector,
        y: Vector,
        state: State,
        *,
        name: str = "auxiliary",
        trajectory: Trajectory | None = None,
    ) -> tuple[Vector, State]:
        """Descend on a loss from y, and return the new y and state."""

        def move(x: Vector, y: Vector, state: State) -> tuple[Vector, State]:
            solver = self._with_learned_settings(x) if trajectory else self.solver
            return solver.step(Objective(loss, x, self.y_layout, name), y, state)

        def step(carry: tuple[Vector, State]) -> tuple[Vector, State]:
            current().ledger.count(f"{name}_steps")
            return trajectory.record(move, x, *carry) if trajectory else move(x, *carry)

        if self.stop is None:
            return step((y, state))
        return loop(
            step,
            (y, state),
            self.stop,
            # A linearisation, because the estimator will want the one at the last y.
            lambda carry: Measure(norm(loss.linearize(x, carry[0]).slope)),
            name=name,
            peel=loss.known_slope(x, y) is not None,
            roll=trajectory is None,
        )

    def _with_learned_settings(self, x: Vector) -> InnerSolver:
        solver = self.solver
        for field in settings.walk(solver):
            if isinstance(field.value, Learned):
                solver = settings.replace(solver, field.path, self._learned(field.value, x))
        return solver

    def _learned(self, setting: Learned, x: Vector) -> Any:
        pieces = self.x_layout.split(x)
        value = self.y_layout.join([pieces[at] for at in self.x_layout.matching(setting.name)])
        if len(value) not in (1, sum(self.y_layout.sizes)):
            raise OptionError(
                f"The learned step size {setting.name!r} has {len(value)} entries; it must have 1, "
                f"or one for each of the {sum(self.y_layout.sizes)} entries of y."
            )
        if setting.log:
            return value.exp()
        flag(Status.NEGATIVE_STEP, (value < 0).any())
        return value
