"""What can go wrong in a round without an error."""

import enum


class Status(enum.StrEnum):
    """A flag in `Report.status`. No flags means success."""

    #: An adaptive loop reached ``max_steps`` before its stopping rule held.
    MISSED_TOLERANCE = "missed_tolerance"
    #: A linear solver met a direction of zero or negative curvature.
    BAD_CURVATURE = "bad_curvature"
    #: A residual keeps growing: a step size is too large.
    DIVERGING = "diverging"
    #: The lower loss has risen far above its value at the start, and stays there.
    BLOWN_UP = "blown_up"
    #: The lower loss is too flat to give x a gradient.
    FLAT = "flat"
    #: Newton's method could not move, though y is not stationary. The lower loss has a kink.
    STALLED = "stalled"
    #: A learned step size has become negative.
    NEGATIVE_STEP = "negative_step"
    #: The round met a NaN or an infinity and was skipped.
    NONFINITE = "nonfinite"
    #: An earlier round's batch had become non-finite and left the window early.
    DROPPED_BATCH = "dropped_batch"
