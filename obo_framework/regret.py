"""The regret meter."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from obo_framework import checkpoint, diagnosis, options
from obo_framework.accurate import accurate_driver, is_narrow, solve
from obo_framework.batches import Batches, Held, by_age, remember
from obo_framework.distributed import Team
from obo_framework.driver import Driver
from obo_framework.errors import CheckpointError, OptionError, describe
from obo_framework.problem import Problem
from obo_framework.report import Report, report_of
from obo_framework.variables import Variables
from obo_framework.vectors import norm

_CPU = torch.device("cpu")


class Regret:
    """Adds up ``‖G(x, ∇F(x))‖²`` over rounds, with accurate solves of its own.

    Call `update` before each step. It changes nothing that the optimizer can see.

    Args:
        problem: The two losses and the constraint.
        outer_lr: The step size in the gradient mapping G: a number or a schedule.
        window: With more than 1, the regret is that of the window-averaged losses.
        decay: The ratio of the weights of consecutive rounds in the window.
        every: Measure only every so many rounds, and scale the sum up.
        max_steps: The budget of Newton steps towards y*, in each measurement.
        linear_steps: The budget of each linear solve.
        compile: Whether to compile the measurement.
        process_group: As for `Optimizer`.
        rank_weight: As for `Optimizer`.

    Attributes:
        rounds: The number of updates so far.
        measured: How many of them were measured.
        inexact: How many measurements ran out of budget, met bad curvature, or left out an old
            batch that had become non-finite.
        last: The report of the latest measurement, with its residuals.
    """

    def __init__(
        self,
        problem: Problem,
        outer_lr: options.Setting,
        *,
        window: int = 1,
        decay: float = 1.0,
        every: int = 1,
        max_steps: int | None = None,
        linear_steps: int | None = None,
        compile: bool = False,
        process_group: Any = None,
        rank_weight: float = 1.0,
    ) -> None:
        if not isinstance(problem, Problem):
            raise OptionError(f"problem must be an obo.Problem; received {describe(problem)}.")
        self._problem = problem
        self._outer_lr = options.STEP_SIZE.check("outer_lr", outer_lr)
        self._definition = {
            "window": options.SIZE.check("window", window),
            "decay": options.FRACTION.check("decay", decay),
        }
        self._every = options.FIXED_COUNT.check("every", every)
        self._budget = {
            name: None if cap is None else options.COUNT.check(name, cap)
            for name, cap in (("max_steps", max_steps), ("linear_steps", linear_steps))
        }
        self._compile = options.check_choice("compile", compile, (True, False))
        self._group, self._rank_weight = process_group, rank_weight
        self._driver: Driver | None = None
        self._held: Held = ()
        self._device: torch.device | None = None
        self._loaded: dict[str, Any] | None = None
        self._sum = 0.0
        self.rounds = self.measured = self.inexact = 0
        self.last: Report | None = None

    @property
    def total(self) -> float:
        """The regret so far. If rounds were sampled, their mean times the number of rounds."""
        return self._sum * (self.rounds / self.measured) if self.measured else 0.0

    @property
    def is_estimate(self) -> bool:
        """Whether some round was not measured, or not measured accurately."""
        return self.measured < self.rounds or self.inexact > 0

    def update(self, x: Any, y: Any, *, lower: Any, upper: Any) -> float | None:
        """Count a round at the x held before its step. Returns its term, if it was measured."""
        newest = Batches.of(lower, upper)
        if self._device is None or self._loaded:
            self._move_to(Variables(x, "x").layout.device)
        held = remember(newest, self._held, self._definition["window"] - 1)
        term = None if self.rounds % self._every else self._measure(x, y, newest)
        self._held, self.rounds = held, self.rounds + 1
        return term

    def _move_to(self, device: torch.device) -> None:
        """Only x shows where loaded batches belong."""
        if self._loaded:
            self._held = checkpoint.read_held(self._loaded, Team.place(self._group), device)
        self._device, self._loaded = device, None

    def _measure(self, x: Any, y: Any, newest: Batches) -> float:
        driver = self._driver
        if driver is None or not (driver.x.is_of(x) and driver.y.is_of(y)):
            # New objects would be compiled every round, and widening cannot be compiled at all.
            compile = self._compile and driver is None
            driver = self._driver = accurate_driver(
                self._problem,
                x,
                y,
                self._definition | self._budget,
                compile=compile
                and not is_narrow(outer := Variables(x, "x"), Variables(y, "y", outer)),
                process_group=self._group,
                rank_weight=self._rank_weight,
            )
        lr = self._outer_lr
        if callable(lr):
            lr = options.STEP_SIZE.scheduled("outer_lr", lr, self.rounds)
        batches = by_age(newest, self._held)
        offered = len(batches)
        while (played := solve(driver, batches, self.rounds, seed=0)).fault:
            if not (age := diagnosis.age_of(played.fault)):
                raise diagnosis.nonfinite_error(driver.algorithm, played.fault, newest, self.rounds)
            del batches[age]  # An old batch would otherwise fail every update from now on.
        mapping = driver.feasible.gradient_mapping(driver.x.read(), played.outcome.direction, lr)
        term = float(norm(mapping)) ** 2
        self.last = report_of(played, driver.x.layout)
        self._sum, self.measured = self._sum + term, self.measured + 1
        self.inexact += bool(self.last.status) or len(batches) < offered
        return term

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_driver": None}

    def __repr__(self) -> str:
        label = ", an estimate" if self.is_estimate else ""
        return f"<Regret {self.total:.6g} over {self.rounds} rounds{label}>"

    def state_dict(self) -> dict[str, Any]:
        """A snapshot, which ``torch.load`` reads with its defaults."""
        return {
            "format": checkpoint.FORMAT,
            "kind": "obo.Regret",
            "definition": dict(self._definition),
            "sum": self._sum,
            "counts": [self.rounds, self.measured, self.inexact],
            **checkpoint.write_held(self._held, Team.place(self._group), self._device or _CPU),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a snapshot of a meter with the same window."""
        with checkpoint.reading(state_dict, "obo.Regret"):
            if state_dict["definition"] != self._definition:
                raise CheckpointError(
                    f"The checkpoint is of a meter with {state_dict['definition']}, "
                    f"and this one has {self._definition}."
                )
            held = checkpoint.read_held(state_dict, Team.place(self._group), _CPU)
            total, (rounds, measured, inexact) = float(state_dict["sum"]), state_dict["counts"]
        self._held, self._device, self._sum, self.last = held, _CPU, total, None
        self._loaded = copy.deepcopy({key: state_dict[key] for key in ("held", "rank")})
        self.rounds, self.measured, self.inexact = rounds, measured, inexact
