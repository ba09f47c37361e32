"""The control flow of a round. The compiler records a round by standing in for this class."""

import contextvars
import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from obo_framework.distributed import Team
from obo_framework.ledger import Ledger
from obo_framework.status import Status

#: The ledger's count of named loops that ended at their cap. "missed:inner" counts one of them.
MISSED = "missed"


class Engine:
    """Runs loops and host calls as they come."""

    #: Whether a window's batches are evaluated all at once, where they can be.
    stacks = False

    def __init__(self, team: Team | None = None) -> None:
        self.team = team
        self.ledger = Ledger()

    def repeat[C](
        self, count: Any, body: Callable[[C], C], carry: C, *, peel: bool = False, roll: bool = True
    ) -> C:
        """Apply ``body`` so many times.

        For the compiler, ``peel`` says that the first iteration is cheaper than the others,
        and ``roll=False`` that iterations leave something behind besides the carry.
        """
        for _ in range(int(count)):
            carry = body(carry)
        return carry

    def until[C, T](
        self,
        cap: Any,
        test: Callable[[C], tuple[Tensor, T]],
        body: Callable[[C, T], C],
        carry: C,
        *,
        name: str,
        roll: bool = True,
    ) -> C:
        """Alternate ``test`` and ``body`` until the test holds, or the cap is reached.

        The test also hands the body a value. What it computed last stays valid after the loop.
        """
        cap = int(cap)
        for taken in itertools.count():
            done, handed = test(carry)
            if self.team.any(done) if self.team else done.item():
                break
            if taken >= cap:
                if name:
                    self.ledger.count(MISSED)
                    self.ledger.count(f"{MISSED}:{name}")
                break
            carry = body(carry, handed)
        return carry

    def when[C](self, condition: Tensor, action: Callable[[C], C], carry: C) -> C:
        return action(carry) if condition else carry

    def on_host[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)

    def collective(self, exchange: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """A host call that involves the other ranks, and keeps the tensor's shape."""
        return exchange(tensor)

    def call_loss[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Run the user's code."""
        return function(*arguments)

    def run_eagerly(self, reason: str) -> None:
        """Say that this round does something which no recording would repeat."""

    def boundary(self) -> None:
        """Mark the edge of a stretch that recurs, so that the compiler builds it only once."""

    def factor(self, number: float, like: Tensor) -> Any:
        """A number that differs between recurring stretches, and so must not be built into them."""
        return number


ACTIVE: contextvars.ContextVar[Engine | None] = contextvars.ContextVar("engine", default=None)


def current() -> Engine:
    """The engine of the round in progress. Outside a round, one that nobody reads."""
    return ACTIVE.get() or Engine()


class HostState(dict[str, Any]):
    """State that only `on_host` functions look into, so its structure is free to change."""


def on_host[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call a function as plain Python, outside any compiled graph.

    It may branch on tensors and use other libraries, but must leave its arguments unchanged and
    always return tensors of the same shapes. Everything that varies must be an argument.
    """
    return current().on_host(function, *arguments)


def flag(status: Status, condition: Tensor) -> None:
    """Put a flag in this round's report if the scalar ``condition`` is true."""
    current().ledger.note(status, condition)


def agreed(tensor: Tensor) -> Tensor:
    """Rank 0's value of a tensor on every rank. Parts pass random draws through this."""
    engine = current()
    return engine.collective(engine.team.broadcast, tensor) if engine.team else tensor
