"""Each combiner against its closed form, and ``sample_shards`` from end to end."""

from functools import cache

import dask.array as da
import numpy as np
import pymc as pm
import pytest
from scipy import optimize, stats

import pymc_tall as tall
from pymc_tall.model.base import Base
from pymc_tall.rows.memory import MemoryRows
from pymc_tall.shards import centres, concerns, gaussian, kernel_products
from tests import helpers

pytestmark = pytest.mark.slow

N, SHARDS = 4000, 4
Y = np.sort(np.random.default_rng(0).normal(1, 1, N))  # sorted, as real tables are
PRIOR_SD = 0.03  # strong enough that a prior counted once for each shard would show
TRUTH = Y.sum() / (N + PRIOR_SD**-2), (N + PRIOR_SD**-2) ** -0.5
QUIET = {"random_seed": 1, "progressbar": False}


def normal_mean(y, prior_sd=PRIOR_SD):
    with pm.Model() as model:
        pm.Normal("obs", pm.Normal("mu", 0, prior_sd), observed=pm.Data("y", y))
    return model


def errors(draws, mean, sd):
    return abs(draws.mean() - mean) / sd, abs(draws.std() / sd - 1)


@pytest.mark.filterwarnings("error::pymc_tall.TallWarning")
@pytest.mark.parametrize(
    "combine",
    ["consensus", "parametric", "wasp", *helpers.slowest("nonparametric", "semiparametric", "ep")],
)
def test_a_gaussian_model(combine):
    idata = tall.sample_shards(normal_mean(Y), shards=SHARDS, combine=combine, **QUIET)
    mean, sd = errors(idata.posterior["mu"].values, *TRUTH)
    print(combine, mean, sd)
    # Each shard's moments come from about 1,500 effective draws, and their errors add up.
    assert mean < helpers.Z_LIMIT * (SHARDS / 1500) ** 0.5
    assert sd < helpers.Z_LIMIT * (SHARDS / 3000) ** 0.5


def test_a_prior_that_is_not_shared_out_is_caught(monkeypatch):
    adjusted = Base.adjusted
    monkeypatch.setattr(Base, "adjusted", lambda self, _, *rest: adjusted(self, 1.0, *rest))
    with pytest.warns(tall.TallWarning, match="sds off"):
        idata = tall.sample_shards(normal_mean(Y), shards=SHARDS, **QUIET)
    assert errors(idata.posterior["mu"].values, *TRUTH)[0] > 1


@cache
def unequal_gaussians():
    rng = np.random.default_rng(0)
    means = rng.normal(0, 0.5, (3, 2))
    covariances = np.array([[[1, r], [r, 1]] for r in (0.6, 0, -0.3)]) * [[[1]], [[2]], [[0.7]]]
    draws = np.array([rng.multivariate_normal(*shard, 8000) for shard in zip(means, covariances)])
    return means, covariances, draws


@pytest.mark.parametrize(
    "combiner",
    [
        gaussian.consensus,
        gaussian.parametric,
        kernel_products.nonparametric,
        kernel_products.semiparametric,
    ],
)
def test_a_product_of_unequal_gaussians(combiner):
    means, covariances, draws = unequal_gaussians()
    precisions = np.linalg.inv(covariances)
    covariance = np.linalg.inv(precisions.sum(axis=0))
    mean = covariance @ np.einsum("sij,sj->i", precisions, means)
    white = np.linalg.inv(np.linalg.cholesky(covariance))
    for thetas, right in [
        (combiner(draws, np.random.default_rng(0)), True),
        (draws.mean(0), False),
    ]:
        z = (thetas - mean) @ white.T
        worst = max(np.abs(z.mean(axis=0)).max(), np.abs(np.cov(z.T) - np.eye(2)).max() / 2**0.5)
        assert (worst < helpers.Z_LIMIT * (3 / 4000) ** 0.5) == right


def test_kernel_products_follow_a_skew_that_gaussian_fits_miss():
    rng, truth = np.random.default_rng(0), stats.gamma(3 * (2 - 1) + 1, scale=1 / 3)
    draws = rng.gamma(2, size=(3, 4000, 1))
    assert errors(kernel_products.nonparametric(draws, rng), truth.mean(), truth.std())[0] < 0.25
    assert errors(gaussian.parametric(draws, rng), truth.mean(), truth.std())[0] > 0.75


