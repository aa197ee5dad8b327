"""Discrete variables, and taking turns with other step methods."""

import itertools
from functools import cache

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_tall as tall
from pymc_tall.kernels.propose import discrete
from tests import helpers

pytestmark = pytest.mark.slow


@cache
def spike_and_slab(n, z_scores, slab=1.0):
    """Return a regression with these z-scores, and its inclusion probabilities by enumeration."""
    rng, d = np.random.default_rng(0), len(z_scores)
    x = rng.normal(size=(n, d)) + 0.5 * rng.normal(size=(n, 1))
    noise = rng.normal(size=n)
    y = x @ z_scores / n**0.5 + noise - x @ np.linalg.solve(x.T @ x, x.T @ noise)
    with pm.Model() as model:
        included, beta = pm.Bernoulli("included", 0.5, shape=d), pm.Normal("beta", 0, slab, shape=d)
        pm.Normal("y", x @ (included * beta), observed=y)
    gram, shift = x.T @ x * slab**2, x.T @ y * slab
    subsets, logs = np.array(list(itertools.product([False, True], repeat=d))), []
    for s in subsets:
        precision = np.eye(s.sum()) + gram[s][:, s]
        squares = shift[s] @ np.linalg.solve(precision, shift[s])
        logs.append((squares - np.linalg.slogdet(precision)[1]) / 2)
    return model, special.softmax(logs) @ subsets


def inclusion_z(idata, truth):
    """The largest error. A rare event's own draws understate its standard error."""
    draws = np.moveaxis(idata.posterior["included"].values, -1, 0).astype(float)
    errors = [np.nan_to_num(helpers.mcse(x)) for x in draws]
    floor = np.sqrt(truth * (1 - truth) / draws[0].size) + 1 / draws[0].size
    return (abs(draws.mean(axis=(1, 2)) - truth) / np.maximum(errors, floor)).max()


Z_SCORES = 50, 4, 3.2, 3, 0, 0


@pytest.mark.parametrize("method", [tall.ConfidenceMH, *helpers.slowest(tall.PseudoMarginalMH)])
def test_spike_and_slab_matches_enumeration(method):
    model, truth = spike_and_slab(50_000, Z_SCORES)
    assert ((truth > 0.1) & (truth < 0.9)).sum() >= 2
    idata = helpers.sample(model, method(model.free_RVs, model=model))
    assert inclusion_z(idata, truth) < helpers.Z_LIMIT
    assert idata.sample_stats["rows_read"].mean() < 0.1 * 50_000
    assert tall.loo(idata, model, observations=50).se > 0


def test_jumps_without_their_jacobian_are_caught(monkeypatch):
    laplace = discrete.laplace
    monkeypatch.setattr(discrete, "laplace", lambda *args: laplace(*args)._replace(log_volume=0))
    model, truth = spike_and_slab(50_000, Z_SCORES)
    idata = helpers.sample(model, tall.ExactMH(model.free_RVs, model=model), draws=200)
    assert inclusion_z(idata, truth) > helpers.Z_LIMIT


@pytest.mark.parametrize("n", [3000, *helpers.slowest(300)])
def test_spike_and_slab_beside_pymcs_gibbs_step(n):
    model, truth = spike_and_slab(n, (8, 2.5, 2, 0), 0.2)
    step = helpers.quietly(tall.ConfidenceMH, model)
    assert step.vars == [model.rvs_to_values[model["beta"]]]
    assert "['included'] are left to other steps; PyMC's read all rows" in str(step.plan)
    idata = helpers.sample(model, step, draws=1500)
    assert inclusion_z(idata, truth) < helpers.Z_LIMIT


X = np.random.default_rng(0).normal(1, 1, 5000)
Y = X + helpers.toy_data("gaussian", 5000)


def correlated():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") + pm.Normal("b") * X, observed=Y)
    design = np.c_[np.ones(5000), X]
    covariance = np.linalg.inv(np.eye(2) + design.T @ design)
    means, sds = covariance @ design.T @ Y, covariance.diagonal() ** 0.5
    return model, {name: (means[k], sds[k]) for k, name in enumerate("ab")}


def test_pymc_gives_the_other_variables_their_own_steps():
    model, truth = correlated()
    step = tall.ConfidenceMH([model["a"]], model=model)
    idata = helpers.sample(model, step, draws=1000, cores=2, target_accept=0.9)
    assert helpers.worst_z(idata, truth) < helpers.Z_LIMIT


@pytest.mark.parametrize("broken", [False, True])
def test_a_step_samples_given_the_other_variables_and_leaves_them_alone(broken, monkeypatch):
    model, truth = correlated()
    step, draws = tall.ExactMH([model["a"]], model=model, rng=0), []
    if broken:
        monkeypatch.setattr(
            "pymc_tall.chains.driver.ChainDriver.draw_given", lambda driver, _: driver._advance()
        )
    point = {"a": np.array(0.0), "b": np.array(b := truth["b"][0] + 0.03)}
    for k in range(600):
        if k == 100:
            step.stop_tuning()
        point = step.step(point)[0]
        assert point["b"] == b
        draws.append(point["a"])
    mean = (Y - b * X).sum() / 5001
    assert (
        abs(helpers.z_scores([draws[100:]], mean, 5001**-0.5)).max() > helpers.Z_LIMIT
    ) == broken


