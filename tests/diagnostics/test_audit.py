"""The audit catches wrong draws, and seldom right ones."""

from functools import cache

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_tall as tall
from pymc_tall.diagnostics.audit import _judge
from tests import helpers


@cache
def fitted():
    model = helpers.logistic(5000)
    return model, helpers.quietly(tall.ExactMH, model), helpers.quietly(tall.NaiveMH, model)


def distorted(idata, shift=0.0, width=1.0):
    """Return the draws with the first coefficient shifted, in sds, and widened."""
    beta = idata.posterior["beta"].copy()
    first = beta.values[..., 0]
    first[:] = first.mean() + shift * first.std() + width * (first - first.mean())
    return {"posterior": xr.Dataset({"beta": beta})}


def test_it_measures_a_shift_and_a_width():
    model, exact, _ = fitted()
    idata = helpers.sample(model, exact)
    assert tall.audit(idata, model).passed
    with model:
        report = tall.audit(distorted(idata, shift=0.5, width=1.3))
    assert not report.passed
    first = report.table.loc["beta[0]"]
    assert first.flagged
    assert abs(first.bias - 0.5) < 4 * first.bias_se
    assert abs(first.width - 1.3) < 4 * first.width_se
    assert "FAILED" in repr(report)
    assert "mode" in repr(report)


@pytest.mark.slow
@pytest.mark.slowest
def test_twenty_seeds():
    model, exact, naive = fitted()
    with model:
        nuts = pm.NUTS()
    flagged = dict.fromkeys(["naive", "shifted", "widened", "exact", "nuts"], 0)
    for seed in range(20):
        steps = {"naive": naive, "exact": exact, "nuts": nuts}
        runs = {name: helpers.sample(model, s, random_seed=seed) for name, s in steps.items()}
        runs["shifted"] = distorted(runs["exact"], shift=0.3)
        runs["widened"] = distorted(runs["exact"], width=1.3)
        for name, idata in runs.items():
            flagged[name] += not tall.audit(idata, model).passed
    print(flagged)
    assert min(flagged["naive"], flagged["shifted"], flagged["widened"]) >= 19
    assert max(flagged["exact"], flagged["nuts"]) <= 1


def gaussian_audit(rng, d, lag=0.0, shuffle=False):
    """Audit an autoregression whose target is a correlated Gaussian."""
    root = np.linalg.cholesky(0.2 * np.eye(d) + 0.8)
    z = rng.normal(size=(4, 250, d))
    for t in range(1, 250):
        z[:, t] = lag * z[:, t - 1] + np.sqrt(1 - lag**2) * z[:, t]
    thetas = z @ root.T
    if shuffle:  # the marginals stay right
        thetas = rng.permuted(thetas, axis=1)
    return _judge(thetas, -thetas @ np.linalg.inv(root @ root.T), list(map(str, range(d))))


@pytest.mark.parametrize(("d", "lag", "runs"), [(2, 0.0, 300), (2, 0.6, 300), (150, 0.0, 5)])
def test_false_alarms_are_rare(d, lag, runs):
    rng = np.random.default_rng(0)
    alarms = sum(not gaussian_audit(rng, d, lag).passed for _ in range(runs))
    assert alarms <= 0.005 * runs + 3 * np.sqrt(0.005 * runs)


def test_lost_correlations_and_slow_chains_fail():
    rng = np.random.default_rng(0)
    assert not gaussian_audit(rng, 3, shuffle=True).passed
    assert not gaussian_audit(rng, 3, lag=0.99).passed


def test_a_constrained_model_that_does_not_split():
    y = np.random.default_rng(0).normal(size=300)
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma")
        pm.Potential("tied", pm.logp(pm.Normal.dist(0, 1), (y / sigma).cumsum() / 300))
        idata = helpers.sample(model, pm.NUTS(target_accept=0.95))
    assert tall.audit(idata, model).passed
    doubled = {"posterior": xr.Dataset({"sigma": 2 * idata.posterior["sigma"]})}
    assert tall.audit(doubled, model).table.loc["sigma_log__", "flagged"]


def test_bad_input():
    model, exact, _ = fitted()
    idata = helpers.sample(model, exact, draws=100)
    with pytest.raises(ValueError, match=r"lacks .*\['mu', 'log_sigma'\]"):
        tall.audit(idata, helpers.normal(np.arange(100.0))[0])
    with pytest.raises(ValueError, match="shape"):
        tall.audit(idata, helpers.logistic(5000, d=4))
    with pytest.raises(ValueError, match="Draw 0 of chain 0 is NaN"):
        tall.audit(distorted(idata, shift=np.nan), model)


def test_it_says_when_it_cannot_tell():
    # Many steep ripples leave the mean and the spread alone, and drown them in the gradient.
    thetas = np.random.default_rng(0).normal(size=(4, 250, 1))
    report = _judge(3 * thetas, -3 * thetas + 1000 * np.cos(3e5 * thetas), ["a"])
    assert not report.passed
    assert not report.table.flagged.any()
    assert "CANNOT TELL" in repr(report)
