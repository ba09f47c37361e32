"""Checked fields for the settings of parts, and the vocabulary of the named algorithms."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from obo_framework import schedules
from obo_framework.errors import OptionError, describe, unknown
from obo_framework.signatures import call_with_options, option_key, respell

#: A number or a schedule. Inside a round a part sees the current value: a number, or, when
#: compiled, a scalar tensor. So use it in arithmetic only.
type Setting = Any

MAX_STEPS = 10_000_000
MAX_SIZE = 100_000


@attrs.frozen
class Range:
    """The values that a numeric option accepts."""

    allowed: str
    accepts: Callable[[float], bool]
    whole: bool = False
    schedulable: bool = False
    #: Whether the value shapes a part's state, so that a checkpoint must agree with it.
    structural: bool = False

    def check(self, name: str, value: Any) -> Any:
        """Return the value as a plain number or a schedule, or raise `OptionError`."""
        if self.schedulable:
            if isinstance(value, Mapping):
                return _schedule_from(name, value)
            is_schedule = callable(value) and not isinstance(value, type)
            if is_schedule or isinstance(value, schedules.Learned):
                return value
        if schedules.is_number(value) and self.accepts(value) and not (self.whole and value % 1):
            return int(value) if self.whole else float(value)
        allowed = self.allowed + (", or a schedule" if self.schedulable else "")
        raise OptionError(f"{name} must be {allowed}; received {describe(value)}.")

    def scheduled(self, name: str, schedule: Callable[[int], Any], completed: int) -> float:
        """Evaluate a schedule. Counts round up, and other values may fall to zero."""
        try:
            value = schedule(completed)
        except OverflowError:
            value = math.inf
        if schedules.is_number(value):
            number = math.ceil(value) if self.whole else float(value)
            if self.accepts(number) or (number == 0 and not self.whole):
                return number
        raise OptionError(
            f"The schedule of {name} must give {self.allowed}; "
            f"it gave {describe(value)} after {completed} rounds."
        )


def _schedule_from(name: str, table: Mapping[str, Any]) -> Any:
    options = respell(table, name)
    kind = option_key(str(options.pop("schedule", "")))
    try:
        if kind not in schedules.BY_NAME:
            raise OptionError(unknown("schedule", kind, schedules.BY_NAME))
        return call_with_options(schedules.BY_NAME[kind], options, f"the schedule {kind!r}")
    except OptionError as error:
        raise OptionError(f"{name}: {error}") from None


STEP_SIZE = Range("a finite number above 0", lambda n: n > 0, schedulable=True)
NON_NEGATIVE = Range("a finite number, 0 or above", lambda n: n >= 0, schedulable=True)
POSITIVE = Range("a finite number above 0", lambda n: n > 0)
OFFSET = Range("a finite number, 0 or above", lambda n: n >= 0)
FRACTION = Range("a number above 0 and at most 1", lambda n: 0 < n <= 1)
MOMENTUM = Range("a number from 0 to below 1", lambda n: 0 <= n < 1)
COUNT = Range(
    f"a whole number from 1 to {MAX_STEPS:,}",
    lambda n: 1 <= n <= MAX_STEPS,
    whole=True,
    schedulable=True,
)
FIXED_COUNT = attrs.evolve(COUNT, schedulable=False)
SIZE = Range(
    f"a whole number from 1 to {MAX_SIZE:,}",
    lambda n: 1 <= n <= MAX_SIZE,
    whole=True,
    structural=True,
)
SEED = Range("a whole number from 0 to 2**64 - 1", lambda n: 0 <= n < 2**64, whole=True)

#: Options that mean the same in every named algorithm. They are checked under these names
#: before the parts are built, so that an error names what the user typed.
VOCABULARY = frozendict(
    {
        "inner_lr": STEP_SIZE,
        "linear_lr": STEP_SIZE,
        "outer_lr": NON_NEGATIVE,
        "inner_steps": COUNT,
        "linear_steps": COUNT,
        "max_steps": COUNT,
        "tol": NON_NEGATIVE,
        "linear_tol": NON_NEGATIVE,
        "window": SIZE,
    }
)


def checked(
    check: Callable[[str, Any], Any], default: Any, *, kw_only: bool | None = None, **metadata: Any
) -> Any:
    """An attrs field whose value is ``check(name, value)``. A default of None allows None."""

    def convert(value: Any, part: Any, field: Any) -> Any:
        if value is None and default is None:
            return None
        return check(f"{type(part).__name__}.{field.name}", value)

    converter = attrs.Converter(convert, takes_self=True, takes_field=True)
    return attrs.field(default=default, converter=converter, kw_only=kw_only, metadata=metadata)


def number(allowed: Range, default: Any = attrs.NOTHING, *, kw_only: bool | None = None) -> Any:
    """An attrs field for a number in a range, such as ``lr: Setting = number(STEP_SIZE)``."""
    return checked(allowed.check, default, kw_only=kw_only, range=allowed)


def choice(*allowed: Any, default: Any, kw_only: bool | None = None) -> Any:
    """An attrs field for one of a few strings, or for True and False."""
    return checked(lambda name, value: check_choice(name, value, allowed), default, kw_only=kw_only)


def switch(default: bool, *, kw_only: bool | None = None) -> Any:
    """An attrs field for True or False."""
    return choice(True, False, default=default, kw_only=kw_only)


def function(arguments: str) -> Any:
    """A required attrs field for a function. An error shows these ``arguments``."""

    def check(name: str, value: Any) -> Any:
        if not callable(value):
            raise OptionError(
                f"{name} must be a function of {arguments}; received {describe(value)}."
            )
        return value

    return checked(check, attrs.NOTHING)


def check_choice(name: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    """Return the allowed value that was meant, or raise `OptionError`."""
    for candidate in allowed:
        if isinstance(candidate, str) and isinstance(value, str):
            if option_key(candidate) == option_key(value):
                return candidate
        elif value is candidate:
            return candidate
    listed = " or ".join(map(repr, allowed))
    raise OptionError(f"{name} must be {listed}; received {describe(value)}.")
