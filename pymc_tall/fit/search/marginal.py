"""Follow the marginal density along a group scale, with all else climbing at each value."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_tall.fit import cost
from pymc_tall.fit.probing import NUDGE, with_entry
from pymc_tall.fit.search.landscape import NO_GAIN, End, Landscape
from pymc_tall.fit.search.nominate import LOST
from pymc_tall.fit.search.scan import VALLEY, maxima

_MOST_STEPS = 10  # of 1 in the logarithm of a scale, each way: a factor of 20,000
_HALVINGS = 5  # of that step, which place a peak to 3%


class _Point(NamedTuple):
    """Of the marginal density."""

    end: End
    height: float
    slope: float


def _climbed(landscape: Landscape, start: End, j: int, step: float) -> End:
    moved = with_entry(start.x, j, start.x[j] + step)
    return landscape.climb(moved, NO_GAIN / 4, cost.MOMENT / 100)


def peaks_along(
    landscape: Landscape, start: End, j: int, tension: Callable[[np.ndarray], float]
) -> list[End]:
    """Return a point near each peak along θ[j], the highest first.

    The ``tension`` is what the priors of all but the effects cost at a point. Without them the
    marginal has one peak, so where even that is lost and falling, nothing lies further out.
    """
    first = _Point(start, start.value, landscape.at(start.x)[1][j])
    points = [first]
    for sign in (-1, 1):
        last, bound = first, start.value + tension(start.x)
        for _ in range(_MOST_STEPS):
            if not (end := _climbed(landscape, last.end, j, sign)).value > -np.inf:
                break
            rise, slope = end.value - last.end.value, landscape.at(end.x)[1][j]
            if not last.end.converged:  # what the slopes cannot explain is the rest of that climb
                rise = min(rise, max(sign * slope, sign * last.slope))
            points.append(last := _Point(end, last.height + rise, slope))
            before, bound = bound, last.height + tension(end.x)
            if bound < min(before, max(x.height for x in points) - LOST / 2):
                break
    ends, heights, slopes = zip(*sorted(points, key=lambda point: point.end.x[j]))
    # A narrow peak may lie between two points, and show only in their slopes.
    trusted = [slope * end.converged for end, slope in zip(ends, slopes)]
    values = (np.outer(trusted, [-NUDGE, NUDGE]) + np.c_[heights, heights]).ravel()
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
