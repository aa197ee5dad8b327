"""A shape that depends on the parameters is followed in the base, and refused in a row."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph

import pymc_tall as tall
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.model.reader import ModelReader
from tests import uncompiled
from tests.model.ways import X, g, x, y

THETAS = np.array([[0.3, -1.0, 0.8], [-2.0, 1.5, -0.7], [0.2, 0.4, 0.1]])


def wrapped(b):
    v = b.type()
    return OpFromGraph([v], [v[v > -0.5]])(b).mean()


ROW_FREE = {
    "mean": lambda b: pt.mean(b[b > -0.5] ** 2),
    "none at first": lambda b: b[b > 0.05].mean(),
    "variance": lambda b: pt.var(b[(b > -1.5).nonzero()]),
    "size": lambda b: b[b > -0.5].size * b[0],
    "ones_like": lambda b: (pt.ones_like(b[b > -0.5]) * b[1]).sum(),
    "filled": lambda b: pt.second(b[:1], b[b > -0.5]).sum(),
    "slice": lambda b: b[: (b > -0.5).sum()].mean(),
    "one at first": lambda b: pt.alloc(b[0], 1 + (b > 0).sum()).sum(),
    "arange": lambda b: pt.arange(0, 3 + b[0], 0.5).mean(),
    "unique": lambda b: pt.unique(pt.floor(b)).mean(),
    "repeat": lambda b: pt.repeat(b, 1 + (b > 0)).mean(),
    "wrapped": wrapped,
}


def build(potential, mu=lambda b: X @ b):
    with pm.Model() as model:
        b = pm.Normal("b", shape=3)
        pm.Potential("p", -25 * potential(b))
        pm.Normal("y", mu(b), observed=y)
    return model


def expected(model):
    logp = model.compile_logp(mode="FAST_COMPILE")
    return [logp({"b": theta}) for theta in THETAS]


@pytest.mark.parametrize("name", ROW_FREE)
def test_in_the_base_and_in_a_coefficient(name):
    model = build(ROW_FREE[name], lambda b: x * ROW_FREE[name](b))
    parts = uncompiled.split(model)
    (term,) = parts.terms
    ours = [parts.base.logp(t) + term.totals([parts.base.phi(t)])[0] for t in THETAS]
    np.testing.assert_allclose(ours, expected(model))


@pytest.mark.slow
def test_in_the_compiled_base():
    model = build(lambda b: ROW_FREE["mean"](b) + ROW_FREE["ones_like"](b))
    parts = ModelReader(model).split()
    rows = parts.terms[0].totals(list(parts.coefficients(THETAS)))
    base = [State.at(parts.base.prior, theta).logp for theta in THETAS]
    np.testing.assert_allclose(base + rows, expected(model))


@pytest.mark.parametrize(
    "potential",
    [
        lambda b: pt.mean((X @ b)[x > b[0]] ** 2),
        lambda b: pt.sum(pt.as_tensor(y)[x > b[0] + 9] * b[1]),
        lambda b: pt.sum((x[:, None] * b[b > -0.5]).sum(axis=1) ** 2),
        lambda b: pt.sum((y - b[b > -0.5][g % 2]) ** 2),
        lambda b: pt.sum(pt.ones_like((X @ b)[x > b[0]]) * b[1]),
    ],
)
def test_in_the_rows(potential):
    with pytest.raises(tall.NotTallError, match="'p'.*depends on the parameters"):
        uncompiled.split(build(potential))
