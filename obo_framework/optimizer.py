"""The optimizer: it plays a round, judges it, and commits it."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch

from obo_framework import checkpoint, composition, diagnosis, divergence, options, registry
from obo_framework.batches import Batches, by_age, remember
from obo_framework.checkpoint import Standing
from obo_framework.composition import Algorithm
from obo_framework.driver import Driver, Played
from obo_framework.errors import OptionError, describe
from obo_framework.health import Health, Watch
from obo_framework.oracle.binding import write_buffer
from obo_framework.outcome import Outcome, Packed
from obo_framework.problem import Problem
from obo_framework.report import Report, missed_loops, report_of
from obo_framework.status import Status


class Optimizer:
    """Tracks y and moves x, one round at a time. Both are updated in place.

    Args:
        problem: The two losses and the constraint.
        algorithm: An `Algorithm`, or a registered name. By default ``"auto"``.
        x: The upper variable: a tensor, a module, or a pytree of them.
        y: The lower variable, likewise.
        compile: Whether to compile the round. A loss that cannot be compiled runs eagerly,
            with one warning.
        seed: Fixes what the losses and the parts draw during rounds. By default it is the seed
            last given to ``torch.manual_seed``. Rounds never advance the global generators.
        on_nonfinite: What follows a round that meets a NaN or an infinity, which in either case
            changes nothing: ``"raise"`` a `NonFiniteError`, or ``"skip"`` with a flag.
        process_group: The ``torch.distributed`` group whose ranks share this problem.
        rank_weight: This rank's weight in the averages, such as its batch size.
    """

    def __init__(
        self,
        problem: Problem,
        algorithm: Algorithm | str | None = None,
        *,
        x: Any,
        y: Any,
        compile: bool = False,
        seed: int | None = None,
        on_nonfinite: Literal["raise", "skip"] = "raise",
        process_group: Any = None,
        rank_weight: float = 1.0,
    ) -> None:
        algorithm = registry.DEFAULTS["optimizer"] if algorithm is None else algorithm
        if isinstance(algorithm, str):
            algorithm = composition.algorithm(algorithm)
        if not isinstance(algorithm, Algorithm):
            raise OptionError(
                f"algorithm must be an obo.Algorithm or a name; received {describe(algorithm)}."
            )
        self._skips = (
            options.check_choice("on_nonfinite", on_nonfinite, ("raise", "skip")) == "skip"
        )
        seed = options.SEED.check("seed", torch.initial_seed() if seed is None else seed)
        self._driver = driver = Driver(
            problem,
            algorithm,
            x,
            y,
            compile=options.check_choice("compile", compile, (True, False)),
            process_group=process_group,
            rank_weight=rank_weight,
        )
        self._arguments = {
            "problem": problem,
            "algorithm": algorithm,
            "x": x,
            "y": y,
            "compile": compile,
            "on_nonfinite": on_nonfinite,
            "process_group": process_group,
        }
        self._targets = [*driver.x.tensors, *driver.y.tensors]
        if driver.team:
            driver.team.require_same({"on_nonfinite": on_nonfinite})
            seed_bytes = torch.tensor(list(seed.to_bytes(8)), device=driver.device)
            driver.team.adopt([seed_bytes, *driver.x.contents(), *driver.y.contents()])
            seed = int.from_bytes(bytes(seed_bytes.tolist()))
        self._standing = Standing(0, seed, driver.initial_state(), (), {}, Health())
        self._watch = Watch(driver)
        self._warned: set[str] = set()

    @property
    def x(self) -> Any:
        """The object that was given as x."""
        return self._driver.x.value

    @property
    def y(self) -> Any:
        """The object that was given as y."""
        return self._driver.y.value

    @property
    def problem(self) -> Problem:
        """The problem being solved."""
        return self._driver.problem

    @property
    def algorithm(self) -> Algorithm:
        """The composition in use."""
        return self._driver.algorithm

    @property
    def rounds(self) -> int:
        """The number of completed rounds. Skipped ones do not count."""
        return self._standing.rounds

    def step(self, *, lower: Any, upper: Any) -> Report:
        """Play one round on a batch for each loss. A batch is any pytree, or None."""
        driver, (completed, seed, state, held, trends, health) = self._driver, self._standing
        newest = Batches.of(lower, upper)
        played = driver.play(by_age(newest, held), state, completed, seed)
        flags: frozenset[Status] = frozenset()
        if played.fault and self._skips and (rescue := self._without_old_batches(played, newest)):
            (played, held), flags = rescue, frozenset({Status.DROPPED_BATCH})
        outcome = played.outcome
        residuals = [played.readings[at] for at in played.places.watched]
        diverging, trends = divergence.follow(played.places.watched_names, residuals, trends)
        if diverging:
            flags |= {Status.DIVERGING}
        if played.fault:
            if not self._skips:
                raise diagnosis.nonfinite_error(
                    driver.algorithm, played.fault, newest, completed, diverging
                )
            return report_of(played, driver.x.layout, flags | {Status.NONFINITE})
        health = self._watch.follow(health, played, newest, completed)
        if health.blown_up or health.flat:
            flags |= health.flags()
        report = report_of(played, driver.x.layout, flags)
        # Before the commit, because a filter may turn a warning into an error.
        if not completed:
            diagnosis.warn_once(diagnosis.of_the_losses(driver, played, newest), self._warned)
        if report.status:
            diagnosis.warn_once(self._complaints(played, diverging, health), self._warned)
        held = remember(newest, held, driver.history)
        standing = Standing(completed + 1, seed, outcome.state, held, trends, health)
        try:
            self._commit(outcome, standing)
        except KeyboardInterrupt:  # Half a commit would be worse than a whole one.
            self._commit(outcome, standing)
            raise
        return report

    def _complaints(self, played: Played, diverging: set[str], health: Health) -> Iterator[str]:
        algorithm = self.algorithm
        yield from (text for flag, text in diagnosis.OF_FLAGS.items() if flag in played.flags)
        for loop in missed_loops(played.outcome.ledger.counts):
            yield diagnosis.missed_message(algorithm, loop)
        # An inner loop that diverges and a loss that blows up are one failure, which is told once.
        blown_up = diagnosis.blown_up_message(algorithm)
        for loop in sorted(diverging - ({"inner"} if blown_up in self._warned else set())):
            yield diagnosis.divergence_message(algorithm, loop)
        if health.blown_up and diagnosis.divergence_message(algorithm, "inner") not in self._warned:
            yield blown_up
        if health.flat:
            yield diagnosis.FLAT

    def _without_old_batches(
        self, played: Played, newest: Batches
    ) -> tuple[Played, tuple[Batches | None, ...]] | None:
        """Replay a failed round without the old batches to blame, which would stall every round."""
        completed, seed, state, held, *_ = self._standing
        while played.fault and any(held) and (age := diagnosis.age_of(played.fault)) != 0:
            if age is None:  # A derivative failed, and sums do not tell on which batch.
                window = self._driver.initial_state().unpack()["window"]
                held, state = (), Packed.of(state.unpack() | {"window": window})
            else:
                held = (*held[: age - 1], None, *held[age:])
            played = self._driver.play(by_age(newest, held), state, completed, seed)
        return None if played.fault else (played, held)

    def _commit(self, outcome: Outcome, standing: Standing) -> None:
        driver = self._driver
        values = driver.x.layout.split(outcome.x) + driver.y.layout.split(outcome.y)
        with torch.no_grad():
            torch.foreach.copy_(self._targets, values)
        if kept := outcome.ledger.kept:
            buffers = driver.buffers
            for at, value in kept.get("buffers", {}).items():
                write_buffer(buffers[at], value)
            if "attributes" in kept:
                for table, key, value in kept["attributes"]:
                    table[key] = value
                driver.x.find_new_buffers()
                driver.y.find_new_buffers()
        self._standing = standing

    def __getstate__(self) -> dict[str, Any]:
        standing = self._standing._replace(state=self._standing.state.unpack())
        return {"arguments": self._arguments, "standing": standing, "warned": self._warned}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Optimizer.__init__(self, **saved["arguments"])
        self._standing = saved["standing"]._replace(state=Packed.of(saved["standing"].state))
        self._warned = saved["warned"]

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of x, y and all state, which ``torch.load`` reads with its defaults."""
        return checkpoint.write(self._driver, self._standing)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a snapshot of the same composition. Its step sizes may differ.

        Raises `CheckpointError`, and changes nothing, if the snapshot does not fit.
        """
        self._standing = checkpoint.restore(self._driver, state_dict)
        self._watch = Watch(self._driver)
