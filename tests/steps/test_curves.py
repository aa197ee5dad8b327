"""Curves whose posterior is a bent ridge, sampled on cells."""

import pickle
from functools import cache

import numpy as np
import pymc as pm
import pytest

import pymc_tall as tall
from pymc_tall.fit.cells import way as curves
from pymc_tall.proxy.proxy import Proxy
from tests.helpers import Z_LIMIT, moments, quietly, sample, slow, worst_z

pytestmark = pytest.mark.slow

N = 50_000


def saturation():
    """A curve seen before it levels off, with the truth by quadrature over its rate."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, N)
    y = rng.normal(4 * -np.expm1(-0.5 * x), 1)
    with pm.Model() as model:
        rate = pm.LogNormal("rate", 0, 0.7)
        pm.Normal("y", pm.Normal("top", 0, 10) * (1 - pm.math.exp(-rate * x)), observed=y)
    rates = np.linspace(0.05, 1.2, 600)
    shapes = (-np.expm1(-k * x) for k in rates)
    precision, shift = np.array([(s @ s + 0.01, s @ y) for s in shapes]).T
    logp = (shift**2 / precision - np.log(precision) - (np.log(rates) / 0.7) ** 2) / 2 - np.log(
        rates
    )
    top, spread = moments(shift / precision, logp)
    top_sd = np.sqrt(spread**2 + moments(1 / precision, logp)[0])
    return model, {"rate": moments(rates, logp), "top": (top, top_sd)}


@cache
def fitted(method):
    model, truth = saturation()
    return model, method(model=model), truth


@pytest.mark.parametrize("method", [tall.ConfidenceMH, *slow(tall.ExactMH)])
def test_a_bent_ridge_is_right_and_cheap(method):
    model, step, truth = fitted(method)
    assert "cells" in repr(step.plan)
    idata = sample(model, step, draws=1000)
    assert worst_z(idata, truth) < Z_LIMIT
    assert idata.sample_stats["rows_read"].mean() < 0.05 * N


@pytest.mark.parametrize("tested", [True, False])
def test_coarse_cells_cost_passes_and_not_correctness(tested, monkeypatch):
    monkeypatch.setattr("pymc_tall.formula.interpolation._MOST_NODES", 2)
    monkeypatch.setattr(curves, "_ERROR", 2000)
    if not tested:
        monkeypatch.setattr(curves, "squeeze_test", lambda _: True)
    model, truth = saturation()
    step = quietly(tall.ConfidenceMH, model, way="cells")
    idata = sample(model, step, tune=50, draws=2000)  # so poor a proxy makes the chains slow
    assert (worst_z(idata, truth) < Z_LIMIT) == tested
    assert (idata.sample_stats["full_passes"].mean() > 0.5) == tested


def test_each_decision_is_the_full_data_decision():
    recipe, rng = fitted(tall.ConfidenceMH)[1]._recipe, np.random.default_rng(0)
    chain = recipe.dispersed(rng)
    for _ in range(100):
        chain.advance(1)
        if move := chain.propose():
            d = tall.Decision(move, chain.residuals, rng)
            d.threshold = d.total() + rng.choice([-1, 1]) * 10 ** rng.uniform(-7, 0)
            assert chain.test(d) == (d.total() > d.threshold)


def test_a_pass_that_breaks_the_bound_is_an_error(monkeypatch):
    model, step, _ = fitted(tall.ConfidenceMH)
    total = Proxy.direct_total
    monkeypatch.setattr(Proxy, "direct_total", lambda self, phi: total(self, phi) + 1)
    chain = step._recipe.dispersed(np.random.default_rng(0))
    with pytest.raises(RuntimeError, match="beyond its bound"):
        chain.residuals.totals(chain.point)
    with pytest.raises(RuntimeError, match="beyond its bound"):
        tall.ConfidenceMH(model=model)


def test_cells_are_not_used_where_a_node_could_be_impossible(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, N)
    with pm.Model() as model:
        start = pm.Normal("start", -0.5, 1)
        pm.Poisson("y", 3 * (x - start), observed=rng.poisson(3 * x))
    found, has_wall = [], curves._has_wall
    monkeypatch.setattr(curves, "_has_wall", lambda *a: found.append(has_wall(*a)) or found[-1])
    with pytest.raises(tall.NotTallError, match="edge of the support"):
        tall.ExactMH(model=model, way="cells")
    assert found
    assert all(found)


def test_cells_survive_pickling_and_a_temperature():
    model, step, truth = fitted(tall.ConfidenceMH)
    proxy = step._recipe.setup.proxy
    phi = step._recipe.setup.pilot.phis[0]
    assert pickle.loads(pickle.dumps(proxy)).error_bound(phi) == proxy.error_bound(phi)
    hot = quietly(tall.ExactMH, model, temperature=2)
    assert hot._recipe.setup.proxy.direct[0].counts.sum() == pytest.approx(N / 2)
    assert 1.1 < sample(model, hot).posterior["rate"].std() / truth["rate"][1] < 1.7
