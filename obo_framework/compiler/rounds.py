"""Keep a program for each case of a round, and fall back to eager when there can be none."""

import contextlib
import functools
import warnings
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from obo_framework.batches import Batches
from obo_framework.compiler.failures import Untraceable, eager_message, own_lowering
from obo_framework.compiler.foreign_draws import refusing_foreign_draws
from obo_framework.compiler.guards import Guards, Probe
from obo_framework.compiler.kernels import Kernels
from obo_framework.compiler.program import Program
from obo_framework.compiler.recorder import Recorder, fresh, outline
from obo_framework.compiler.recording import Recording, Spec
from obo_framework.compiler.simplify import simplify
from obo_framework.compiler.tape import NoPeeking
from obo_framework.compiler.torch_private import without_autograd
from obo_framework.engine import Engine
from obo_framework.errors import CompileWarning
from obo_framework.outcome import Outcome, Packed
from obo_framework.randomness import seeded
from obo_framework.torch_private import gradient_hooks
lazy from obo_framework.driver import Driver

MAX_PROGRAMS = 256


class _Compiled(NamedTuple):
    program: Program
    #: The state that it returns, without its leaves.
    state: Packed


class CompiledRounds:
    """Plays a driver's rounds through compiled programs."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._guards = Guards(driver.problem, driver.x, driver.y)
        self._kernels = Kernels()
        self._programs: dict[Hashable, _Compiled] = {}
        self._variables = [*driver.x.tensors, *driver.y.tensors]
        self._dtype = torch.promote_types(driver.x.layout.dtype, driver.y.layout.dtype)
        # Scheduled values are inputs, except the count of steps that ITD differentiates through.
        self._built_in = [
            at
            for at, field in enumerate(driver.timetable.fields)
            if driver.algorithm.unrolls and field.path[0] == "inner_stop"
        ]
        self._device_type = driver.device.type
        self._gave_up = self._told_of_mismatch = False

    def play(
        self, batches: Mapping[int, Batches], state: Packed, values: list[float], seed: int
    ) -> Outcome:
        driver, failure, ready = self._driver, self._kernels.failure, None
        if not self._gave_up and failure is None:
            try:
                ready = self._prepare(batches, state, values, seed)
            except Exception as error:
                failure = error
        if driver.team and driver.team.any(ready is None):
            ready = None  # Ranks must make the same exchanges.
        if ready:
            try:
                outcome = self._run(*ready, seed)
            except Exception as error:
                if driver.team:  # The other ranks are in the middle of the round.
                    raise
                failure = error
            else:
                self._tell(self._kernels.failure)
                return outcome
        # If the fault is in this batch, the eager round raises it, and compiling goes on.
        outcome = driver.play_eagerly(batches, state, values, seed)
        self._tell(failure)
        return outcome

    def _tell(self, failure: Exception | None) -> None:
        """Warn once of giving up, or else once of a slower route."""
        if self._gave_up:
            return
        if failure:
            self._gave_up = True
            warnings.warn(eager_message(failure), CompileWarning, stacklevel=5)
        elif not self._told_of_mismatch and (
            mismatch := self._kernels.mismatch or self._guards.mismatch
        ):
            self._told_of_mismatch = True
            message = f"The round is compiled, but by a slower route, because {mismatch}."
            warnings.warn(message, CompileWarning, stacklevel=5)

    def _prepare(
        self, batches: Mapping[int, Batches], state: Packed, values: list[float], seed: int
    ) -> tuple[_Compiled, list[Any], Probe]:
        driver = self._driver
        owned = self._variables
        if any(map(gradient_hooks, owned)):
            raise Untraceable("a tensor of x or y has a gradient hook")
        if driver.x.buffers or driver.y.buffers:
            owned = owned + [slot.get() for slot in driver.buffers]
        newest = self._guards.probe(owned, batches[0])
        scheduled, read = [], [*newest.tensors]
        key: tuple[Hashable, ...] = (state.signature or _signature(state), newest.case)
        for age in range(1, len(batches)):
            probe = self._guards.probe(owned, batches[age])
            read += probe.tensors
            key += (probe.case,)
        if values:
            scheduled = [torch.tensor(values, dtype=self._dtype, device=driver.device)]
            key += tuple(values[at] for at in self._built_in)
        if (compiled := self._programs.get(key)) is None:
            if len(self._programs) == MAX_PROGRAMS:
                raise Untraceable(f"it has taken more than {MAX_PROGRAMS} different forms")
            sized = [*owned, *state.leaves, *newest.tensors]
            entries = sum(a.numel() for a in sized if isinstance(a, Tensor))
            record = functools.partial(
                self._record, batches, state, values, seed, owned, scheduled, read, entries
            )
            recorded = None
            # Ranks must all record alike, and their batches may differ.
            if len(batches) > 1 and not driver.team:
                # Not every loss can be mapped over batches. Any other fault recurs without that.
                with contextlib.suppress(Exception):
                    recorded = record(stacks=True)
            recording, template = recorded or record(stacks=False)
            with own_lowering():
                simplify(recording)
                compiled = _Compiled(Program(recording, self._kernels), template)
            self._programs[key] = compiled
        return compiled, [*owned, *state.leaves, *scheduled, *read], newest

    def _record(
        self,
        batches: Mapping[int, Batches],
        state: Packed,
        values: list[float],
        seed: int,
        owned: list[Tensor],
        scheduled: list[Tensor],
        read: list[Tensor],
        entries: int,
        *,
        stacks: bool,
    ) -> tuple[Recording, Packed]:
        """Record a round. Also gives the state that it returns, without its leaves."""
        driver = self._driver
        outline(state.unpack())
        # Leaves that are one object now need not be so in later rounds.
        state = state._replace(
            leaves=[a.clone() if isinstance(a, Tensor) else fresh(a) for a in state.leaves]
        )
        inputs = [*owned, *state.leaves, *scheduled, *read]
        recorder = Recorder(driver.team, driver.device, inputs, entries=entries, stacks=stacks)
        recorder.tape.forbid(t for pair in batches.values() for t in pair.tensors().values())
        with refusing_foreign_draws(), recorder.tape, NoPeeking(recorder.tape):
            settings = [
                v if at in self._built_in else scheduled[0][at] for at, v in enumerate(values)
            ]
            x, y, direction, after, _ = driver.run(recorder, batches, state, settings, seed)
            outline(after.unpack())
            recording = recorder.finish([x, y, direction, *after.leaves])
        ours = set(map(id, [*owned, *self._guards.stand_ins]))
        if any(id(t) not in ours and not recorder.tape.node(t).users for t in read):
            raise Untraceable("a loss reads a NumPy array or draws a Python random number")
        returned = Packed.of(pytree.tree_map(fresh, after.unpack()))
        return recording, Packed([], returned.build, _signature(returned))

    def _run(self, compiled: _Compiled, inputs: list[Any], probe: Probe, seed: int) -> Outcome:
        program, (_, build, signature) = compiled
        device, engine = self._driver.device, Engine(self._driver.team)
        if program.is_random or torch.is_autocast_enabled(self._device_type):
            with seeded(seed, device), torch.autocast(self._device_type, enabled=False):
                x, y, direction, *leaves = without_autograd(program.run, inputs, engine)
        else:
            x, y, direction, *leaves = without_autograd(program.run, inputs, engine)
        if probe.returned and (kept := engine.ledger.kept):
            for name, returned in zip(("lower_aux", "upper_aux"), probe.returned, strict=True):
                if name in kept:
                    kept[name] = _fill(returned[1], kept[name])
        return Outcome(x, y, direction, Packed(leaves, build, signature), engine.ledger)


def _signature(state: Packed) -> int:
    leaves, structure = pytree.tree_flatten(state.unpack())
    return hash((structure, *[Spec.of(a) if isinstance(a, Tensor) else type(a) for a in leaves]))


def _fill(probed: Any, computed: Any) -> Any:
    """An aux with the program's tensors, and everything else as the guards saw it this round."""
    return pytree.tree_map(
        lambda seen, ours: ours if isinstance(ours, Tensor) else seen, probed, computed
    )
