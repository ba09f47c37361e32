"""Keep a recording from building in what Python's or NumPy's generator has drawn."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

from obo_framework.compiler.failures import Untraceable


@contextlib.contextmanager
def refusing_foreign_draws() -> Iterator[None]:
    """Put both generators back, so that the eager round draws as if nothing had been tried."""
    numpy: Any = sys.modules.get("numpy")
    generators = [(random.getstate, random.setstate)]
    generators += [(numpy.random.get_state, numpy.random.set_state)] if numpy else []
    before = [read() for read, _ in generators]
    try:
        yield
        if any(
            _plain(read()) != _plain(was) for (read, _), was in zip(generators, before, strict=True)
        ):
            raise Untraceable("a loss draws from Python's or NumPy's generator")
    finally:
        for (_, write), was in zip(generators, before, strict=True):
            write(was)


def _plain(state: Any) -> list[Any]:
    return [part.tolist() if hasattr(part, "tolist") else part for part in state]
