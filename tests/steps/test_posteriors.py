"""Whole runs, against closed forms and quadrature."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_tall as tall
from pymc_tall.diagnostics.decision import recipe_with_test
from pymc_tall.kernels.accept.confidence import confidence_test
from pymc_tall.proxy import survey
from tests import helpers
from tests.helpers import Z_LIMIT, moments, quietly, sample, worst_z

pytestmark = pytest.mark.slow

METHOD_OF_2014 = {
    "proxy": None,
    "proposal": "random_walk",
    "bound": "serfling",
    "steps_per_draw": 1,
}


def error(method, model, truth, draws=1000, **options):
    return worst_z(sample(model, quietly(method, model, **options), draws=draws), truth)


@pytest.mark.parametrize("kind", ["gaussian", "lognormal"])
@pytest.mark.parametrize("options", [{}, {"proposal": "random_walk", "bound": "bernstein"}])
def test_toy_with_the_proxy(kind, options):
    model, truth = helpers.normal(helpers.toy_data(kind, 100_000))
    idata = sample(model, quietly(tall.ConfidenceMH, model, **options))
    assert worst_z(idata, truth) < Z_LIMIT
    if not options:
        assert idata.sample_stats["rows_read"].mean() < 2000


@pytest.mark.parametrize("kind", ["gaussian", "lognormal"])
@pytest.mark.parametrize("n", [3000, *helpers.slowest(100_000)])
def test_toy_without_the_proxy(kind, n):
    model, truth = helpers.normal(helpers.toy_data(kind, n))
    idata = sample(model, quietly(tall.ConfidenceMH, model, **METHOD_OF_2014), draws=1500)
    assert worst_z(idata, truth) < Z_LIMIT
    rows = idata.sample_stats["rows_read"]
    assert rows.mean() > 0.8 * n
    assert rows.max() <= n


@pytest.mark.parametrize(
    ("method", "options"),
    [(tall.AusterityMH, {}), (tall.NaiveMH, {}), (tall.NaiveMH, {"noise_decides": True})],
)
@pytest.mark.slowest
def test_methods_with_no_guarantee_fail_the_toy(method, options):
    model, truth = helpers.normal(helpers.toy_data("lognormal", 20_000))
    idata = sample(model, quietly(method, model, steps_per_draw=1, **options), draws=3000)
    assert worst_z(idata, truth) > Z_LIMIT
    assert idata.posterior["mu"].std() > 1.5 * truth["mu"][1]


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (tall.AusterityMH, {"epsilon": 0}),
        (tall.AusterityMH, {"proxy": "taylor"}),
        (tall.MinibatchBarker, {"proxy": "taylor"}),
    ],
)
def test_approximate_methods_where_their_assumptions_hold(method, options):
    model, truth = helpers.normal(helpers.toy_data("gaussian", 3000))
    assert error(method, model, truth, **options) < Z_LIMIT


@pytest.mark.parametrize("method", [tall.ConfidenceMH, tall.MinibatchBarker])
def test_temperature(method):
    y = helpers.toy_data("gaussian", 50_000)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 1, 0.2), observed=y)
    precision = 25 + len(y) / 1000
    truth = {"mu": ((25 + y.sum() / 1000) / precision, precision**-0.5)}
    assert error(method, model, truth, temperature=1000) < Z_LIMIT
    assert error(method, model, truth, temperature=500) > Z_LIMIT


def test_temperature_divides_short_terms_and_what_reads_no_row(monkeypatch):
    y = helpers.toy_data("gaussian", 8000)
    with pm.Model() as model:
        log_sd, mu = pm.Flat("log_sd"), pm.Normal("mu")
        pm.Potential("y", -(y**2 * pm.math.exp(-2 * log_sd)).sum() / 2 - len(y) * log_sd)
        pm.Normal("z", mu, observed=np.full(12, 2.0))
    half = len(y) / 8  # Σy² / (8 σ²) is Gamma(half)
    truth = {
        "mu": (1.5, 0.5),
        "log_sd": ((np.log(y @ y / 8) - special.digamma(half)) / 2, half**-0.5 / 2),
    }
    assert error(tall.ConfidenceMH, model, truth, temperature=4) < Z_LIMIT
    monkeypatch.setattr("pymc_tall.model.reader.ModelReader.tempered", lambda _, split, t: split)
    for name in truth:
        assert error(tall.ConfidenceMH, model, {name: truth[name]}, temperature=4) > Z_LIMIT


@pytest.mark.slowest
def test_rare_categories(monkeypatch):
    sizes, events = [300, 400, 5000, 20_000], [0, 1, 60, 900]
    group = np.repeat(np.arange(4), sizes)
    y = np.concatenate([np.arange(n) < k for n, k in zip(sizes, events)])
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 10, shape=4)[group], observed=y)
    a = np.linspace(-60, 5, 40_001)
    logps = [k * a - n * np.logaddexp(0, a) - a**2 / 200 for n, k in zip(sizes, events)]
    truth = {"a": tuple(zip(*(moments(a, logp) for logp in logps)))}
    assert error(tall.ConfidenceMH, model, truth) < Z_LIMIT
    step = tall.ConfidenceMH(model=model, way="proxy")
    assert step.plan.exact_rows >= 700
    assert worst_z(sample(model, step, draws=1000), truth) < Z_LIMIT

    monkeypatch.setattr("pymc_tall.fit.taylor.misfits._HEAVIER_TAIL", np.inf)
    monkeypatch.setattr(survey, "_LARGEST_RESIDUAL", np.inf)
    monkeypatch.setattr(survey, "HEAVIEST_WEIGHT", np.inf)
    # The bare proxy
    monkeypatch.setattr("pymc_tall.steps.confidence.confidence_test", lambda *_, **__: True)
    assert error(tall.ConfidenceMH, model, truth, way="proxy") > Z_LIMIT


def test_a_kinked_likelihood():
    y = np.random.default_rng(0).laplace(size=4000)
    with pm.Model() as model:
        pm.Laplace("y", pm.Normal("mu", 1, 0.2), 1, observed=y)
    mu = np.median(y) + np.linspace(-0.15, 0.15, 1001)
    logp = -np.abs(y - mu[:, None]).sum(axis=1) - (mu - 1) ** 2 / 0.08
    assert error(tall.ExactMH, model, {"mu": moments(mu, logp)}) < Z_LIMIT


def test_a_constraint_that_only_a_parameter_check_states():
    x = np.linspace(0, 1, 3000)
    y = np.random.default_rng(0).poisson(np.maximum(x - 0.3, 0))
    with pm.Model() as model:  # the data want a negative rate at x = 0
        pm.Poisson("y", pm.Normal("mu", 1, 0.2) + 0.6 * x, observed=y)
    mu = np.linspace(1e-7, 0.02, 2001)
    logp = stats.poisson.logpmf(y, mu[:, None] + 0.6 * x).sum(axis=1) - (mu - 1) ** 2 / 0.08
    assert error(tall.ConfidenceMH, model, {"mu": moments(mu, logp)}) < Z_LIMIT


@pytest.mark.slowest
def test_an_operation_with_no_interval_rule_costs_passes_and_warns():
    y = np.random.default_rng(0).vonmises(0, 1, 1000)
    x = np.linspace(0.5, 1.5, len(y))
    with pm.Model() as model:
        pm.VonMises("y", 0, pm.Normal("mu", 1, 0.2) * x, observed=y)
    kappa = np.linspace(0.5, 1.5, 501)[:, None]
    logp = (kappa * x * np.cos(y) - np.log(special.i0(kappa * x))).sum(1) - (
        kappa[:, 0] - 1
    ) ** 2 / 0.08
    with pytest.warns(tall.TallWarning, match="no interval rule for (I0|i0|Ive|ive)"):
        step = tall.ConfidenceMH(model=model)
    idata = sample(model, step, cores=2, mp_ctx="spawn")
    assert worst_z(idata, {"mu": moments(kappa[:, 0], logp)}) < Z_LIMIT
    moved = idata.posterior["mu"].diff("draw") != 0
    assert (idata.sample_stats["full_passes"][:, 1:] >= moved).all()


@pytest.mark.parametrize("centred", [True, False])
def test_a_hierarchy(centred):
    rng = np.random.default_rng(0)
    sizes = np.geomspace(3, 8000, 12).astype(int)
    group = np.repeat(np.arange(12), sizes)
    y = rng.normal(0, 0.5, 12)[group] + rng.normal(size=len(group))
    with pm.Model() as model:
        tau = pm.HalfNormal("tau")
        a = pm.Normal("a", 0, tau, shape=12) if centred else tau * pm.Normal("z", shape=12)
        pm.Normal("y", a[group], observed=y)
    grid = np.linspace(1e-3, 4, 4000)[:, None]
    means = np.bincount(group, y) / sizes
    logp = stats.norm.logpdf(means, 0, np.sqrt(grid**2 + 1 / sizes)).sum(1) - grid[:, 0] ** 2 / 2
    idata = sample(model, tall.ConfidenceMH(model=model), draws=1500)
    assert worst_z(idata, {"tau": moments(grid[:, 0], logp)}) < Z_LIMIT
    assert idata.sample_stats["n_steps"].mean() < 40  # a non-centred ridge would take hundreds


@pytest.mark.parametrize("n", [0, 3])
def test_too_few_rows(n):
    y = np.array([1.5, 0.5, 2.0])[:n]
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 1, 0.2), observed=y)
    with pytest.warns(tall.TallWarning, match="too few rows"):
        step = tall.ConfidenceMH(model=model)
    truth = {"mu": ((25 + y.sum()) / (25 + n), (25 + n) ** -0.5)}
    assert worst_z(sample(model, step), truth) < Z_LIMIT


def test_a_base_that_pytensor_cannot_cache():
    y = helpers.toy_data("gaussian", 1000)
    with pm.Model() as model:
        pm.Normal("y", pm.math.erfinv(pm.Uniform("u", -1, 1)), observed=y)
    grid = np.linspace(-0.4, 0.4, 2001)
    truth = helpers.moments(grid, -500 * (special.erfinv(grid) - y.mean()) ** 2)
    idata = helpers.sample(model, helpers.quietly(tall.ExactMH, model))
    assert helpers.worst_z(idata, {"u": truth}) < helpers.Z_LIMIT


def test_where_a_bet_is_dear_the_default_is_the_exact_test():
    rng, d = np.random.default_rng(0), 50
    x = rng.normal(size=(60_000, d))
    y = rng.poisson(np.exp(x @ rng.normal(0, 0.1, d)))
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(x @ pm.Normal("b", shape=d)), observed=y)
        auto, betting = tall.ConfidenceMH(), tall.ConfidenceMH(bound="betting")
    assert auto.plan.guarantee.startswith("exact")
    assert betting.plan.guarantee.startswith("each decision")
    assert auto.plan.rows_per_draw < betting.plan.rows_per_draw / 3
    assert recipe_with_test(auto).dispersed(rng).test.func is confidence_test
    ours, exact = (sample(model, s, draws=50) for s in (auto, tall.ExactMH(model=model)))
    np.testing.assert_array_equal(ours.posterior["b"], exact.posterior["b"])
