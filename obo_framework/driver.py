"""Play rounds on the user's objects, eagerly or compiled, without changing them."""

import contextlib
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from obo_framework.allocator import keep_freed_memory
from obo_framework.batches import Batches
from obo_framework.compiler import failures
from obo_framework.composition import Algorithm
from obo_framework.constraints import Feasible
from obo_framework.distributed import Team, checksum
from obo_framework.engine import ACTIVE, Engine
from obo_framework.errors import CompileWarning, OptionError, describe
from obo_framework.oracle.inspection import Inspection
from obo_framework.oracle.layers import twice_differentiable
from obo_framework.oracle.loss import Loss, Losses
from obo_framework.oracle.term import Scene, Term
from obo_framework.outcome import Outcome, Packed
from obo_framework.passes import Passes
from obo_framework.problem import Problem
from obo_framework.randomness import round_seed, seeded
from obo_framework.readings import Index, first_nonfinite, index_of
from obo_framework.schedules import Learned
from obo_framework.settings import Timetable, walk
from obo_framework.status import Status
from obo_framework.variables import Slot, Variables, check_apart
from obo_framework.vectors import Vector
lazy from obo_framework.compiler.rounds import CompiledRounds  # Importing it takes seconds.

#: A round borrows what all threads share: the random generators, and switches of PyTorch.
_ONE_AT_A_TIME = threading.RLock()
_NO_FLAGS: frozenset[Status] = frozenset()


class Played(NamedTuple):
    """A round's outcome with its readings."""

    outcome: Outcome
    readings: list[float]
    places: Index
    #: The name of the first reading that is not finite.
    fault: str | None
    #: The flags that parts have raised.
    flags: frozenset[Status]


