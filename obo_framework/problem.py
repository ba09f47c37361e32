"""The statement of a bilevel problem."""

from collections.abc import Callable
from typing import Any

import attrs

from obo_framework import options
from obo_framework.constraints import as_constraints

type LossFunction = Callable[[Any, Any, Any], Any]


@attrs.frozen(kw_only=True)
class Problem:
    """Minimise ``upper(x, y*(x), batch)``, where ``y*(x)`` minimises ``lower(x, y, batch)``.

    Args:
        upper: The loss f. It returns a scalar tensor, or ``(scalar, aux)``.
        lower: The loss g, likewise.
        constraint: A `Constraint` on all of x, or a pytree with one (or None) for each tensor.
            For a module, that is a dict by the name of a parameter or a submodule.
    """

    upper: LossFunction = options.function("(x, y, batch)")
    lower: LossFunction = options.function("(x, y, batch)")
    constraint: Any = attrs.field(default=None, converter=as_constraints)