def test_the_median_of_gaussians():
    """For Gaussians of unit variance the kernel's means have a closed form."""
    means = np.array([-3, -1, 0.5, 2, 3.5, 300])
    draws = means[:, None, None] + stats.norm.ppf((np.arange(500) + 0.5) / 500)[:, None]
    squares = (means[:, None] - means) ** 2
    scale = 2 + np.median(squares[np.triu_indices(6, 1)])
    gram = np.exp(-squares / (2 * (scale + 2))) / np.sqrt(1 + 2 / scale)

    def distances(w):
        return np.sqrt(gram.diagonal() - 2 * gram @ w + w @ gram @ w).sum()

    inner = optimize.minimize(lambda w: distances(w), np.full(6, 1 / 6), tol=1e-10).x
    expected = 1 / np.sqrt(gram.diagonal() - 2 * gram @ inner + inner @ gram @ inner)
    expected *= expected > expected.sum() / 12
    np.testing.assert_allclose(
        centres.median_proportions(draws), expected / expected.sum(), atol=0.01
    )
    assert expected[-1] == 0


@pytest.mark.slowest
def test_the_median_survives_a_corrupt_shard():
    y = Y.copy()
    y[17] = 1e4
    found = {}
    for combine in ("median", "consensus"):
        with pytest.warns(tall.TallWarning, match="disagree.*standard errors from"):
            idata = tall.sample_shards(normal_mean(y, 100), shards=8, combine=combine, **QUIET)
        found[combine] = errors(idata.posterior["mu"].values, Y.mean(), N**-0.5)[0]
    assert found["median"] < 4 < 100 < found["consensus"]


def test_the_result_is_like_that_of_pm_sample():
    def build(n):
        with pm.Model(coords={"side": ["left", "right"]}) as model:
            mu, sigma = pm.Normal("mu", dims="side"), pm.HalfNormal("sigma")
            pm.Deterministic("gap", mu[1] - mu[0])
            pm.Normal("obs", mu[pm.Data("g", side[:n])], sigma, observed=pm.Data("y", Y[:n]))
        return model

    side = np.arange(N) % 2
    data = {"y": da.from_array(Y, 700), "g": da.from_array(side, 900)}
    with build(6):
        idata, again = (
            tall.sample_shards(shards=3, data=data, draws=200, chains=2, **QUIET) for _ in "12"
        )
    model = build(N)
    exact = helpers.sample(model, tall.ExactMH(model=model))
    assert type(idata) is type(exact)
    assert dict(idata.posterior.sizes) == {"chain": 2, "draw": 200, "side": 2}
    assert list(idata.posterior["side"].values) == ["left", "right"]
    assert set(idata.posterior.data_vars) == {"mu", "sigma", "gap"}
    np.testing.assert_array_equal(idata.posterior["mu"], again.posterior["mu"])
    assert tall.compare({"exact": exact, "shards": idata}).mean_error.max() < 0.35


@pytest.mark.parametrize("combine", ["consensus", *helpers.slowest("ep")])
@pytest.mark.slowest
def test_logistic_regression_in_eight_shards(combine):
    model = helpers.logistic(100_000, 5)
    full = helpers.sample(model, tall.ExactMH(model=model), draws=4000)
    combined = tall.sample_shards(model, shards=8, combine=combine, random_seed=1)
    found = tall.compare({"full": full, "shards": combined}).loc["shards"]
    assert found.mean_error < 0.2
    assert found.sd_error < 0.15


def test_each_row_is_dealt_once():
    hands = MemoryRows([np.arange(103)[:, None]], 103, 16).deal(5, np.random.default_rng(0))
    assert sorted(hand.n for hand in hands) == [20, 20, 21, 21, 21]
    assert sorted(np.concatenate([hand.arrays[0] for hand in hands]).ravel()) == list(range(103))


def test_bad_input():
    for options in ({"shards": 1}, {"shards": 2, "combine": "mean"}, {"shards": N}):
        with pytest.raises(ValueError, match=list(options)[-1]):
            tall.sample_shards(normal_mean(Y), **options)
    y = Y.copy()
    y[3210] = np.inf
    with pytest.raises(tall.BadDataError, match="Row 3210"):
        tall.sample_shards(normal_mean(y), shards=2)


def test_draws_that_are_half_an_sd_off_are_warned_of():
    rng = np.random.default_rng(0)
    for bias, count in ((0.0, 0), (0.45, 1)):
        thetas = rng.normal([bias, 0, 0], [0.85, 1, 1], (4000, 3))
        said = list(concerns.about_result(thetas, thetas[::100], -thetas[::100]))
        assert len([text for text in said if "sds off" in text]) == count
