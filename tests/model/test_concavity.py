"""The proof of one mode passes the usual regressions, and never a density with a valley."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_tall.formula import convexity
from pymc_tall.model.concavity import is_concave
from pymc_tall.proxy.likelihood import Likelihood
from tests import helpers, uncompiled

N = 400
x, y = np.random.default_rng(0).normal(size=(2, N))
GRID = np.linspace(-4, 4, 81)

# Most of these keep some curvature, so that many random models come near to having a proof.
STEPS = [
    lambda a, x: -a, lambda a, x: a + x, lambda a, x: a * x, lambda a, x: a * abs(x),
    lambda a, x: a / -3, lambda a, x: a - 2, lambda a, x: a**2, lambda a, x: abs(a),
    lambda a, x: pt.exp(a / 4), lambda a, x: pt.softplus(a), lambda a, x: pt.logaddexp(a, x),
    lambda a, x: pt.log(pt.sigmoid(a)), lambda a, x: pt.sqrt(1 + abs(a)), lambda a, x: pt.sin(a),
    lambda a, x: pt.switch(x > 0, a, 2 * a), lambda a, x: pt.switch(a > 0, a, a / 2),
    lambda a, x: pt.maximum(a, 0), lambda a, x: pt.log(pt.erfc(a / 9)), lambda a, x: a * a,
]  # fmt: skip
ENDS = [
    lambda a, y: pm.Potential("y", -a), lambda a, y: pm.Potential("y", a),
    lambda a, y: pm.Normal("y", a, observed=y + 4), lambda a, y: pm.Laplace("y", a, 1, observed=y + 4),
    lambda a, y: pm.Bernoulli("y", logit_p=a, observed=y > 0),
    lambda a, y: pm.Poisson("y", pt.exp(a / 4), observed=(y > 0) * 3),
    lambda a, y: pm.Cauchy("y", a, 0.1, observed=2 * np.sign(y)),
]  # fmt: skip
PRIORS = [
    lambda: pm.Normal("b"), lambda: pm.Normal("b", 1, 9), lambda: pm.Laplace("b", 0, 1),
    lambda: pm.Flat("b"), lambda: pm.NormalMixture("b", w=[0.5, 0.5], mu=[-2, 2], sigma=0.01),
]  # fmt: skip


def is_proved(parts):
    base, likelihood = parts.base, Likelihood(parts, 1.0)
    likelihood.expansion(base.phi(parts.parameters.initial))  # this pass sees each column's range
    return is_concave(base.graph, base.parts, base.pieces) and likelihood.is_concave()


@cache
def random_split(seed):
    """A random term of all rows; or of so few that it joins the base, beside one that says little."""
    rng = np.random.default_rng(seed)
    n = rng.choice([N, 5])
    with pm.Model() as model:
        a = (b := PRIORS[rng.integers(len(PRIORS))]()) * (1 + x[:n] / 9)
        for k in rng.integers(len(STEPS), size=rng.integers(1, 3)):
            a = STEPS[k](a, x[:n])
        ENDS[rng.integers(len(ENDS))](a, y[:n])
        pm.Normal("little", b, 1000, observed=y)
    return uncompiled.split(model)


def has_a_valley(parts):
    """Say whether some point of a fine grid lies below a point on each side of it."""
    thetas = GRID[:, None]
    phis = [parts.base.phi(theta) for theta in thetas]
    logp = sum(term.totals(phis) for term in parts.terms) + [*map(parts.base.logp, thetas)]
    rims = np.minimum(np.maximum.accumulate(logp), np.maximum.accumulate(logp[::-1])[::-1])
    return (rims > logp + 1e-6 * (1 + abs(logp))).any()


def proved(seeds):
    with np.errstate(all="ignore"):
        return [has_a_valley(random_split(k)) for k in seeds if is_proved(random_split(k))]


@pytest.mark.parametrize("count", [60, *helpers.slowest(400)])
def test_no_model_with_a_valley_is_proved_and_a_false_rule_is_caught(count, monkeypatch):
    valleys = proved(range(count))
    assert len(valleys) > count / 10
    assert not any(valleys)
    monkeypatch.setattr(convexity.Shape, "is_affine", True)
    assert any(proved(range(count)))


@pytest.mark.parametrize(
    ("observe", "has_proof"),
    [
        (lambda a: pm.Bernoulli("y", logit_p=a, observed=y > 0), True),
        (lambda a: pm.Binomial("y", 5, logit_p=a, observed=y > 0), True),
        (lambda a: pm.Poisson("y", (1 + x**2) * pt.exp(a), observed=y > 0), True),
        (lambda a: pm.Poisson("y", pt.exp(a + x), observed=y > 0), True),
        (lambda a: pm.Bernoulli("y", 1 / (1 + pt.exp(-a)), observed=y > 0), True),
        (lambda a: pm.Bernoulli("y", pm.math.invprobit(a), observed=y > 0), True),
        (lambda a: pm.Categorical("y", logit_p=a[:, None] * [0, 1, 3], observed=y > 0), True),
        (lambda a: pm.Normal("y", a, 2, observed=y), True),
        (lambda a: pm.Normal("y", a, pm.HalfNormal("sigma"), observed=y), False),
        (lambda a: pm.StudentT("y", 3, mu=a, observed=y), False),
        # One row of negative weight turns its curvature over.
        (lambda a: pm.Potential("y", np.where(np.arange(N) == 77, 1, -1) * pt.exp(a)), False),
    ],
)
def test_which_regressions_have_a_proof(observe, has_proof):
    with pm.Model() as model:
        observe(pm.Normal("a") + np.c_[x, x**2] @ pm.Normal("b", 0, 2, shape=2))
    assert is_proved(uncompiled.split(model)) == has_proof
