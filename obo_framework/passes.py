"""The round, as a pure function of vectors and state. Every algorithm runs through it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from obo_framework.composition import Algorithm
from obo_framework.constraints import Feasible
from obo_framework.contracts import Joint, Point, Site, State, Window
from obo_framework.engine import current
from obo_framework.inner import InnerLoop
from obo_framework.loops import Measure, loop
from obo_framework.oracle.loss import Losses
from obo_framework.unrolling import Trajectory
from obo_framework.vectors import Layout, Vector, norm


class Position(NamedTuple):
    """Everything that a pass changes."""

    x: Vector
    y: Vector
    #: The state of each part, by slot.
    state: dict[str, State]
    #: What the last outer step was given.
    direction: Vector


class _NoWindow(Window):
    """The protocol's defaults use this round alone."""


class Passes:
    """An algorithm, with current values for its schedules, applied to one problem."""

    def __init__(self, algorithm: Algorithm, feasible: Feasible, y_layout: Layout) -> None:
        self.algorithm, self.feasible = algorithm, feasible
        self.estimator = algorithm.estimator
        self.window = algorithm.window or _NoWindow()
        self.inner = InnerLoop(algorithm.inner, algorithm.inner_stop, feasible.layout, y_layout)

    def init(self, x: Vector, y: Vector) -> dict[str, State]:
        """Every part's state before the first round."""
        return {
            "inner": self.inner.init(y),
            "estimator": self.estimator.init(x, y, self.inner),
            "window": self.window.init(x),
            "outer": self.algorithm.outer.init(x, self.feasible.layout),
        }

    def play(
        self, rounds: Mapping[int, Losses], x: Vector, y: Vector, state: dict[str, State]
    ) -> Position:
        """Play one round. ``rounds`` has its losses, and those of earlier rounds, by age."""
        point = Point(x, y, self.estimator.solution(state["estimator"]))
        self._rounds = rounds
        self._losses, self._window_state = self.window.losses(rounds, point, state["window"])
        position = self._one_pass(Position(x, y, state, x))
        if (stop := self.algorithm.pass_stop) is None:
            return position
        return loop(self._one_pass, position, stop, self._measure, name="pass", taken=1)

    def _one_pass(self, position: Position) -> Position:
        x, y, state = position.x, position.y, dict(position.state)
        ledger, lower = current().ledger, self._losses.lower
        ledger.count("passes")
        trajectory = Trajectory(self.estimator.depth()) if self.algorithm.unrolls else None

        def descend() -> Vector:
            moved, state["inner"] = self.inner.run(
                lower, x, y, state["inner"], name="inner", trajectory=trajectory
            )
            ledger.note("y", moved.sum())
            return moved

        if self.algorithm.order == "alternating":
            y = descend()
            site = Site(self._losses, x, y, self.inner, trajectory)
            state["estimator"] = self.estimator.refine(site, state["estimator"])
            direction, state["window"] = self._direction(site, state["estimator"])
            if (slope := lower.known_slope(x, y)) is not None:
                ledger.note("inner_residual", torch.linalg.vector_norm(slope))
        else:
            site = Site(self._losses, x, y, self.inner)
            self.estimator.residual(site, state["estimator"])  # H v and J v in one backward pass.
            direction, state["window"] = self._direction(site, state["estimator"])
            state["estimator"] = self.estimator.refine(site, state["estimator"])
            y = descend()  # Last, so that it finds its gradient in the estimator's linearisation.
        ledger.note("hypergradient", direction.abs().amax())
        x, state["outer"] = self.algorithm.outer.update(
            x, direction, state["outer"], self.feasible, self.feasible.layout
        )
        return Position(x, y, state, direction)

    def _direction(self, site: Site, state: State) -> tuple[Vector, State]:
        def estimate(losses: Losses) -> Vector:
            current().boundary()
            other = Site(losses, site.x, site.y, self.inner)
            fresh = self.estimator.init(site.x, site.y, self.inner)
            direction = self.estimator.direction(other, self.estimator.refine(other, fresh))
            current().boundary()
            return direction

        direction = self.estimator.direction(site, state)
        return self.window.average(direction, self._rounds, estimate, self._window_state)

    def _measure(self, position: Position) -> Measure:
        x, y, state = position.x, position.y, position.state["estimator"]
        trajectory = None
        if self.algorithm.unrolls:  # Such an estimate exists only after a descent.
            trajectory = Trajectory(self.estimator.depth())
            y, _ = self.inner.run(
                self._losses.lower, x, y, position.state["inner"], trajectory=trajectory
            )
        site = Site(self._losses, x, y, self.inner, trajectory)
        residual = self.estimator.residual(site, state)
        direction, _ = self._direction(site, state)
        joint = Joint(
            inner_residual=norm(self._losses.lower.slope(x, y)),
            linear_residual=None if residual is None else norm(residual),
            window_mass=self.window.mass(),
        )
        ledger = current().ledger
        ledger.note("inner_residual", joint.inner_residual)
        if joint.linear_residual is not None:
            ledger.note("linear_residual", joint.linear_residual)
        mapping = norm(self.feasible.gradient_mapping(x, direction, self.algorithm.outer.lr))
        ledger.note("hypergradient", mapping)
        return Measure(mapping, joint=joint)
