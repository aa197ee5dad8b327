"""Posteriors with several modes: each gets its share, or R-hat or a warning says otherwise."""

import itertools
import warnings
from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_tall as tall
from pymc_tall.chains.mode_jumps import ModeJumps
from pymc_tall.fit.search.mode import Mode
from pymc_tall.fit.search.modes import Search
from tests import helpers
from tests.helpers import Z_LIMIT, quietly, sample, slow

pytestmark = pytest.mark.slow


def share_z(is_in, truth):
    x = 1.0 * np.asarray(is_in)
    return abs(x.mean() - truth) / max(
        np.nan_to_num(helpers.mcse(x)), (truth * (1 - truth) / x.size) ** 0.5
    )


@cache
def signs():
    """A Poisson rate of b², with the share of the mass at which b is negative."""
    y = np.random.default_rng(0).poisson(1.0, 5000)
    with pm.Model() as model:
        pm.Poisson("y", pm.Normal("b", 0.7) ** 2, observed=y)
    b = np.linspace(-1.2, 1.2, 4000)
    logp = (
        stats.norm.logpdf(b, 0.7)
        + y.sum() * np.log(b**2)
        - len(y) * b**2
        - special.gammaln(y + 1).sum()
    )
    return model, special.softmax(logp)[b < 0].sum(), special.logsumexp(logp) + np.log(b[1] - b[0])


@pytest.mark.filterwarnings("error::pymc_tall.TallWarning")
@pytest.mark.parametrize(
    ("method", "options"),
    [
        (tall.ConfidenceMH, {}),
        (tall.ExactMH, {"way": "cells"}),
        (tall.ExactMH, {"way": "full"}),
        (tall.PseudoMarginalMH, {}),
        (tall.SGLD, {}),
        pytest.param(tall.ZigZag, {}, marks=pytest.mark.slow),
    ],
)
def test_every_chain_gives_each_mode_its_share(method, options):
    model, truth, _ = signs()
    b = sample(model, quietly(method, model, **options), draws=1000).posterior["b"].values
    assert max(share_z(chain[None] < 0, truth) for chain in b) < Z_LIMIT


def test_jumps_without_their_test_are_caught(monkeypatch):
    model, truth, _ = signs()
    step = tall.ExactMH(model=model)
    step._modes.chances[:] = 0.5
    assert share_z(sample(model, step).posterior["b"] < 0, truth) < Z_LIMIT
    monkeypatch.setattr(ModeJumps, "_accepts", lambda *_: True)
    assert share_z(sample(model, step).posterior["b"] < 0, truth) > Z_LIMIT


def test_chains_that_cannot_jump_disagree_and_say_so(monkeypatch):
    model, _, _ = signs()
    monkeypatch.setattr(ModeJumps, "_accepts", lambda *_: False)
    with pytest.warns(tall.TallWarning, match="hardly jump|disagree"):
        idata = sample(model, tall.ExactMH(model=model))
    assert az.rhat(idata)["b"] > 1.5
    assert "hardly jump" in idata.posterior.attrs["pymc_tall_warnings"]


@pytest.mark.parametrize("context", ["fork", *helpers.slowest("spawn")])
def test_workers_jump_alike(context):
    model = signs()[0]
    step = tall.ExactMH(model=model)
    one, two = (sample(model, step, draws=50, **o) for o in ({}, {"cores": 2, "mp_ctx": context}))
    np.testing.assert_array_equal(one.posterior["b"], two.posterior["b"])


def test_a_chain_that_finds_another_mode_sends_set_up_there():
    model, truth, _ = signs()
    step = tall.ExactMH(model=model)
    del step._search.modes[1:], step._recipes[1:]
    step._modes = None
    assert (
        share_z(sample(model, step, chains=12, draws=100, tune=20).posterior["b"] < 0, truth)
        < Z_LIMIT
    )


