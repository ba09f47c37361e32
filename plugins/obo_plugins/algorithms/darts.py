"""DARTS: a one-step look ahead, with first derivatives only."""

from typing import Any, Unpack

import attrs

import obo_framework as obo
from obo_plugins.algorithms.vocabulary import StepOptions, compose
from obo_plugins.estimators.finite_difference import FiniteDifference
from obo_plugins.stopping.steps import Steps


def darts(*, inner_steps: obo.Setting = 1, **options: Unpack[StepOptions]) -> obo.Algorithm:
    """K steps on y, and a step on x with the inner step size in place of H's inverse."""
    solver = obo.as_part("inner_solver", options.get("inner", "gd"), "inner")
    # Beside a solver without a step size, inner_lr is for the estimator alone.
    own: Any = {k: v for k, v in options.items() if k != "inner_lr" or hasattr(solver, "lr")}
    plain = compose(own, inner_stop=Steps(inner_steps), estimator=FiniteDifference())
    lr = options.get("inner_lr", getattr(plain.inner, "lr", None))
    if lr is None:
        raise obo.OptionError(
            f"darts needs inner_lr, or an inner solver with an lr; received inner={plain.inner!r}."
        )
    return attrs.evolve(plain, estimator=FiniteDifference(lr))
