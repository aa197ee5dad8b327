"""From coefficients φ to each row's predictors η, and back for gradients."""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from pymc_tall._jit import add_scaled, bare_jit, dot, in_lanes, jit
from pymc_tall.formula.program import BLOCK


class Design(NamedTuple):
    """A term's predictors, each a sum of slots: one data column times one coefficient."""

    n_predictors: int
    dense: np.ndarray  # (slots, 3): predictor, column, coefficient; the same for all rows
    indexed: np.ndarray  # (slots, 2): predictor, column; each row names its own coefficient


class Batch(NamedTuple):
    """Rows ready for arithmetic. Rows run along the last axis."""

    columns: np.ndarray  # (columns, rows), float64
    indices: np.ndarray  # (indexed slots, rows): positions in φ

    def select(self, rows: np.ndarray) -> "Batch":
        """Copy the rows at the given positions."""
        return Batch(self.columns.take(rows, axis=1), self.indices.take(rows, axis=1))


@bare_jit
def _is_run(dense: np.ndarray, s: int) -> bool:
    """Say whether the four slots from s on belong to one predictor. Slots are sorted by it."""
    return s + 3 < len(dense) and dense[s, 0] == dense[s + 3, 0]


@in_lanes
def add_dense(
    dense: np.ndarray,
    columns: np.ndarray,
    start: int,
    size: int,
    phi: np.ndarray,
    eta: np.ndarray,
    at: int,
) -> None:
    """Add the dense slots of some rows to η, from ``at`` on. Four columns at once keep memory busy."""
    s = 0
    while s < len(dense):
        out, x, a = eta[dense[s, 0], at : at + size], columns[dense[s, 1], start:], phi[dense[s, 2]]
        if _is_run(dense, s):
            y, b = columns[dense[s + 1, 1], start:], phi[dense[s + 1, 2]]
            z, c = columns[dense[s + 2, 1], start:], phi[dense[s + 2, 2]]
            w, d = columns[dense[s + 3, 1], start:], phi[dense[s + 3, 2]]
            for i in range(size):
                out[i] += a * x[i] + b * y[i] + c * z[i] + d * w[i]
            s += 4
        else:
            add_scaled(out, a, x)
            s += 1


