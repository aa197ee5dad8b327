"""The metric: a linear map A such that the posterior of θ is roughly A × a standard normal."""

from typing import NamedTuple

import numpy as np

from pymc_tall.kernels.jit import add_scaled, dot, jit

_MOST_ENTRIES = 100_000  # of the directions; each is read four times in a leapfrog step
_RIDGE = 1e-8


class Metric(NamedTuple):
    """A = diag(scale) (I + Σ_f stretch_f v_f v_fᵀ), for orthonormal directions v_f.

    With few parameters this is any dense matrix. With thousands it is nearly diagonal.
    """

    scale: np.ndarray
    directions: np.ndarray
    stretch: np.ndarray

    @classmethod
    def diagonal(cls, scale: np.ndarray) -> "Metric":
        """Return diag(scale)."""
        return cls(scale, np.empty((0, len(scale))), np.empty(0))


@jit
def colour(metric: Metric, white: np.ndarray, out: np.ndarray) -> None:
    """Write A·white: from a whitened step to a step in θ."""
    for k in range(len(out)):
        out[k] = white[k]
    for f in range(len(metric.stretch)):
        direction = metric.directions[f]
        add_scaled(out, metric.stretch[f] * dot(direction, white), direction)
    for k in range(len(out)):
        out[k] *= metric.scale[k]


@jit
def whiten_gradient(metric: Metric, gradient: np.ndarray, out: np.ndarray) -> None:
    """Write Aᵀ·gradient: from a gradient in θ to one in whitened coordinates."""
    for k in range(len(out)):
        out[k] = gradient[k] * metric.scale[k]
    for f in range(len(metric.stretch)):  # in place, since the directions are orthogonal
        direction = metric.directions[f]
        add_scaled(out, metric.stretch[f] * dot(direction, out), direction)


def fit_metric(draws: np.ndarray, gradients: np.ndarray, previous: Metric) -> Metric:
    """Fit a metric to draws and the log density's gradients at them.

    The covariance is the geometric mean of cov(draws) and cov(gradients)⁻¹, as in nutpie. For a
    Gaussian, that is exact after d + 1 draws, however slowly they mix.
    """
    x, g = draws - draws.mean(axis=0), gradients - gradients.mean(axis=0)
    n, d = x.shape
    with np.errstate(all="ignore"):
        scale = np.sqrt(x.std(axis=0) / g.std(axis=0))
    if not np.all(np.isfinite(scale) & (scale > 0)):  # stuck, or flat in some parameter
        return Metric.diagonal(np.where(np.isfinite(scale) & (scale > 0), scale, previous.scale))
    every = -(-n // 100) if d > 500 else 1  # the algebra is cubic in the number of draws
    x, g = x[::every] / scale, g[::every] * scale
    basis = np.linalg.qr(np.vstack([x, g]).T)[0] if 2 * len(x) < d else np.eye(d)
    cov_x, cov_g = (_covariance(a @ basis) for a in (x, g))
    root, inverse_root = _power(cov_g, 0.5), _power(cov_g, -0.5)
    variances, vectors = np.linalg.eigh(
        inverse_root @ _power(root @ cov_x @ root, 0.5) @ inverse_root
    )
    variances = variances.clip(1e-12)
    # Keep the directions that matter most. With few draws, mild ones are noise.
    size = np.abs(np.log(variances))
    kept = np.argsort(-size)[: _MOST_ENTRIES // d]
    kept = kept[size[kept] > np.log(1.2 if len(x) > 2 * d else 2.0)]
    directions = np.ascontiguousarray((basis @ vectors[:, kept]).T)
    return Metric(scale, directions, np.sqrt(variances[kept]) - 1)


def _covariance(centred: np.ndarray) -> np.ndarray:
    covariance = centred.T @ centred / len(centred)
    ridge = _RIDGE if len(centred) > 2 * len(covariance) else 1e-3 * np.median(covariance.diagonal())
    return covariance + max(ridge, _RIDGE) * np.eye(len(covariance))


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * values.clip(1e-16 * values[-1]) ** exponent) @ vectors.T
