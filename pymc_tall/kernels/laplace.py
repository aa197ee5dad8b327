"""A Gaussian fit to a density near one of its modes, by Newton's method on differenced gradients."""

from typing import NamedTuple

import numpy as np

from pymc_tall.kernels.optimise import Objective, guess_scale, restricted

_MOST_STEPS, _NO_GAIN = 12, 0.01  # in the log-density: a seventh of an sd from the mode
_DIFFERENCE = 0.05  # of an sd: small, yet above the rounding of single precision
_FLATTEST = 1e-10  # of a curvature whose diagonal is 1; below it there is only rounding
_SHORTENINGS = 0.3 ** np.arange(8)


class Gaussian(NamedTuple):
    """θ[places] = mode[places] + diag(scale) × matrix × a standard normal."""

    mode: np.ndarray
    height: float
    scale: np.ndarray
    matrix: np.ndarray  # symmetric
    inverse: np.ndarray  # of diag(scale) × matrix
    log_volume: float  # its log-determinant
    is_peak: bool  # whether the density falls in every direction


def laplace(
    objective: Objective,
    theta: np.ndarray,
    places: np.ndarray,
    is_scale: np.ndarray,
    like: Gaussian | None = None,
    may_climb: bool = True,
) -> Gaussian:
    """Fit θ[places]. Group scales keep their values. ``like`` is a fit to a similar density."""
    part, x, d = restricted(objective, theta, places), theta[places], len(places)
    climbs, (height, gradient) = ~is_scale[places], part(x)
    scale = like.scale if like else guess_scale(part, x, np.random.default_rng(0))
    values, vectors, is_peak = np.ones(d), np.eye(d), False
    for _ in range(_MOST_STEPS if np.isfinite(height) else 0):
        steps = _DIFFERENCE * scale
        curvature = np.array([gradient - part(x + step)[1] for step in np.diag(steps)])
        curvature = curvature / steps[:, None]
        curvature = (curvature + curvature.T) / 2 + np.diag(~climbs)  # a log-scale's sd is below 1
        if not np.isfinite(curvature).all():
            break
        diagonal = np.abs(curvature.diagonal())
        scale = np.where(diagonal > 0, diagonal, scale**-2) ** -0.5
        values, vectors = np.linalg.eigh(
            scale[:, None] * curvature * scale + np.diag(diagonal == 0)
        )
        is_peak, values = values[0] > 0 and diagonal.all(), np.abs(values).clip(_FLATTEST)
        precision, step = ((vectors * values) @ vectors.T)[np.ix_(climbs, climbs)], np.zeros(d)
        step[climbs] = scale[climbs] * np.linalg.solve(precision, (scale * gradient)[climbs])
        if not (may_climb and step @ gradient > 2 * _NO_GAIN):
            break
        tries = ((y, *part(y)) for y in x + _SHORTENINGS[:, None] * step)
        if not (higher := next((t for t in tries if t[1] > height), None)):
            break
        x, height, gradient = higher
    mode = theta.copy()
    mode[places] = x
    matrix, inverse = ((vectors * values**power) @ vectors.T for power in (-0.5, 0.5))
    log_volume = np.log(scale).sum() - np.log(values).sum() / 2
    return Gaussian(mode, height, scale, matrix, inverse / scale, log_volume, bool(is_peak))
