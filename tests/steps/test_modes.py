"""Posteriors with several modes: each gets its share, or R-hat or a warning says otherwise."""

import itertools
import re
from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_tall as tall
from pymc_tall.chains.mode_jumps import ModeJumps
from pymc_tall.fit.search.landscape import Landscape
from pymc_tall.fit.search.modes import Search
from tests import helpers
from tests.helpers import Z_LIMIT, quietly, sample, share_z

pytestmark = pytest.mark.slow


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
    ends = step._search._ends
    ends[1] = ends[1]._replace(x=ends[1].x * 9, value=-1e12)  # as if a climb had stalled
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


def test_ridges_whose_marginals_overlap_are_both_sampled_whole(monkeypatch):
    y = np.random.default_rng(0).normal(1, 1, 20_000)
    with pm.Model() as model:
        pm.Normal("y", (pm.Normal("a") + pm.Normal("b") / 2) ** 2, observed=y)
    step = tall.ConfidenceMH(model=model)
    truth = {"b": (0, (0.8 + 0.16 * y.mean()) ** 0.5)}  # by regression on a + b / 2 = ±√ȳ
    idata = sample(model, step, draws=1500)
    assert share_z(idata.posterior["a"] + idata.posterior["b"] / 2 < 0, 0.5) < Z_LIMIT
    assert helpers.worst_z(idata, truth) < Z_LIMIT
    shares = step._modes._shares
    monkeypatch.setattr(
        shares, "log", lambda _, theta: -(theta[1] ** 2)
    )  # they add up to less than 1
    assert helpers.worst_z(sample(model, step, draws=1500), truth) > Z_LIMIT


def test_the_plan_has_the_true_shares_beside_many_effects():
    rng, group = np.random.default_rng(0), np.arange(8000) % 200
    x = rng.normal(size=len(group))
    y = rng.normal(x + rng.normal(0, 0.5, 200)[group])
    with pm.Model() as model:
        effects = pm.Normal("e", 0, pm.HalfNormal("tau"), shape=200)
        pm.Normal("y", pm.Normal("b", 0.5) ** 2 * x + effects[group], observed=y)
    step = quietly(tall.ConfidenceMH, model)
    b = sample(model, step).posterior["b"].values
    truth = special.expit(abs(b).mean())  # only the prior tells b from −b
    printed = re.search(r"about ([\d.]+)%", str(step.plan))[1]
    assert float(printed) == pytest.approx(100 * truth, abs=5)
    assert share_z(b > 0, truth) < Z_LIMIT


def outvoted(rng):
    """A short term favours b = −1, and so does any subsample. All rows favour b = 1."""
    x, b = rng.normal(size=200_000), pm.Normal("b")
    pm.Normal("y", b**2 + 0.03 * b * x, observed=rng.normal(1 + 0.03 * x))
    pm.Normal("z", b, 2, observed=rng.normal(-1, 2, 150))
    return 1, 0.01


def in_conflict(rng):
    """The prior's mode has the outcomes' level in their sd. The rows' own mode is far higher."""
    pm.Normal("y", pm.Normal("mu"), pm.HalfCauchy("b", 5), observed=rng.normal(300, 5, 20_000))
    return 5, 0.2


def seen_by_few(rng):
    """One row in 500 sees the frequency."""
    t = np.where(np.arange(100_000) % 500, 0, rng.uniform(0, 10, 100_000))
    pm.Normal("y", pt.sin(pm.Normal("b", 0, 3) * t), observed=rng.normal(np.sin(2 * t)))
    return 2, 0.1


def anchored(rng):
    """With the other loadings' signs wrong, the first is pressed against 0."""
    y = rng.normal(np.outer(rng.normal(size=400), [0.6, -1, -1, -1, -1]), 0.7)
    loadings = pt.concatenate([pm.HalfNormal("b")[None], pm.Normal("others", 0.5, shape=4)])
    pm.Normal("y", pm.Normal("f", shape=(400, 1)) * loadings, 0.7, observed=y)
    return 0.6, 0.25


@pytest.mark.parametrize("build", [outvoted, in_conflict, seen_by_few, anchored])
def test_the_mode_that_has_all_the_mass_gets_all_the_draws(build):
    with pm.Model() as model:
        place, reach = build(np.random.default_rng(0))
    b = sample(model, quietly(tall.ConfidenceMH, model), draws=100, tune=100).posterior["b"]
    assert abs(b - place).max() < reach


@pytest.mark.parametrize("width", ["known", *helpers.slowest("unknown")])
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
    monkeypatch.delattr(Search, "_search")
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


@pytest.mark.slowest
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

    monkeypatch.setattr(Landscape, "_has_collapsed", lambda *args: False)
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
