"""A metric for many parameters: the posterior of θ is roughly centre + A × a standard normal.

The few shared parameters have a dense matrix. The effects follow them linearly, and are stretched along
a few directions. The transport has done the rest.
"""

from typing import NamedTuple

import numpy as np

from pymc_tall._jit import add_scaled, dot, jit
from pymc_tall.kernels.propose.metric import DenseMetric, fit_metric

_FEWEST_MOVES = 8  # in a window, or its variances are mostly noise


class SparseMetric(NamedTuple):
    """Arrays of length d are 0 at the shared parameters, but for the centre."""

    centre: np.ndarray
    scale: np.ndarray  # of the whitened effects
    directions: np.ndarray  # (k, d), orthonormal
    stretches: np.ndarray  # (k,)
    shared: np.ndarray  # their places in θ
    dense: np.ndarray  # (shared, shared)
    leads: np.ndarray  # (r, shared): the combinations of shared parameters that effects follow
    responses: np.ndarray  # (r, d): how they follow each

    @classmethod
    def plain(cls, centre: np.ndarray, shared: np.ndarray, dense: np.ndarray) -> "SparseMetric":
        """Return the metric that leaves the effects as they are."""
        scale = 1.0 * np.isin(np.arange(len(centre)), shared, invert=True)
        none = np.empty((0, len(centre)))
        return cls(centre, scale, none, np.empty(0), shared, dense, np.empty((0, len(dense))), none)

    def colour(self, white: np.ndarray) -> np.ndarray:
        """Return A·white: from a whitened step to a step in θ."""
        return _colour(self, white)

    def whiten_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Return Aᵀ·gradient."""
        return _whiten_gradient(self, gradient)

    def whiten(self, step: np.ndarray) -> np.ndarray:
        """Undo ``colour``."""
        shared = step[self.shared]
        white = step - np.einsum("r,rd->d", self.leads @ shared, self.responses)
        _stretch(self.directions, 1 / self.stretches, white)
        np.divide(white, self.scale, out=white, where=self.scale > 0)
        white[self.shared] = np.linalg.solve(self.dense, shared)
        return white

    def centre_of(self, draws: np.ndarray) -> np.ndarray:
        """Return the centre, which was fitted to more draws than were kept."""
        return self.centre

    def log_volume(self) -> float:
        """Return log |det A|. A is triangular in blocks."""
        effects = np.append(self.scale[self.scale > 0], self.stretches)
        return np.log(effects).sum() + np.linalg.slogdet(self.dense)[1]


@jit
def _stretch(directions: np.ndarray, stretches: np.ndarray, x: np.ndarray) -> None:
    """The directions are orthogonal, so their order does not matter."""
    for k in range(len(stretches)):
        add_scaled(x, (stretches[k] - 1) * dot(directions[k], x), directions[k])


@jit
def _colour(m: SparseMetric, white: np.ndarray) -> np.ndarray:
    step, shared, own = np.empty(len(white)), np.empty(len(m.shared)), np.empty(len(m.shared))
    for i in range(len(step)):
        step[i] = m.scale[i] * white[i]
    _stretch(m.directions, m.stretches, step)
    for j in range(len(shared)):
        own[j] = white[m.shared[j]]
    for j in range(len(shared)):
        step[m.shared[j]] = shared[j] = dot(m.dense[j], own)
    for r in range(len(m.leads)):
        add_scaled(step, dot(m.leads[r], shared), m.responses[r])
    return step


@jit
def _whiten_gradient(m: SparseMetric, gradient: np.ndarray) -> np.ndarray:
    white, shared, own = gradient.copy(), np.empty(len(m.shared)), np.zeros(len(m.shared))
    _stretch(m.directions, m.stretches, white)
    for i in range(len(white)):
        white[i] *= m.scale[i]
    for j in range(len(shared)):
        shared[j] = gradient[m.shared[j]]
    for r in range(len(m.leads)):
        add_scaled(shared, dot(m.responses[r], gradient), m.leads[r])
    for j in range(len(shared)):
        add_scaled(own, shared[j], m.dense[j])
    for j in range(len(shared)):
        white[m.shared[j]] = own[j]
    return white


class Window:
    """Sums of whitened positions and gradients. The draws themselves would fill memory."""

    def __init__(self, metric: SparseMetric) -> None:
        self._metric, self._sums = metric, np.zeros((2, 2, len(metric.centre)))
        self._shared: list[np.ndarray] = []
        self._moves = 0

    def add(self, x: np.ndarray, force: np.ndarray, moved: bool) -> None:
        """Take in one draw."""
        for sums, values in zip(self._sums, (x, force)):
            sums[0] += values
            sums[1] += values * values
        self._shared.append(np.array([x[self._metric.shared], force[self._metric.shared]]))
        self._moves += moved

    def fitted(self) -> SparseMetric:
        """Return the metric with the scales of ``fit_metric``, around the draws' mean."""
        if self._moves < _FEWEST_MOVES:
            return self._metric
        old, (means, squares) = self._metric, self._sums.swapaxes(0, 1) / len(self._shared)
        variances = squares - means**2
        scale = np.nan_to_num((variances[0] / variances[1]) ** 0.25, nan=1, posinf=1).clip(0.1, 10)
        # The gradient's mean is 0, and adding it cancels most of the noise in the position's.
        centre = old.centre + old.colour(means[0] + scale**2 * means[1])
        if not len(old.shared):
            return old._replace(centre=centre, scale=old.scale * scale)
        draws, forces = np.swapaxes(self._shared, 0, 1)
        shared = fit_metric(draws, forces, DenseMetric.diagonal(scale[old.shared]))
        matrix = np.eye(len(old.shared))
        matrix[np.ix_(shared.block, shared.block)] = shared.matrix
        dense = old.dense * shared.scale @ matrix
        return old._replace(centre=centre, scale=old.scale * scale, dense=dense)
