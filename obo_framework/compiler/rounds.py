"""Keep a program for each case of a round, and fall back to eager when there can be none."""

import contextlib
import functools
import warnings
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from obo_framework.batches import Batches
from obo_framework.compiler.guards import Guards, Probe
from obo_framework.compiler.program import Program
from obo_framework.compiler.recorder import Recorder, fresh, outline
from obo_framework.compiler.recording import Spec, Untraceable
from obo_framework.compiler.segments import Kernels
from obo_framework.compiler.simplify import simplify
from obo_framework.compiler.tape import NoPeeking
from obo_framework.engine import Engine
from obo_framework.errors import CompileWarning
from obo_framework.oracle.autograd import without_autograd
from obo_framework.outcome import Outcome, Packed
from obo_framework.randomness import seeded

if TYPE_CHECKING:
    from obo_framework.driver import Driver

MAX_PROGRAMS = 256


class _Compiled(NamedTuple):
    program: Program
    #: The state that it returns, without its leaves.
    state: Packed


class CompiledRounds:
    """Plays a driver's rounds through compiled programs."""

    def __init__(self, driver: "Driver") -> None:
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
        self._gave_up = False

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
                return self._run(*ready, seed)
            except Exception as error:
                if driver.team:  # The other ranks are in the middle of the round.
                    raise
                failure = error
        # If the fault is in this batch, the eager round raises it, and compiling goes on.
        outcome = driver.play_eagerly(batches, state, values, seed)
        if failure and not self._gave_up:
            self._gave_up = True
            message = f"The round cannot be compiled and runs eagerly, because {_reason(failure)}."
            warnings.warn(message, CompileWarning, stacklevel=4)
        return outcome

    def _prepare(
        self, batches: Mapping[int, Batches], state: Packed, values: list[float], seed: int
    ) -> tuple[_Compiled, list[Any], Probe]:
        driver = self._driver
        owned = self._variables
        if driver.buffers:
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
            # Ranks must all record alike, and their batches may differ.
            if len(batches) > 1 and not driver.team:
                with contextlib.suppress(Exception):  # Not every loss can be mapped over batches.
                    compiled = record(stacks=True)
            self._programs[key] = compiled = compiled or record(stacks=False)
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
    ) -> _Compiled:
        driver = self._driver
        outline(state.unpack())
        # Leaves that are one object now need not be so in later rounds.
        state = state._replace(
            leaves=[a.clone() if isinstance(a, Tensor) else fresh(a) for a in state.leaves]
        )
        inputs = [*owned, *state.leaves, *scheduled, *read]
        recorder = Recorder(driver.team, driver.device, inputs, entries=entries, stacks=stacks)
        recorder.tape.forbid(t for pair in batches.values() for t in pair.tensors().values())
        with recorder.tape, NoPeeking(recorder.tape):
            settings = [
                v if at in self._built_in else scheduled[0][at] for at, v in enumerate(values)
            ]
            x, y, direction, after, _ = driver.run(recorder, batches, state, settings, seed)
            outline(after.unpack())
            recording = recorder.finish([x, y, direction, *after.leaves])
        ours = set(map(id, [*owned, *self._guards.stand_ins]))
        if any(id(t) not in ours and not recorder.tape.node(t).users for t in read):
            raise Untraceable("a loss reads a NumPy array or draws a Python random number")
        simplify(recording)
        returned = Packed.of(pytree.tree_map(fresh, after.unpack()))
        template = Packed([], returned.build, _signature(returned))
        return _Compiled(Program(recording, self._kernels), template)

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


def _reason(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, Untraceable):
            return str(cause)
        cause = getattr(cause, "inner_exception", None) or cause.__cause__
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"PyTorch's compiler reports {type(error).__name__}: {first_line}"
