"""Fit a ``SparseMetric`` to what the transport has left, from differences of the true gradient.

Lanczos's directions undo the trade between the means of crossed factors, and the responses undo
their trade with the intercept.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import LinearOperator, cg

from pymc_tall.fit.probing import ROUNDING, TINY
from pymc_tall.kernels.propose.sparse_metric import SparseMetric

Gradient = Callable[[np.ndarray], np.ndarray]
Product = Callable[..., np.ndarray]  # (metric, x) → the effects' whitened precision times x

_BAND = (0.6, 1.6)  # eigenvalues in it cost the integrator less than a direction would
_STEPS_A_DIRECTION = 3  # of Lanczos's. Beyond that, most steps only find the bulk
_LANCZOS_LOOK = 12  # steps, which resolve a spectrum that is mostly in that band; so too for CG
_LANCZOS_ENTRIES = 2**25  # of its vectors, or 270 MB
_STEP = 0.05  # of a difference, in sds
_FAR, _BENT = 0.02, 0.3  # a step of this many sds in all effects changes a smooth curvature less
_FEW_EFFECTS = 200  # in a direction; the skews of more would cancel
_FOLLOWED = 0.03  # of a shared direction's precision: effects that take less away need not follow
_CG_TOLERANCE = 2e-3  # its square is small beside what an intercept keeps
_MOST_GROWTH = 1000  # of a shared direction's sd in one fit: one point's curvature can be wild


def differences(gradient: Gradient, theta: np.ndarray) -> Product:
    """Return products by differences of gradients near θ, at a pass each."""
    at_theta = gradient(theta)

    def product(metric: SparseMetric, x: np.ndarray, size: float = _STEP) -> np.ndarray:
        step = size / max(float(np.linalg.norm(x)), TINY)
        change = metric.whiten_gradient(at_theta - gradient(theta + metric.colour(step * x)))
        return np.nan_to_num(change / step * (metric.scale > 0), posinf=0, neginf=0)

    return product


def products_at(
    metric: SparseMetric,
    gradient: Gradient,
    noise: np.ndarray,
    precision: Gradient,
    rng: np.random.Generator,
) -> tuple[Product, Product]:
    """Return products at two mirrored draws. They see what the quadratic model has missed.

    Across kinks, differences are noise, and products with its ``precision`` must do.
    """
    spread, probe = rng.uniform(-1, 1, (2, len(noise)))
    product = differences(gradient, metric.centre + spread * noise)
    near = product(metric, probe * metric.scale)
    far = product(metric, probe * metric.scale, _FAR * len(probe) ** 0.5)
    if np.linalg.norm(near - far) > _BENT * np.linalg.norm(near):

        def by_matrix(metric: SparseMetric, x: np.ndarray) -> np.ndarray:
            return metric.whiten_gradient(precision(metric.colour(x))) * (metric.scale > 0)

        return by_matrix, by_matrix
    up, down = metric.centre + noise, metric.centre - noise
    return differences(gradient, up), differences(gradient, down)


def with_directions(
    metric: SparseMetric, product: Product, mirrored: Product, most: int, rng: np.random.Generator
) -> SparseMetric:
    """Add up to ``most`` eigenvectors of the effects' precision that are far from 1, by Lanczos."""
    d = len(metric.centre)
    wanted = max(min(_STEPS_A_DIRECTION * most, _LANCZOS_ENTRIES // d), _LANCZOS_LOOK)
    steps = min(wanted, d - len(metric.shared))
    if not steps:
        return metric
    vectors, projected, new = np.empty((steps, d)), np.zeros((steps, steps)), np.zeros(d)
    for k in range(steps):
        new += ROUNDING * (rng.random(d) - 0.5) * metric.scale  # a start, if a subspace closes
        for _ in range(2):  # once is not enough in floating point
            new -= vectors[:k] @ new @ vectors[:k]
        vectors[k] = new / np.linalg.norm(new)
        new = product(metric, vectors[k])
        projected[k, : k + 1] = vectors[: k + 1] @ new
        if (k + 1) % _LANCZOS_LOOK == 0 or k + 1 == steps:
            values, mixes = np.linalg.eigh(projected[: k + 1, : k + 1])
            outside = np.flatnonzero((values < _BAND[0]) | (values > _BAND[1]))
            if _STEPS_A_DIRECTION * len(outside) <= k + 1:
                break
    values = np.abs(values[outside]).clip(ROUNDING)
    best = np.argsort(-np.abs(np.log(values)))[:most]
    directions, values = mixes[:, outside[best]].T @ vectors[: k + 1], values[best]
    # A skewed effect's own curvature is high on one side of its centre, and low on the other.
    for j in np.flatnonzero(np.linalg.norm(directions**2, axis=1) ** -2 < _FEW_EFFECTS):
        values[j] = np.sqrt(values[j] * abs(directions[j] @ mirrored(metric, directions[j])))
    kept = (values < _BAND[0]) | (values > _BAND[1])
    stretches = values[kept].clip(ROUNDING) ** -0.5
    return metric._replace(directions=directions[kept], stretches=stretches)


def with_shared(
    metric: SparseMetric, pair: tuple[Product, Product], averaged: Gradient
) -> SparseMetric:
    """Fit the dense matrix, and the effects' responses to it, starting from the matrix in ``metric``.

    ``averaged`` is the gradient near the centre, averaged over the effects' noise, and ``pair`` has
    the products at both ends of that noise. With one alone, an intercept would keep their difference.
    """
    g, d = len(metric.shared), len(metric.centre)
    if not g:
        return metric

    def products(metric: SparseMetric, step: float) -> np.ndarray:
        """Return the whitened precision's rows for the shared parameters."""
        rows = np.zeros((g, d))
        for row, place in zip(rows, metric.shared):
            row[place] = step
            move = metric.colour(row)
            change = averaged(metric.centre - move) - averaged(metric.centre + move)
            row[:] = metric.whiten_gradient(change) / (2 * step)
        return np.nan_to_num(rows, posinf=0, neginf=0)

    rows = products(metric, _STEP)
    whitening = _inverse_root(rows[:, metric.shared])
    rows[:, metric.shared] = 0
    taken, mixes = np.linalg.eigh(whitening.T @ (rows @ rows.T) @ whitening)
    mixes = mixes[:, taken > _FOLLOWED]
    operator = LinearOperator(
        (d, d), lambda x: sum(product(metric, x) for product in pair) / 2, dtype=float
    )
    responses = (whitening @ mixes).T @ rows
    for row in responses:
        solved = cg(operator, row, rtol=_CG_TOLERANCE, maxiter=_LANCZOS_LOOK)[0]
        # Where the precision is not positive, conjugate gradients can end anywhere.
        row[:] = -metric.colour(solved if 0 < solved @ row < 2 else 0 * row)
    dense = metric.dense @ whitening
    leads = np.ascontiguousarray(linalg.solve(dense.T, mixes).T)
    metric = metric._replace(dense=dense, leads=leads, responses=responses)
    # Differences over a whole sd give a kinked or skewed density its average curvature.
    return metric._replace(dense=dense @ _inverse_root(products(metric, 1.0)[:, metric.shared]))


def _inverse_root(precision: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(precision + precision.T)
    values = np.abs(values / 2)
    return vectors * np.where(values > 0, values**-0.5, 1).clip(1 / _MOST_GROWTH, _MOST_GROWTH)
