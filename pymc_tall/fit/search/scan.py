"""Look where modes can be: along each parameter, over the range of its prior."""

from typing import NamedTuple

import numpy as np

from pymc_tall.fit.pilot import KEPT
from pymc_tall.fit.probing import FEW_PROBES, FEW_ROWS, ROUNDING, bends, with_entry
from pymc_tall.fit.search.mode import Climber
from pymc_tall.formula.program import run
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.predictors import Batch, predictors
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.model.terms.term import Term

_VALLEY = 3  # in the log-density; HMC crosses a shallower one
_REACH = 3.5  # sds of the prior, on each side: it has under a thousandth of its mass beyond
_COARSEST, _FINEST = 8, 8192  # intervals of a grid
_VALLEY_POINTS = 37  # a fifth of an sd apart
_NARROWEST = 1e-9  # feature that is looked for, as a share of the prior's range
_DEPTH = 20  # so far below the top, a feature of height 1 may be missed: it could not rival the top
_FEWEST_BIMODAL = 8  # entries of a variable. The modes of fewer can be served one by one
_MANY = 0.1  # of a variable's entries have two modes, if its prior gives them those
_MOSTLY_FLAT = 0.75  # of a grid: then what the rows do see may lie between its points


def is_concave(climber: Climber, points: list[np.ndarray]) -> bool:
    """Say whether the posterior has one mode for sure, but for its group scales.

    It has if φ is linear in θ, and the prior and every row are concave: here, at a few points.
    """
    for a, b in zip(points, points[1:]):
        three = a, (a + b) / 2, b
        slopes = [State.at(climber.prior, x).gradient * climber.is_free for x in three]
        falls = all((change * (b - a) <= 0).all() for change in np.diff(slopes, axis=0))
        if bends(*map(climber.phi, three)) or (not falls and bends(*slopes)):
            return False
    # Rows that are concave on both sides of a pole, as log b² is, show only from far apart.
    middle, likelihood = points[0], climber.job.likelihood
    fars = 1, -1, _REACH, -_REACH
    phis = [climber.phi(middle + far * (x - middle)) for far in fars for x in points[1:]]
    return all(
        _has_concave_rows(
            term, batch.select(np.arange(min(batch.columns.shape[1], FEW_ROWS))), phis
        )
        for term, batch in zip(likelihood.terms, likelihood.batches)
    )


def _has_concave_rows(term: Term, rows: Batch, phis: list[np.ndarray]) -> bool:
    """Say whether each row curves down at every φ, and lies below its tangents at the others."""
    if any(np.ptp(term.comparisons(rows, phi), axis=1).any() for phi in phis[: FEW_PROBES - 1]):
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
        (values - values[:, None] - rises > ROUNDING * sizes).any()
        or (curvatures[..., -1] > ROUNDING * (abs(curvatures[..., 0]) + ROUNDING)).any()
    )


class Scan(NamedTuple):
    """What the density does along one parameter."""

    peaks: list[np.ndarray]  # points to climb from
    is_plain: bool  # it is smooth, with one peak, and the rows see the parameter
    prominence: float  # of its highest point over the median


def scan(
    climber: Climber, density: Density, theta: np.ndarray, j: int, draws: np.ndarray, most: float
) -> Scan:
    """Scan θ[j] over its prior ``draws``, on a grid that doubles until it shows every feature."""
    low, high = draws.mean() + np.array([-_REACH, _REACH]) * draws.std()
    scale = climber.scales(density, theta)
    unit = max(scale[j], _NARROWEST * (high - low))
    reach = np.arcsinh((np.array([low, high]) - theta[j]) / unit)
    others = scale * (np.arange(len(theta)) != j)
    known: dict[float, tuple[float, float, float]] = {}

    def at(x: float) -> tuple[float, float, float]:
        """Return the density, its slope, and what a Newton step in each other parameter would add."""
        if x not in known:
            value, gradient = State.at(density, with_entry(theta, j, x))[1:]
            known[x] = value, gradient[j], np.nan_to_num((gradient * others) ** 2).sum() / 2
        return known[x]

    for size in _COARSEST << np.arange((_FINEST // _COARSEST).bit_length()):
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
        is_smooth = not (odd[np.isfinite(rises)] > 0.5 + depths[np.isfinite(rises)] / _DEPTH).any()
        is_seen = size > _COARSEST or _rows_see(climber, theta, j, even, known)
        # One doubling is too little to show what the first grid has missed.
        if (is_smooth and is_seen and size != 2 * _COARSEST) or 2 * len(known) > most:
            break
    tops = [_tops(values), _tops(values + gains)]
    is_plain = is_smooth and is_seen and len(tops[0]) == 1
    best = np.unique(np.concatenate([top[:FEW_PROBES] for top in tops]))
    peaks = [] if is_plain else [with_entry(theta, j, grid[k]) for k in best]
    prominence = values.max() - np.median([known[x][0] for x in even])
    return Scan(peaks, is_plain, float(np.nan_to_num(prominence)))


def _rows_see(climber: Climber, theta: np.ndarray, j: int, grid: np.ndarray, known: dict) -> bool:
    """Say whether the rows' part changes over most of a grid. A narrow feature may lie between."""
    points = [with_entry(theta, j, x) for x in grid]
    if np.array_equal(
        *(climber.phi(x)[climber.job.is_dense] for x in (points[0], points[len(points) // 2]))
    ):
        return True  # there is nothing that they could see
    rows = [known[x][0] - State.at(climber.prior, point).logp for x, point in zip(grid, points)]
    return bool(np.mean(abs(np.diff(rows)) < ROUNDING) < _MOSTLY_FLAT)


def _tops(values: np.ndarray) -> np.ndarray:
    """Return the places of the local maxima, the highest first."""
    padded = np.pad(values, 1, constant_values=-np.inf)
    places = np.flatnonzero((values > padded[:-2]) & (values >= padded[2:]))
    return places[np.argsort(-values[places])]


def bimodal_effects(climber: Climber, theta: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return the entries of each variable in which many have two modes of their own."""
    found = [np.empty(0, int)]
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
            is_parted = _valleys(density, point, block, grid) > _VALLEY
            # Moved together, the weights of a basis can seem to have valleys that none has alone.
            some = block.start + np.flatnonzero(is_parted)[:_FEWEST_BIMODAL]
            if is_parted.mean() > _MANY and any(
                _valleys(density, point, slice(j, j + 1), grid)[0] > _VALLEY for j in some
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
