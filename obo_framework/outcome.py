"""What goes into a round, and what comes out of it before it is committed."""

from typing import Any, NamedTuple

from obo_framework.ledger import Ledger
from obo_framework.trees import Builder, take_apart
from obo_framework.vectors import Vector


class Packed(NamedTuple):
    """The state of all parts, flattened once so that a compiled round need not walk it."""

    leaves: list[Any]
    build: Builder
    #: Set by the compiler, and equal for states that one compiled round can serve.
    signature: int | None = None

    @staticmethod
    def of(state: Any) -> Packed:
        return Packed(*take_apart(state))

    def unpack(self) -> Any:
        return self.build(self.leaves)


class Outcome(NamedTuple):
    """A finished round. Nothing of the user's has changed yet."""

    x: Vector
    y: Vector
    direction: Vector
    state: Packed
    ledger: Ledger
