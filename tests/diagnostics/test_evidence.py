"""The evidence, against closed forms and quadrature."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_tall as tall
from tests import helpers
from tests.diagnostics.test_groups import as_result
from tests.steps.test_modes import signs


def gaussian_evidence(design, y, variances):
    precision = design.T @ design + np.diag(1 / variances)
    fitted = y @ design @ np.linalg.solve(precision, design.T @ y)
    logdet = np.linalg.slogdet(precision)[1] + np.log(variances).sum()
    return (fitted - y @ y - logdet - len(y) * np.log(2 * np.pi)) / 2


def z(found, truth):
    assert found.reliable
    return abs(found.log_evidence - truth) / found.se


def test_a_regression_and_draws_that_are_too_wide():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 5))
    y = x @ rng.normal(size=5) + rng.normal(size=len(x))
    with pm.Model() as model:
        pm.Normal("y", x @ pm.Normal("b", 0, 2, shape=5), observed=y)
    idata, truth = (
        helpers.sample(model, tall.ExactMH(model=model)),
        gaussian_evidence(x, y, np.full(5, 4.0)),
    )
    found = tall.evidence(idata, model)
    assert z(found, truth) < 3
    assert found.se < 0.1
    b = idata.posterior["b"].values
    b += b - b.mean(axis=(0, 1))
    with pytest.warns(tall.TallWarning, match="not from this posterior"):
        assert not tall.evidence(idata, model).reliable


def test_an_angle_counts_for_one_turn():
    y = np.random.default_rng(0).uniform(-np.pi, np.pi, 400)
    with pm.Model() as model:
        pm.Potential("y", np.cos(y - pm.VonMises("mu", 0, 0.01)) / 100)
    pull = 0.01 + np.exp(1j * y).sum() / 100  # the posterior is a von Mises, and nearly flat
    draws = np.random.default_rng(0).vonmises(np.angle(pull), abs(pull), 4000)
    truth = np.log(special.i0(abs(pull)) / special.i0(0.01))
    assert z(tall.evidence(as_result(mu=draws), model), truth) < 3


@pytest.mark.parametrize("centred", [True, *helpers.slow(False)])
def test_a_hierarchy(centred):
    rng, g = np.random.default_rng(0), np.arange(1200) % 150
    y = 1 + rng.normal(0, 0.6, 150)[g] + rng.normal(size=len(g))
    with pm.Model() as model:
        mean, tau = pm.Normal("mean"), pm.HalfNormal("tau")
        a = (
            pm.Normal("a", mean, tau, shape=150)
            if centred
            else mean + tau * pm.Normal("z", shape=150)
        )
        pm.Normal("y", a[g], observed=y)
    design, taus = np.c_[np.ones(len(g)), np.eye(150)[g]], np.arange(0.3, 1, 0.01)
    logs = [gaussian_evidence(design, y, np.r_[1, np.full(150, t**2)]) for t in taus]
    truth = special.logsumexp(logs + stats.halfnorm.logpdf(taus)) + np.log(0.01)
    assert (
        z(tall.evidence(helpers.sample(model, tall.ExactMH(model=model), draws=1000), model), truth)
        < 3
    )


def test_two_modes_whatever_the_shares_and_a_mode_that_is_missed():
    model, _, truth = signs()
    idata = helpers.sample(model, tall.ExactMH(model=model), draws=1000)
    assert z(tall.evidence(idata, model), truth) < 3
    b = idata.posterior["b"].values
    b[:] = abs(b)
    with pytest.warns(tall.TallWarning, match="miss modes that hold about 20%"):
        assert not tall.evidence(idata, model).reliable


def test_an_improper_prior_is_refused():
    model, _ = helpers.normal(helpers.toy_data("gaussian", 2000))
    with pytest.raises(ValueError, match=r"priors of \['mu', 'log_sigma'\] are improper"):
        tall.evidence(tall.laplace(model, draws=100), model)
