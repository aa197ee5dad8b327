"""The metric: a linear map A such that the posterior of θ is roughly A × a standard normal."""

from typing import NamedTuple, Protocol

import numpy as np

from pymc_tall._jit import dot, jit

LARGEST_BLOCK = 300  # its product then takes as long as the rest of a leapfrog step
_RIDGE = 1e-9  # lets a covariance of too few draws be inverted
_CORRELATED = 1.5  # a variance this many times the conditional one is worth a place in the block


class Metric(Protocol):
    """What set-up and the chains may ask of any such map."""

    def colour(self, white: np.ndarray) -> np.ndarray:
        """Return A·white: from a whitened step to a step in θ."""

    def whiten(self, step: np.ndarray) -> np.ndarray:
        """Undo ``colour``."""

    def whiten_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Return Aᵀ·gradient: from a gradient in θ to one in whitened coordinates."""

    def log_volume(self) -> float:
        """Return log |det A|."""

    def centre_of(self, draws: np.ndarray) -> np.ndarray:
        """Return the posterior's mean, given the draws that the map was fitted to."""


class DenseMetric(NamedTuple):
    """A = diag(scale) × a symmetric matrix that is the identity outside one block.

    The block holds the parameters that are correlated with others: all of them in a small model,
    and a handful in a model with thousands of groups. A parameter with a scale of 0 is held still.
    """

    scale: np.ndarray
    block: np.ndarray
    matrix: np.ndarray

    @classmethod
    def diagonal(cls, scale: np.ndarray) -> "DenseMetric":
        """Return diag(scale)."""
        return cls(scale, np.empty(0, np.int64), np.empty((0, 0)))

    def colour(self, white: np.ndarray) -> np.ndarray:
        """Return A·white."""
        colour(self, white, step := np.empty(len(white)))
        return step

    def whiten(self, step: np.ndarray) -> np.ndarray:
        """Undo ``colour``."""
        white = np.divide(step, self.scale, out=0 * step, where=self.scale > 0)
        white[self.block] = np.linalg.solve(self.matrix, white[self.block])
        return white

    def whiten_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Return Aᵀ·gradient."""
        whiten_gradient(self, gradient, white := np.empty(len(gradient)))
        return white

    def log_volume(self) -> float:
        """Return log |det A|."""
        return np.log(self.scale[self.scale > 0]).sum() + np.linalg.slogdet(self.matrix)[1]

    def centre_of(self, draws: np.ndarray) -> np.ndarray:
        """Return their mean."""
        return draws.mean(axis=0)

    def holding(self, held: np.ndarray) -> "DenseMetric":
        """Return the metric of the other parameters, given the ``held`` ones."""
        if not (kept := ~held[self.block]).any():
            return self.diagonal(self.scale * ~held)
        precision = _power(self.matrix, -2)[np.ix_(kept, kept)]
        return DenseMetric(self.scale * ~held, self.block[kept], _power(precision, -0.5))


@jit
def _mix(metric: DenseMetric, x: np.ndarray) -> None:
    part = np.empty(len(metric.block))
    for k in range(len(part)):
        part[k] = x[metric.block[k]]
    for k in range(len(part)):
        x[metric.block[k]] = dot(metric.matrix[k], part)


@jit
def colour(metric: DenseMetric, white: np.ndarray, out: np.ndarray) -> None:
    """Write A·white: from a whitened step to a step in θ."""
    for k in range(len(out)):
        out[k] = white[k]
    _mix(metric, out)
    for k in range(len(out)):
        out[k] *= metric.scale[k]


@jit
def whiten_gradient(metric: DenseMetric, gradient: np.ndarray, out: np.ndarray) -> None:
    """Write Aᵀ·gradient: from a gradient in θ to one in whitened coordinates."""
    for k in range(len(out)):
        out[k] = gradient[k] * metric.scale[k]
    _mix(metric, out)


def fit_metric(draws: np.ndarray, gradients: np.ndarray, previous: DenseMetric) -> DenseMetric:
    """Fit a metric to draws and the log density's gradients at them.

    The covariance is the geometric mean of cov(draws) and cov(gradients)⁻¹, as in nutpie. For a
    Gaussian, that is exact after d + 1 draws, however slowly they mix.
    """
    n, d = draws.shape
    sd_x, sd_g = draws.std(axis=0), gradients.std(axis=0)
    with np.errstate(all="ignore"):
        scale = np.sqrt(sd_x / sd_g)
    usable = np.isfinite(scale) & (scale > 0)
    if not usable.all():  # the chain is stuck, or the density is flat in some parameter
        return DenseMetric.diagonal(np.where(usable, scale, previous.scale))
    block = np.arange(d)
    if d > min(n / 1.5, LARGEST_BLOCK):  # too few draws for all, or too dear
        # sd(x) sd(g) is 1 for an independent Gaussian, and grows with correlation.
        block = np.argsort(-sd_x * sd_g)[: min(n // 6, LARGEST_BLOCK)]
        block = block[(sd_x * sd_g)[block] > _CORRELATED]
        if len(block) < 2:
            return DenseMetric.diagonal(scale)
    cov_x = _covariance(draws[:, block] / scale[block])
    cov_g = _covariance(gradients[:, block] * scale[block])
    root, inverse_root = _power(cov_g, 0.5), _power(cov_g, -0.5)
    covariance = inverse_root @ _power(root @ cov_x @ root, 0.5) @ inverse_root
    return DenseMetric(scale, block, _power(covariance, 0.5))


def _covariance(x: np.ndarray) -> np.ndarray:
    return np.atleast_2d(np.cov(x.T)) + _RIDGE * np.eye(x.shape[1])


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * values.clip(1e-20 * values[-1]) ** exponent) @ vectors.T
