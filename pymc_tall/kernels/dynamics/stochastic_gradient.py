"""The stochastic gradient, with the proxy as its control variate (Baker et al. 2019).

ĝ(θ) = ∇(base + direct rows + proxy) + Σ_batch count_i ∇residual_i. With no proxy, a row's residual
is its whole log-likelihood, and this is the plain minibatch gradient.

Which rows are drawn does not depend on θ, so kernels take them from a buffer that is filled ahead.
"""

from typing import NamedTuple

import numpy as np
from numba.typed import List

from pymc_tall._jit import add_scaled, assign, inline_jit, inner_jit, jit
from pymc_tall.formula.program import Program, run
from pymc_tall.kernels.density import Density, add_base, add_proxy_and_direct_rows, coefficients_at
from pymc_tall.kernels.predictors import Batch, Design, add_gradient, predictors


class Minibatches(NamedTuple):
    """Batches of one term, end to end. A row counts 1 / the times that a batch expects it."""

    slopes: Program  # ``Formula.residual_gradient``
    design: Design
    batch: Batch
    counts: np.ndarray
    size: int  # of one batch


@jit
def new_buffer(rows: Minibatches) -> List:
    """Return a buffer with the batches of one term."""
    buffer = List()
    buffer.append(rows)
    return buffer


@jit
def add_to_buffer(buffer: List, rows: Minibatches) -> None:
    """Add the batches of another term."""
    buffer.append(rows)


@inner_jit
def _rows(array: np.ndarray, start: int, size: int) -> np.ndarray:
    part = np.empty((len(array), size), array.dtype)
    for j in range(len(array)):
        assign(part[j], array[j, start:])
    return part


@inline_jit
def _add_residuals(
    rows: Minibatches, number: int, anchor: np.ndarray, shift: np.ndarray, gradient: np.ndarray
) -> None:
    """Add one batch's estimate of the gradient in φ of all residuals, at anchor + shift."""
    k, m, start = rows.design.n_predictors, rows.size, number * rows.size
    batch = Batch(_rows(rows.batch.columns, start, m), _rows(rows.batch.indices, start, m))
    at_anchor, moved = predictors(rows.design, batch, anchor), predictors(rows.design, batch, shift)
    arguments = np.empty((2 * k, m))
    for j in range(k):
        assign(arguments[j], at_anchor[j])
        assign(arguments[k + j], moved[j])
    slopes, counts = run(rows.slopes, batch.columns, arguments), rows.counts[start:]
    for j in range(k):
        for i in range(m):
            slopes[j, i] = slopes[j, i] * counts[i] if counts[i] else 0.0
    add_gradient(rows.design, batch, slopes, gradient)


@jit
def estimate(
    density: Density, buffer: List, number: int, theta: np.ndarray, gradient: np.ndarray
) -> bool:
    """Write ĝ(θ) on batch ``number``. Return False if θ is impossible, or ĝ is not finite."""
    phi, anchor = coefficients_at(density, theta), density.anchor
    phi_gradient = np.empty(len(phi))
    known = add_proxy_and_direct_rows(density, phi, phi_gradient)
    add_scaled(phi, -1.0, anchor)
    for rows in buffer:
        _add_residuals(rows, number, anchor, phi, phi_gradient)
    known += add_base(density, theta, phi_gradient, gradient)
    for slope in gradient:
        known += slope
    return np.isfinite(known)
