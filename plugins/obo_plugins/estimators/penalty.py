"""The estimator of F2SA."""

import attrs

import obo_framework as obo
from obo_framework import options

PENALTY = 10.0


@attrs.frozen
class Penalty(obo.Estimator):
    """Tracks the minimiser y' of ``g + f / λ``, and gives ``∇x f(y') + λ (∇x g(y') - ∇x g(y))``.

    The algorithm's own inner solver and stopping rule move y'. It has seen the upper loss's
    data, so it stays in the state and never becomes the user's y.

    Args:
        penalty: λ. The bias falls as 1 / λ, and the errors of y and y' are magnified by λ.
    """

    penalty: float = options.number(options.POSITIVE, PENALTY)

    def init(self, x: obo.Vector, y: obo.Vector, inner: obo.InnerLoop) -> obo.State:
        return y.clone(), inner.init(y)

    def refine(self, site: obo.Site, state: obo.State) -> obo.State:
        penalized = site.losses.lower + (1 / self.penalty) * site.losses.upper
        return site.inner.run(penalized, site.x, *state)

    def direction(self, site: obo.Site, state: obo.State) -> obo.Vector:
        (upper, lower), (shadow, _) = site.losses, state
        direct, _ = upper.gradient(site.x, shadow)
        # The report has the last evaluation, and the loss at y' would flatter the user's y.
        upper.value(site.x, site.y)
        return direct + self.penalty * lower.gradient_change(site.x, site.y, shadow)
