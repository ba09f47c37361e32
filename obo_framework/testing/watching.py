"""See every call that the kernel makes to the parts of an algorithm."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from obo_framework import settings
from obo_framework.contracts import CONTRACTS


class Call(NamedTuple):
    """One call of a contract's method, which has not been made yet."""

    kind: str
    method: str
    #: Such as ``ConjugateGradient.step``.
    label: str
    #: By the contract's names for them.
    arguments: dict[str, Any]
    run: Callable[[], Any]


type Watcher = Callable[[Call], Any]


def watched[T](composition: T, watcher: Watcher) -> T:
    """A copy in which ``watcher`` makes each call to a part inside, and returns its result."""
    owner: type = type(composition)
    for field in attrs.fields(owner) if attrs.has(owner) else ():
        kind, part = field.metadata.get("kind"), getattr(composition, field.name)
        if kind and part is not None:
            spy = _spy(watched(part, watcher), kind, watcher)
            composition = settings.replace(composition, (field.name,), spy)
    return composition


def _spy(part: Any, kind: str, watcher: Watcher) -> Any:
    original, (contract, _) = type(part), CONTRACTS[kind]

    def intercept(method: str) -> Callable[..., Any]:
        signature = inspect.signature(getattr(contract, method))

        def call(self: Any, *given: Any, **named: Any) -> Any:
            return watcher(
                Call(
                    kind,
                    method,
                    f"{original.__name__}.{method}",
                    dict(list(signature.bind(self, *given, **named).arguments.items())[1:]),
                    lambda: getattr(original, method)(self, *given, **named),
                )
            )

        return call

    methods = {
        name: intercept(name)
        for name, member in vars(contract).items()
        if inspect.isfunction(member) and not name.startswith("_")
    }
    spy = copy.copy(part)
    subclass = type(original.__name__, (original,), {"__slots__": (), **methods})
    object.__setattr__(spy, "__class__", subclass)
    return spy
