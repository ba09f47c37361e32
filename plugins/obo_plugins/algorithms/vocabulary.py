"""The options that the named algorithms share, and the parts that they stand for."""

from typing import Any, TypedDict

import obo_framework as obo
from obo_plugins.estimators.aid import AID
from obo_plugins.stopping.steps import Steps
from obo_plugins.stopping.tolerance import Tolerance

#: The paper's tolerance and window. Its step sizes are the defaults of the parts.
TOL, WINDOW, DECAY = 0.1, 10, 0.9
MAX_STEPS = 1000


class StepOptions(TypedDict, total=False):
    """How y and x move. ``inner`` and ``outer`` take a part or a name, and default to "gd"."""

    inner: Any
    inner_lr: obo.Setting
    outer: Any
    outer_lr: obo.Setting


class SolverOptions(StepOptions, total=False):
    """Those, and how v moves."""

    linear: Any
    linear_lr: obo.Setting
    warm_start: bool
    damping: obo.Setting
    radius: float


class SolveOptions(SolverOptions, total=False):
    """Those, and when the linear solve ends."""

    linear_steps: obo.Setting
    linear_tol: obo.Setting
    max_steps: obo.Setting


def compose(options: StepOptions, **slots: Any) -> obo.Algorithm:
    """An algorithm whose inner solver and outer update come from the options."""
    inner = _part("inner_solver", "inner", options, "gd")
    return obo.Algorithm(inner=inner, outer=_part("outer_update", "outer", options, "gd"), **slots)


def implicit(
    options: SolverOptions, linear: str, stop: obo.StoppingRule, *, warm_start: bool
) -> AID:
    """AID with this solver and start, unless the options say otherwise."""
    return AID(
        _part("linear_solver", "linear", options, linear),
        stop,
        warm_start=options.get("warm_start", warm_start),
        damping=options.get("damping"),
        radius=options.get("radius"),
    )


def linear_stop(options: SolveOptions) -> obo.StoppingRule:
    """``linear_steps`` steps, or, with ``linear_tol``, at most so many."""
    if "linear_tol" not in options:
        return Steps(options.get("linear_steps", 5))
    cap = options.get("linear_steps", options.get("max_steps", MAX_STEPS))
    return Tolerance(relative=options["linear_tol"], max_steps=cap)


def _part(kind: str, slot: str, options: Any, default: str) -> Any:
    chosen, lr = options.get(slot, default), options.get(f"{slot}_lr")
    part = obo.as_part(kind, chosen, slot, **({} if lr is None else {"lr": lr}))
    if lr is not None and getattr(part, "lr", lr) != lr:
        raise obo.OptionError(f"{slot}_lr={lr!r} contradicts {slot}={part!r}. Give only one.")
    if lr is not None and not hasattr(part, "lr") and slot != "linear":
        raise obo.OptionError(f"{slot}_lr has no effect: {type(part).__name__} has no step size.")
    return part
