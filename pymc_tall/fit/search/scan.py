"""Look where modes can be: along each parameter, over the range of its prior."""

from typing import NamedTuple

import numpy as np

from pymc_tall.fit.search.mode import Climber
from pymc_tall.formula.program import run
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.predictors import Batch, predictors
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.model.terms.term import Term

_ROUNDING = 1e-4  # relative; models may be in single precision
_VALLEY = 3  # in the log-density; HMC crosses a shallower one


def is_concave(climber: Climber, points: list[np.ndarray]) -> bool:
    """Say whether the posterior has one mode for sure, but for its group scales.

    It has if φ is linear in θ, and the prior and every row are concave: here, at a few points.
    """
    for a, b in zip(points, points[1:]):
        three = a, (a + b) / 2, b
        slopes = [State.at(climber.prior, x).gradient * climber.is_free for x in three]
        falls = all((change * (b - a) <= 0).all() for change in np.diff(slopes, axis=0))
        if not (_is_straight(*map(climber.phi, three)) and (falls or _is_straight(*slopes))):
            return False
    # Rows that are concave on both sides of a pole, as log b² is, show only from far apart.
    middle, likelihood = points[0], climber.job.likelihood
    phis = [climber.phi(middle + far * (x - middle)) for x in points[1:] for far in (1, -1, 4, -4)]
    return all(
        _has_concave_rows(term, batch.select(np.arange(min(batch.columns.shape[1], 200))), phis)
        for term, batch in zip(likelihood.terms, likelihood.batches)
    )


def _has_concave_rows(term: Term, rows: Batch, phis: list[np.ndarray]) -> bool:
    """Say whether each row curves down at every φ, and lies below its tangents at the others."""
    if any(np.ptp(term.comparisons(rows, phi), axis=1).any() for phi in phis[::4]):
        return False  # a jump has no curvature
    k, etas = term.design.n_predictors, np.array([predictors(term.design, rows, x) for x in phis])
    found = np.array([run(term.formula.expansion(), rows.columns, eta) for eta in etas])
    values, slopes, seconds = found[:, 0], found[:, 1 : 1 + k], found[:, 1 + k :]
    rises = np.einsum("akn,abkn->abn", slopes, etas - etas[:, None])
    sizes = 1 + abs(values[:, None]) + abs(rises)
    hessians = np.zeros((*values.shape, k, k))
    hessians[..., *np.transpose(term.formula.pairs)] = np.nan_to_num(
        seconds.swapaxes(1, 2), posinf=0, neginf=0
    )
    moves = np.ptp(etas, axis=0).any(axis=1)  # the others may bend as they like
    curvatures = np.linalg.eigvalsh(hessians * np.outer(moves, moves), "U")
    return not (
        (values - values[:, None] - rises > _ROUNDING * sizes).any()
        or (curvatures[..., -1] > _ROUNDING * (abs(curvatures[..., 0]) + _ROUNDING)).any()
    )


def _is_straight(a: np.ndarray, middle: np.ndarray, b: np.ndarray) -> bool:
    return bool((abs(a + b - 2 * middle) <= _ROUNDING * (abs(a) + abs(b))).all())


class Scan(NamedTuple):
    """What the density does along one parameter."""

    peaks: list[np.ndarray]  # points to climb from
    is_plain: bool  # it is smooth, with one peak, and the rows see the parameter
    prominence: float  # of its highest point over the median


