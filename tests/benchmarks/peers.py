"""The same round in each library, each in a process of its own."""

import contextlib
import pkgutil
import statistics
import time
from typing import NamedTuple

import processes
import tables
from player import BenchmarkError, disagreement
from tables import judged, number
from workloads import CG_STEPS, CNN, INNER_STEPS, Cleaning, Representation, Ridge

BY_HAND, EAGER, COMPILED = "pytorch", "obo-eager", "obo-compiled"

#: By name, since a process should import no library but its own.
CONTENDERS = {
    BY_HAND: ("torch_players:Autograd", {}),
    "torchopt": ("torch_players:TorchOpt", {}),
    "jax": ("jax_players:Jax", {}),
    "jaxopt": ("jax_players:JaxOpt", {}),
    EAGER: ("obo_players:Obo", {}),
    COMPILED: ("obo_players:Obo", {"compile": True}),
}

#: An optimizer's first round is eager, so this many put two compiled ones to the test.
CHECKED_ROUNDS = 3
TURNS, TURN_SECONDS = 7, 0.3
LATER_START_SECONDS = 10


class Race(NamedTuple):
    """A workload with its targets: three speed-ups, and the seconds of a cold start."""

    workload: object
    eager: float
    compiled: float
    over_jax: float
    start: float = 45
    tolerance: float = 1e-3
    too_slow: tuple = ()


RACES = {
    "peers/ridge": Race(Ridge(), 0.8, 30, 0.5),
    "peers/cleaning": Race(Cleaning(), 0.95, 4, 1.4),
    "peers/representation": Race(Representation(), 0.95, 3.3, 1.1),
    # Rounding can change which entry a max-pool picks, hence the wider tolerance.
    "peers/cnn": Race(CNN(), 0.95, 1.6, 1, start=150, tolerance=1e-2, too_slow=("jaxopt",)),
}


def _player(name, workload, clock):
    path, options = CONTENDERS[name]
    return pkgutil.resolve_name(path)(workload, clock, **options)


class Contender(processes.Seat):
    """A player in another process, which has played the checked rounds."""

    def __init__(self, name, workload, settings, stack):
        processes.progress(f"peers/{workload.kind}: starting {name}")
        super().__init__(settings, stack, _player, name, workload, settings.clock)
        self.start = self.ask("start_up", CHECKED_ROUNDS)
        self.moves, self.times = self.ask("moves"), []

    @property
    def time(self):
        return statistics.median(self.times)


def _play(race, settings):
    """The contenders by name, with their times; and our start in a later process."""
    workload = race.workload.scaled(settings.scale)
    names = settings.contenders or [name for name in CONTENDERS if name not in race.too_slow]
    with contextlib.ExitStack() as stack:
        field = {}
        for name in dict.fromkeys([BY_HAND, *names]):
            field[name] = entrant = Contender(name, workload, settings, stack)
            entrant.error = disagreement(entrant.moves, field[BY_HAND].moves)
            if not entrant.error <= race.tolerance:
                raise BenchmarkError(
                    f"{workload}: {name} is {entrant.error:.1e} away from {BY_HAND}, "
                    f"and {race.tolerance:g} is allowed"
                )
        for _ in range(TURNS):
            for entrant in field.values():
                time.sleep(0.05)  # The last contender's idle threads spin for a while.
                entrant.times.append(entrant.ask("turn", TURN_SECONDS))
        for entrant in field.values():
            entrant.ask("moves")  # Still finite?
        later = Contender(COMPILED, workload, settings, stack).start if COMPILED in field else None
    return field, later


def _speed_up(field, ours, *theirs):
    times = [field[name].time for name in theirs if name in field]
    return min(times) / field[ours].time if times and ours in field else None


def run(names, settings):
    """Print a table for each workload and one of the targets. Returns what failed."""
    summary, failures = [], []
    for name in names:
        race = RACES[name]
        try:
            field, later = _play(race, settings)
        except Exception as error:
            failures.append(f"{name}: {error!r}")
            continue
        rows = [
            {
                "Contender": label,
                "ms per round": number(1e3 * entrant.time),
                "Range of the turns": " to ".join(
                    number(1e3 * pick(entrant.times)) for pick in (min, max)
                ),
                "Speed-up": number(_speed_up(field, label, BY_HAND)),
                "Start-up, s": number(entrant.start),
                "Disagreement": f"{entrant.error:.0e}",
            }
            for label, entrant in field.items()
        ]
        note = f"`{race.workload.scaled(settings.scale)}`"
        tables.show(race.workload.kind, note, rows)
        start = field[COMPILED].start if COMPILED in field else None
        summary.append(
            {
                "Workload": race.workload.kind,
                "Eager over PyTorch": judged(_speed_up(field, EAGER, BY_HAND), at_least=race.eager),
                "Compiled over PyTorch": judged(
                    _speed_up(field, COMPILED, BY_HAND), at_least=race.compiled
                ),
                "Compiled over the faster JAX": judged(
                    _speed_up(field, COMPILED, "jax", "jaxopt"), at_least=race.over_jax
                ),
                "Start-up, s": judged(start, at_most=race.start),
                "In a later process, s": judged(later, at_most=LATER_START_SECONDS),
            }
        )
    if summary:
        note = (
            f"A round is {INNER_STEPS} steps on y, {CG_STEPS} CG iterations from zero and a step "
            f"on x, in float32; `pytorch` and `jax` are written by hand. Times are medians of "
            f"{TURNS} turns on {settings.threads or tables.cores()} thread(s). Start-up covers "
            f"the first {CHECKED_ROUNDS} rounds, after which the moves of x and y are compared "
            "with those of `pytorch`."
        )
        tables.show("Against the targets", note, summary)
    return failures
