"""Sparse products are the same, whether or not their places make runs."""

import numba
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pymc_tall.kernels.scattered import add_at, dot_at, take_scaled


@numba.njit
def all_three(values, places, first, x, out, taken):
    take_scaled(x, places, first, len(places), 2.0, taken)
    add_at(values, places, first, len(places), 3.0, out)
    return dot_at(values, places, first, len(places), x)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 600), st.integers(0, 2)), min_size=1, max_size=4), st.data()
)
def test_against_numpy(runs, data):
    marks = np.concatenate([[True] * length + [False] * gap for length, gap in runs])
    places, rng = np.flatnonzero(marks).astype(np.uint32), np.random.default_rng(0)
    first, values = data.draw(st.integers(0, len(places))), rng.normal(size=len(places))
    x, dense, out = rng.normal(size=len(marks)), *np.zeros((2, len(marks)))
    dense[places[first:]] = values[first:]
    product = all_three(values, places, first, x, out, taken := np.zeros(len(places)))
    np.testing.assert_allclose(product, dense @ x, atol=1e-11)
    np.testing.assert_array_equal(taken, 2 * x[places] * (np.arange(len(places)) >= first))
    np.testing.assert_array_equal(out, 3 * dense)