def test_no_two_chains_share_a_start():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", shape=100)[np.arange(400) % 100], observed=np.ones(400))
    recipe = tall.ExactMH(model=model)._recipe
    starts = np.array(
        [recipe.setup.to_model(recipe.start(np.random.default_rng(k))) for k in range(200)]
    )
    assert len(np.unique(starts[:, 0])) == 200
    assert starts.std(axis=0).mean() == pytest.approx(5**-0.5, rel=0.1)


def random_model(seed):
    """A signal that depends on one parameter in several ways, with or without group effects.

    Given that parameter the model is Gaussian, so its posterior is known on a grid.
    """
    rng, kind, has_groups = np.random.default_rng(seed), seed % 4, seed % 8 > 3
    n, size = (1600, 8) if has_groups else (6000, 1)
    t, grid = rng.uniform(0, 1, n), np.linspace(-1, 1, 4001)
    a, b = rng.uniform(0.2, 0.8), rng.uniform(-0.8, -0.2)

    def signal(x, t, m):
        return [
            lambda: 4 * (x - a) * (x - b) * t,  # two roots
            lambda: m.exp(-(((2 * t - 1 - x) / 0.05) ** 2)),  # a peak, beside a lower one
            lambda: m.sin((40 + 30 * x) * t),  # side lobes
            lambda: m.cos(7 * x) * t,  # a few equal turns
        ][kind]()

    y = signal(a, t, np) + 0.6 * (kind == 1) * signal(b, t, np) + rng.normal(size=n)
    y += has_groups * rng.normal(size=n // size).repeat(size)
    left = (y - signal(grid[:, None], t, np)).reshape(len(grid), -1, size)
    logp = (
        -(
            (left**2).sum(axis=(1, 2))
            - has_groups * (left.sum(axis=2) ** 2).sum(axis=1) / (1 + size)
        )
        / 2
    )
    logp += stats.beta.logpdf((grid + 1) / 2, 2, 3)
    with pm.Model() as model:
        data = pm.Data("t", t)
        mu = signal(2 * pm.Beta("u", 2, 3) - 1, data, pt)
        effects = pm.Normal("e", shape=n // size)[np.arange(n) // size] if has_groups else 0
        pm.Normal("y", mu + effects, observed=y)
    return model, helpers.moments((grid + 1) / 2, logp)


def verdict(seed):
    model, truth = random_model(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tall.TallWarning)
        idata = sample(model, tall.ConfidenceMH(model=model), tune=100, var_names=["u"])
    if helpers.worst_z(idata, {"u": truth}) < Z_LIMIT:
        return "right"
    is_told = az.rhat(idata)["u"] > 1.05 or any("modes" in str(w.message) for w in caught)
    return "told" if is_told else "silently wrong"


def test_random_models_with_several_modes():
    verdicts = [verdict(seed) for seed in range(24)]
    assert "silently wrong" not in verdicts
    assert verdicts.count("right") >= 22


def test_one_pilot_for_all_chains_is_caught(monkeypatch):
    search = Search.__init__

    def one_climb(self, job):
        search(self, job)
        self.modes, self._rungs = [Mode(self._climber)], []

    monkeypatch.setattr(Search, "__init__", one_climb)
    assert any(verdict(seed) == "silently wrong" for seed in range(24))


@pytest.mark.parametrize("width", ["known", *slow("unknown")])
def test_a_narrow_feature_of_unknown_place(width):
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 100, 50_000)
    y = np.exp(-(((t - 71.3) / 0.1) ** 2) / 2) + rng.normal(size=len(t))
    with pm.Model() as model:
        z = (t - pm.Uniform("place", 0, 100)) / (
            0.1 if width == "known" else pm.LogNormal("w", -1, 1)
        )
        pm.Normal("y", pm.HalfNormal("h", 2) * pt.exp(-(z**2) / 2), observed=y)
    draws = sample(model, quietly(tall.ConfidenceMH, model), draws=100, tune=50).posterior["place"]
    assert abs(draws - 71.3).max() < 0.1


def test_a_concave_model_is_not_searched(monkeypatch):
    monkeypatch.delattr(Search, "_on_few_rows")
    assert tall.ConfidenceMH(model=helpers.logistic()).plan.rows == 20_000


def test_modes_that_swap_labels_keep_one_labelling():
    rng = np.random.default_rng(0)
    y = rng.normal(4 * (rng.random(20_000) < 0.3))
    with pm.Model() as model:
        mu, w = pm.Normal("mu", 0, 5, shape=2), pm.Beta("w", 1, 1)
        each = pm.logp(pm.Normal.dist(mu), y[:, None])
        pm.Potential("y", pt.logaddexp(pt.log(w) + each[:, 0], pt.log1p(-w) + each[:, 1]))
    with pytest.warns(tall.TallWarning, match="only swap labels") as caught:
        step = tall.ConfidenceMH(model=model)
    assert len([w for w in caught if w.category is tall.TallWarning]) == 1
    assert sample(model, step, draws=200).posterior["mu"].std(["chain", "draw"]).max() < 0.1


def test_a_component_that_collapses_onto_tied_values_is_no_mode(monkeypatch):
    rng = np.random.default_rng(0)
    y = rng.normal(np.where(rng.random(20_000) < 0.3, 4, 0)).round(1)
    y[::12] = 0.5  # a value that people round to
    with pm.Model() as model:
        mu, sd = pm.Normal("mu", 0, 3, shape=2), pm.HalfNormal("sd", shape=2)
        pm.NormalMixture("y", w=pm.Dirichlet("w", [1, 1]), mu=mu, sigma=sd, observed=y)
    with pytest.warns(tall.TallWarning, match="no upper limit"):
        step = tall.ConfidenceMH(model=model)
    posterior = sample(model, step, draws=200).posterior
    np.testing.assert_allclose(
        np.sort(posterior["mu"].mean(["chain", "draw"])), [0.06, 4], atol=0.1
    )
    assert posterior["sd"].min() > 0.8

    monkeypatch.setattr(Search, "_is_spike", lambda *args: False)
    with np.errstate(all="ignore"):
        assert Search(step._search.job).modes[0].near.min() < -20


@pytest.mark.filterwarnings("error::pymc_tall.TallWarning")
@pytest.mark.parametrize("prior", ["circular", "interval"])
def test_an_angle_at_the_wrap(prior):
    y = np.random.default_rng(0).vonmises(0, 3, 5000)
    y = (y - np.angle(np.exp(1j * y).sum()) + 2 * np.pi - 0.003) % (2 * np.pi) - np.pi
    with pm.Model() as model:
        mu = pm.VonMises("mu", 0, 0.01) if prior == "circular" else pm.Uniform("mu", -np.pi, np.pi)
        pm.Potential("y", 3 * pt.cos(y - mu))
    draws = sample(model, tall.ConfidenceMH(model=model, target_accept=0.95), draws=1000).posterior[
        "mu"
    ]
    sd = (3 * abs(np.exp(1j * y).sum())) ** -0.5
    assert abs(helpers.z_scores(draws % (2 * np.pi), np.pi - 0.003, sd)).max() < Z_LIMIT


@pytest.mark.parametrize("may_jump", [True, False])
def test_effects_change_components_or_the_chains_disagree(may_jump, monkeypatch):
    rng = np.random.default_rng(0)
    y = np.where(rng.random(30) < 0.25, 1, -1)[:, None] + rng.normal(0, 2, (30, 4))
    with pm.Model() as model:
        w, a = pm.Beta("w", 1, 1), pm.Flat("a", shape=30, initval=np.ones(30))
        pm.Potential(
            "prior", pt.logaddexp(pt.log(w) - 50 * (a - 1) ** 2, pt.log1p(-w) - 50 * (a + 1) ** 2)
        )
        pm.Normal("y", a[np.arange(120) // 4], 2, observed=y.ravel())
    grid, each = (
        np.linspace(0.001, 0.999, 999),
        stats.norm.pdf(y.mean(axis=1), [[1], [-1]], 1.01**0.5),
    )
    truth = helpers.moments(grid, np.log(np.c_[grid, 1 - grid] @ each).sum(axis=1))
    if not may_jump:
        monkeypatch.setattr("pymc_tall.kernels.propose.moves.EffectJumps.sweep", lambda _, s, r: s)
    idata = sample(model, quietly(tall.ExactMH, model))
    assert (
        helpers.worst_z(idata, {"w": truth}) < Z_LIMIT
        if may_jump
        else az.rhat(idata)["a"].max() > 1.5
    )


@pytest.mark.parametrize(
    ("groups", "each"), [(210, 5), *[pytest.param(210, 1100, marks=pytest.mark.slow)]]
)
def test_indicators_move_beside_many_effects(groups, each):
    rng, n = np.random.default_rng(0), groups * each
    g, x = np.repeat(np.arange(groups), each), rng.normal(size=(n, 3))
    y = x @ [0.5, 0, 3.5 / n**0.5] + rng.normal(size=groups)[g] + rng.normal(size=n)
    z = np.array([v - (1 - (1 + each) ** -0.5) * (np.bincount(g, v) / each)[g] for v in [*x.T, y]])
    gram, sets, logs = z @ z.T, np.array(list(itertools.product([False, True], repeat=3))), []
    for s in map(np.flatnonzero, sets):
        precision = gram[np.ix_(s, s)] + np.eye(len(s))
        logs.append(
            (gram[3, s] @ np.linalg.solve(precision, gram[3, s]) - np.linalg.slogdet(precision)[1])
            / 2
        )
    with pm.Model() as model:
        b = pm.Bernoulli("in", 0.5, shape=3) * pm.Normal("b", shape=3)
        pm.Normal("y", x @ b + pm.Normal("a", shape=groups)[g], observed=y)
    draws = (
        sample(model, quietly(tall.ConfidenceMH, model, vars=model.free_RVs)).posterior["in"].values
    )
    assert max(share_z(draws[..., j], (special.softmax(logs) @ sets)[j]) for j in (1, 2)) < Z_LIMIT


@pytest.mark.slowest
def test_hundreds_of_indicators_move():
    rng, d = np.random.default_rng(0), 210
    g = np.repeat(np.arange(d), 5)
    y = rng.normal(2 * (g % 3 == 0))
    with pm.Model() as model:
        pm.Normal(
            "y", (pm.Bernoulli("in", 0.5, shape=d) * pm.Normal("b", 0, 10, shape=d))[g], observed=y
        )
    step, means = quietly(tall.ExactMH, model, vars=model.free_RVs), y.reshape(d, 5).mean(axis=1)
    odds = stats.norm.logpdf(means, 0, 100.2**0.5) - stats.norm.logpdf(means, 0, 0.2**0.5)
    draws = sample(model, step, draws=50, tune=10, chains=1).posterior["in"].values
    assert abs(draws.mean(axis=(0, 1)) - special.expit(odds)).mean() < 0.04


@pytest.mark.slowest
def test_two_variances_of_which_only_the_sum_is_known():
    y = np.random.default_rng(0).normal(size=200)
    with pm.Model() as model:
        own = pm.Normal("own", 0, pm.HalfNormal("tau"), shape=len(y))
        pm.Normal("y", own[np.arange(len(y))], pm.HalfNormal("sigma"), observed=y)
    tau, sigma = np.meshgrid(*[np.arange(0.001, 1.5, 0.002)] * 2)
    total = tau**2 + sigma**2
    truth = helpers.moments(
        tau.ravel(), (-len(y) * np.log(total) - y @ y / total - total).ravel() / 2
    )
    idata = sample(model, tall.ConfidenceMH(model=model))
    assert helpers.worst_z(idata, {"tau": truth}) < Z_LIMIT
    assert az.ess(idata, var_names=["tau"])["tau"] > 100
