"""From coefficients φ to each row's predictors η, and back for gradients."""

from typing import NamedTuple

import numpy as np

from pymc_tall.kernels.jit import add_scaled, dot, jit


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


@jit
def predictors(design: Design, batch: Batch, phi: np.ndarray) -> np.ndarray:
    """Return η, as (predictors, rows)."""
    columns, dense, indexed = batch.columns, design.dense, design.indexed
    eta = np.zeros((design.n_predictors, columns.shape[1]))
    for s in range(len(dense)):
        add_scaled(eta[dense[s, 0]], phi[dense[s, 2]], columns[dense[s, 1]])
    for s in range(len(indexed)):
        j, column = indexed[s, 0], indexed[s, 1]
        for i in range(columns.shape[1]):
            eta[j, i] += columns[column, i] * phi[batch.indices[s, i]]
    return eta


def along(design: Design, batch: Batch, directions: np.ndarray) -> np.ndarray:
    """Return η for many φ at once, as (predictors, directions, rows)."""
    moves = np.empty((design.n_predictors, len(directions), batch.columns.shape[1]))
    for j, out in enumerate(moves):
        _, columns, coefficients = design.dense[design.dense[:, 0] == j].T
        np.matmul(directions[:, coefficients], batch.columns[columns], out=out)
    for (j, column), index in zip(design.indexed, batch.indices):
        moves[j] += directions.take(index, axis=1) * batch.columns[column]
    return moves


@jit
def add_gradient(design: Design, batch: Batch, slopes: np.ndarray, gradient: np.ndarray) -> None:
    """Turn each row's derivatives in η into derivatives in φ, and add them to ``gradient``."""
    columns, dense, indexed = batch.columns, design.dense, design.indexed
    for s in range(len(dense)):
        gradient[dense[s, 2]] += dot(slopes[dense[s, 0]], columns[dense[s, 1]])
    for s in range(len(indexed)):
        j, column = indexed[s, 0], indexed[s, 1]
        for i in range(columns.shape[1]):
            gradient[batch.indices[s, i]] += columns[column, i] * slopes[j, i]
