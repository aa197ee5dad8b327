"""Posteriors on which a chain could freeze or miss a tail: right draws, or a clear message."""

import logging
import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_tall as tall
from pymc_tall.fit.job import Job
from pymc_tall.fit.search import scales
from pymc_tall.model.reader import ModelReader
from tests import helpers
from tests.helpers import Z_LIMIT, mcse, quietly, sample, worst_z

pytestmark = pytest.mark.slow

N = 20_000


def tail_z(draws, point, share):
    below = 1.0 * (draws < point)
    return abs(below.mean() - share) / max(mcse(below), (share / below.size) ** 0.5 / 2)


@pytest.mark.parametrize("kind", ["identical", "exposures", "one group"])
def test_no_events_leave_a_long_tail(kind):
    rng = np.random.default_rng(0)
    exposure = np.ones(N) if kind == "identical" else rng.uniform(0.5, 1.5, N)
    group = np.arange(N) % 2 * (kind == "one group")
    with pm.Model() as model:
        rate = pm.Gamma("p", 0.5, 1, shape=2)[group] if group.any() else pm.Gamma("p", 0.5, 1)
        pm.Poisson("y", rate * exposure, observed=group * rng.poisson(exposure))
    step = quietly(tall.ConfidenceMH, model, way="proxy")  # the tail is the proxy's to miss
    draws = np.atleast_3d(
        sample(model, step, draws=1500 if kind == "identical" else 600).posterior["p"]
    )
    truth = stats.gamma(0.5, scale=1 / (1 + exposure[group == 0].sum()))
    assert tail_z(draws[..., 0], truth.ppf(0.025), 0.025) < Z_LIMIT
    assert step.plan.exact_rows <= (group == 0).sum()
    assert kind != "identical" or step.plan.rows_per_draw < 100


@pytest.mark.slowest
def test_rates_by_group_under_vague_priors():
    rng = np.random.default_rng(0)
    year, x = rng.geometric(0.35, 3 * N).clip(1, 16) - 1, rng.normal(1, 1, 3 * N)
    died = rng.poisson(0.003 * np.exp(x))
    with pm.Model() as model:
        rate = pm.Gamma("hazard", 0.01, 0.01, shape=16)[year] * pt.exp(pm.Normal("b", 0, 10) * x)
        pm.Poisson("died", rate, observed=died)
    b, deaths = np.linspace(0.7, 1.3, 201), np.bincount(year, died)
    assert deaths.min() == 0
    risks = np.array([np.bincount(year, np.exp(slope * x)) for slope in b]) + 0.01
    logp = b * (died @ x) - np.log(risks) @ (deaths + 0.01) - b**2 / 200
    idata = sample(model, quietly(tall.ConfidenceMH, model))
    assert worst_z(idata, {"b": helpers.moments(b, logp)}) < Z_LIMIT
    means = special.softmax(logp) @ ((deaths + 0.01) / risks)
    for k in np.flatnonzero(deaths):
        draws = idata.posterior["hazard"].values[..., k]
        assert abs(draws.mean() - means[k]) < Z_LIMIT * mcse(draws)


def test_each_entry_of_a_variable_can_be_a_scale():
    k = np.arange(600) % 60
    with pm.Model() as model:
        b, s = pm.Normal("b", shape=2), pm.HalfNormal("s", shape=4)
        outer, inner = pm.Normal("zc", shape=(6, 2)) * s[:2], pm.Normal("zk", shape=(60, 2)) * s[2:]
        own = b + outer[k % 6] + inner[k]
        pm.Normal("y", own[:, 0] + own[:, 1] * np.sin(np.arange(600)), observed=np.zeros(600))
    split = ModelReader(model).split()
    found = scales.find_scales(Job(split))
    assert list(np.flatnonzero(found)) == [2, 3, 4, 5]


