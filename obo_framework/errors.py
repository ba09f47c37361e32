"""The exceptions and warnings of the library, and help in wording them."""

import difflib
import reprlib
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that the library raises."""


class OptionError(Error, ValueError):
    """An option, a name or a combination of parts is not allowed."""


class ProblemError(Error, ValueError):
    """The variables, the losses or a batch cannot be used."""


class CheckpointError(Error, ValueError):
    """A checkpoint cannot be written or loaded."""


class NonFiniteError(Error, ArithmeticError):
    """A round met a NaN or an infinity, and changed nothing."""


class DistributedError(Error, RuntimeError):
    """Another rank died or stopped answering."""


class SolverWarning(UserWarning):
    """The results may be wrong, or the run is failing. Given once per optimizer and cause."""


class CompileWarning(UserWarning):
    """The round runs eagerly, or is compiled by a slower route. Given once per optimizer."""


def describe(value: object) -> str:
    """Show a received value briefly, with its type."""
    return f"{reprlib.repr(value)} ({type(value).__name__})"


def unknown(what: str, name: object, allowed: Iterable[str], *, owner: str = "") -> str:
    """Word the refusal of a name, with the nearest allowed one and the full list."""
    names = sorted(allowed)
    folded = {allowed.lower(): allowed for allowed in names}
    nearest = difflib.get_close_matches(str(name).lower(), folded, n=1, cutoff=0.5)
    hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    place = f" of {owner}" if owner else ""
    return f"Unknown {what} {name!r}{place}.{hint} Allowed: {', '.join(names) or 'none'}."
