"""What every step method promises, whatever its algorithm."""

import pickle
from functools import cache

import cloudpickle
import numpy as np
import pymc as pm
import pytest

import pymc_tall as tall
from pymc_tall.steps.base import TallStep
from tests import helpers

STEPS = [
    method
    for method in map(vars(tall).get, tall.__all__)
    if isinstance(method, type) and issubclass(method, TallStep)
]
N = 5000
pytestmark = pytest.mark.parametrize("method", STEPS)


def new_step(method, model):
    return helpers.quietly(method, model, steps_per_draw=2)


def short_run(model, step, **options):
    return helpers.sample(model, step, **({"draws": 30, "tune": 30} | options))


@cache
def first_run(method):
    model = helpers.logistic(N)
    step = new_step(method, model)
    return model, step, short_run(model, step)


def assert_same_run(a, b):
    np.testing.assert_array_equal(a.posterior["beta"], b.posterior["beta"])
    np.testing.assert_array_equal(a.sample_stats["rows_read"], b.sample_stats["rows_read"])


def test_the_seed_alone_fixes_the_draws(method):
    model, step, first = first_run(method)
    assert_same_run(first, short_run(model, step))
    assert_same_run(first, short_run(model, new_step(method, model)))
    assert_same_run(first, short_run(model, step, cores=2, mp_ctx="fork"))
    draws, other = first.posterior["beta"].values, short_run(model, step, random_seed=2)
    assert not np.any(draws == other.posterior["beta"].values)
    assert not np.any(draws[0] == draws[1])


@pytest.mark.slow
@pytest.mark.slowest  # other tests spawn the workers of some steps
def test_spawned_workers_give_the_same_draws(method):
    model, step, first = first_run(method)
    assert_same_run(first, short_run(model, step, cores=2, mp_ctx="spawn"))


def test_a_pickle_holds_neither_model_nor_rows(method):
    model, step, _ = first_run(method)
    pickled = cloudpickle.dumps(step)
    assert len(pickled) < model["x"].get_value().nbytes / 4
    assert repr(pickle.loads(pickled).plan) == repr(step.plan)


def test_stats_and_plan(method):
    _, step, first = first_run(method)
    stats = first.sample_stats
    assert {"rows_read", "full_passes", "accepted", "step_size", "n_steps"} <= set(stats.data_vars)
    assert "lp" not in stats
    assert (stats["rows_read"].dtype, stats["accepted"].dtype) == (np.int64, np.float64)
    assert (stats["rows_read"] >= N * stats["full_passes"]).all()
    assert 0 < stats["accepted"].mean() <= 1
    assert step.plan.rows == N
    for words in (method.__name__, "y: 5,000 rows", "guarantee", "assumes", "vs. paper"):
        assert words in repr(step.plan)
    for heading in ("Parameters", "steps_per_draw :", "**Guarantee.**", "**Departures**"):
        assert heading in method.__doc__


def test_the_model_is_left_as_it_was(method):
    model, fresh = first_run(method)[0], helpers.logistic(N)
    np.testing.assert_array_equal(model["x"].get_value(), fresh["x"].get_value())
    assert list(model.named_vars) == list(fresh.named_vars)


def test_bad_input(method):
    model = helpers.logistic(N)
    for name, value in [("steps_per_draw", 0), ("steps_per_draw", 1.5), ("disperse", "no")]:
        with pytest.raises(ValueError, match=name):
            method(model=model, **{name: value})
    with pytest.raises(TypeError, match="blocked"):
        method(model=model, blocked=False)
    x = model["x"].get_value()
    x[4321] = np.nan
    model["x"].set_value(x)
    with pytest.raises(tall.BadDataError, match="Row 4321 of 'y'"):
        method(model=model)


def test_other_variables_are_sampled_or_refused(method):
    with helpers.logistic(N) as model:
        pm.Normal("other")
    if method.__name__ in ("PseudoMarginalMH", "SGLD", "SGHMC", "ZigZag", "BouncyParticle"):
        with pytest.raises(ValueError, match=r"lacks \[other\]"):
            method([model["beta"]], model=model)
    else:
        step = helpers.quietly(method, model, vars=[model["beta"]], steps_per_draw=2)
        assert [var.name for var in step.vars] == ["beta"]
        start = model.initial_point()
        assert step.step(start)[0]["other"] == start["other"]