def scan(
    climber: Climber, density: Density, theta: np.ndarray, j: int, draws: np.ndarray, most: float
) -> Scan:
    """Scan θ[j] over its prior ``draws``, on a grid that doubles until it shows every feature."""
    low, high = draws.mean() + np.array([-3.5, 3.5]) * draws.std()
    scale = climber.scales(density, theta)
    unit = max(scale[j], 1e-9 * (high - low))
    reach = np.arcsinh((np.array([low, high]) - theta[j]) / unit)
    others = scale * (np.arange(len(theta)) != j)
    known: dict[float, tuple[float, float, float]] = {}

    def at(x: float) -> tuple[float, float, float]:
        """Return the density, its slope, and what a Newton step in each other parameter would add."""
        if x not in known:
            point = theta.copy()
            point[j] = x
            value, gradient = State.at(density, point)[1:]
            known[x] = value, gradient[j], np.nan_to_num((gradient * others) ** 2).sum() / 2
        return known[x]

    for size in 8 * 2 ** np.arange(11):
        # One grid is even. The other is fine near θ, for a prior that is far too wide.
        share = np.arange(size + 1) / size
        even = low + (high - low) * share
        fine = theta[j] + unit * np.sinh(reach[0] + np.ptp(reach) * share)
        grid = np.unique([*even, *fine])
        values, slopes, gains = np.array([at(x) for x in grid]).T
        # On a smooth stretch, the slopes at its ends bracket its rise. Far below the top, less will do.
        rises, steps = np.diff(values), np.diff(grid) * np.array([slopes[:-1], slopes[1:]])
        odd = np.maximum(rises - steps.max(axis=0), steps.min(axis=0) - rises)
        depths = values.max() - np.maximum(values[:-1], values[1:])
        is_smooth = not (odd[np.isfinite(rises)] > 0.5 + depths[np.isfinite(rises)] / 20).any()
        is_seen = size > 8 or _rows_see(climber, theta, j, even, known)
        if (is_smooth and is_seen and size != 16) or 4 * size > most:
            break
    tops = [_tops(values), _tops(values + gains)]
    is_plain = is_smooth and is_seen and len(tops[0]) == 1
    best = np.unique(np.concatenate([top[:4] for top in tops]))
    peaks = [] if is_plain else [np.where(np.arange(len(theta)) == j, grid[k], theta) for k in best]
    prominence = values.max() - np.median([known[x][0] for x in even])
    return Scan(peaks, is_plain, float(np.nan_to_num(prominence)))


def _rows_see(climber: Climber, theta: np.ndarray, j: int, grid: np.ndarray, known: dict) -> bool:
    """Say whether the rows' part changes over most of a grid. A narrow feature may lie between."""
    points = [np.where(np.arange(len(theta)) == j, x, theta) for x in grid]
    if np.array_equal(*(climber.phi(x)[climber.job.is_dense] for x in points[::4][:2])):
        return True  # there is nothing that they could see
    rows = [known[x][0] - State.at(climber.prior, point).logp for x, point in zip(grid, points)]
    return bool(np.mean(abs(np.diff(rows)) < _ROUNDING) < 0.75)


def _tops(values: np.ndarray) -> np.ndarray:
    """Return the places of the local maxima, the highest first."""
    padded = np.pad(values, 1, constant_values=-np.inf)
    places = np.flatnonzero((values > padded[:-2]) & (values >= padded[2:]))
    return places[np.argsort(-values[places])]


def leaping_effects(climber: Climber, theta: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return the entries of each variable in which many have two modes of their own."""
    found = [np.empty(0, int)]
    for block in (parameters := climber.job.model.parameters).slices:
        if block.stop - block.start < 8 or (climber.is_scale | parameters.is_discrete)[block].any():
            continue
        # Try the prior at a few values of its own parameters too: a climb may have collapsed them.
        for density, point in [
            (climber.subsample, theta),
            *((climber.prior, x) for x in draws[:2]),
        ]:
            values = draws[:, block] if point is theta else point[block]
            grid = values.mean() + values.std() * np.linspace(-3, 3, 33)
            is_parted = _valleys(density, point, block, grid) > _VALLEY
            # Moved together, the weights of a basis can seem to have valleys that none has alone.
            some = block.start + np.flatnonzero(is_parted)[:8]
            if is_parted.mean() > 0.1 and any(
                _valleys(density, point, slice(j, j + 1), grid)[0] > _VALLEY for j in some
            ):
                found.append(np.arange(block.start, block.stop))
                break
    return np.concatenate(found)


def _valleys(density: Density, theta: np.ndarray, block: slice, grid: np.ndarray) -> np.ndarray:
    """Move a block's entries over a grid together, and return the deepest valley that each meets."""
    moved, slopes = theta.copy(), []
    for moved[block] in grid:
        slopes.append(State.at(density, moved).gradient[block][:1000])
    heights = np.cumsum(np.nan_to_num(slopes), axis=0) * (grid[1] - grid[0])
    rims = np.minimum(np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1])
    return (rims - heights).max(axis=0)
