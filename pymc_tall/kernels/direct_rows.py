"""The value and gradient of rows that are read every time, in one sweep.

A block of rows goes from φ to its predictors, through the formula and back while it is in the cache.
Nothing is as long as the rows but their own columns.
"""

from typing import NamedTuple

import numpy as np

from pymc_tall._jit import bare_jit, dot, inner_jit, jit
from pymc_tall.formula.assemble import assemble
from pymc_tall.formula.program import BLOCK, Program, run_block
from pymc_tall.kernels.predictors import Batch, Design, add_dense, add_dense_gradient

_LINE = 8  # numbers in a line of the cache


class DirectRows(NamedTuple):
    """Rows of one term, each ``counts`` times over."""

    gradient: Program  # outputs the log-likelihood, then its derivative in each predictor
    slopes: Program  # the same with 0 for the first, which often saves a logarithm
    design: Design
    batch: Batch
    counts: np.ndarray
    is_one: np.ndarray  # for each column, and last for the counts: then it need not be read


_NO_INDICES = np.empty((0, 0), np.int64)
NO_ROWS = DirectRows(
    assemble([]),
    assemble([]),
    Design(0, _NO_INDICES, _NO_INDICES),
    Batch(np.empty((0, 0)), np.empty((0, 0), np.int32)),
    np.empty(0),
    np.ones(1, bool),
)


@jit
def add_rows(
    rows: DirectRows, phi: np.ndarray, gradient: np.ndarray, first: int, last: int, with_value: bool
) -> float:
    """Return the log-likelihood of a range of the rows, and add its gradient in φ to ``gradient``."""
    program, k = rows.gradient if with_value else rows.slopes, rows.design.n_predictors
    space = _aligned(2 * k + 3 + program.n_registers, min(BLOCK, last - first))
    return _sweep(rows, program, phi, gradient, first, last, space)


@inner_jit
def _aligned(height: int, width: int) -> np.ndarray:
    """Return a matrix whose rows start on cache lines, so that no SIMD load straddles two."""
    width += -width % _LINE
    memory = np.empty(height * width + _LINE)
    skip = -np.intp(memory.ctypes.data // 8) % _LINE
    return memory[skip : skip + height * width].reshape(height, width)


@bare_jit
def _sweep(
    rows: DirectRows,
    program: Program,
    phi: np.ndarray,
    gradient: np.ndarray,
    first: int,
    last: int,
    space: np.ndarray,
) -> float:
    (columns, indices), (k, dense, indexed), is_one = rows.batch, rows.design, rows.is_one
    eta, outputs, r = space[:k], space[k : 2 * k + 1], space[2 * k + 3 :]
    ones, some, value = space[2 * k + 1], space[2 * k + 2], 0.0
    for i in range(len(ones)):
        ones[i] = 1.0
    for start in range(first, last, BLOCK):
        size = min(BLOCK, last - start)
        for j in range(k):
            for i in range(size):
                eta[j, i] = 0.0
        add_dense(dense, columns, start, size, phi, eta, np.int64(0))
        for s in range(len(indexed)):
            x = ones if is_one[indexed[s, 1]] else columns[indexed[s, 1], start:]
            out, index = eta[indexed[s, 0]], indices[s, start:]
            for i in range(size):  # apart from the arithmetic, which can then run in SIMD lanes
                some[i] = phi[np.uint32(index[i])]
            for i in range(size):
                out[i] += x[i] * some[i]

        run_block(0, (program, r, columns, start, size, eta, outputs, 0, start == first))
        counts = ones if is_one[-1] else rows.counts[start:]
        value += dot(outputs[0, :size], counts)
        for j in range(1, 1 if is_one[-1] else k + 1):
            for i in range(size):
                outputs[j, i] *= counts[i]

        add_dense_gradient(dense, columns, start, size, outputs[1:], gradient)
        for s in range(len(indexed)):
            x = ones if is_one[indexed[s, 1]] else columns[indexed[s, 1], start:]
            out, index = outputs[1 + indexed[s, 0]], indices[s, start:]
            for i in range(size):
                some[i] = x[i] * out[i]
            for i in range(size):
                gradient[np.uint32(index[i])] += some[i]
    return value
