"""Online bilevel optimization for PyTorch, composed from plugins."""

from obo_framework import options, registry, schedules
from obo_framework.accurate import Solution, hypergradient
from obo_framework.composition import Algorithm, algorithm
from obo_framework.constraints import L1, Ball, Box, Constraint, Projection, Proximal, Simplex
from obo_framework.contracts import (
    Estimator,
    Feature,
    InnerSolver,
    Iterate,
    Joint,
    LinearSolver,
    Metric,
    OuterUpdate,
    Point,
    Progress,
    Prox,
    Site,
    State,
    StoppingRule,
    Window,
)
from obo_framework.derivative_check import Check, check
from obo_framework.engine import HostState, agreed, flag, on_host
from obo_framework.errors import (
    CheckpointError,
    CompileWarning,
    DistributedError,
    Error,
    NonFiniteError,
    OptionError,
    ProblemError,
    SolverWarning,
    describe,
    unknown,
)
from obo_framework.hookspecs import Factories, hookimpl
from obo_framework.inner import InnerLoop, Objective
from obo_framework.linear import LinearSystem
from obo_framework.loops import Measure, loop, when
from obo_framework.optimizer import Optimizer
from obo_framework.options import Setting
from obo_framework.oracle.loss import Linearization, Loss, Losses
from obo_framework.parts import as_part, options_of, part, slot
from obo_framework.problem import Problem
from obo_framework.regret import Regret
from obo_framework.report import Report
from obo_framework.schedules import Learned
from obo_framework.signatures import call_with_options, option_key, parameters_of
from obo_framework.status import Status
from obo_framework.unrolling import Trajectory
from obo_framework.vectors import Layout, Vector, magnitude, norm

__all__ = [
    "L1",
    "Algorithm",
    "Ball",
    "Box",
    "Check",
    "CheckpointError",
    "CompileWarning",
    "Constraint",
    "DistributedError",
    "Error",
    "Estimator",
    "Factories",
    "Feature",
    "HostState",
    "InnerLoop",
    "InnerSolver",
    "Iterate",
    "Joint",
    "Layout",
    "Learned",
    "LinearSolver",
    "LinearSystem",
    "Linearization",
    "Loss",
    "Losses",
    "Measure",
    "Metric",
    "NonFiniteError",
    "Objective",
    "Optimizer",
    "OptionError",
    "OuterUpdate",
    "Point",
    "Problem",
    "ProblemError",
    "Progress",
    "Projection",
    "Prox",
    "Proximal",
    "Regret",
    "Report",
    "Setting",
    "Simplex",
    "Site",
    "Solution",
    "SolverWarning",
    "State",
    "Status",
    "StoppingRule",
    "Trajectory",
    "Vector",
    "Window",
    "agreed",
    "algorithm",
    "as_part",
    "call_with_options",
    "check",
    "describe",
    "flag",
    "hookimpl",
    "hypergradient",
    "loop",
    "magnitude",
    "norm",
    "on_host",
    "option_key",
    "options",
    "options_of",
    "parameters_of",
    "part",
    "registry",
    "schedules",
    "slot",
    "unknown",
    "when",
]
