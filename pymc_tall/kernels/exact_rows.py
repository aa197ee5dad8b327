"""The value and gradient of rows that are read every time, in one sweep.

A block of rows goes from φ to its predictors, through the formula and back while it is in the cache.
Nothing is as long as the rows but their own columns.
"""

from typing import NamedTuple

import numpy as np

from pymc_tall._jit import add_scaled, dot, jit
from pymc_tall.formula.program import BLOCK, Program, run_block
from pymc_tall.kernels.predictors import Batch, Design


class ExactRows(NamedTuple):
    """Rows of one term, each ``counts`` times over."""

    gradient: Program  # outputs the log-likelihood, then its derivative in each predictor
    slopes: Program  # the same with 0 for the first, which often saves a logarithm
    design: Design
    batch: Batch
    counts: np.ndarray
    is_one: np.ndarray  # for each column, and last for the counts: then it need not be read


@jit
def add_rows(
    rows: ExactRows, phi: np.ndarray, gradient: np.ndarray, first: int, last: int, with_value: bool
) -> float:
    """Return the log-likelihood of a range of the rows, and add its gradient in φ to ``gradient``."""
    program, value = rows.gradient if with_value else rows.slopes, 0.0
    (columns, indices), (k, dense, indexed), is_one = rows.batch, rows.design, rows.is_one
    width = min(BLOCK, last - first)
    r, eta, outputs = (
        np.empty((program.n_registers, width)),
        np.empty((k, width)),
        np.empty((k + 1, width)),
    )
    ones = np.ones(width)
    for start in range(first, last, BLOCK):
        size = min(BLOCK, last - start)
        eta.fill(0.0)
        for s in range(len(dense)):
            x = ones if is_one[dense[s, 1]] else columns[dense[s, 1], start:]
            add_scaled(eta[dense[s, 0], :size], phi[dense[s, 2]], x)
        for s in range(len(indexed)):
            x = ones if is_one[indexed[s, 1]] else columns[indexed[s, 1], start:]
            out, index = eta[indexed[s, 0]], indices[s, start:]
            for i in range(size):
                out[i] += x[i] * phi[np.uintp(index[i])]

        run_block(program, r, columns, start, size, eta, outputs, np.int64(0))
        counts = ones if is_one[-1] else rows.counts[start:]
        value += dot(outputs[0, :size], counts)
        for j in range(1, 1 if is_one[-1] else k + 1):
            for i in range(size):
                outputs[j, i] *= counts[i]

        for s in range(len(dense)):
            x = ones if is_one[dense[s, 1]] else columns[dense[s, 1], start:]
            gradient[dense[s, 2]] += dot(outputs[1 + dense[s, 0], :size], x)
        for s in range(len(indexed)):
            x = ones if is_one[indexed[s, 1]] else columns[indexed[s, 1], start:]
            out, index = outputs[1 + indexed[s, 0]], indices[s, start:]
            for i in range(size):
                gradient[np.uintp(index[i])] += x[i] * out[i]
    return value
