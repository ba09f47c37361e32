"""What each kind of part must do.

A part is a frozen attrs class that subclasses one of these protocols. Its methods are pure: they
take vectors and state, and return new ones. They never change an argument, call ``.item()`` or
branch on a tensor. State is a pytree of finite tensors, or None. In return the kernel gives every
part checkpoints, rollback, compilation and distribution.
"""

import enum
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

from torch import Tensor

from obo_framework.options import Setting
from obo_framework.vectors import Layout, Vector
lazy from obo_framework.inner import InnerLoop, Objective
lazy from obo_framework.linear import LinearSystem
lazy from obo_framework.oracle.loss import Losses
lazy from obo_framework.unrolling import Trajectory

type State = Any

#: How an outer update scales the hypergradient: by a number; entry by entry, with sizes that it
#: tells the constraint or with sizes that it does not; or in a way that mixes entries.
type Metric = Literal["scalar", "diagonal", "entrywise", "general"]


class Feature(enum.Enum):
    """Something that one part needs of the rest of its algorithm. The value words the refusal."""

    LINEAR_SOLUTION = "an estimator that keeps the solution v of a linear system, such as AID"
    POINTWISE_ESTIMATE = "an estimator that works at any point without inner steps, such as AID"
    DIFFERENTIABLE_STEPS = (
        "an inner solver whose steps can be differentiated, such as 'gd' or 'adam'"
    )
    TRAJECTORY = "order='alternating', so that the inner steps come before the estimate"
    WHOLE_PASS = "to be the algorithm's pass_stop"


class Part(Protocol):
    """What all parts have. `Algorithm` refuses a composition in which a need is not provided."""

    needs: ClassVar[frozenset[Feature]] = frozenset()
    provides: ClassVar[frozenset[Feature]] = frozenset()


class InnerSolver(Part, Protocol):
    """Moves y towards the minimiser of the lower loss. Its state lasts from round to round."""

    def init(self, vector: Vector, layout: Layout) -> State:
        """The state before the first round."""
        return None

    @abstractmethod
    def step(self, objective: Objective, y: Vector, state: State) -> tuple[Vector, State]:
        """Take one step, and return the new y and state."""


class Iterate(NamedTuple):
    """A linear solver's position. The same fields must be None at every step."""

    solution: Vector
    #: The norm of the residual, if the solver has it for free.
    residual: Tensor | None = None
    #: True once the solver has met curvature that it cannot get past.
    bad_curvature: Tensor | None = None
    memory: State = None


class LinearSolver(Part, Protocol):
    """Solves H v = b from products with the symmetric H."""

    #: Whether `start` already gives the solution, so that no steps are taken.
    direct: ClassVar[bool] = False

    def start(self, system: LinearSystem, guess: Vector) -> Iterate:
        """The first iterate. A cold start has ``system.zero`` as its guess."""
        return Iterate(guess)

    @abstractmethod
    def step(self, system: LinearSystem, iterate: Iterate) -> Iterate:
        """One iteration. It must stay finite when the system is already solved."""

    def finish(self, system: LinearSystem, iterate: Iterate) -> Vector:
        """The answer, given the last iterate."""
        return iterate.solution


class Site(NamedTuple):
    """Where an estimator works: the losses, the point, and how y got there."""

    losses: Losses
    x: Vector
    y: Vector
    #: The algorithm's inner solver and stopping rule, for a second solve.
    inner: InnerLoop
    #: The inner steps that led to y, for an estimator that needs `Feature.TRAJECTORY`.
    trajectory: Trajectory | None = None


class Estimator(Part, Protocol):
    """Estimates the hypergradient.

    One that provides `Feature.LINEAR_SOLUTION` overrides `solution` and `residual`.
    """

    def init(self, x: Vector, y: Vector, inner: InnerLoop) -> State:
        """The state before the first round."""
        return None

    def refine(self, site: Site, state: State) -> State:
        """Bring the state up to date, for example by solving for v."""
        return state

    @abstractmethod
    def direction(self, site: Site, state: State) -> Vector:
        """The hypergradient that this state gives at this site."""

    def solution(self, state: State) -> Vector | None:
        """The v in a state."""
        return None

    def residual(self, site: Site, state: State) -> Vector | None:
        """H v - b at a site."""
        return None

    def depth(self) -> int | None:
        """How many of the last inner steps the trajectory keeps. None keeps all."""
        return None


