"""The stochastic gradient, with the proxy as its control variate.

ĝ(θ) = ∇(base + exact rows + proxy) + Σ_batch weight_i ∇residual_i. With no proxy, a row's residual
is its whole log-likelihood, and this is the plain minibatch gradient.
"""

from typing import NamedTuple

import numpy as np

from pymc_tall.kernels.jit import add_scaled, assign, jit
from pymc_tall.kernels.predictors import Batch, Design, add_gradient, predictors
from pymc_tall.kernels.program import Program, run


class Minibatch(NamedTuple):
    """Rows of one term, each with 1 / the number of times that it is expected to be drawn."""

    slopes: Program  # ``Formula.residual_gradient``
    design: Design
    batch: Batch
    weights: np.ndarray


@jit
def add_residual_gradient(
    rows: Minibatch, anchor: np.ndarray, phi: np.ndarray, gradient: np.ndarray
) -> None:
    """Add the batch's estimate of the gradient in φ of all residuals."""
    shift = phi.copy()
    add_scaled(shift, -1.0, anchor)
    k, m = rows.design.n_predictors, len(rows.weights)
    at_anchor, moved = (
        predictors(rows.design, rows.batch, anchor),
        predictors(rows.design, rows.batch, shift),
    )
    arguments = np.empty((2 * k, m))
    for j in range(k):
        assign(arguments[j], at_anchor[j])
        assign(arguments[k + j], moved[j])
    slopes = run(rows.slopes, rows.batch.columns, arguments)
    for j in range(k):
        for i in range(m):
            slopes[j, i] = slopes[j, i] * rows.weights[i] if rows.weights[i] else 0.0
    add_gradient(rows.design, rows.batch, slopes, gradient)
