import numpy as np
from scipy import stats

from pymc_tall.rows.memory import MemoryRows
from pymc_tall.rows.source import Weights
from pymc_tall.rows.weighted import WeightedRows


def test_rows_are_drawn_in_proportion_to_their_bounds():
    rng, n = np.random.default_rng(0), 40
    values = rng.exponential(size=(3, n)).astype("f4")
    values[:, :5] = 0
    weights = Weights(values, rng.integers(1, 6, (2, n)))
    rows = WeightedRows(MemoryRows([np.arange(n)[:, None]], n, 16), weights, 7)
    factors = rng.exponential(size=7)
    masses = rows.totals * factors
    chunk, drawn = rows.draw(rng.choice(7, 100_000, p=masses / masses.sum()), rng)

    bounds, counts = weights.bounds(factors), np.bincount(chunk.arrays[0][:, 0], minlength=n)
    np.testing.assert_allclose(drawn.bounds(factors), bounds[chunk.positions], rtol=1e-6)
    assert not counts[:5].any()
    assert stats.chisquare(counts[5:], bounds[5:] * 100_000 / bounds.sum()).pvalue > 1e-3
    assert stats.chisquare(counts[5:]).pvalue < 1e-9  # uniform draws would not have passed


def test_a_pass_sees_each_row_once_and_in_order_without_copying():
    data = np.arange(1000.0)[:, None]
    chunks = list(MemoryRows([data], 1000, 64).map(lambda chunk: chunk.arrays[0]))
    np.testing.assert_array_equal(np.concatenate(chunks), data)
    assert all(np.shares_memory(chunk, data) for chunk in chunks)
