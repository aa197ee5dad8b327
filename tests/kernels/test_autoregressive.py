"""Autoregressive moves keep any density, and are chosen only for one that is all but normal."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_tall as tall
from pymc_tall.kernels.density import Polynomial
from pymc_tall.kernels.propose.autoregressive import (
    Autoregressive,
    FittedNormal,
    fits_the_tails,
    fitted_normal,
)
from pymc_tall.kernels.propose.metric import DenseMetric
from pymc_tall.kernels.propose.proposal import Effort, State
from pymc_tall.kernels.propose.split_hmc import SplitOrNuts
from pymc_tall.steps import base
from tests import helpers
from tests.kernels.test_nuts import ROOT, SHAPES, compiled, correlated, log_gamma

ONES = DenseMetric.diagonal(np.ones(2))


def density_of(logp, power=1.0):
    compiled_base = compiled(logp, 2)
    return compiled_base.density(Polynomial.zero(compiled_base.n_coefficients), power=power)


def far_shelf(x):
    """A normal up to 4.5 sds, and nearly flat beyond."""
    return pm.math.maximum(-(x**2) / 2, -10 - abs(x) / 30)


def in_a_box(x):
    """Its gradients speak of a wide normal, and know nothing of the jumps."""
    return -(x**2) / 2 - 50 * (abs(x) > 0.01)


@pytest.mark.parametrize("is_broken", [False, True])
@pytest.mark.parametrize("sampler", [Autoregressive, SplitOrNuts])
def test_exact_draws_of_a_skewed_density_stay_exact(sampler, is_broken):
    truth, rng = stats.loggamma(SHAPES / 2, scale=1), np.random.default_rng(0)
    density, starts = density_of(log_gamma, 0.5), truth.rvs((6000, 2), random_state=rng) + np.log(2)
    proposal = sampler(
        density, ONES, 0.5, Effort(), FittedNormal(np.zeros(2), ROOT, np.linalg.inv(ROOT))
    )
    if is_broken:  # its weights are those of another normal
        proposal._whitening *= 0.7 if sampler is Autoregressive else 0.2
    ends = np.array([proposal.propose(State.at(density, x), rng).state.theta for x in starts])
    assert (ends != starts).mean() > 0.2
    least = min(stats.kstest(u, "uniform").pvalue for u in truth.cdf(ends - np.log(2)).T)
    assert (least < 1e-4) == is_broken


def is_normal(logp, draws):
    density = density_of(logp)
    return fits_the_tails(density, draws, fitted_normal(density, draws, ONES))


def test_a_normal_is_fitted_exactly_and_nothing_else_at_all():
    draws = np.random.default_rng(0).normal(size=(100, 2))
    centre, root, _ = fitted_normal(density_of(correlated), draws + 1, ONES)
    np.testing.assert_allclose(centre, 0, atol=1e-5)
    np.testing.assert_allclose(root @ root.T, ROOT @ ROOT.T, rtol=1e-5)
    assert is_normal(correlated, draws @ ROOT.T)
    assert not is_normal(log_gamma, draws)
    assert not is_normal(in_a_box, draws / 1000)
    draws[0] = 3  # the draws are normal, but a long run would not be
    assert not is_normal(far_shelf, draws)


def test_means_gain_and_sds_lose_nothing_beside_nuts():
    model = helpers.logistic()
    steps = tall.ExactMH(model=model), tall.ExactMH(model=model, target_accept=0.85)
    assert ["autoregressive" in repr(step.plan) for step in steps] == [True, False]
    fits = [helpers.sample(model, step, draws=2000) for step in steps]
    ours, nuts = (
        np.array([az.ess(fit, method=kind)["beta"].mean() for kind in ("bulk", "tail", "sd")])
        for fit in fits
    )
    assert (ours / nuts > [1.7, 0.9, 0.7]).all()
    for a, b in zip(*(np.moveaxis(fit.posterior["beta"].values, -1, 0) for fit in fits)):
        assert helpers.two_sample_z(a, b) < helpers.Z_LIMIT


@pytest.mark.slow
def test_a_penalised_spline_takes_few_gradients_and_agrees_with_nuts():
    rng = np.random.default_rng(0)
    x = rng.random(30_000)
    ramps = (70 * x[:, None] - np.arange(70)).clip(0, 1)
    with pm.Model() as model:
        eta = pm.Normal("mean") + ramps @ (pm.HalfNormal("sd") * pm.Normal("z", shape=70))
        pm.Poisson("y", pm.math.exp(eta), observed=rng.poisson(np.exp(np.sin(20 * x) / 2 - 1)))
    steps = tall.ExactMH(model=model), tall.ExactMH(model=model, target_accept=0.85)
    assert ["split HMC mixed" in repr(step.plan) for step in steps] == [True, False]
    ours, nuts = (helpers.sample(model, step, draws=2000) for step in steps)
    assert ours.sample_stats["n_steps"].mean() < nuts.sample_stats["n_steps"].mean() / 2
    for name in "mean", "sd":
        a, b = (fit.posterior[name].values for fit in (ours, nuts))
        assert helpers.two_sample_z(a, b) < helpers.Z_LIMIT


def test_drawing_ahead_changes_no_draw(monkeypatch):
    model, draws = helpers.logistic(), []
    step = tall.ConfidenceMH(model=model)
    for seconds in (0, 0.05):
        monkeypatch.setattr(base, "_BATCH_SECONDS", seconds)
        fit = helpers.sample(model, step, draws=50)
        draws.append([fit.posterior["beta"].values[..., 0], fit.sample_stats["rows_read"].values])
        assert bool(step._ahead) == bool(seconds)
    np.testing.assert_array_equal(*draws)


@pytest.mark.usefixtures("poor_proxy")
def test_a_normal_proxy_for_a_skewed_posterior_keeps_nuts():
    step = tall.ExactMH(model=helpers.rare_counts()[0], way="proxy")
    assert "NUTS on the proxy posterior" in repr(step.plan)
