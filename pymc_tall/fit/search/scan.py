"""Look where modes can be: along each parameter, over the range of its prior."""

from typing import NamedTuple

import numpy as np

from pymc_tall.fit.cost import MOMENT
from pymc_tall.fit.pilot import KEPT
from pymc_tall.fit.probing import FEW_PROBES, NOWHERE, ROUNDING, with_entry
from pymc_tall.fit.search.landscape import NO_GAIN, End, Landscape
from pymc_tall.fit.search.mode import Climber
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.optimise import step_cost
from pymc_tall.kernels.propose.proposal import State

VALLEY = 3  # in the log-density; HMC crosses a shallower one
_REACH = 3.5  # sds of the prior, on each side: it has under a thousandth of its mass beyond
_COARSEST, _FINEST = 8, 8192  # intervals of a grid
_UNNOTICED = MOMENT / 200  # a grid doubles anyway for so little: a peak can hide in a steep wall
_VALLEY_POINTS = 37  # a fifth of an sd apart
_NARROWEST = 1e-9  # feature that is looked for, as a share of the prior's range
_DEPTH = 20  # so far below the top, a feature of height 1 may be missed: it could not rival the top
_MOST_PEAKS = 12  # of one scan: a few more than chains can jump between
_WIDER = 4  # times, from each distance at which a tail or a shoulder is tried to the next
_FEWEST_BIMODAL = 8  # entries of a variable. The modes of fewer can be served one by one
_MANY = 0.1  # of a variable's entries have two modes, if its prior gives them those
_MOSTLY_FLAT = 0.75  # of a grid: then what the rows do see may lie between its points


class Scan(NamedTuple):
    """What the density does along one parameter."""

    peaks: list[np.ndarray]  # points to climb from. None, if it is smooth and has one peak
    prominence: float  # of its highest point over the median. Infinite, if no row reads it


