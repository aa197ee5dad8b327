"""A metric for many parameters: the posterior of θ is roughly centre + A × a standard normal.

The few shared parameters have a dense matrix. The effects follow them linearly, and what is left of
the effects has a sparse matrix, after a stretch along a few directions.
"""

from typing import Any, NamedTuple

import numpy as np

from pymc_tall._jit import add_scaled, dot, jit

_SOLVED = 1e-11  # a relative change that is only rounding


@jit
def _add_products(
    left: np.ndarray, by: np.ndarray, right: np.ndarray, x: np.ndarray, out: np.ndarray
) -> None:
    """Add leftᵀ diag(by) right x to ``out``. Unlike BLAS, it starts no threads."""
    for k in range(len(left)):
        add_scaled(out, by[k] * dot(right[k], x), left[k])


class Basis(NamedTuple):
    """Arrays of length d are 0 at the shared parameters, but for the centre."""

    centre: np.ndarray
    scale: np.ndarray  # of the whitened effects
    directions: np.ndarray  # (k, d), orthonormal
    stretches: np.ndarray  # (k,)
    sparse: Any  # (d, d), triangular in the order of the families
    transposed: Any  # its transpose, by rows too
    shared: np.ndarray  # their places in θ
    dense: np.ndarray  # (shared, shared)
    leads: np.ndarray  # (r, shared): the combinations of shared parameters that effects follow
    responses: np.ndarray  # (r, d): how they follow each

    def _stretched(self, x: np.ndarray, power: float) -> np.ndarray:
        """Stretch in place. The directions are orthogonal, so their order does not matter."""
        _add_products(self.directions, self.stretches**power - 1, self.directions, x, x)
        return x

    def colour(self, white: np.ndarray) -> np.ndarray:
        """Return A·white: from a whitened step to a step in θ."""
        step = self.sparse @ self._stretched(self.scale * white, 1)
        step[self.shared] = shared = (self.dense * white[self.shared]).sum(axis=1)
        _add_products(self.responses, np.ones(len(self.leads)), self.leads, shared, step)
        return step

    def whiten_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Return Aᵀ·gradient."""
        white, shared = self._stretched(self.transposed @ gradient, 1), gradient[self.shared]
        white *= self.scale
        _add_products(self.leads, np.ones(len(self.leads)), self.responses, gradient, shared)
        white[self.shared] = (self.dense.T * shared).sum(axis=1)
        return white

    def whiten(self, step: np.ndarray) -> np.ndarray:
        """Undo ``colour``."""
        shared, rest, diagonal = step[self.shared], step.copy(), self.sparse.diagonal()
        _add_products(self.responses, -np.ones(len(self.leads)), self.leads, shared, rest)
        rest[self.shared], diagonal[self.shared] = 0, 1
        white = rest / diagonal
        for _ in range(len(step)):  # each round solves one more level of the triangle
            white += (change := (rest - self.sparse @ white) / diagonal)
            if not np.abs(change).max() > _SOLVED * np.abs(white).max():
                break
        np.divide(self._stretched(white, -1), self.scale, out=white, where=self.scale > 0)
        white[self.shared] = np.linalg.solve(self.dense, shared)
        return white
