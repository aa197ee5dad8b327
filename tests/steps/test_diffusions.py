"""SGLD and SGHMC, against the closed forms of their stationary variances and against quadrature."""

import logging
from functools import cache

import numpy as np
import pymc as pm
import pytest
from pymc.exceptions import SamplingError
from scipy import special, stats

import pymc_tall as tall
from tests import helpers
from tests.helpers import Z_LIMIT, quietly, sample, worst_z

pytestmark = pytest.mark.slow

N, BATCH = 2000, 100
Y = np.random.default_rng(0).normal(size=N)
NOISE = N**2 * Y.var() / BATCH  # of the plain gradient; the posterior's precision is N
AS_PUBLISHED = {"precondition": False, "batch_size": BATCH, "steps_per_draw": 20}
both = pytest.mark.parametrize("method", [tall.SGLD, tall.SGHMC])


@cache
def normal_mean():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), observed=Y)
    return model


def assert_variance_ratio(idata, ratio):
    """The draws have ``ratio`` times the true variance, which tells them from exact draws."""
    assert worst_z(idata, {"mu": (Y.mean(), np.sqrt(ratio / N))}) < Z_LIMIT
    assert worst_z(idata, {"mu": (Y.mean(), np.sqrt(1 / N))}) > Z_LIMIT
    return float(idata.sample_stats["variance_inflation"].mean()) / (ratio - 1)


@pytest.mark.parametrize(("control_variate", "size"), [(True, 1.0 / N), (False, 0.2 / N)])
def test_the_stationary_variance_of_sgld(control_variate, size):
    options = AS_PUBLISHED | {"step_size": size, "control_variate": control_variate}
    idata = sample(normal_mean(), quietly(tall.SGLD, normal_mean(), **options), draws=4000)
    noise = 0 if control_variate else NOISE
    assert 0.9 < assert_variance_ratio(idata, (1 + size * noise / 4) / (1 - size * N / 4)) < 1.1


@pytest.mark.parametrize(("control_variate", "size"), [(True, 0.8 / N), (False, 0.02 / N)])
def test_the_stationary_variance_of_sghmc(control_variate, size):
    options = AS_PUBLISHED | {"step_size": size, "control_variate": control_variate}
    step = quietly(tall.SGHMC, normal_mean(), friction=0.3, **options)
    noise = 0 if control_variate else NOISE
    ratio = (1 + size * noise / 0.6) / (1 - size * N / 3.4)
    reported = assert_variance_ratio(sample(normal_mean(), step, draws=4000), ratio)
    assert 0.9 < reported < (4 if control_variate else 1.1)  # it overstates at large steps


def test_sghmc_heats_up_without_friction():
    def growth(friction):
        options = AS_PUBLISHED | {"step_size": 0.01 / N, "control_variate": False}
        step = quietly(tall.SGHMC, normal_mean(), friction=friction, **options)
        draws = sample(normal_mean(), step, draws=400, tune=0, chains=12).posterior["mu"].values
        return draws[:, -100:].var() / draws[:, :50].var()

    assert growth(0) > 4
    assert 0.7 < growth(0.2) < 1.4


@both
@pytest.mark.parametrize("control_variate", [True, False])
def test_tuning_keeps_the_bias_under_two_percent(method, control_variate):
    model, truth = helpers.normal(helpers.toy_data("gaussian", 300))
    idata = sample(model, quietly(method, model, control_variate=control_variate), draws=1000)
    assert worst_z(idata, truth) < Z_LIMIT
    assert 0.005 < idata.sample_stats["variance_inflation"].mean() < 0.02
    assert (idata.sample_stats["step_size"].std("draw") < 1e-12).all()


@pytest.mark.slowest
def test_both_modes_of_welling_and_tehs_mixture():
    rng = np.random.default_rng(3)
    x = rng.integers(2, size=100) + rng.normal(0, 2**0.5, 100)
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, [10**0.5, 1])
        pm.NormalMixture("x", w=[0.5, 0.5], mu=theta.cumsum(), sigma=2**0.5, observed=x)
    a, b = np.meshgrid(np.linspace(-3, 4, 140), np.linspace(-5, 5, 200))
    components = [stats.norm(mu[..., None], 2**0.5).logpdf(x) for mu in (a, a + b)]
    truth = special.softmax(np.logaddexp(*components).sum(-1) - a**2 / 20 - b**2 / 2)

    def errors(first, last):
        schedule = tall.PolynomialDecay.between(first, last, 1_000_000)
        options = {"control_variate": False, "precondition": False, "steps_per_draw": 250}
        step = quietly(
            tall.SGLD, model, step_size=schedule, batch_size=1, disperse=False, **options
        )
        idata = sample(model, step, draws=3900, tune=100, chains=3)
        second, sizes = idata.posterior["theta"].values[..., 1], idata.sample_stats["step_size"]
        for side in (1, -1):
            terms = ((side * second > 0.7) - truth[side * b > 0.7].sum()) * sizes.values
            yield abs(terms.mean()) / sizes.values.mean(), helpers.mcse(terms) / sizes.values.mean()

    assert min(truth[b > 0.7].sum(), truth[b < -0.7].sum()) > 0.2
    error, standard_error = np.transpose(list(errors(1e-2, 1e-4)))
    assert (error < Z_LIMIT * standard_error).all()
    assert (Z_LIMIT * standard_error < 0.2).all()  # so a missed mode would show
    assert max(errors(1e-7, 1e-9))[0] > Z_LIMIT * standard_error.max()  # too slow to reach a mode


@both
@pytest.mark.parametrize("step_size", [None, 0.05])
def test_a_far_start_is_forgotten(method, step_size):
    step = method(model=normal_mean(), step_size=step_size, disperse=False)
    idata = sample(normal_mean(), step, initvals={"mu": 30.0})
    assert worst_z(idata, {"mu": (Y.mean(), N**-0.5)}) < Z_LIMIT
    assert idata.sample_stats["variance_inflation"].max() < 0.03
    assert idata.sample_stats["step_size"].min() > 0.03


def test_a_schedule_counts_steps_from_the_start_of_tuning():
    schedule = tall.PolynomialDecay.between(0.05, 0.01, 29)
    step = tall.SGLD(model=normal_mean(), step_size=schedule, steps_per_draw=1)
    sizes = sample(normal_mean(), step, draws=20, tune=10).sample_stats["step_size"]
    np.testing.assert_allclose(sizes, [[schedule(k) for k in range(10, 30)]] * 2)
    assert (schedule(0), schedule(29)) == pytest.approx((0.05, 0.01))


@both
def test_a_large_inflation_is_warned_of(method, caplog):
    with pytest.warns(tall.TallWarning, match="variance inflation .* step_size=0.8"):
        step = method(model=normal_mean(), step_size=0.8)
    with caplog.at_level(logging.WARNING, "pymc"):
        sample(normal_mean(), step, draws=20)
    assert "variance inflation" in caplog.text


@both
def test_a_chain_that_blows_up_names_the_step_size(method):
    with pytest.raises(SamplingError, match="step_size=4.2"):
        sample(normal_mean(), quietly(method, normal_mean(), step_size=4.2))


@pytest.mark.parametrize(
    "options",
    [
        {"step_size": 0},
        {"step_size": lambda k: -1},
        {"batch_size": 0},
        {"friction": 1.5},
        {"friction": 0},
        {"control_variate": "yes"},
    ],
)
def test_bad_settings(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tall.SGHMC(model=normal_mean(), **options)
