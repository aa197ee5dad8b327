"""Likelihoods that are sums over blocks of rows."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy.special import logsumexp

import pymc_tall as tall
from tests import helpers, uncompiled
from tests.diagnostics.test_groups import as_result


def choices(sizes):
    """A conditional logit with one coefficient, its rows shuffled, and each search's logp."""
    rng = np.random.default_rng(0)
    search = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x = rng.normal(size=len(search))
    order = np.lexsort([0.7 * x + rng.gumbel(size=len(x)), search])
    taken = order[np.cumsum(sizes) - 1]
    with pm.Model() as model:
        u = pm.Normal("b") * x
        pm.Potential("y", u[taken] - pt.log(pt.zeros(len(sizes))[search].inc(pt.exp(u))))
    return model, lambda b: b * x[taken] - np.log(np.bincount(search, np.exp(b * x)))


SIZES = np.r_[3000, np.full(8000, 3), np.full(1500, 30)]


def test_blocks_are_not_padded_to_the_longest():
    model, _ = choices(SIZES)
    parts = uncompiled.split(model)
    assert sum(a.size for term in parts.terms for a in term.rows.arrays) < 1.5 * SIZES.sum()
    assert parts.in_base == ["1 long block of y (3,000 values at each gradient)"]
    uncompiled.assert_equals_logp(model, parts)
    uncompiled.assert_every_row(model)


@pytest.mark.parametrize("row", [0, 4000], ids=["in the long block", "in a short one"])
def test_a_check_covers_every_row_of_every_block(row):
    block = np.r_[np.zeros(300, int), 1 + np.arange(5000) // 5]
    offset = np.where(np.arange(len(block)) == row, 0.0, 9.0)
    with pm.Model() as model:
        each = pm.logp(pm.Normal.dist(0, pm.Normal("b", initval=1) + offset), block % 2)
        pm.Potential("y", pt.logaddexp(pt.bincount(block, each), -1.0))
    parts = uncompiled.split(model)

    def logp(b):
        theta = np.array([b])
        return parts.base.logp(theta) + sum(
            t.totals([parts.base.phi(theta)])[0] for t in parts.terms
        )

    assert np.isfinite(logp(0.5))
    assert not logp(-0.5) > -np.inf


def test_a_score_refuses_sums_that_may_not_pair_up():
    x, search = np.random.default_rng(0).normal(size=900), np.arange(900) % 300
    with pm.Model() as model:
        u = pm.Normal("b") * x
        pm.Potential("y", u[::3].sum() - pt.log(pt.bincount(search, pt.exp(u))).sum())
    with pytest.raises(ValueError, match="one entry for each row or block"):
        tall.score(as_result(b=np.linspace(0, 0.1, 20)), model, progressbar=False)


def test_data_refuses_ragged_blocks():
    with pm.Model() as model:
        x, block = pm.Data("x", np.ones(6)), pm.Data("block", np.arange(6) // 2)
        pm.Potential("y", -(pt.zeros(500)[block].inc(pm.Normal("b") * x) ** 2))
    data = {"x": np.ones(2000), "block": np.arange(2000) % 500}
    with pytest.raises(tall.NotTallError, match="different chunks of data="):
        uncompiled.split(model, data)


@pytest.mark.slow
@pytest.mark.slowest
def test_the_posterior_and_the_score_of_choices():
    model, each = choices(SIZES)
    with model:
        idata = pm.sample(step=tall.ExactMH(), chains=2, cores=1, tune=200, random_seed=0)
    grid = np.linspace(0.6, 0.8, 201)
    table = np.array([each(b) for b in grid])
    log_weights = table.sum(axis=1) - grid**2 / 2
    weights = np.exp(log_weights - logsumexp(log_weights))
    draws = idata.posterior["b"].values
    error = np.asarray(az.mcse(draws)).item()
    assert abs(draws.mean() - weights @ grid) < 4 * error
    assert draws.std() == pytest.approx(np.sqrt(np.cov(grid, aweights=weights, ddof=0)), rel=0.07)
    # A sampler that forgot the blocks of 30 would be caught.
    forgetful = table[:, :8001].sum(axis=1)
    assert abs(draws.mean() - grid[forgetful.argmax()]) > 4 * error
    assert idata.sample_stats["rows_read"].mean() < 0.1 * len(SIZES)

    score = tall.loo(idata, model)
    np.testing.assert_allclose(
        helpers.pointwise(score), -np.log(weights @ np.exp(-table)), atol=0.01
    )
    totals = tall.total_log_likelihood(idata, model)["y"].values
    assert totals[0, 0] == pytest.approx(each(draws[0, 0]).sum())