@pytest.mark.parametrize("degree", [2, 3])
def test_powers_of_the_raw_year(degree):
    rng = np.random.default_rng(0)
    t = rng.uniform(2015, 2025, N)
    x, y = np.vander(t, degree + 1), 0.02 * (t - 2020) ** 2 + rng.normal(size=N)
    with pm.Model() as model:
        pm.Normal("y", x @ pm.Normal("b", 0, 1e9, shape=degree + 1), observed=y)
    if degree == 3:
        with pytest.raises(ValueError, match=r"ill-conditioned.*\['b'\].*Centre"):
            tall.ConfidenceMH(model=model)
    else:
        q, r = np.linalg.qr(x)
        truth = np.linalg.solve(r, q.T @ y), np.linalg.norm(np.linalg.inv(r), axis=1)
        assert worst_z(sample(model, tall.ConfidenceMH(model=model)), {"b": truth}) < Z_LIMIT


def with_outlier(slope):
    rng = np.random.default_rng(0)
    x = rng.normal(size=N)
    y = rng.random(N) < special.expit(slope * x)
    x[7], y[7] = 1e6, False
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("b", 0, 2) * x, observed=y)
    b = np.linspace(-0.004 if slope else -0.06, 2e-5, 1001)
    logp = [(y * x * slope - np.logaddexp(0, x * slope)).sum() for slope in b]
    return model, {"b": helpers.moments(b, np.array(logp))}


def test_one_outlier_that_overrules_all_other_rows():
    model, truth = with_outlier(1)
    assert worst_z(sample(model, tall.ConfidenceMH(model=model)), truth) < Z_LIMIT


@pytest.mark.parametrize(("outcome", "far", "count"), [("binary", 1e5, 1), ("count", 9999, 5)])
def test_sentinels_in_a_predictor_leave_the_other_rows_to_the_proxy(outcome, far, count):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(20 * N, 8))
    is_binary = outcome == "binary"
    y = rng.random(len(x)) < special.expit(x[:, 0]) if is_binary else rng.poisson(1.35 ** x[:, 0])
    x[:count, 0], y[:count] = far, 0
    with pm.Model() as model:
        eta = x @ pm.Normal("b", shape=8)
        if is_binary:
            pm.Bernoulli("y", logit_p=eta, observed=y)
        else:
            pm.Poisson("y", pt.exp(eta), observed=y)
    step = quietly(tall.ConfidenceMH, model, way="proxy")
    assert step.plan.exact_rows == count
    assert step.plan.rows_per_draw < 1000


def test_an_overflow_that_pymc_rewrites_away_is_no_edge_of_the_support():
    rng = np.random.default_rng(0)
    x = rng.normal(size=5 * N)
    y = rng.normal(x)
    x[7] = y[7] = 712  # exp overflows there at a slope of 0.997, which is in the posterior
    with pm.Model():
        eta = pm.Normal("b") * x
        pm.Normal("y", eta * (pt.exp(eta) * pt.exp(-eta)), observed=y)
        with pytest.raises(tall.NotTallError, match="overflows within the posterior"):
            tall.ConfidenceMH()


def test_rates_with_a_gamma_prior_of_unknown_shape():
    rng = np.random.default_rng(0)
    group, exposure = rng.integers(40, size=10 * N), rng.gamma(2, 1e-3, 10 * N)
    y = rng.poisson(exposure * rng.gamma(20, 0.05, 40)[group])
    with pm.Model() as model:
        rate = pm.Gamma("rate", pm.Exponential("a", 0.1), pm.Exponential("b", 0.1), shape=40)
        pm.Poisson("y", exposure * rate[group], observed=y)
    a, b = (x.ravel() for x in np.meshgrid(*[np.geomspace(1, 100, 200)] * 2))
    events, risk = np.bincount(group, y), np.bincount(group, exposure)
    shapes = a[:, None] + events
    logp = (special.gammaln(shapes) - shapes * np.log(b[:, None] + risk)).sum(axis=1)
    logp += 40 * (a * np.log(b) - special.gammaln(a)) - (a + b) / 10 + np.log(a * b)
    idata = sample(model, quietly(tall.ConfidenceMH, model))
    assert worst_z(idata, {"a": helpers.moments(a, logp), "b": helpers.moments(b, logp)}) < Z_LIMIT
    assert idata.sample_stats["n_steps"].mean() < 50  # in a funnel, it is 500


