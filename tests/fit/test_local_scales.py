"""Coefficients that each have a scale of their own, against quadrature."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_tall as tall
from pymc_tall.fit.effects.local import find_local, fit_local
from pymc_tall.fit.job import Job
from pymc_tall.fit.result import Setup
from pymc_tall.fit.search.modes import Search
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.kernels.transport import UNCHANGED, Transport
from pymc_tall.model.reader import ModelReader
from tests import helpers

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

N, TAU = 10_000, 0.01
# Orthogonal columns make the coefficients independent, each with a standard error of 0.01.
X = np.linalg.qr(np.random.default_rng(0).normal(size=(N, 5)))[0] * N**0.5
ESTIMATES = np.array([2, 0.035, 0.02, 0.005, 0])
Y = X @ ESTIMATES


def horseshoe(centred):
    scale = TAU * pm.HalfCauchy("local", 1, shape=5)
    return pm.Normal("u", 0, scale) if centred else scale * pm.Normal("u", shape=5)


def regularised():
    scale = pm.HalfNormal("tau") * pm.HalfCauchy("local", 1, shape=5)
    slab = pm.InverseGamma("slab", 2, 2)
    return pm.Normal("u", shape=5) * scale * pt.sqrt(slab / (slab + scale**2))


PRIORS = {
    "centred": lambda: horseshoe(True),
    "non-centred": lambda: horseshoe(False),
    "regularised": regularised,
    "shares": lambda: pm.Normal("u", shape=5) * pt.sqrt(pm.Dirichlet("local", np.ones(5))),
    "one scale": lambda: pm.HalfNormal("tau") * pm.Normal("u", shape=5),
    "two sums": lambda: pm.Normal("u", shape=5) + pm.Normal("v", shape=5),
}


@cache
def model_of(prior):
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Deterministic("b", PRIORS[prior]()), observed=Y)
    return model


@cache
def job_of(prior):
    return Job(ModelReader(model_of(prior)).split())


@pytest.mark.parametrize("prior", ["regularised", *helpers.slow("centred", "shares")])
def test_inverse_jacobian_and_gradient(prior):
    job = job_of(prior)
    base, mode, found = job.model.base, Search(job).modes[0], find_local(job)
    assert (found.is_effect == job.model.parameters.marks(["u"])).all()
    transport = Transport(local=fit_local(job, mode, found))
    polynomial = mode.peak.expansion.polynomial(mode.peak.anchor)
    density, plain = (base.density(polynomial, transport=t) for t in (transport, UNCHANGED))
    for w in np.random.default_rng(0).normal(size=(3, job.d)):
        theta = base.to_model(transport, w)
        np.testing.assert_allclose(base.from_model(transport, theta), w, atol=1e-6)
        volume = np.linalg.slogdet(helpers.jacobian(lambda x: base.to_model(transport, x), w))[1]
        gain = State.at(density, w).logp - State.at(plain, theta).logp
        assert gain == pytest.approx(volume, abs=1e-4)
        gradient = State.at(density, w).gradient
        slopes = helpers.jacobian(lambda x: np.array(State.at(density, x).logp), w)
        np.testing.assert_allclose(gradient, slopes, atol=1e-4, rtol=1e-5)
        # The rows are Gaussian, so the effects are a standard normal at any scales.
        np.testing.assert_allclose(gradient[found.is_effect], -w[found.is_effect], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("prior", ["one scale", "two sums"])
def test_other_priors_have_no_local_scales(prior):
    assert not np.any(find_local(job_of(prior)))


def worst_z(idata):
    """Given its scale a coefficient is Gaussian, so one integral gives its mean and sd."""
    scale = np.geomspace(1e-5, 1e7, 20_000)[:, None]
    variance, noise = (TAU * scale) ** 2, 1 / N
    weights = scale / (1 + scale**2) * stats.norm.pdf(ESTIMATES, 0, np.sqrt(variance + noise))
    kept, weights = variance / (variance + noise), weights / weights.sum(axis=0)
    mean = (weights * kept * ESTIMATES).sum(axis=0)
    sd = np.sqrt((weights * (kept * noise + (kept * ESTIMATES - mean) ** 2)).sum(axis=0))
    b = np.moveaxis(idata.posterior["b"].values, -1, 0)
    return np.abs(list(map(helpers.z_scores, b, mean, sd))).max()


@pytest.mark.slow
@pytest.mark.parametrize(("prior", "way"), [("centred", "full"), ("non-centred", "proxy")])
def test_a_horseshoe_matches_quadrature(prior, way, monkeypatch):
    step = helpers.quietly(tall.ConfidenceMH, model := model_of(prior), way=way)
    idata = helpers.sample(model, step, draws=1500)
    assert worst_z(idata) < helpers.Z_LIMIT
    assert not idata.sample_stats["diverging"].any()
    assert idata.sample_stats["n_steps"].mean() < 30  # NUTS takes hundreds

    # Chains fail whose trajectories follow a flatter density than their tests allow for.
    density = Setup.density
    monkeypatch.setattr(Setup, "density", lambda setup, power=1.0: density(setup, 0.7 * power))
    assert worst_z(helpers.sample(model, step, draws=1500)) > helpers.Z_LIMIT