class Joint(NamedTuple):
    """The rest of what a rule that needs `Feature.WHOLE_PASS` is told."""

    inner_residual: Tensor
    #: None unless the estimator provides `Feature.LINEAR_SOLUTION`.
    linear_residual: Tensor | None
    #: W, the sum of the window's weights before they are normalised.
    window_mass: float


class Progress(NamedTuple):
    """What a stopping rule is told before each step of a loop."""

    #: The norm of the lower gradient, of H v - b, or, for passes, of the gradient mapping.
    residual: Tensor
    #: What a relative tolerance refers to: the norm of b, or else the loop's first residual.
    scale: Tensor
    #: How many steps have been taken, as a tensor.
    steps: Tensor
    #: y, v or x.
    point: Vector
    #: The values one step earlier. Infinite before the first step.
    previous_residual: Tensor
    previous_point: Vector
    joint: Joint | None = None


class StoppingRule(Part, Protocol):
    """Ends the inner loop, a linear solve or the passes of a round."""

    #: If false, the loop takes exactly ``max_steps`` steps and measures nothing.
    adaptive: ClassVar[bool] = True

    if TYPE_CHECKING:

        @property
        def max_steps(self) -> Setting:
            """The cap. Reaching it in an adaptive loop is reported as a missed tolerance."""

    @abstractmethod
    def done(self, progress: Progress) -> Tensor:
        """Whether to stop, as a scalar boolean tensor."""


class Point(NamedTuple):
    """The variables at the start of a round."""

    x: Vector
    y: Vector
    #: None unless the estimator provides `Feature.LINEAR_SOLUTION`.
    v: Vector | None


class Window(Part, Protocol):
    """Brings earlier rounds to bear on this one, through the losses or the hypergradient.

    ``rounds`` maps an age to that round's losses: 0 is this round. Ages that have not happened
    yet, or were dropped, are missing.
    """

    def history(self) -> int:
        """How many earlier rounds' batches the optimizer must keep."""
        return 0

    def mass(self) -> float:
        """W, the sum of the weights before they are normalised."""
        return 1.0

    def init(self, x: Vector) -> State:
        """The state before the first round."""
        return None

    def losses(
        self, rounds: Mapping[int, Losses], point: Point, state: State
    ) -> tuple[Losses, State]:
        """The losses that this round works on. Called once, at its start."""
        return rounds[0], state

    def average(
        self,
        direction: Vector,
        rounds: Mapping[int, Losses],
        estimate: Callable[[Losses], Vector],
        state: State,
    ) -> tuple[Vector, State]:
        """The direction for the outer step.

        ``estimate`` gives other losses' hypergradient at the current point. Every pass of a
        round gets the same ``state``, and the last pass's result is kept.
        """
        return direction, state


class Prox(Protocol):
    """The problem's constraint, as an outer update sees it."""

    #: Whether there is no constraint, so that calling this changes nothing.
    is_identity: bool

    def __call__(self, x: Vector, step: Any) -> Vector:
        """Apply it after a step of this size: a number, or a vector with one for each entry."""

    def admissible(self, steps: Vector) -> Vector:
        """Step sizes that any constraint can follow: entries that it couples share the smallest.

        An update that passes its steps through this may declare the metric ``"scalar"``.
        """


class OuterUpdate(Part, Protocol):
    """Moves x along the hypergradient, within the constraint."""

    if TYPE_CHECKING:

        @property
        def lr(self) -> Setting:
            """The step size, which is also the one in the gradient mapping."""

    def metric(self) -> Metric:
        """How the step is scaled. A constraint that cannot follow it is refused."""
        return "scalar"

    def init(self, vector: Vector, layout: Layout) -> State:
        """The state before the first round."""
        return None

    @abstractmethod
    def update(
        self, x: Vector, direction: Vector, state: State, prox: Prox, layout: Layout
    ) -> tuple[Vector, State]:
        """Take one step, pass it through ``prox``, and return the new x and state."""


#: Each kind of part, its protocol, and the settings that it must have.
CONTRACTS: dict[str, tuple[type, tuple[str, ...]]] = {
    "inner_solver": (InnerSolver, ()),
    "linear_solver": (LinearSolver, ()),
    "estimator": (Estimator, ()),
    "stopping_rule": (StoppingRule, ("max_steps",)),
    "window": (Window, ()),
    "outer_update": (OuterUpdate, ("lr",)),
}
