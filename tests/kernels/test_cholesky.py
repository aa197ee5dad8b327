"""Solves with a sparse factor agree with dense algebra, in stripes and out of them."""

import numba
import numpy as np
import pytest
from scipy import sparse

from pymc_tall.kernels.cholesky import Pattern, minus_products, solve_lower, solve_upper


def factor(n):
    """Each column has its entry in the last row. But one has two, one none, and one another row."""
    rng, lower = np.random.default_rng(n), np.zeros((n, n))
    lower[-1, :-1] = rng.normal(size=n - 1)
    if n > 400:
        lower[-1, 130], lower[-2, 131] = 0, 1
        lower[-3, 300], lower[-1, 300] = 2, 0
    return lower


@pytest.mark.parametrize("n", [5, 128, 129, 256, 600])
def test_solves_and_products(n):
    lower, (a, b) = factor(n), np.random.default_rng(0).normal(size=(2, n))
    matrix, whole = sparse.csc_array(lower), np.eye(n) + lower
    columns, entries = Pattern.of(matrix.indptr, matrix.indices), matrix.data
    np.testing.assert_allclose(whole @ solve_lower(columns, entries, a.copy()), a)
    np.testing.assert_allclose(whole.T @ solve_upper(columns, entries, a.copy()), a)
    _products(columns, a, b, out := np.empty(len(entries)))
    np.testing.assert_allclose(out, -np.outer(b, a)[lower.T != 0])


@numba.njit
def _products(columns, a, b, out):
    minus_products(columns, a, b, out)
