"""The check of a split catches a wrong one, on thinned rows where it can and on all where not."""

import numpy as np
import pymc as pm
import pytest

import pymc_tall as tall
from pymc_tall.model.reader import ModelReader

N = 200_000
_rng = np.random.default_rng(0)
X, Y, G = _rng.normal(size=(N, 9)), _rng.normal(size=N), _rng.integers(3, size=N)


def regression():
    mu = pm.Data("x", X) @ pm.Normal("b", shape=9) + pm.Normal("a", shape=3)[G]
    pm.Normal("y", mu, pm.HalfNormal("sigma"), observed=Y - Y.mean())


def lagged():
    y = pm.Data("series", Y)
    pm.Potential("y", -((y[1:] - pm.Normal("b") * y[:-1]) ** 2))


@pytest.mark.parametrize(("way", "passes"), [(regression, 0.75), (lagged, 3)])
def test_a_right_split_passes_and_a_wrong_one_does_not(way, passes):
    with pm.Model() as model:
        way()
    reader = ModelReader(model)
    split = reader.split()
    thetas = np.random.default_rng(1).normal(0, 0.3, (2, len(split.parameters.initial)))
    assert reader.verify(split, thetas) == passes
    (term,) = split.terms
    assert (term.matrix is not None) == (way is regression)
    term.rows.arrays = [np.vstack([a[: N // 2], a[N // 2 :][::-1] // 2]) for a in term.rows.arrays]
    with pytest.raises(tall.NotTallError, match="cannot be trusted"):
        reader.verify(split, thetas)
