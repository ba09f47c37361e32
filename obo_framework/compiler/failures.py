"""Why a round is not compiled, or not by the fastest route, in words for the user."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch


class Untraceable(Exception):
    """The round does something that a recording would not repeat faithfully."""


class Mismatch(Exception):
    """Something private to PyTorch's compiler is not as this release knows it."""

    def __init__(self, what: str, detail: object) -> None:
        super().__init__(
            f"{what} in torch {torch.__version__} does not fit this release of obo-framework "
            f"({detail})"
        )


class LoweringError(Exception):
    """One of our own rewrites has failed."""


@contextlib.contextmanager
def private_api(what: str) -> Iterator[None]:
    """Enclose a use of private API, and nothing of ours, so that a rename is a `Mismatch`."""
    try:
        yield
    except (ImportError, AttributeError, TypeError, KeyError) as error:
        raise Mismatch(what, _headline(error)) from error


@contextlib.contextmanager
def own_lowering() -> Iterator[None]:
    """Enclose our rewrites, so that PyTorch is not blamed for their faults."""
    try:
        yield
    except Untraceable, Mismatch:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if Path(frame.filename).parent == Path(__file__).parent]
        raise LoweringError(
            f"obo-framework's own lowering failed at {Path(ours[-1].filename).name}:"
            f"{ours[-1].lineno} with {_headline(error)}. Please report this"
        ) from error


def reason(error: BaseException) -> str:
    """The cause of a failure, as a clause."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, Untraceable | Mismatch | LoweringError):
            return str(cause)
        cause = getattr(cause, "inner_exception", None) or cause.__cause__
    return f"PyTorch's compiler reports {_headline(error)}"


def eager_message(error: BaseException) -> str:
    return f"The round cannot be compiled and runs eagerly, because {reason(error)}."


def _headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
