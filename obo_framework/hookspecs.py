"""The hooks that a plugin may implement.

Hooks register and never compute. Each returns a mapping from a name to a factory: a class or a
function that takes options by keyword and returns the part.
"""

# mypy: disable-error-code="empty-body"

from collections.abc import Callable, Mapping
from typing import Any

import pluggy

#: The name of the pluggy project and of the entry-point group.
GROUP = "obo_framework"

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)

type Factories = Mapping[str, Callable[..., Any]]


@hookspec
def obo_inner_solvers() -> Factories:
    """Factories of `InnerSolver`."""


@hookspec
def obo_linear_solvers() -> Factories:
    """Factories of `LinearSolver`."""


@hookspec
def obo_hypergradient_estimators() -> Factories:
    """Factories of `Estimator`."""


@hookspec
def obo_stopping_rules() -> Factories:
    """Factories of `StoppingRule`."""


@hookspec
def obo_windows() -> Factories:
    """Factories of `Window`."""


@hookspec
def obo_outer_updates() -> Factories:
    """Factories of `OuterUpdate`."""


@hookspec
def obo_algorithms() -> Factories:
    """Factories of `Algorithm`."""


@hookspec
def obo_tasks() -> Factories:
    """Factories of tasks for the command line. Only the lab calls this hook."""


#: Each kind of thing that can be registered, and its hook.
HOOKS = {
    "algorithm": "obo_algorithms",
    "inner_solver": "obo_inner_solvers",
    "linear_solver": "obo_linear_solvers",
    "estimator": "obo_hypergradient_estimators",
    "stopping_rule": "obo_stopping_rules",
    "window": "obo_windows",
    "outer_update": "obo_outer_updates",
    "task": "obo_tasks",
}
