"""Whatever goes wrong in set-up, plain NUTS takes over, at a bounded cost."""

import signal
from functools import cache
from itertools import count
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_tall as tall
from pymc_tall._meter import Meter, spend
from pymc_tall.fit import cost, ways
from pymc_tall.fit.discontinuities import has_wall
from pymc_tall.fit.job import Job, Needs
from pymc_tall.fit.result import Forecast
from pymc_tall.fit.search.modes import Search
from pymc_tall.kernels.propose import proposal
from pymc_tall.model.reader import ModelReader
from tests import helpers
from tests.helpers import Z_LIMIT, quietly, sample, worst_z
from tests.model.ways import scan

LARGE, SMALL = 10, 70


@cache
def groups():
    """Large and small groups, which every way can serve but cells; and the effects' posterior."""
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(LARGE + SMALL), [1500] * LARGE + [4] * SMALL)
    y = rng.normal(rng.normal(size=LARGE + SMALL)[group])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", shape=LARGE + SMALL)[group], observed=y)
    precision = 1 + np.bincount(group)
    return model, {"a": (np.bincount(group, y) / precision, precision**-0.5)}


@cache
def plain():
    return helpers.normal(helpers.toy_data("gaussian", 15_000))


def fit(model, **options):
    """Return the step, its draws, and all the work for an ESS of about 1,000."""
    with Meter().running() as meter:
        step = quietly(tall.ConfidenceMH, model, **options)
        idata = sample(model, step, tune=step.default_tune_steps)
    return step, idata, meter.spent


@cache
def work_of_the_floor(case):
    return fit(case()[0], way="nuts")[2]


def sabotaged(attempt, fault):
    def stages(job, mode, rivals):
        yield Forecast(0.0, can_refit=True)
        if fault == "raises":
            raise FloatingPointError("on purpose")
        for _ in count() if fault == "stalls" else ():
            spend(cost.on_all_rows(job.model, 1))
        for forecast in attempt(job, mode, rivals):
            if forecast.is_ready:
                pilot = forecast.setup.pilot
                pilot = pilot._replace(step_size=1e-3, effort=pilot.effort._replace(max_depth=2))
                job.needs = job.needs._replace(nuts=True)  # or a fitted normal would mend that
                forecast = forecast._replace(setup=forecast.setup._replace(pilot=pilot))
            yield forecast._replace(cost=forecast.cost if forecast.is_ready else 0.0)

    return stages


@pytest.mark.slow
@pytest.mark.usefixtures("forgiving")
@pytest.mark.parametrize(
    ("fault", "words"),
    [("raises", "raised FloatingPointError"), ("stalls", "ran out of"), ("crawls", "did not mix")],
)
@pytest.mark.parametrize(
    ("name", "case"), [("proxy", plain), ("cells", plain), ("full", groups), ("groups", groups)]
)
def test_a_way_that_fails_leaves_the_fit_to_plain_nuts(name, case, fault, words, monkeypatch):
    (model, truth), floor = case(), work_of_the_floor(case)
    (way,) = (way for way in ways.WAYS if way.name == name)
    monkeypatch.setattr(ways, "WAYS", (way, ways.FLOOR))
    monkeypatch.setattr(way, "attempt", sabotaged(way.attempt, fault))
    step, idata, work = fit(model)
    assert "plain NUTS on all rows: no other way was quicker" in repr(step.plan)
    assert f"gave up     {way.noun} {words}" in repr(step.plan)
    assert worst_z(idata, truth) < Z_LIMIT
    assert work < 4 * floor


@pytest.mark.slow
def test_a_floor_that_samples_another_density_is_caught(monkeypatch):
    (model, truth), nuts = plain(), proposal.nuts
    step = tall.ExactMH(model=model, way="nuts")
    hot = step._recipe.setup.density(0.5)
    monkeypatch.setattr(
        proposal,
        "nuts",
        lambda _, metric, size, depth, theta, logp, gradient, rng: nuts(
            hot, metric, size, depth, *proposal.State.at(hot, theta), rng
        ),
    )
    assert worst_z(sample(model, step), truth) > Z_LIMIT


@pytest.mark.usefixtures("forgiving")
def test_if_the_search_fails_each_chain_starts_by_itself(monkeypatch):
    monkeypatch.setattr(Search, "_search", lambda _: 1 / 0)
    model, truth = plain()
    step = tall.ConfidenceMH(model=model)
    assert "the search for modes raised ZeroDivisionError" in repr(step.plan)
    starts = [step._recipe.start(np.random.default_rng(seed)) for seed in range(100)]
    np.testing.assert_allclose(np.std(starts, axis=0), 3**-0.5, rtol=0.2)  # uniform, within ±1
    assert worst_z(sample(model, step), truth) < Z_LIMIT
    with pytest.raises(ZeroDivisionError):  # no floor lies under a way that was asked for
        tall.ConfidenceMH(model=model, way="proxy")


