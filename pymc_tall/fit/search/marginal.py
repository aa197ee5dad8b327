"""Follow the marginal density along a group scale, with all else climbing at each value."""

from collections.abc import Callable

import numpy as np

from pymc_tall.fit import cost
from pymc_tall.fit.probing import NUDGE, with_entry
from pymc_tall.fit.search.landscape import NO_GAIN, End, Landscape
from pymc_tall.fit.search.nominate import LOST
from pymc_tall.fit.search.scan import VALLEY, maxima

_MOST_STEPS = 10  # of 1 in the logarithm of a scale, each way: a factor of 20,000
_HALVINGS = 5  # of that step, which place a peak to 3%


def _climbed(landscape: Landscape, start: End, j: int, step: float) -> End:
    return landscape.climb(
        with_entry(start.x, j, start.x[j] + step), NO_GAIN / 4, cost.MOMENT / 100
    )


def peaks_along(
    landscape: Landscape, start: End, j: int, tension: Callable[[np.ndarray], float]
) -> list[End]:
    """Return a point near each peak along θ[j], the highest first.

    The ``tension`` is what the priors of all but the effects cost at a point. Without them the
    marginal has one peak, so where even that is lost and falling, nothing lies further out.
    """
    ends = [start]
    for sign in (-1, 1):
        last, bound = start, start.value + tension(start.x)
        for _ in range(_MOST_STEPS):
            if not (last := _climbed(landscape, last, j, sign)).value > -np.inf:
                break
            ends.append(last)
            before, bound = bound, last.value + tension(last.x)
            if bound < min(before, max(end.value for end in ends) - LOST / 2):
                break
    ends.sort(key=lambda end: end.x[j])
    # A narrow peak may lie between two points, and show only in their slopes.
    slopes = [landscape.at(end.x)[1][j] * end.converged for end in ends]
    values = (np.outer(slopes, [-NUDGE, NUDGE]) + [[end.value] for end in ends]).ravel()
    peaks: list[int] = []
    for k in maxima(values):
        ways = (values[min(k, other) : max(k, other)] for other in peaks)
        if not peaks or (
            ends[k // 2].converged and all(x.min() < values[k] - VALLEY for x in ways)
        ):
            peaks.append(k)
    return [ends[k // 2] for k in peaks]


def refined(landscape: Landscape, end: End, j: int) -> End:
    """Close in on the peak along θ[j] that is within a step of ``end``."""
    best = end
    for step in 0.5 ** np.arange(1, _HALVINGS + 1):
        end = _climbed(landscape, end, j, step * np.sign(landscape.at(end.x)[1][j]))
        best = max(best, end, key=lambda end: end.value)
    return best