def scan(climber: Climber, rows: Landscape, theta: np.ndarray, j: int, budget: float) -> Scan:
    """Scan θ[j] over its prior's range, on a grid that doubles until it shows every feature."""
    draws, density, scale = climber.draws[:, j], rows.density, rows.sds(theta)
    low, high = draws.mean() + np.array([-_REACH, _REACH]) * draws.std()
    least, most = np.array([_UNNOTICED, budget]) / (step_cost(0) + density.cost)
    is_read = np.ptp([climber.phi(with_entry(theta, j, x)) for x in draws[:2]], axis=0).any()
    unit = max(scale[j], _NARROWEST * (high - low))
    tails = _with_tails(climber, theta, j, low, high)
    reach = np.arcsinh((tails - theta[j]) / unit)
    others = scale * (np.arange(len(theta)) != j)
    known: dict[float, tuple[float, float, float]] = {}

    def at(x: float) -> tuple[float, float, float]:
        """Return the density, its slope, and what a Newton step in each other parameter would add."""
        if x not in known:
            value, gradient = State.at(density, with_entry(theta, j, x))[1:]
            known[x] = value, gradient[j], np.nan_to_num((gradient * others) ** 2).sum() / 2
        return known[x]

    for size in _COARSEST << np.arange((_FINEST // _COARSEST).bit_length()):
        # Even grids span the prior and its tails. One more is fine near θ, for a far too wide prior.
        share = np.arange(size + 1) / size
        even, wide = (a + (b - a) * share for a, b in ((low, high), tails))
        fine = theta[j] + unit * np.sinh(reach[0] + np.ptp(reach) * share)
        grid = np.unique([*even, *wide, *fine])
        values, slopes, gains = np.array([at(x) for x in grid]).T
        # On a smooth stretch, the slopes at its ends bracket its rise. Far below the top, less will do.
        rises, steps = np.diff(values), np.diff(grid) * np.array([slopes[:-1], slopes[1:]])
        odd = np.maximum(rises - steps.max(axis=0), steps.min(axis=0) - rises)
        depths = values.max() - np.maximum(values[:-1], values[1:])
        # An overflow is no feature, and no finer grid would resolve it.
        is_smooth = not (np.isfinite(odd + rises) & (odd > 0.5 + depths / _DEPTH)).any()
        is_seen = size > _COARSEST or not is_read or _rows_see(climber, theta, j, even, known)
        # One doubling is too little to show what the first grid has missed.
        is_enough = is_smooth and is_seen and size != 2 * _COARSEST and len(known) > least
        if is_enough or 2 * len(known) > most:
            break
    tops = [maxima(values), maxima(values + gains)]
    is_plain = is_smooth and is_seen and len(tops[0]) == 1
    best = np.unique(np.concatenate([top[:_MOST_PEAKS] for top in tops]))
    peaks = [] if is_plain else [with_entry(theta, j, grid[k]) for k in best]
    prominence = values.max() - np.median([known[x][0] for x in even]) if is_read else np.inf
    return Scan(peaks, float(np.nan_to_num(prominence)))


def _with_tails(climber: Climber, theta: np.ndarray, j: int, low: float, high: float) -> np.ndarray:
    """Widen the prior's range by what it hardly resists. Rows pull far out along a heavy tail."""
    middle, ends = (low + high) / 2, []
    for end in low, high:
        points = end + (end - middle) * (_WIDER ** np.arange(FEW_PROBES + 1) - 1)
        at_end, *far = (State.at(climber.prior, with_entry(theta, j, x)).logp for x in points)
        ends.append(points[sum(x > at_end - _DEPTH for x in far)])
    return np.array(ends)


def _rows_see(climber: Climber, theta: np.ndarray, j: int, grid: np.ndarray, known: dict) -> bool:
    """Say whether the rows' part changes over most of a grid. A narrow feature may lie between."""
    points = [with_entry(theta, j, x) for x in grid]
    rows = [known[x][0] - State.at(climber.prior, point).logp for x, point in zip(grid, points)]
    return bool(np.mean(abs(np.diff(rows)) < ROUNDING) < _MOSTLY_FLAT)


def maxima(values: np.ndarray) -> np.ndarray:
    """Return the places of the local maxima, the highest first."""
    padded = np.pad(values, 1, constant_values=-np.inf)
    places = np.flatnonzero((values > padded[:-2]) & (values >= padded[2:]))
    return places[np.argsort(-values[places])]


def shoulders(landscape: Landscape, peak: End, places: list[int]) -> list[End]:
    """Return the hills on which a peak stands as a spike. They need have no top of their own.

    Such a hill is a second maximum in the mass for each factor of distance from the peak.
    """
    found, sds = [], landscape.sds(peak.x)
    for j in places:
        ends, masses = [], []
        for distance in _WIDER ** np.arange(1.0, _MOST_PEAKS):
            points = (with_entry(peak.x, j, peak.x[j] + y * sds[j]) for y in (distance, -distance))
            sides = (End(x, landscape.at(x)[0], hits=2) for x in points)
            ends.append(max(sides, key=lambda end: end.value))
            masses.append(ends[-1].value - peak.value + np.log(distance))
            if not masses[-1] > -_DEPTH:
                break
        if (k := np.argmax(masses)) and masses[k] > max(min(masses[:k]) + 1, -VALLEY):
            found.append(ends[k])
    return found


def bimodal_effects(climber: Climber) -> np.ndarray:
    """Return the entries of each variable in which many have two modes of their own."""
    found, draws = [NOWHERE], climber.draws
    theta = climber.climb(climber.subsample, climber.nearby(), NO_GAIN).x
    for block in (parameters := climber.job.model.parameters).slices:
        if (
            block.stop - block.start < _FEWEST_BIMODAL
            or (climber.is_scale | parameters.is_discrete)[block].any()
        ):
            continue
        # Look over the prior's range, and more finely near θ, since that range may be far too wide.
        # Try the prior at a few values of its own parameters too: a climb may have collapsed them.
        near = theta[block].mean(), max(theta[block].std(), 1.0)
        for density, point, (middle, sd) in [
            (climber.subsample, theta, (draws[:, block].mean(), draws[:, block].std())),
            *[(climber.subsample, theta, near)] * bool(draws[:, block].std() > 2 * near[1]),
            *((climber.prior, x, (x[block].mean(), x[block].std())) for x in draws[:2]),
        ]:
            grid = middle + sd * np.linspace(-_REACH, _REACH, _VALLEY_POINTS)
            is_parted = _valleys(density, point, block, grid) > VALLEY
            # Moved together, the weights of a basis can seem to have valleys that none has alone.
            some = block.start + np.flatnonzero(is_parted)[:_FEWEST_BIMODAL]
            if is_parted.mean() > _MANY and any(
                _valleys(density, point, slice(j, j + 1), grid)[0] > VALLEY for j in some
            ):
                found.append(np.arange(block.start, block.stop))
                break
    return np.concatenate(found)


def _valleys(density: Density, theta: np.ndarray, block: slice, grid: np.ndarray) -> np.ndarray:
    """Move a block's entries over a grid together, and return the deepest valley that each meets."""
    moved, slopes = theta.copy(), []
    for moved[block] in grid:
        slopes.append(State.at(density, moved).gradient[block][: KEPT // len(grid)])
    heights = np.cumsum(np.nan_to_num(slopes), axis=0) * (grid[1] - grid[0])
    rims = np.minimum(np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1])
    return (rims - heights).max(axis=0)