@in_lanes
def add_dense_gradient(
    dense: np.ndarray,
    columns: np.ndarray,
    start: int,
    size: int,
    slopes: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Do the transpose of ``add_dense``."""
    s = 0
    while s < len(dense):
        slope, x = slopes[dense[s, 0], :size], columns[dense[s, 1], start:]
        if _is_run(dense, s):
            y, z = columns[dense[s + 1, 1], start:], columns[dense[s + 2, 1], start:]
            w, a, b, c, d = columns[dense[s + 3, 1], start:], 0.0, 0.0, 0.0, 0.0
            for i in range(size):
                a, b = a + slope[i] * x[i], b + slope[i] * y[i]
                c, d = c + slope[i] * z[i], d + slope[i] * w[i]
            for k, total in enumerate((a, b, c, d)):
                gradient[dense[s + k, 2]] += total
            s += 4
        else:
            gradient[dense[s, 2]] += dot(slope, x)
            s += 1


@jit
def predict(design: Design, batch: Batch, phis: np.ndarray) -> np.ndarray:
    """Return η at each φ, as (φ, predictors, rows). A block of rows stays in the cache for all."""
    (columns, indices), indexed, n = batch, design.indexed, batch.columns.shape[1]
    etas = np.zeros((len(phis), design.n_predictors, n))
    for start in range(0, n, BLOCK):
        for p in range(len(phis)):
            phi, eta, size = phis[p], etas[p], min(BLOCK, n - start)
            add_dense(design.dense, columns, start, size, phi, eta, start)
            for s in range(len(indexed)):
                out, x = eta[indexed[s, 0], start:], columns[indexed[s, 1], start:]
                for i in range(size):
                    out[i] += x[i] * phi[indices[s, start + i]]
    return etas


@register_jitable
def predictors(design: Design, batch: Batch, phi: np.ndarray) -> np.ndarray:
    """Return η at one φ."""
    return predict(design, batch, np.ascontiguousarray(phi).reshape(1, len(phi)))[0]


def dense_part(design: Design, batch: Batch, predictor: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns of a predictor's dense slots, and their coefficients' places in φ."""
    slots = design.dense[design.dense[:, 0] == predictor]
    _, columns, coefficients = slots[slots[:, 1].argsort()].T
    if len(columns) and (np.diff(columns) == 1).all():  # a view spares a copy of the batch
        return batch.columns[columns[0] : columns[-1] + 1], coefficients
    return batch.columns[columns], coefficients


def along(design: Design, batch: Batch, directions: np.ndarray) -> np.ndarray:
    """Return η for many φ at once, as (predictors, directions, rows)."""
    moves = np.empty((design.n_predictors, len(directions), batch.columns.shape[1]))
    for j, out in enumerate(moves):
        columns, coefficients = dense_part(design, batch, j)
        np.matmul(directions[:, coefficients], columns, out=out)
    for (j, column), index in zip(design.indexed, batch.indices):
        moves[j] += directions.take(index, axis=1) * batch.columns[column]
    return moves


@jit
def add_products(
    rows: np.ndarray, vectors: np.ndarray, places: np.ndarray, out: np.ndarray
) -> None:
    """Add ``rows @ vectors[q]`` to ``out[places[q]]``, reading each row once."""
    for i in range(len(rows)):
        for q in range(len(vectors)):
            out[places[q], i] += dot(rows[i], vectors[q])


@jit
def add_gradient(design: Design, batch: Batch, slopes: np.ndarray, gradient: np.ndarray) -> None:
    """Turn each row's derivatives in η into derivatives in φ, and add them to ``gradient``."""
    columns, indexed = batch.columns, design.indexed
    add_dense_gradient(design.dense, columns, np.int64(0), columns.shape[1], slopes, gradient)
    for s in range(len(indexed)):
        j, column = indexed[s, 0], indexed[s, 1]
        for i in range(columns.shape[1]):
            gradient[batch.indices[s, i]] += columns[column, i] * slopes[j, i]


@jit
def add_squares(design: Design, batch: Batch, scales: np.ndarray, sums: np.ndarray) -> None:
    """As ``add_gradient``, with each slot's column squared."""
    columns, dense, indexed = batch.columns, design.dense, design.indexed
    scaled = np.empty(columns.shape[1])
    for s in range(len(dense)):
        j, column = dense[s, 0], dense[s, 1]
        for i in range(len(scaled)):
            scaled[i] = scales[j, i] * columns[column, i]
        sums[dense[s, 2]] += dot(scaled, columns[column])
    for s in range(len(indexed)):
        j, column = indexed[s, 0], indexed[s, 1]
        for i in range(len(scaled)):
            sums[batch.indices[s, i]] += scales[j, i] * columns[column, i] ** 2


@jit
def cubes(design: Design, batch: Batch, shifts: np.ndarray, e: np.ndarray) -> np.ndarray:
    """Return Σ_k x_k³ + 3 x_k² δ for each predictor; see ``expansion.expand_cubic``."""
    out, delta, own = np.zeros(shifts.shape), shifts.copy(), np.empty(batch.indices.shape)
    for s in range(len(own)):
        j, column = design.indexed[s, 0], design.indexed[s, 1]
        for i in range(own.shape[1]):
            own[s, i] = batch.columns[column, i] * e[batch.indices[s, i]]
            delta[j, i] -= own[s, i]
    for s in range(len(own)):
        j = design.indexed[s, 0]
        for i in range(own.shape[1]):
            out[j, i] += own[s, i] ** 2 * (own[s, i] + 3 * delta[j, i])
    return out
