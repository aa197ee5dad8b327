"""Base plus rows is PyMC's logp, and the bounds hold, however the model is written."""

import pickle

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_tall.formula.program import run
from pymc_tall.formula.taylor import Formula, argument
from tests import uncompiled
from tests.model import ways


@pytest.mark.parametrize("name", ways.WAYS)
def test_way_of_writing(name):
    build, most_predictors = ways.WAYS[name]
    with pm.Model() as model:
        build()
    parts = uncompiled.split(model)
    assert parts.terms
    assert max(term.design.n_predictors for term in parts.terms) <= most_predictors
    uncompiled.assert_equals_logp(model, parts)
    uncompiled.assert_every_row(model)

    residuals = uncompiled.bounded(parts, sd=0.003)
    assert residuals.proxy.n_direct < 0.25 * residuals.n
    assert uncompiled.worst_ratio(residuals) <= 1


def test_rows_are_views_of_the_users_arrays():
    with pm.Model() as model:
        ways.standardised_in_the_graph()
    (term,) = uncompiled.split(model).terms
    assert any(np.shares_memory(a, model["X"].get_value(borrow=True)) for a in term.rows.arrays)


def test_a_switch_between_two_forms_of_one_function_is_no_kink():
    with pm.Model() as model:
        ways.censored()
    assert uncompiled.bounded(uncompiled.split(model)).proxy.n_direct == 0


def test_a_mean_taken_to_a_probability_and_back_keeps_its_bounds_tight():
    with pm.Model() as model:
        mu = pm.math.exp(3 + ways.X @ ways.beta() / 3)
        pm.NegativeBinomial("y", mu=mu, alpha=pm.HalfNormal("alpha"), observed=20 * ways.counts)
    parts = uncompiled.split(model)
    uncompiled.assert_equals_logp(model, parts)
    residuals = uncompiled.bounded(parts, sd=0.003)
    assert 0.01 < uncompiled.worst_ratio(residuals) <= 1


@pytest.mark.parametrize("shape", [1, 1.5])
def test_a_survivor_far_beyond_the_others_has_a_finite_log_likelihood(shape):
    times = np.r_[ways.positive, 5000.0]
    with pm.Model() as model:
        scale = pt.exp(pm.Flat("a") * np.r_[ways.x, 0])
        dist = pm.Exponential.dist(1 / scale) if shape == 1 else pm.Weibull.dist(shape, scale)
        pm.Censored("y", dist, None, times, observed=times)
    expected = -((times / np.exp(0.1 * np.r_[ways.x, 0])) ** shape).sum()
    assert uncompiled.sum_of_rows(model) == pytest.approx(expected)


def test_narrow_integers_wrap_as_in_pymc():
    with pm.Model() as model:
        small = pm.Data("small", (20 * ways.counts).astype("int8"))
        ways.normal(pm.Normal("b") * (small * small) / 100)
    uncompiled.assert_equals_logp(model, uncompiled.split(model))


def test_two_hundred_columns_one_by_one():
    wide = np.random.default_rng(1).normal(0, 0.1, (ways.N, 200))
    with pm.Model() as model:
        b, data = pm.Flat("b", shape=200), pm.Data("X", wide)
        pm.Normal("y", sum(b[j] * data[:, j] for j in range(200)), observed=ways.y)
    expected = stats.norm.logpdf(ways.y, wide @ np.linspace(0.1, 0.3, 200)).sum()
    assert uncompiled.sum_of_rows(model) == pytest.approx(expected)


def test_a_long_sum_is_evaluated_as_written():
    with pm.Model() as model:
        b = pm.Normal("b", shape=70)
        pm.Potential("p", -(pt.add(*(b[j] * j for j in range(70))) ** 2))
    assert uncompiled.split(model).base.logp(np.ones(70)) == pytest.approx(
        -(2415**2) - 35 * (1 + np.log(2 * np.pi))
    )


def test_a_deep_formula_pickles():
    f = argument(0)
    for _ in range(10_000):
        f = f + 1
    copy = pickle.loads(cloudpickle.dumps(Formula(f, 1)))
    assert run(copy.value(), np.empty((0, 1)), np.full((1, 1), 0.5)) == 10_000.5