@pytest.mark.parametrize("options", [{}, {"cores": 2, "mp_ctx": "spawn"}])
@pytest.mark.slowest
def test_two_of_our_steps_take_turns(options):
    model, truth = correlated()
    with model:
        steps = [
            tall.ExactMH([model["a"]]),
            tall.ConfidenceMH([model["b"]], proposal="random_walk"),
        ]
    idata = helpers.sample(model, steps, draws=1000, **options)
    assert helpers.worst_z(idata, truth) < helpers.Z_LIMIT
    assert idata.posterior.attrs["pymc_tall_step"] == "ExactMH\nConfidenceMH"


def change_point():
    t, rng = np.arange(4000), np.random.default_rng(0)
    y = rng.normal(0.5 * (t >= 1500))
    with pm.Model() as model:
        k = pm.DiscreteUniform("k", 1, 3999)
        pm.Normal("y", pm.math.switch(t >= k, pm.Normal("rise"), 0), observed=y)
    sums, counts = y[::-1].cumsum()[::-1][1:], 4000 - t[1:]
    return model, helpers.moments(t[1:], sums**2 / (2 * (counts + 1)) - np.log(counts + 1) / 2)


def degrees_of_freedom():
    y, grid = np.random.default_rng(0).standard_t(9.5, 20_000), np.arange(1, 41)
    with pm.Model() as model:
        pm.StudentT("y", nu=pm.DiscreteUniform("k", 1, 40), observed=y)
    return model, helpers.moments(grid, [stats.t.logpdf(y, k).sum() for k in grid])


def choice_of_prior():
    y, sds = 0.3 + helpers.toy_data("gaussian", 5000), np.array([0.15, 2, 0.4])
    with pm.Model() as model:
        k = pm.Categorical("k", [1 / 3] * 3)
        pm.Normal("y", pm.Normal("mu", 0, pm.math.constant(sds)[k]), observed=y)
    return model, helpers.moments(
        np.arange(3), stats.norm.logpdf(y.mean(), 0, np.hypot(sds, 5000**-0.5))
    )


@pytest.mark.parametrize(
    "build", [choice_of_prior, *helpers.slowest(degrees_of_freedom), *helpers.slowest(change_point)]
)
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_discrete_hyperparameter(build):
    model, truth = build()
    idata = helpers.sample(model, helpers.quietly(tall.ExactMH, model, vars=model.free_RVs))
    assert helpers.worst_z(idata, {"k": truth}) < helpers.Z_LIMIT


def choice_of_formula():
    curve, y = np.tanh(X / 3) * 3, 0.2 * X + helpers.toy_data("gaussian", 5000)
    with pm.Model() as model:
        k, b = pm.Bernoulli("k", 0.5), pm.Normal("b")
        pm.Normal("y", pm.math.switch(k, b * X, b * curve), observed=y)
    logs = [((x @ y) ** 2 / (1 + x @ x) - np.log(1 + x @ x)) / 2 for x in (curve, X)]
    return model, helpers.moments(np.arange(2), logs)


def test_a_switch_on_a_bare_coefficient_is_a_jump(monkeypatch):
    model, (mean, sd) = choice_of_formula()
    assert 0.02 < abs(mean - 0.5) < 0.49

    def error():
        idata = helpers.sample(model, helpers.quietly(tall.ExactMH, model, vars=model.free_RVs))
        return abs(helpers.z_scores(idata.posterior["k"], mean, sd)[0])

    assert error() < helpers.Z_LIMIT
    monkeypatch.setattr("pymc_tall.formula.taylor.with_comparisons", lambda f: f)
    assert error() > helpers.Z_LIMIT


def latent_classes():
    rng = np.random.default_rng(0)
    y = rng.normal(3 * (rng.random(5000) < 0.3))
    with pm.Model() as model:
        pm.Normal("y", 3.0 * pm.Bernoulli("z", pm.Beta("p", 1, 1), shape=5000), observed=y)
    p = np.linspace(0.2, 0.4, 201)
    logs = np.log(np.outer(p, stats.norm.pdf(y - 3)) + np.outer(1 - p, stats.norm.pdf(y)))
    return model, {"p": helpers.moments(p, logs.sum(axis=1))}


@pytest.mark.parametrize("is_named", [False, True])
def test_a_discrete_variable_for_each_row_is_summed_out(is_named):
    model, truth = latent_classes()
    step = tall.ConfidenceMH(model.free_RVs if is_named else None, model=model)
    idata = helpers.sample(model, step, var_names=["p"])
    assert helpers.worst_z(idata, truth) < helpers.Z_LIMIT
    assert idata.sample_stats["rows_read"].mean() < 0.2 * 5000


def test_mixes_that_would_be_wrong_are_refused():
    model = choice_of_prior()[0]
    with model:
        with pytest.raises(ValueError, match=r"nothing of data= or temperature=.*model.free_RVs"):
            tall.ExactMH(temperature=2)
        with pytest.raises(ValueError, match="PseudoMarginalMH cannot take turns"):
            tall.PseudoMarginalMH()
        with pytest.raises(ValueError, match=r"discrete \['k'\] only with proposal"):
            tall.AusterityMH(model.free_RVs)
        with pytest.raises(tall.NotTallError, match=r"\['k'\] are discrete"):
            tall.SGLD()
        pm.Multinomial("counts", 5, [0.5, 0.5])
        with pytest.raises(tall.NotTallError, match=r"\['counts'\] are tied"):
            tall.ExactMH(model.free_RVs)
