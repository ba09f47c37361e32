"""Tell from the residuals that a step size is too large."""

from collections.abc import Mapping, Sequence

#: For each loop: its latest residual, the recent peak, the peak before the current rise, the
#: length of that rise, and the two latest ratios within it.
type Trends = Mapping[str, tuple[float, float, float, int, float, float]]

_NO_TREND = 0.0, 0.0, 0.0, 0, 1.0, 1.0
_SHORTEST_RISE = 4
_GROWTH = 10.0
_PEAK_DECAY = 0.9
_LOOPS = {"inner_trail": "inner", "linear_trail": "linear", "auxiliary_trail": "auxiliary"}


def check(trends: Trends) -> None:
    """Raise `ValueError` unless these could have come from `follow`."""
    if any(len(trend) != len(_NO_TREND) for trend in trends.values()):
        raise ValueError(f"a trend must have {len(_NO_TREND)} numbers")


def follow(
    names: Sequence[str], readings: Sequence[float], before: Trends
) -> tuple[set[str], Trends]:
    """Return the loops that diverge, and the trends to give to the next call.

    Residuals also rise with noise and with drift. Divergence is told from those by a rise that
    is unbroken, geometric, and far above all that came shortly before it.
    """
    diverging, trends = set(), dict(before)
    rhs, first_of_solve = 0.0, None
    for name, residual in zip(names, readings, strict=True):
        if name == "linear_start":
            rhs, first_of_solve = residual, None
        if (loop := _LOOPS.get(name)) is None:
            continue
        if loop == "linear":
            # Within one solve H and b are fixed, so no stable step makes things worse.
            first_of_solve = residual if first_of_solve is None else first_of_solve
            if residual > 1.01 * max(first_of_solve, rhs) > 0:
                diverging.add(loop)
        latest, peak, base, rise, last_ratio, older_ratio = trends.get(loop, _NO_TREND)
        peak = max(residual, _PEAK_DECAY * peak)
        if residual > latest > 0:
            ratio = residual / latest
            trends[loop] = residual, peak, base, rise + 1, ratio, last_ratio
            slowest = min(ratio, last_ratio, older_ratio)
            sustained = rise + 1 >= _SHORTEST_RISE and slowest >= _GROWTH ** (1 / (rise + 1))
            # A stable linear solver's residual also grows when b does, but no further than b.
            explained = loop == "linear" and residual <= 2 * rhs
            if sustained and residual >= _GROWTH * base and not explained:
                diverging.add(loop)
        elif residual != latest:
            trends[loop] = residual, peak, peak, 0, 1.0, 1.0
    return diverging, trends