@pytest.mark.parametrize("method", [tall.SGLD, tall.SGHMC])
def test_diffusions_warn_of_a_wall_before_and_while_they_run(method, caplog):
    model, _ = with_outlier(0)
    with pytest.warns(tall.TallWarning, match="wall.*outlier"):
        step = method(model=model)
    with caplog.at_level(logging.WARNING):
        sample(model, step, draws=200, chains=1)
    assert "draws stray" in caplog.text


@pytest.mark.parametrize("likelihood", ["Gamma", "Weibull"])
def test_a_row_that_is_possible_only_at_the_initial_point(likelihood):
    y = np.random.default_rng(0).gamma(2, 0.5, N)
    y[77] = 0
    with pm.Model():
        getattr(pm, likelihood)("y", pm.HalfNormal("a"), 2, observed=y)
        with pytest.raises(tall.BadDataError, match="Row 77 of 'y'"):
            tall.ConfidenceMH()


def test_a_change_point():
    t = np.linspace(0, 1, N)
    y = 0.3 * (t > 0.4) + np.random.default_rng(0).normal(size=N)
    with pm.Model() as model, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pm.Normal("y", pt.switch(t > pm.Uniform("tau"), 0.3, 0), observed=y)
        step = tall.ConfidenceMH()
        tall.ConfidenceMH(way="proxy", steps_per_draw=20)  # it warns of its cost, with the cause
    assert "jumps" in " ".join(str(warning.message) for warning in caught)
    assert step.plan.rows_per_draw < 10 * N * step._recipe.first_steps  # trajectories stay short
    truth = helpers.moments(t + 0.5 / N, np.cumsum((y - 0.3) ** 2 - y**2) / 2)
    # Much of the variance comes from rare, distant values, which a short run never sees.
    assert worst_z(sample(model, step, draws=4000), {"tau": truth}) < Z_LIMIT


@pytest.mark.parametrize(
    ("prior", "name"),
    [
        (lambda: 0 * pm.Flat("unused") + pm.Normal("mu"), "unused"),
        (lambda: pm.Flat("a", shape=4)[np.arange(N) % 3], r"a\[3\]"),
    ],
)
def test_an_improper_posterior_is_named(prior, name):
    with pm.Model():
        pm.Normal("y", prior(), observed=helpers.toy_data("gaussian", N))
        with pytest.raises(ValueError, match=f"improper.*'{name}'"):
            tall.ConfidenceMH()


def test_a_chain_that_freezes_in_tuning_starts_again(monkeypatch):
    model, truth = helpers.normal(helpers.toy_data("gaussian", 3000))
    step, chains = quietly(tall.ExactMH, model), []
    new_chain = step._recipe.chain

    def first_is_frozen(theta, rng):
        chains.append(new_chain(theta, rng))
        chains[0].test = chains[0].tuning_test = lambda decision: False
        return chains[-1]

    monkeypatch.setattr(step._recipe, "chain", first_is_frozen)
    assert worst_z(sample(model, step, chains=1), truth) < Z_LIMIT
    assert len(chains) == 2


def test_a_run_that_has_failed_keeps_its_draws_and_says_so(monkeypatch):
    model = helpers.logistic()
    step = tall.ConfidenceMH(model=model)
    monkeypatch.setattr(step, "_recipes", [step._recipe.with_test(lambda d: False)])
    with pytest.warns(tall.TallWarning, match="stuck|disagree"):
        idata = sample(model, step)
    assert idata.posterior.sizes["draw"] == 500
    assert all(words in idata.posterior.attrs["pymc_tall_warnings"] for words in ("stuck", "R-hat"))
    with pytest.warns(tall.TallWarning, match="chains disagree: R-hat is .* for 'beta'"):
        tall.loo(idata, model)


def test_a_chain_that_halts_later_warns_once(monkeypatch, caplog):
    model, decisions = helpers.logistic(), iter(range(10**6))
    step = tall.ConfidenceMH(model=model)
    monkeypatch.setattr(step, "_recipes", [step._recipe.with_test(lambda d: next(decisions) < 200)])
    with caplog.at_level(logging.WARNING):
        sample(model, step, chains=1)
    assert sum("stuck" in record.message for record in caplog.records) == 1
