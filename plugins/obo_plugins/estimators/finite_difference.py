"""The estimator of DARTS."""

import attrs

import obo_framework as obo
from obo_framework import options


@attrs.frozen
class FiniteDifference(obo.Estimator):
    """Gives ``∇x f - J v`` with ``v = lr * ∇y f``, and J v by a central difference of ``∇x g``.

    Args:
        lr: What stands in for the inverse of H: the inner step size.
        distance: How far y is moved each way along v.
    """

    provides = frozenset({obo.Feature.POINTWISE_ESTIMATE})

    lr: obo.Setting = options.number(options.NON_NEGATIVE, 0.05)
    distance: float = options.number(options.POSITIVE, 0.01, kw_only=True)

    def direction(self, site: obo.Site, state: obo.State) -> obo.Vector:
        x, y, lower = site.x, site.y, site.losses.lower
        direct, in_y = site.losses.upper.gradient(x, y)
        length = obo.norm(in_y)
        shift = self.distance * (in_y / length.where(length > 0, 1))
        change = lower.gradient_change(x, y - shift, y + shift)
        # The report and BatchNorm's statistics come from the last evaluation, so end at y itself.
        lower.value(x, y)
        hypergradient: obo.Vector = direct - self.lr * length / (2 * self.distance) * change
        return hypergradient
