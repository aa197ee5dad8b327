"""Zig-Zag and the bouncy particle are exact, or say why they cannot be."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.exceptions import SamplingError
from scipy import special

import pymc_tall as tall
from pymc_tall.chains import piecewise
from pymc_tall.chains.gradient import StochasticGradient
from tests import helpers
from tests.helpers import Z_LIMIT, quietly, sample, worst_z

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("poor_proxy")]
both = pytest.mark.parametrize("method", [tall.ZigZag, tall.BouncyParticle])


def skewed():
    """A rate from 20 events: the proxy is visibly wrong, yet no row is exact."""
    return helpers.rare_counts(20, 40_000)


def skew_z(idata, truth):
    """The error in the chance of the posterior's longer tail."""
    below = (idata.posterior["a"].values < truth.ppf(0.02)) - 0.02
    return abs(below.mean()) / helpers.mcse(below)


@both
@pytest.mark.slowest
def test_a_skewed_posterior_needs_the_residuals(method, monkeypatch):
    model, truth = skewed()
    step = quietly(method, model)
    idata = sample(model, step, draws=10_000)
    assert worst_z(idata, {"a": (truth.mean(), truth.std())}) < Z_LIMIT
    assert skew_z(idata, truth) < Z_LIMIT

    def unweighted(self, t, count):
        return self._uniform(t, count)[0], np.zeros(count)

    monkeypatch.setattr(StochasticGradient, "_weighted", unweighted)
    assert skew_z(sample(model, step, draws=10_000), truth) > Z_LIMIT


@both
@pytest.mark.parametrize("control_variate", [True, False])
def test_two_parameters_against_the_closed_form(method, control_variate):
    model, truth = helpers.normal(helpers.toy_data("gaussian", 300))
    idata = sample(model, quietly(method, model, control_variate=control_variate))
    assert worst_z(idata, truth) < Z_LIMIT


@both
def test_a_kink_in_the_prior_and_a_curved_coefficient(method):
    x = np.random.default_rng(0).normal(size=3000)
    y = np.random.default_rng(1).random(3000) < special.expit(0.05 * x)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=x * pt.sinh(5 * pm.Laplace("b", 0, 0.01)), observed=y)
    grid = np.linspace(-0.08, 0.08, 801)
    eta = np.sinh(5 * grid[:, None]) * np.where(y, x, -x)
    truth = helpers.moments(grid, special.log_expit(eta).sum(axis=1) - np.abs(grid) / 0.01)
    assert worst_z(sample(model, quietly(method, model), draws=2000), {"b": truth}) < Z_LIMIT


@both
def test_the_region_grows_at_its_edge(method):
    model, truth = skewed()
    step = quietly(method, model)
    step._recipe.setup.proxy.region.limits = np.array([0.5])
    idata = sample(model, step, draws=3000, tune=0)
    assert (idata.sample_stats["full_passes"].sum("draw") >= 5).all()
    assert worst_z(idata, {"a": (truth.mean(), truth.std())}) < Z_LIMIT


@both
def test_a_violated_bound_raises(method, monkeypatch):
    model = skewed()[0]
    step, true = quietly(method, model), piecewise.envelope
    monkeypatch.setattr(piecewise, "envelope", lambda *args: true(*args)._replace(weight=0.0))
    with pytest.raises(SamplingError, match="passed its bound"):
        sample(model, step)


def test_what_cannot_be_bounded_is_refused():
    y = np.random.default_rng(0).gamma(2, size=1000)
    with pm.Model() as in_rows:
        pm.Potential("rows", pt.gammainc(pm.HalfNormal("shape"), y))
    with pm.Model() as in_prior:
        pm.Normal("y", pt.erfinv(pm.Uniform("u", -1, 1)), observed=y)
    for model, cause in [(in_rows, "(?i:gammainc)"), (in_prior, "(?i:erfinv)")]:
        with pytest.raises(tall.NotTallError, match=f"ZigZag .* no interval rule for .*{cause}"):
            tall.ZigZag(model=model)


@pytest.mark.parametrize("method", [tall.ZigZag, tall.SGLD])
def test_a_jump_is_refused(method):
    y = np.random.default_rng(0).normal(size=1000)
    with pm.Model():
        mu = pm.Normal("mu")
        pm.Potential("bonus", pt.switch(mu > y.mean(), 1.0, 0.0))
        pm.Normal("y", mu, observed=y)
        with pytest.raises(tall.NotTallError, match="jumps"):
            method()
