"""This project's own method, which needs no step sizes."""

import obo_framework as obo
from obo_plugins.estimators.adaptive_aid import AdaptiveAID
from obo_plugins.steps.adaptive_newton import AdaptiveNewton
from obo_plugins.steps.normalized import Normalized


def auto(*, pace: obo.Setting = 0.04) -> obo.Algorithm:
    """Bounded steps on minibatches, and Newton steps on exact losses. It needs no step sizes.

    ``pace`` is how far an entry of x typically moves in a round, relative to the scale of its
    tensor. No guarantee is known.
    """
    return obo.Algorithm(inner=AdaptiveNewton(), estimator=AdaptiveAID(), outer=Normalized(pace))
