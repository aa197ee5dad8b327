"""Bound event rates along a straight stretch of path, θ + t × velocity for t up to a horizon.

Each clock has a direction, and rings at the rate max(0, −direction·ĝ). With J = ∂φ/∂θ,

    ĝ = ∇base + Jᵀ (∇direct rows + g + H (φ − anchor) + ∇residual_i / p_i).

Interval arithmetic bounds ∇base, J and the direct rows on the stretch. The proxy's part then grows
at most linearly in t, and the residual's part follows from the rows' weights.

An interval matrix is an array of two matrices: its centres and its half-widths.
"""

from typing import NamedTuple

import numpy as np

from pymc_tall._jit import add_scaled, assign, inner_jit, jit
from pymc_tall.formula.program import Program, run_intervals
from pymc_tall.kernels.density import Density, DirectRows, coefficients_at, direct_rows, proxy
from pymc_tall.kernels.predictors import Batch, add_gradient, predictors


class Envelope(NamedTuple):
    """What the bounds need to know of a model and its trust region."""

    slopes: Program  # θ → the entries of ``places``
    places: np.ndarray  # (entries, 2): where in J, or in ∇base, which stands below it
    hessian: np.ndarray  # H, as an interval matrix
    # As an interval matrix: h → the factors u, then what is left of each group.
    to_region: np.ndarray
    n_factors: int
    limits: np.ndarray  # of the region's radii
    weight: float  # Σ_i c_i, where row i is drawn with a chance p_i in proportion to c_i
    expands: bool  # whether there is a proxy


@inner_jit
def _times(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the interval matrix a bᵀ."""
    out = np.empty((2, a.shape[1], b.shape[1]))
    for i in range(a.shape[1]):
        for j in range(b.shape[1]):
            centre = width = 0.0
            for k in range(a.shape[2]):
                x, y = a[0, i, k], b[0, j, k]
                centre += x * y
                width += (abs(x) + a[1, i, k]) * b[1, j, k] + a[1, i, k] * abs(y)
            out[0, i, j], out[1, i, j] = centre, width
    return out


@inner_jit
def _row(centres: np.ndarray) -> np.ndarray:
    """Return a vector as an interval matrix of one row."""
    row = np.zeros((2, 1, len(centres)))
    assign(row[0, 0], centres)
    return row


@inner_jit
def _slopes(e: Envelope, theta: np.ndarray, move: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return J and ∇base, on the box between θ and θ + move."""
    d, size = len(theta), e.hessian.shape[1]
    starts, ends = np.empty((d, 1)), np.empty((d, 1))
    for j in range(d):
        starts[j, 0], ends[j, 0] = theta[j], theta[j] + move[j]
    low, high = run_intervals(e.slopes, np.empty((0, 1)), starts, ends)
    jacobian, base = np.zeros((2, size, d)), np.zeros((2, 1, d))
    for entry in range(len(e.places)):
        k, j = e.places[entry, 0], e.places[entry, 1]
        out, k = (jacobian, k) if k < size else (base, 0)
        out[0, k, j] = (high[entry, 0] + low[entry, 0]) / 2
        out[1, k, j] = (high[entry, 0] - low[entry, 0]) / 2
    return jacobian, base


@inner_jit
def _add_direct_rows(
    rows: DirectRows, phi: np.ndarray, drift: np.ndarray, horizon: float, gradient: np.ndarray
) -> None:
    """Add the rows' gradient in φ, on the stretch, to the interval ``gradient``."""
    design, batch = rows.design, rows.batch
    sizes = Batch(np.abs(batch.columns), batch.indices)
    low = predictors(design, batch, phi)
    high, speed = low.copy(), predictors(design, batch, drift[0, 0])
    leeway = predictors(design, sizes, drift[1, 0])
    for j in range(len(low)):
        for i in range(low.shape[1]):
            low[j, i] += horizon * min(speed[j, i] - leeway[j, i], 0.0)
            high[j, i] += horizon * max(speed[j, i] + leeway[j, i], 0.0)
    low, high = run_intervals(rows.gradient, batch.columns, low, high)
    for j in range(len(speed)):
        for i in range(low.shape[1]):
            speed[j, i] = rows.counts[i] * (high[1 + j, i] + low[1 + j, i]) / 2
            leeway[j, i] = rows.counts[i] * (high[1 + j, i] - low[1 + j, i]) / 2
    add_gradient(design, batch, speed, gradient[0, 0])
    add_gradient(design, sizes, leeway, gradient[1, 0])


@inner_jit
def _radius(e: Envelope, x: np.ndarray, row: int) -> tuple[float, bool]:
    """Return the largest radius of a row of ``x``, and whether all its radii are in the region."""
    squares, largest, inside = 0.0, 0.0, True
    for k in range(x.shape[2]):
        size = abs(x[0, row, k]) + x[1, row, k]
        if k < e.n_factors:
            squares += size * size
        else:
            largest, inside = max(largest, size), inside and size <= e.limits[1 + k - e.n_factors]
    return max(largest, np.sqrt(squares)), inside and np.sqrt(squares) <= e.limits[0]


@jit
def rate_bounds(
    density: Density, e: Envelope, theta: np.ndarray, directions: np.ndarray, horizon: float
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return a and b such that clock j's rate is at most a_j + b_j t, whichever row is drawn.

    The velocity is the sum of the ``directions``. The last result says whether the stretch stays
    in the trust region; if not, the bounds are void.
    """
    n_clocks, move = len(directions), np.zeros(len(theta))
    clocks = np.zeros((2, n_clocks, len(theta)))
    for j in range(n_clocks):
        assign(clocks[0, j], directions[j])
        add_scaled(move, horizon, directions[j])
    jacobian, base = _slopes(e, theta, move)
    moves = _times(clocks, jacobian)  # of φ, along each direction
    drift = _times(_row(move / horizon), jacobian)  # of φ, along the path

    phi = coefficients_at(density, theta)
    gradient = np.zeros((2, 1, len(phi)))
    proxy(density.polynomial, phi, gradient[0, 0])
    for t in range(len(density.direct)):
        _add_direct_rows(direct_rows(density, t), phi, drift, horizon, gradient)
    of_base, of_rows = _times(clocks, base), _times(moves, gradient)
    growth = _times(moves, _times(drift, e.hessian))

    # Radii are convex, so on the stretch they are largest at one of its ends.
    add_scaled(phi, -1.0, density.anchor)
    start, end = _times(_row(phi), e.to_region), _times(drift, e.to_region)
    for side in range(2):
        for k in range(end.shape[2]):
            end[side, 0, k] = start[side, 0, k] + horizon * end[side, 0, k]
    (first, starts_inside), (last, ends_inside) = _radius(e, start, 0), _radius(e, end, 0)
    # A residual is at most c ρ³, and its slope along a direction 3 c ρ² × the direction's radius.
    steepness = e.weight * (3 * max(first, last) ** 2 if e.expands else 1.0)
    in_region = _times(moves, e.to_region)

    a, b = np.empty(n_clocks), np.empty(n_clocks)
    for j in range(n_clocks):
        known = of_base[1, j, 0] - of_base[0, j, 0] + of_rows[1, j, 0] - of_rows[0, j, 0]
        a[j] = np.maximum(known + steepness * _radius(e, in_region, j)[0], 0.0)
        b[j] = np.maximum(growth[1, j, 0] - growth[0, j, 0], 0.0)
    return a, b, starts_inside and ends_inside