class Driver:
    """One algorithm on one problem, for one x and y.

    Args:
        repeat_masks: Whether all evaluations of a round draw the same random numbers, which
            gives a loss with dropout one minimiser.
    """

    def __init__(
        self,
        problem: Problem,
        algorithm: Algorithm,
        x: Any,
        y: Any,
        *,
        compile: bool = False,
        process_group: Any = None,
        rank_weight: float = 1.0,
        repeat_masks: bool = False,
    ) -> None:
        if not isinstance(problem, Problem):
            raise OptionError(f"problem must be an obo.Problem; received {describe(problem)}.")
        self.problem, self.algorithm = problem, algorithm
        self.x = Variables(x, "x")
        self.y = Variables(y, "y", senior=self.x)
        check_apart(self.x, self.y)
        self.device = self.x.layout.device
        self.feasible = Feasible(problem.constraint, self.x.layout)
        self.feasible.check_metric(algorithm.outer.metric(), repr(algorithm.outer))
        self.timetable = Timetable(algorithm)
        self.history = algorithm.window.history() if algorithm.window else 0
        self._compiled = self._compiler() if compile else None
        self.team = None if process_group is None else Team(process_group, rank_weight, self.device)
        if self.team:
            self.team.require_same(
                {
                    "names, shapes and dtypes in x": _outline(self.x),
                    "names, shapes and dtypes in y": _outline(self.y),
                    "algorithm": algorithm,
                    "compile setting": self._compiled is not None,
                }
            )
        keep_freed_memory()
        #: The tensors of x that no loss used in the first round, by their labels.
        self.unreached: list[str] = []
        #: Whether the lower loss had a penalty like ``y.abs().sum()`` then.
        self.has_kink = False
        self._repeat_masks = repeat_masks

    @property
    def buffers(self) -> list[Slot]:
        return self.x.buffers + self.y.buffers

    def _compiler(self) -> CompiledRounds | None:
        try:
            with failures.private_api("the compiler's private API"):
                return CompiledRounds(self)
        except failures.Mismatch as mismatch:
            warnings.warn(failures.eager_message(mismatch), CompileWarning, stacklevel=4)
            return None

    def initial_state(self) -> Packed:
        algorithm = self.timetable.resolve(self.timetable.values(0))
        with torch.inference_mode(False):
            passes = Passes(algorithm, self.feasible, self.y.layout)
            x, y = self.x.read(), self.y.read()
            return Packed.of(passes.init(x, y) | self._masters(x, y))

    def _masters(self, x: Vector, y: Vector) -> dict[str, Any]:
        """Half-precision variables are also kept unrounded, or small steps would be lost."""
        if self.x.is_narrow or self.y.is_narrow:
            return {"masters": (self.x.master(x), self.y.master(y))}
        return {}

    def play(
        self, batches: Mapping[int, Batches], state: Packed, completed: int, seed: int
    ) -> Played:
        """Play the round that follows ``completed`` others, on the batches of each age."""
        if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.enable_grad():
                return self.play(batches, state, completed, seed)
        self.x.check_unchanged()
        self.y.check_unchanged()
        if not self.team:
            with _ONE_AT_A_TIME:
                return self._play(batches, state, completed, seed)
        start = {
            "the number of rounds played": completed,
            "the seed": seed,
            "the values of x": checksum(self.x.read()),
            "the values of y": checksum(self.y.read()),
        }
        with _ONE_AT_A_TIME, self.team.round(start):
            return self._play(batches, state, completed, seed)

    def _play(
        self, batches: Mapping[int, Batches], state: Packed, completed: int, seed: int
    ) -> Played:
        values, seed = self.timetable.values(completed), round_seed(seed, completed)
        # Which rounds are compiled depends only on what a checkpoint holds, so that a resumed
        # run repeats every rounding. The first is inspected, and a filling window never recurs.
        if self._compiled and completed and len(batches) > self.history:
            outcome = self._compiled.play(batches, state, values, seed)
        else:
            outcome = self.play_eagerly(batches, state, values, seed, inspect=not completed)
        readings, names = outcome.ledger.read(), outcome.ledger.names
        first = first_nonfinite(readings)
        places = index_of(tuple(names))
        flags = _NO_FLAGS
        for at, flag in places.flags:
            if readings[at]:
                flags |= {flag}
        if self.team:
            outcome, first, flags = _settle(self.team, outcome, first, flags)
        fault = names[first] if first < len(names) else None
        return Played(outcome, readings, places, fault, flags)

    def play_eagerly(
        self,
        batches: Mapping[int, Batches],
        state: Packed,
        values: Sequence[float],
        seed: int,
        *,
        inspect: bool = False,
    ) -> Outcome:
        engine = Engine(self.team)
        if not inspect:
            return self.run(engine, batches, state, values, seed)
        inspection, copy = Inspection(self.x, self.y), batches[0].own_copy()
        with inspection.watching(copy):
            outcome = self.run(engine, {**batches, 0: copy}, state, values, seed, inspection)
        if self.team and not self.algorithm.unrolls:
            inspection.check_y_is_determined(self.team)
        learned = [f.value.name for f in walk(self.algorithm) if isinstance(f.value, Learned)]
        inspection.check_reach(x_has_other_use=bool(learned))
        used = {at for name in learned for at in self.x.layout.matching(name)}
        self.has_kink = inspection.has_kink
        self.unreached = inspection.unreached_in_x(used, self.team)
        return outcome

    def run(
        self,
        engine: Engine,
        batches: Mapping[int, Batches],
        state: Packed,
        values: Sequence[Any],
        seed: int,
        inspection: Inspection | None = None,
    ) -> Outcome:
        """One round on an engine, which either runs it or records it."""
        with self.scene(engine, seed, inspection) as scene:
            rounds = {age: self.losses(scene, pair, age) for age, pair in batches.items()}
            passes = Passes(self.timetable.resolve(values), self.feasible, self.y.layout)
            before = state.unpack()
            x_master, y_master = before.pop("masters", (None, None))
            x, y, after, direction = passes.play(
                rounds, self.x.read(x_master), self.y.read(y_master), before
            )
            packed = Packed.of(after | self._masters(x, y))
            engine.ledger.note("x", x.sum())
            old = set(map(id, state.leaves))
            for leaf in packed.leaves:
                if isinstance(leaf, Tensor) and leaf.is_floating_point() and id(leaf) not in old:
                    engine.ledger.note("state", leaf.sum() if leaf.dim() else leaf)
        return Outcome(x, y, direction, packed, engine.ledger)

    def losses(self, scene: Scene, batches: Batches, age: int = 0) -> Losses:
        upper = Term(scene, "upper", self.problem.upper, batches.upper, age)
        lower = Term(scene, "lower", self.problem.lower, batches.lower, age)
        return Losses(Loss([(1.0, upper)]), Loss([(1.0, lower)]))

    @contextlib.contextmanager
    def aside(
        self, batches: Batches, inspection: Inspection | None = None, *, alone: bool = False
    ) -> Iterator[Losses]:
        """The losses, for evaluations that belong to no round and leave no trace.

        Unless ``alone``, every rank must make the same ones.
        """
        with (
            _ONE_AT_A_TIME,
            torch.inference_mode(False),
            torch.enable_grad(),
            self.scene(Engine(None if alone else self.team), 0, inspection) as scene,
        ):
            yield self.losses(attrs.evolve(scene, repeated_seed=0), batches)

    @contextlib.contextmanager
    def scene(
        self, engine: Engine, seed: int, inspection: Inspection | None = None
    ) -> Iterator[Scene]:
        """Set PyTorch up for evaluating the losses, and put everything back afterwards."""
        kind = self.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        token = ACTIVE.set(engine)
        try:
            with (
                seeded(seed, self.device),
                twice_differentiable([*self.x.modules, *self.y.modules], self.device),
                torch.autocast(kind, enabled=False) if autocast else contextlib.nullcontext(),
            ):
                repeated = seed if self._repeat_masks else None
                yield Scene(self.x, self.y, engine, autocast, inspection, repeated)
        finally:
            ACTIVE.reset(token)


def _outline(variables: Variables) -> list[tuple[object, ...]]:
    """Each tensor's name, shape and dtype, and whether it is optimised."""
    optimised = set(variables.layout.names)
    contents = variables.named_contents().items()
    return [(name, tuple(t.shape), t.dtype, name in optimised) for name, t in contents]


def _settle(
    team: Team, outcome: Outcome, first_fault: int, flags: frozenset[Status]
) -> tuple[Outcome, int, frozenset[Status]]:
    """Make the ranks agree on the round's fate and flags, and on every bit of its result."""
    # As one number, so that the ranks take the earliest fault, and one rank's flags with it.
    fate = first_fault << len(Status) | sum(
        1 << at for at, flag in enumerate(Status) if flag in flags
    )
    smallest, largest = team.spread([fate, checksum(outcome.x), checksum(outcome.y)])
    if smallest[1:] != largest[1:]:  # Different processors may round differently.
        leaves = [team.broadcast(a) if isinstance(a, Tensor) else a for a in outcome.state.leaves]
        outcome = outcome._replace(
            x=team.broadcast(outcome.x),
            y=team.broadcast(outcome.y),
            state=outcome.state._replace(leaves=leaves),
        )
    fate = int(smallest[0])
    return (
        outcome,
        fate >> len(Status),
        frozenset(f for at, f in enumerate(Status) if fate >> at & 1),
    )
