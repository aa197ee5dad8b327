"""The bounds of a real set-up hold on all rows, and wrong bounds do not go unnoticed."""

import numpy as np
import pymc as pm
import pytest

import pymc_tall as tall
from pymc_tall.proxy import region
from pymc_tall.proxy.bounds import Boxes
from tests import helpers, uncompiled
from tests.model import ways

pytestmark = pytest.mark.usefixtures("poor_proxy")
MODELS = {
    "logistic": helpers.logistic,
    "lognormal": lambda: helpers.normal(helpers.toy_data("lognormal", 20_000))[0],
    "rare": lambda: helpers.rare_counts()[0],
}


@pytest.mark.parametrize("proxy", ["taylor", None])
@pytest.mark.parametrize("name", MODELS)
def test_bounds_hold_and_are_not_vacuous(name, proxy):
    step = helpers.quietly(tall.ConfidenceMH, MODELS[name](), proxy=proxy)
    assert 0.05 < uncompiled.worst_ratio(uncompiled.residuals(step), tries=10) <= 1


def test_the_bound_of_a_cubic_proxy_covers_the_fourth_order():
    """At even odds the third derivative is 0, so the residuals are all of fourth order."""
    rows = np.arange(20_000)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("a", shape=5)[rows % 5], observed=rows % 2)
    step = helpers.quietly(tall.ExactMH, model)
    assert "cubic" in repr(step.plan)
    assert 0.01 < uncompiled.worst_ratio(uncompiled.residuals(step), tries=10) <= 1


def test_a_violated_bound_raises(monkeypatch):
    weights = Boxes.weights
    monkeypatch.setattr(Boxes, "weights", lambda *args: weights(*args) / 10)
    # Such small weights would buy a wider region, and so grow again.
    monkeypatch.setattr("pymc_tall.proxy.survey._GROWTHS", ())
    model = helpers.rare_counts()[0]
    with pytest.raises(RuntimeError, match=r"Row \d+ of 'y' .* beyond its bound"):
        helpers.sample(model, tall.ConfidenceMH(model=model))


def test_rows_with_a_kink_in_reach_are_direct(monkeypatch):
    with pm.Model() as model:
        pm.Laplace("y", ways.X @ ways.beta(), 20, observed=ways.y)
    parts = uncompiled.split(model)
    residuals = uncompiled.bounded(parts)
    assert 0 < residuals.proxy.n_direct < 0.1 * ways.N
    assert uncompiled.worst_ratio(residuals) <= 1

    monkeypatch.setattr(Boxes, "_kinked", lambda *args: np.empty(0, int))
    with pytest.raises(RuntimeError, match="beyond its bound"):
        uncompiled.worst_ratio(uncompiled.bounded(parts))


@pytest.mark.slow
def test_weights_that_the_prior_shrinks_away_hardly_loosen_the_bounds(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 40))
    with pm.Model() as model:
        b = pm.Normal("b", 0, np.r_[np.ones(4), np.full(36, 1e-4)])
        pm.Bernoulli("y", logit_p=x @ b, observed=rng.logistic(x[:, 0]) > 0)

    def total():
        residuals = uncompiled.residuals(helpers.quietly(tall.ExactMH, model, way="proxy"))
        assert uncompiled.worst_ratio(residuals, tries=10) <= 1
        return residuals.proxy.weighted[0].totals.sum()

    weighed = total()
    monkeypatch.setattr(region, "_LEAST_SHARE", 1)
    assert weighed < total() / 8  # the factors count as 4 + 36 × 0.03, not as 40
