"""One generator of checks, behind both a function and a pytest decorator."""

import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import attrs
lazy import pytest

from obo_framework import options, settings
from obo_framework.composition import Algorithm
from obo_framework.errors import OptionError, SolverWarning
from obo_framework.testing import behaviour, closed_forms
from obo_framework.testing.hosts import host, kinds_of
from obo_framework.testing.verdicts import ConformanceError

_BEHAVIOUR = {
    "inputs_left_alone": behaviour.inputs_left_alone,
    "dtype_and_structure_kept": behaviour.dtype_and_structure_kept,
    "no_graph_held": behaviour.no_graph_held,
    "exact_resume": behaviour.exact_resume,
    "compiled_matches_eager": behaviour.compiled_matches_eager,
}


@attrs.frozen
class ConformanceCheck:
    """One check of one subject in one role. Calling it raises `ConformanceError` if it fails."""

    name: str
    subject: Any
    kind: str
    tolerance: float

    def __str__(self) -> str:
        parts = [self.subject]
        if isinstance(self.subject, Algorithm):
            parts = [f.value for f in settings.walk(self.subject) if f.is_part and f.value]
        return f"{'+'.join(type(part).__name__ for part in parts)}-{self.kind}-{self.name}"

    def __call__(self) -> None:
        subject = copy.deepcopy(self.subject)  # In case it keeps state where it should not.
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", SolverWarning)
                if self.name in _BEHAVIOUR:
                    _BEHAVIOUR[self.name](host(subject, self.kind))
                else:
                    closed_forms.BY_KIND[self.kind](subject, self.kind, self.tolerance)
        except ConformanceError as error:
            raise ConformanceError(f"{self}: {error}") from None
        except Exception as error:
            raise ConformanceError(f"{self}: {type(error).__name__}: {error}") from error


def checks(
    *subjects: Any, tolerance: float = 1e-4, compile: bool = True
) -> Iterator[ConformanceCheck]:
    """Yield every check of these parts and algorithms, in each role that they can fill.

    Args:
        subjects: Parts, or `obo_framework.Algorithm` values. They need not be registered.
        tolerance: The relative error allowed against closed forms.
        compile: Whether to compare compiled with eager, which needs a C++ compiler and is slow.
    """
    if not subjects:
        raise OptionError("The kit needs at least one part or algorithm to check; received none.")
    tolerance = options.POSITIVE.check("tolerance", tolerance)
    names = ["closed_form", *_BEHAVIOUR]
    if not options.check_choice("compile", compile, (True, False)):
        names.remove("compiled_matches_eager")
    for subject in subjects:
        for kind in kinds_of(subject):
            for name in names:
                yield ConformanceCheck(name, subject, kind, tolerance)


def verify(*subjects: Any, tolerance: float = 1e-4, compile: bool = True) -> None:
    """Run all `checks`, and raise one `ConformanceError` that lists those that fail."""
    failures = []
    for check in checks(*subjects, tolerance=tolerance, compile=compile):
        try:
            check()
        except ConformanceError as error:
            failures.append(error)
    if failures:
        raise ConformanceError("\n".join(map(str, failures))) from failures[0].__cause__


def parametrize(
    *subjects: Any, tolerance: float = 1e-4, compile: bool = True
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Make a pytest test of each of the `checks`. The test takes ``check``, and calls it."""
    found = list(checks(*subjects, tolerance=tolerance, compile=compile))
    return pytest.mark.parametrize("check", found, ids=str)
