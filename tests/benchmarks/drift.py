"""A ridge regression with condition number 1,000 whose targets drift, and its true hypergradients.

x is the logarithm of a penalty for each feature. It stays put, so that all contenders are asked
for the same hypergradients.
"""

import math
from dataclasses import dataclass

import numpy as np

CONDITION = 1000
#: Half of the least curvature comes from the penalties. The largest is 1.
PENALTY = 0.5 / CONDITION


def upper(x, y, batch):
    inputs, targets = batch
    return ((inputs @ y - targets) ** 2).mean() / 2


def lower(x, y, batch, exp):
    return upper(x, y, batch) + (exp(x) * y**2).sum() / 2


@dataclass(frozen=True)
class Drift:
    """The true coefficients of both losses move by ``speed`` of their length in a round.

    Args:
        path: ``"turning"`` is a circle, and ``"wandering"`` takes a new direction every round.
    """

    path: str
    features: int = 400
    speed: float = 0.01
    rounds: int = 1000

    def _coefficients(self, rng):
        draws = rng.standard_normal((self.rounds, self.features))
        if self.path == "turning":
            angles = self.speed * np.arange(self.rounds)[:, None]
            return np.cos(angles) * draws[0] + np.sin(angles) * draws[1]
        for at in range(1, self.rounds):
            draws[at] = math.sqrt(1 - self.speed**2) * draws[at - 1] + self.speed * draws[at]
        return draws

    def draw(self, convert):
        """x, the (lower, upper) batches in float32, and each round's hypergradient in float64."""
        rng, size = np.random.default_rng(1000), self.features
        samples = 2 * size
        left, right = (np.linalg.qr(rng.standard_normal((n, size))).Q for n in (samples, size))
        spectrum = np.geomspace(1, 1 / CONDITION, size) - PENALTY
        train = left * np.sqrt(samples * spectrum) @ right
        held_out = rng.standard_normal((samples, size))
        seen, wanted = self._coefficients(rng) @ train.T, self._coefficients(rng) @ held_out.T

        inverse = np.linalg.inv(train.T @ train / samples + PENALTY * np.eye(size))
        y = seen @ train / samples @ inverse
        v = (y @ held_out.T - wanted) @ held_out / samples @ inverse

        def single(array):
            return convert(np.ascontiguousarray(array, np.float32))

        x, train, held_out = map(single, (np.full(size, math.log(PENALTY)), train, held_out))
        pairs = zip(map(single, seen), map(single, wanted), strict=True)
        return x, [((train, a), (held_out, b)) for a, b in pairs], -PENALTY * y * v
