"""Random models with a known marginal. No fit may be wrong in silence."""

import warnings

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_tall as tall
from pymc_tall.fit.search.modes import Search
from tests import helpers

pytestmark = pytest.mark.slow

SIGNALS = [  # of the parameter u and a covariate t in (0, 1), with m as NumPy or PyTensor
    lambda u, t, m: 4 * (u - 0.5) * (u + 0.4) * t,  # two roots
    lambda u, t, m: m.exp(-(((2 * t - 1 - u) / 0.05) ** 2)),  # a narrow peak
    lambda u, t, m: m.sin((40 + 30 * u) * t),  # side lobes
    lambda u, t, m: m.cos(7 * u) * t,  # a few equal turns
    lambda u, t, m: 5 * (u * t) ** 2,  # a sign, behind a valley that may be shallow
    lambda u, t, m: u * t,  # only the prior can make a second mode
]
PRIORS = [  # a mixture of two normals: its means, and its sds
    ([0.1, 0.1], [0.5, 0.5]),
    ([0.0, 0.0], [1e-4, 0.5]),
    ([-0.6, 0.4], [0.15, 0.15]),
]


def curve(rng):
    """Given u the model is Gaussian, with or without group effects."""
    signal, (means, sds) = (x[rng.integers(len(x))] for x in (SIGNALS, PRIORS))
    has_groups, t = rng.random() < 0.4, rng.uniform(0, 1, size := 40)
    groups, true = int(rng.choice([50, 200] if has_groups else [150, 2500])), rng.uniform(-0.8, 0.8)
    y = signal(true, t, np) + rng.normal(size=(groups, size))
    y += has_groups * rng.normal(size=(groups, 1))
    grid = np.unique([*np.linspace(-2.5, 2.5, 100_001), *np.linspace(-1e-3, 1e-3, 401)])
    left = y.mean(axis=0) - signal(grid[:, None], t, np)
    squares = (left**2).sum(axis=1) - has_groups * left.sum(axis=1) ** 2 / (1 + size)
    prior = special.logsumexp(stats.norm.logpdf(grid[:, None], means, sds), axis=1)
    with pm.Model() as model:
        u = pm.NormalMixture("u", w=[0.5, 0.5], mu=means, sigma=sds)
        effects = pm.Normal("e", shape=groups)[np.arange(y.size) // size] if has_groups else 0
        pm.Normal("y", signal(u, np.tile(t, groups), pt) + effects, observed=y.ravel())
    return model, grid, prior - groups * squares / 2


def hierarchy(rng):
    """The scale u has a second mode where the outcomes are far from the prior of their mean."""
    groups, size = int(rng.choice([10, 60, 300])), rng.choice([5, 80])
    level, spread = rng.choice([0, 10, 30]), rng.choice([0.1, 0.5, 3])
    y = rng.normal(rng.normal(level, spread, (groups, 1)), size=(groups, size))
    grid, means = np.geomspace(1e-5, 300, 20_000), y.mean(axis=1)
    v = grid**2 + 1 / size
    logp = stats.norm.logpdf(means.mean(), 0, (1 + v / groups) ** 0.5) - np.log1p(grid**2)
    logp -= ((groups - 1) * np.log(v) + groups * means.var() / v) / 2
    with pm.Model() as model:
        mu, u, is_centred = pm.Normal("mu"), pm.HalfCauchy("u", 1), rng.random() < 0.5
        a = pm.Normal("a", *([mu, u] if is_centred else [0, 1]), shape=groups)
        a = a if is_centred else mu + u * a
        pm.Normal("y", a[np.arange(y.size) // size], observed=y.ravel())
    return model, grid, logp


def verdict(seed):
    """Compare the shares of the draws below the true quartiles."""
    model, grid, logp = (curve if seed % 3 else hierarchy)(np.random.default_rng(seed))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tall.TallWarning)
        idata = helpers.sample(model, tall.ConfidenceMH(model=model), tune=100, var_names=["u"])
    cdf = np.cumsum(special.softmax(logp + np.log(np.gradient(grid))))
    ranks = np.interp(idata.posterior["u"].values, grid, cdf)
    if max(helpers.share_z(ranks < p, p) for p in (0.25, 0.5, 0.75)) < helpers.Z_LIMIT:
        return "right"
    is_told = az.rhat(idata)["u"] > 1.05 or any("modes" in str(w.message) for w in caught)
    return "told" if is_told else "silently wrong"


@pytest.mark.parametrize("first", [0, *helpers.slowest(*range(6, 120, 6))])
def test_six_random_models(first):
    verdicts = [verdict(seed) for seed in range(first, first + 6)]
    assert "silently wrong" not in verdicts
    assert verdicts.count("right") >= 5


def test_one_climb_for_all_chains_is_caught(monkeypatch):
    monkeypatch.setattr(Search, "_has_proof", lambda _: True)
    assert any(verdict(seed) == "silently wrong" for seed in range(12))
