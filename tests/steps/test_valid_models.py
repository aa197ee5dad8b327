"""Valid models with a poor start, an edge or huge numbers; and guarantees that must hold."""

import sys

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_tall as tall
from pymc_tall.kernels.density import quietly
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.model.reader import ModelReader
from pymc_tall.proxy.likelihood import Likelihood
from tests import helpers, uncompiled
from tests.helpers import Z_LIMIT


@pytest.mark.parametrize("start", [5, 0.1])
def test_a_posterior_against_the_edge_of_the_support(start):
    y = np.random.default_rng(0).uniform(0, 3, 5000)
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.HalfFlat("t", initval=start), observed=y)
    truth = stats.pareto(len(y) - 1, scale=y.max())
    idata = helpers.sample(model, helpers.quietly(tall.ConfidenceMH, model))
    assert helpers.worst_z(idata, {"t": (truth.mean(), truth.std())}) < Z_LIMIT


def test_rows_that_underflow_at_the_initial_point_are_not_blamed():
    t = 3 * np.random.default_rng(0).weibull(1.5, 5000)
    with pm.Model() as model:
        shape = pm.HalfFlat("shape", initval=8)
        pm.Censored("t", pm.Weibull.dist(shape, 3), None, 7.0, observed=t.clip(max=7))
    grid = np.linspace(1.3, 1.7, 400)[:, None]
    rows = stats.weibull_min(grid, scale=3)
    truth = helpers.moments(grid[:, 0], np.where(t < 7, rows.logpdf(t), rows.logsf(7)).sum(axis=1))
    idata = helpers.sample(model, helpers.quietly(tall.ConfidenceMH, model))
    assert helpers.worst_z(idata, {"shape": truth}) < Z_LIMIT


def test_a_difference_of_huge_numbers_is_known_for_noise():
    y = np.random.default_rng(0).poisson(3, 500)
    with pm.Model() as model:
        a = pm.HalfCauchy("a", 5)
        pm.Potential("y", pt.gammaln(a + y) - pt.gammaln(a) - y * pt.log(a))
    parts = uncompiled.split(model)
    likelihood, (term,) = Likelihood(parts, 1.0), parts.terms
    for log_a in (0.0, 8.0, 30.0, 281.0):
        phi, batch = parts.base.phi(np.array([log_a])), likelihood.batches[0]
        truth = [np.log1p(np.arange(k) / np.exp(log_a)).sum() for k in y]
        assert (abs(term.log_likelihood(batch, phi) - truth) <= 4 * term.rounding(batch, phi)).all()
        assert likelihood.is_noise(phi) == (log_a > 8)


def test_cells_that_are_never_at_risk_are_no_kink():
    rng, starts = np.random.default_rng(0), np.arange(4)
    x = rng.normal(size=6000)
    years = rng.exponential(np.exp(1 - 0.5 * x)).clip(max=4)
    died = (years < 4)[:, None] * (np.floor(years)[:, None] == starts)
    exposed = np.clip(years[:, None] - starts, 0, 1)
    with pm.Model() as model:
        hazard = pt.outer(pt.exp(pm.Flat("b") * x), pt.exp(pm.Flat("level", shape=4)))
        pm.Poisson("died", exposed * hazard, observed=died)
    grid = np.linspace(0.4, 0.6, 300)
    totals = np.exp(grid[:, None] * x) @ exposed
    truth = helpers.moments(grid, grid * (x @ died.sum(axis=1)) - np.log(totals) @ died.sum(axis=0))
    step = helpers.quietly(tall.ConfidenceMH, model)
    idata = helpers.sample(model, step)
    assert helpers.worst_z(idata, {"b": truth}) < Z_LIMIT
    assert idata.sample_stats["rows_read"].mean() < min(3000, 5 * step.plan.rows_per_draw + 100)


WALLS = {
    "switch": lambda mu, y: pt.switch(mu < 0, -20.0, 0.0),
    "window": lambda mu, y: -20.0 * ((mu < 0) & (mu > -0.002)),
    "floor": lambda mu, y: 20 * pt.floor(mu),
    "in the rows": lambda mu, y: pt.switch(mu < 0, -abs(y) / 100, 0),
    "kink": lambda mu, y: pt.switch(mu < 0, mu, 0.0),
    "far": lambda mu, y: pt.switch(mu < -5, -20.0, 0.0),
}


@pytest.mark.parametrize("wall", WALLS)
def test_gradient_methods_refuse_a_jump_that_the_pilot_never_crosses(wall):
    y = helpers.toy_data("gaussian", 2000)
    with pm.Model() as model:
        mu = pm.Normal("mu", initval=0.1)
        pm.Normal("y", mu, observed=y - y.mean() + 0.09)
        pm.Potential("wall", WALLS[wall](mu, y))
    if wall in ("kink", "far"):
        helpers.quietly(tall.SGLD, model)
    else:
        with pytest.raises(tall.NotTallError, match="log-density jumps"):
            tall.SGLD(model=model)


@pytest.mark.parametrize("by", ["rows", "pass"])
def test_a_bound_that_is_broken_raises_however_small_it_is(by):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Flat("a")), observed=rng.poisson(2, 100_000))
    residuals = uncompiled.bounded(uncompiled.split(model), sd=5e-4)
    point = uncompiled.random_point(residuals.proxy, rng, 0.3)
    bound = residuals.point_bound(point)
    assert bound.largest < 1e-7

    def read():
        point.total = None
        sample = residuals.draw(residuals.point_bound(point), 100, rng)
        return residuals.at(sample, point) if by == "rows" else residuals.totals(point)

    read()
    point.position.radii[:] /= 100 ** (1 / 3)
    with pytest.raises(RuntimeError, match="beyond its bound"):
        read()


@pytest.mark.slow
@pytest.mark.slowest
def test_an_explicit_bound_runs_its_own_test():
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 0.5, 20_000)
    with pm.Model() as model:
        mu = pm.Normal("a", 0, 5) + pm.HalfNormal("b", 5) * x ** pm.Normal("c")
        pm.Normal("y", mu, observed=1 + 2 * x**0.4 + rng.normal(size=len(x)))
    plans = [helpers.quietly(tall.ConfidenceMH, model, bound=b).plan for b in ("auto", "betting")]
    assert ["cells" in str(plan) for plan in plans] == [True, False]
    assert "decision is that of the full data" in plans[0].guarantee


RAISING = {
    "index": lambda mu: pt.as_tensor([0.0, 1.0])[2 * (mu < -0.01)],
    "singular": lambda mu: 1e-9 * pt.linalg.inv(pt.eye(2) * (mu > -0.01)).sum(),
}


@pytest.mark.parametrize("error", RAISING)
def test_a_graph_that_raises_is_impossible_there_and_prints_nothing(error, capfd, monkeypatch):
    y = helpers.toy_data("gaussian", 2000)
    with pm.Model() as model:
        mu = pm.Normal("mu", initval=0.01)
        pm.Normal("y", mu, observed=y - y.mean())
        pm.Potential("raises", RAISING[error](mu))
    prior = ModelReader(model).split().base.prior
    raised = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "unraisablehook", raised.append)
        State.at(prior, np.array([-1.0]))
    assert raised
    with quietly():
        assert [State.at(prior, np.array([x])).logp > -np.inf for x in (1.0, -1.0)] == [True, False]
    draws = helpers.sample(model, helpers.quietly(tall.ExactMH, model)).posterior["mu"]
    assert draws.min() >= -0.01
    assert "Exception ignored" not in capfd.readouterr().err
