"""An outer step that does not depend on the scale of the hypergradient."""

import math

import attrs
import torch

import obo_framework as obo
from obo_framework import options

_MEMORY = 0.99
#: Below this mean cosine between consecutive hypergradients, x is bouncing and the step shrinks.
_BOUNCING = -0.3


@attrs.frozen
class Normalized(obo.OuterUpdate):
    """Steps along the hypergradient, divided by its recent size.

    An entry of x typically moves by ``lr`` units a round. The unit is 1 if x starts at zero, and
    otherwise the largest root mean square that x has had, up to 1.
    """

    lr: obo.Setting = options.number(options.NON_NEGATIVE, 0.04)

    def init(self, vector: obo.Vector, layout: obo.Layout) -> obo.State:
        zero = vector.new_zeros(())
        return {
            "unit": (~vector.any()).to(vector.dtype),
            "size": zero,
            "weight": zero,
            "brake": zero + 1,
            "heading": torch.zeros_like(vector),
        }

    def update(
        self,
        x: obo.Vector,
        direction: obo.Vector,
        state: obo.State,
        prox: obo.Prox,
        layout: obo.Layout,
    ) -> tuple[obo.Vector, obo.State]:
        tiny, root = torch.finfo(x.dtype).tiny, math.sqrt(len(x))
        length = obo.norm(direction)
        heading = direction / length.clamp_min(tiny)
        # A running root mean square, kept as a root because the square could underflow.
        size = torch.hypot(math.sqrt(_MEMORY) * state["size"], length)
        weight = _MEMORY * state["weight"] + 1
        brake = state["brake"] * torch.exp(0.1 * (heading @ state["heading"] - _BOUNCING))
        brake = brake.clamp(1e-6, 1)
        unit = torch.maximum(state["unit"], obo.norm(x) / root).clamp_max(1)
        reach = self.lr * brake * unit * root * weight.sqrt()
        step = torch.where(size > math.sqrt(tiny) ** 1.5, reach / size, 0)
        following = {
            "unit": unit,
            "size": size,
            "weight": weight,
            "brake": brake,
            "heading": heading,
        }
        return prox(x - step * direction, step), following
