import numpy as np
import pytest
from scipy import stats

from pymc_tall.rows.gather import gather, search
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
    chunks = MemoryRows([data], 1000, 64).sum(lambda chunk: chunk.arrays)
    np.testing.assert_array_equal(np.concatenate(chunks), data)
    assert all(np.shares_memory(chunk, data) for chunk in chunks)


@pytest.mark.parametrize("dtype", [bool, "i1", "f4", "f8"])
@pytest.mark.parametrize("order", "CF")
def test_gather_and_search_agree_with_numpy(dtype, order):
    rng = np.random.default_rng(0)
    table, positions = (
        rng.integers(2, size=(50, 11)).astype(dtype, order),
        rng.integers(50, size=37),
    )
    for array in (table, table[::-1, 1::2]):
        np.testing.assert_array_equal(gather(array, positions), array[positions])
    ascending = rng.integers(3, size=50).cumsum().astype(float)
    targets = np.append(ascending, rng.uniform(0, ascending[-1], 50))
    np.testing.assert_array_equal(search(ascending, targets), ascending.searchsorted(targets))
