"""Word what went wrong in a round, with the setting to change."""

import warnings
from collections.abc import Iterable, Iterator

from obo_framework import settings
from obo_framework.batches import Batches
from obo_framework.composition import Algorithm
from obo_framework.driver import Driver, Played
from obo_framework.errors import NonFiniteError, SolverWarning
from obo_framework.spot_check import second_derivatives_agree
from obo_framework.status import Status

_GRADIENT = "the gradient of the lower loss"
#: Where each reading is taken, and the loop whose step size may be to blame.
_PLACES = {
    "lower_loss": ("the lower loss", None),
    "statistics": ("the running statistics of a norm layer, during the lower loss", None),
    "upper_loss": ("the upper loss", None),
    "inner_trail": (_GRADIENT, "inner"),
    "inner_residual": (_GRADIENT, "inner"),
    "auxiliary_trail": ("the estimator's own inner steps", "auxiliary"),
    "y": ("the inner steps on y", "inner"),
    "linear_start": ("the gradient of the upper loss", None),
    "linear_trail": ("the linear solve with the lower Hessian", "linear"),
    "linear_residual": ("the linear solve with the lower Hessian", "linear"),
    "hypergradient": ("the hypergradient", None),
    "x": ("the outer step on x, or its constraint", "pass"),
    "state": ("the state of a part, such as v or an optimizer's moments", None),
}
#: Each loop's title, the kind of part that takes its steps, and the usual name of its step size.
_LOOPS = {
    "inner": ("The inner loop", "inner_solver", "inner_lr"),
    "auxiliary": ("The estimator's inner loop", "inner_solver", "inner_lr"),
    "linear": ("The linear solve", "linear_solver", "linear_lr"),
    "pass": ("The loop over passes", "outer_update", "outer_lr"),
}
FLAT = (
    "The lower loss is too flat to give x a gradient, so x cannot move. Look for weights that are "
    "all zero, a saturated sigmoid and dead units. Start x where it has an effect, or bound it."
)
KINK = (
    "The lower loss is not smooth in y, as with an L1 penalty, so the hypergradient can be wrong, "
    "even in its sign. Write (y**2 + 1e-4).sqrt() in the place of abs(y)."
)
WRONG_DERIVATIVES = (
    "The lower loss's second derivatives differ from a difference of its gradients. Unless a "
    "stop-gradient is meant, the hypergradient is wrong. Look for .detach() or .item(), an adapter "
    "that detaches, as DoRA does, a gradient hook, or a custom autograd.Function. "
    "obo.check says more."
)
#: What to say of the flags that parts raise.
OF_FLAGS = {
    Status.STALLED: (
        "Newton's method could not lower the loss, though its gradient is not zero, so y is not "
        "a smooth minimiser. Look for a kink, as of abs() or a ReLU, or run obo.check."
    ),
    Status.NEGATIVE_STEP: (
        "A learned step size has become negative, so the inner steps climb. "
        "Pass log=True to obo.Learned, or bound it with a Box."
    ),
}
BAD_CURVATURE = (
    "The lower Hessian is not positive definite here, so the hypergradient is not exact. "
    "Add a penalty on y to the lower loss, or pass damping."
)


def age_of(fault: str) -> int | None:
    """The age of the batch on which a loss was not finite. None if no loss is to blame."""
    name, _, age = fault.partition("@")
    return int(age or 0) if name.endswith("_loss") or name == "statistics" else None


def _step_option(algorithm: Algorithm, loop: str) -> str | None:
    """The option for a loop's step size, if this algorithm has one."""
    _, kind, usual = _LOOPS.get(loop, (None, None, None))
    parts = (field.value for field in settings.walk(algorithm) if kind and field.kind == kind)
    return next((getattr(part, "lr_option", usual) for part in parts if hasattr(part, "lr")), None)


def nonfinite_error(
    algorithm: Algorithm,
    fault: str,
    batches: Batches,
    completed: int | None = None,
    diverging: Iterable[str] = (),
) -> NonFiniteError:
    """Say where a NaN or an infinity arose, and what may have caused it."""
    subject = "The solve" if completed is None else f"Round {completed + 1}"
    place, loop = _PLACES.get(fault.partition("@")[0], (fault, None))
    message = f"{subject} met a NaN or an infinity in {place}"
    if loop and completed is not None and (option := _step_option(algorithm, loop)):
        message += f" (if it has been growing, lower {option})"
    if age := age_of(fault):
        message += (
            f", on the batch of {age} round(s) ago that the window holds. "
            "With on_nonfinite='skip' the window drops such a batch"
        )
    message += "."
    if culprits := batches.nonfinite():
        message += f" Not finite: {', '.join(culprits)}."
    else:
        message += "".join(f" {divergence_message(algorithm, name)}" for name in sorted(diverging))
    return NonFiniteError(message + " Nothing was changed.")


def divergence_message(algorithm: Algorithm, loop: str) -> str:
    option = _step_option(algorithm, loop)
    advice = f"Lower {option}." if option else "Add a penalty on y to the lower loss."
    return f"{_LOOPS[loop][0]} is diverging: its residual keeps growing. {advice}"


def missed_message(algorithm: Algorithm, loop: str) -> str:
    title = _LOOPS[loop][0] if loop in _LOOPS else f"The loop {loop!r}"
    option = _step_option(algorithm, loop)
    advice = f", loosen the tolerance, or adjust {option}" if option else ""
    return f"{title} reached its cap before its tolerance was met. Raise max_steps{advice}."


def blown_up_message(algorithm: Algorithm) -> str:
    options = [option for loop in ("inner", "pass") if (option := _step_option(algorithm, loop))]
    return (
        "The lower loss has blown up and stays up: y is now far worse than where it started, or "
        f"than zero. Lower {' or '.join(options)}, and check the scale of the data."
    )


def unreached_message(labels: Iterable[str]) -> str:
    return (
        f"No loss used {', '.join(labels)} in the first round. A tensor that no loss uses has no "
        "hypergradient. Take it from the loss's argument, without detach(), or leave it out of x."
    )


def inaccurate_message(loop: str) -> str:
    """As `missed_message`, in terms of the options of ``hypergradient``."""
    search, option = ("v", "linear_steps or damping") if loop == "linear" else ("y*", "max_steps")
    return f"The search for {search} reached its cap before its tolerance was met. Raise {option}."


def of_the_losses(driver: Driver, played: Played, batches: Batches) -> Iterator[str]:
    """What is wrong with the losses themselves, by the evidence of a first round."""
    if driver.unreached:
        yield unreached_message(driver.unreached)
    if driver.has_kink:
        yield KINK
    elif "hvps" in played.outcome.ledger.counts and not second_derivatives_agree(driver, batches):
        yield WRONG_DERIVATIVES


def warn_once(messages: Iterable[str], given: set[str]) -> None:
    """Warn the caller of the public function about whatever it has not been told yet."""
    for message in messages:
        if message not in given:
            given.add(message)
            warnings.warn(message, SolverWarning, stacklevel=3)
