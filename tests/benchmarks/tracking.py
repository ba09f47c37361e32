"""How long each library takes to keep the hypergradient of a drifting stream within 5%."""

import contextlib
import functools
import math
import statistics
from dataclasses import replace

import numpy as np
import processes
import tables
import trackers
from drift import CONDITION, Drift
from player import CLOCKS
from tables import judged, number

STREAMS = {f"tracking/{path}": Drift(path) for path in ("turning", "wandering")}
CONTENDERS = {
    "torchopt": trackers.TorchOpt,
    "jaxopt": trackers.JaxOpt,
    "auto, eager": functools.partial(trackers.Auto, compile=False),
    "auto, compiled": functools.partial(trackers.Auto, compile=True),
}
ALLOWED_ERROR, LEAD = 0.05, 2
#: The counts of inner steps and of CG iterations that the peers try.
COUNTS = (1, 2, 3, 5, 7, 10, 14, 20, 28, 40, 56, 80)
TURNS = 3


class Entrant:
    """A tracker on one stream, in the process that it was made in."""

    def __init__(self, name, stream, clock):
        self.tracker, self.clock = CONTENDERS[name](), CLOCKS[clock]
        self.x, self.batches, self.truths = stream.draw(self.tracker.convert)

    def prepared(self, settings):
        """A function that starts a run, with everything compiled."""
        start = self.tracker.prepare(self.x, *settings)
        play = start()
        for lower, upper in self.batches[:20]:
            play(lower, upper)
        return start

    def play(self, start):
        """A run's mean error and its seconds per round. It is cut short once it cannot pass."""
        play, errors, spent, rounds = start(), 0.0, 0.0, len(self.truths)
        for (lower, upper), truth in zip(self.batches, self.truths, strict=True):
            began = self.clock()
            found = play(lower, upper)
            spent += self.clock() - began
            errors += np.linalg.norm(np.asarray(found) - truth) / np.linalg.norm(truth)
            if not errors < ALLOWED_ERROR * rounds:
                return math.inf, math.inf
        return errors / rounds, spent / rounds

    def frontier(self, solver):
        """Time the settings that pass, walking from most CG iterations to most inner steps."""
        inner_steps, cg_steps = list(COUNTS), list(COUNTS)
        while inner_steps and cg_steps:
            settings = solver, inner_steps[0], cg_steps[-1]
            error, seconds = self.play(self.prepared(settings))
            processes.progress(f"{settings}: error {error:.3f}, {1e3 * seconds:.2f} ms")
            if error < ALLOWED_ERROR:
                yield seconds, settings
                cg_steps.pop()
            else:
                inner_steps.pop(0)

    def choose(self):
        """Get ready with the fastest settings that pass, and return them."""
        solvers = self.tracker.solvers
        _, settings = min(t for s in solvers for t in self.frontier(s)) if solvers else (0, ())
        self.start = self.prepared(settings)
        return settings

    def turn(self):
        return self.play(self.start)


def _race(stream, settings):
    """By name, each contender's settings, its mean error and its seconds per round."""
    with contextlib.ExitStack() as stack:
        field, chosen = {}, {}
        for name in CONTENDERS:
            processes.progress(f"tracking/{stream.path}: starting {name}")
            field[name] = processes.Seat(settings, stack, Entrant, name, stream, settings.clock)
            chosen[name] = field[name].ask("choose")
        turns = [{name: seat.ask("turn") for name, seat in field.items()} for _ in range(TURNS)]
    return {
        name: (chosen[name], *map(statistics.median, zip(*(t[name] for t in turns), strict=True)))
        for name in field
    }


def run(names, settings):
    """Print a table for each stream. Returns what failed."""
    failures = []
    for name in names:
        stream = STREAMS[name]
        stream = replace(stream, features=round(stream.features * settings.scale))
        results = _race(stream, settings)
        best_peer = min(seconds for chosen, _, seconds in results.values() if chosen)
        rows = [
            {
                "Contender": label,
                "Solver, inner steps, CG iterations": ", ".join(map(str, chosen)) or tables.ABSENT,
                "Mean error": f"{error:.1%}",
                "ms per round": number(1e3 * seconds),
                "Speed-up over the faster peer": judged(
                    best_peer / seconds, at_least=None if chosen else LEAD
                ),
            }
            for label, (chosen, error, seconds) in results.items()
        ]
        failures += [
            f"{name}: {label} is not within {ALLOWED_ERROR:.0%}"
            for label, (_, error, _) in results.items()
            if not error < ALLOWED_ERROR
        ]
        note = (
            f"`{stream}`, with condition number {CONDITION:,}. The error is relative, over all "
            f"rounds from y = 0. Times are medians of {TURNS} runs, without compilation."
        )
        tables.show(stream.path, note, rows)
    return failures