@pytest.mark.slow
@pytest.mark.usefixtures("forgiving")
@pytest.mark.parametrize(("name", "case"), [("proxy", plain), ("full", groups)])
def test_a_way_that_fails_from_a_guess_is_fitted_again_to_the_floors_draws(name, case, monkeypatch):
    (way,) = (way for way in ways.WAYS if way.name == name)
    (model, truth), attempt = case(), way.attempt

    def only_if_guided(job, mode, rivals):
        return (attempt if rivals.guide else sabotaged(attempt, "raises"))(job, mode, rivals)

    monkeypatch.setattr(ways, "WAYS", (way, ways.FLOOR))
    monkeypatch.setattr(way, "attempt", only_if_guided)
    monkeypatch.setattr(cost, "WANTED_DRAWS", 10**6)  # so that any gain pays
    step = tall.ConfidenceMH(model=model)
    assert step._recipe.setup.way is way
    assert "gave up" not in repr(step.plan)
    assert worst_z(sample(model, step), truth) < Z_LIMIT


@pytest.mark.usefixtures("forgiving", "ctrl_c")
def test_a_ctrl_c_that_numba_turns_into_an_error_is_not_taken_for_a_failure(monkeypatch):
    def press(_):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt as interrupt:
            raise SystemError from interrupt

    monkeypatch.setattr(Search, "_search", press)
    monkeypatch.setattr(Search, "check", lambda _: went_on.append(True))
    went_on = []
    with pytest.raises(KeyboardInterrupt):
        tall.ConfidenceMH(model=plain()[0])
    assert not went_on


def test_small_groups_beside_a_proxy_can_be_asked_for():
    model, truth = groups()
    step = tall.ExactMH(model=model, way="groups")
    assert "way         the rows of small groups" in repr(step.plan)
    assert step.plan.exact_rows == 4 * SMALL
    assert worst_z(sample(model, step), truth) < Z_LIMIT


def test_a_model_with_no_rows_and_several_peaks():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b", 0.2) ** 2, 0.1, observed=[1.0, 1.1])
    b = np.linspace(-2, 2, 2000)
    logp = -((b - 0.2) ** 2) / 2 - 50 * ((1 - b**2) ** 2 + (1.1 - b**2) ** 2)
    idata = sample(model, quietly(tall.ConfidenceMH, model))
    assert worst_z(idata, {"b": helpers.moments(b, logp)}) < Z_LIMIT


def test_a_small_hierarchy_with_precise_data_is_straightened():
    """Written non-centred, it is a thin and curved ridge, which takes NUTS hundreds of gradients."""
    with pm.Model() as model:
        tau, z = pm.HalfNormal("tau"), pm.Normal("z", shape=2)
        pm.Normal("y", pm.Normal("mu", 0, 5) + tau * z, 0.01, observed=[1.0, 1.03])
    grid = np.linspace(0, 6, 6000)
    sds = np.sqrt(
        np.add.outer([0, 50], grid**2 + 0.01**2)
    )  # of the difference and the sum, over √2
    logp = stats.norm.logpdf(np.c_[[0.03, 2.03]] / 2**0.5, 0, sds).sum(axis=0) - grid**2 / 2
    idata = sample(model, quietly(tall.ConfidenceMH, model))
    assert worst_z(idata, {"tau": helpers.moments(grid, logp)}) < Z_LIMIT
    assert idata.sample_stats["n_steps"].mean() < 50


@pytest.mark.parametrize(("steepness", "is_wall"), [(0, True), (1000, False)])
def test_an_edge_that_the_density_never_reaches_is_no_wall(steepness, is_wall):
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("edge", pt.switch(x < -0.4, -np.inf, -steepness * pt.minimum(x, 0) ** 2))
    draws = np.random.default_rng(0).exponential(size=(100, 1))
    assert has_wall(ModelReader(model).split().base.prior, draws) == is_wall


@pytest.mark.slow
def test_few_rows_join_the_base_however_long_their_scan_and_it_is_priced():
    with pm.Model() as model:
        start, rate = np.float64(1), pm.Normal("rate") / 1000
        path = scan(lambda x, rate: x - rate * x, None, start, rate, n_steps=2000)
        pm.Normal("y", path[::100], 0.1, observed=np.exp(-np.arange(20) / 10))
    split = ModelReader(model).split()
    assert not split.terms
    assert split.base.cost > 2000
    with pm.Model() as model:
        pm.Normal("y", pt.exp(-pm.Normal("rate") * np.arange(20)), observed=np.ones(20))
    assert ModelReader(model).split().base.cost < 300


def test_the_floor_is_priced_on_the_rows_that_merging_leaves():
    with pm.Model() as model:
        rng, group = np.random.default_rng(0), np.arange(30_000) % 100
        pm.Bernoulli(
            "y", logit_p=pm.Normal("a", shape=100)[group], observed=rng.random(30_000) < 0.4
        )
    job = Job(ModelReader(model).split(), Needs(way="auto", hamiltonian=True))
    below_all_rows = cost.of_plain_nuts(job.model, 20_000)

    def try_out(setup):
        price = 0 if setup.way is ways.FLOOR else below_all_rows
        return SimpleNamespace(setup=setup, cost=price, mixes=True)

    with np.errstate(all="ignore"):
        assert ways.choose(job, Search(job).modes[0], try_out).setup.way is ways.FLOOR
