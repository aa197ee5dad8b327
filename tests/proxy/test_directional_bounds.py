"""Rows of many predictors are bounded by directional derivatives. Those bounds must hold too."""

from functools import cache
from math import factorial

import numpy as np
import pymc as pm
import pytest

from pymc_tall.formula.program import run_intervals
from pymc_tall.proxy.bounds import Boxes
from tests import uncompiled

N, GROUPS = 400, 3
rng = np.random.default_rng(0)
X, g = rng.normal(size=(N, 2)), rng.integers(GROUPS, size=N)


def by_direction(residuals):
    """Say whether the remainder of this proxy is bounded by direction."""
    proxy = residuals.proxy
    return proxy.terms[0].formula.bounds_by_direction(proxy.kind.order)


def remainder_bound(parts, order, eta, reach):
    """Bound Taylor's remainder for predictors that move by up to ``reach``, a box for each row."""
    (term,) = parts.terms
    assert term.formula.bounds_by_direction(order)
    columns = term.batch(term.rows.take(np.arange(N))).columns
    box = np.vstack([eta - reach, -reach]), np.vstack([eta + reach, reach])
    _, high = run_intervals(term.formula.remainder(order), columns, *box)
    return (high[1:] * reach).sum(axis=0)


def shrink_bounds(monkeypatch, factor):
    weights = Boxes.weights
    monkeypatch.setattr(Boxes, "weights", lambda *args: weights(*args) / factor)


def dense(k):
    return X @ pm.Normal("beta", shape=(2, k))


def grouped(k):
    return dense(k) + pm.Normal("a", shape=(GROUPS, k))[g]


def softmax(eta, k):
    pm.Categorical("y", logit_p=eta, observed=np.arange(N) % k)


def summed_rates(eta, k):
    """It has no mixed derivatives, so interval arithmetic overstates little."""
    pm.Potential("y", -pm.math.exp(eta).sum(axis=1))


# The likelihood, its predictors and their number; then how much too large the bounds may be.
# With 7 predictors and groups, fourth derivatives are taken by direction and third ones are not.
MODELS = {
    "softmax": (softmax, dense, 10, 3000),
    "softmax with groups": (softmax, grouped, 7, 200),
    "rates": (summed_rates, dense, 10, 100),
    "rates with groups": (summed_rates, grouped, 10, 100),
}


@cache
def split(name):
    likelihood, predictors, k, _ = MODELS[name]
    with pm.Model() as model:
        likelihood(predictors(k), k)
    return uncompiled.split(model)


def worst_ratio(name):
    residuals = uncompiled.bounded(split(name), sd=0.002)
    assert by_direction(residuals)
    assert residuals.proxy.n_direct < 0.1 * N
    return uncompiled.worst_ratio(residuals)


@pytest.mark.parametrize("name", MODELS)
def test_bounds_hold_and_are_not_vacuous(name):
    assert 1 / MODELS[name][-1] < worst_ratio(name) <= 1


@pytest.mark.parametrize("name", MODELS)
def test_shrunken_bounds_are_caught(name, monkeypatch):
    shrink_bounds(monkeypatch, MODELS[name][-1])
    assert worst_ratio(name) > 1


@pytest.mark.parametrize("order", [3, 4])
def test_the_bound_is_nearly_reached_at_the_worst_corner(order):
    """The ratios above leave room for a wrong constant. This one does not."""
    rng = np.random.default_rng(1)
    eta, reach = rng.normal(size=(10, N)), rng.uniform(0.02, 0.1, (10, N))
    taylor = sum(reach**k / factorial(k) for k in range(order))
    remainder = (np.exp(eta) * (np.exp(reach) - taylor)).sum(axis=0)
    ratios = remainder / remainder_bound(split("rates"), order, eta, reach)
    assert 0.9 < ratios.min() <= ratios.max() <= 1
