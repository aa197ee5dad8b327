"""The nodes of cells stand for their rows to within the bound, at any φ."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pymc_tall.formula import interpolation
from pymc_tall.formula.assemble import assemble, disassemble
from pymc_tall.formula.expressions import make
from pymc_tall.formula.operations import Op
from pymc_tall.formula.taylor import argument
from pymc_tall.proxy.cells import divide, stand_ins
from tests.uncompiled import split

N = 6000
RNG = np.random.default_rng(0)
X, Y, GROUP = RNG.uniform(0.1, 4, N), RNG.uniform(0.5, 3, N), RNG.integers(3, size=N)
COUNTS = RNG.poisson(3, N)
ROWS = {
    "power": lambda b: pm.Normal("y", b[0] + X ** b[1], pt.exp(b[2]), observed=Y),
    "groups": lambda b: pm.Normal("y", b[GROUP] * pt.exp(-b[0] * X), observed=Y),
    "binary": lambda b: pm.Bernoulli(
        "y", pt.sigmoid(b[0]) * pt.sigmoid(b[1] * X), observed=GROUP > 0
    ),
    "counts": lambda b: pm.Poisson("y", pt.exp(b[0] + pt.sin(b[1] * X)), observed=COUNTS),
    "heavy tails": lambda b: pm.StudentT("y", nu=4, mu=pt.exp(b[0] * X), observed=Y),
    "kink": lambda b: pm.Normal("y", pt.maximum(X - 2 - b[0], 0) * b[1], observed=Y),
    "jump": lambda b: pm.Normal("y", pt.switch(2 + b[0] < X, b[1], b[2]), observed=Y),
    "steps in the data": lambda b: pm.Normal(
        "y", pt.exp(b[0] * pt.floor(x := pm.Data("x", X)) + b[1] * pt.abs(x - 1.3)), observed=Y
    ),
    "data as a shape": lambda b: pm.Potential("y", pt.gammainc(1.0 + COUNTS, pt.exp(b[0] * X))),
}


def term_of(name):
    with pm.Model() as model:
        ROWS[name](pm.Normal("b", shape=3))
    parts = split(model)
    return parts.terms[0], parts.base


def errors_and_bounds(name, target=0.01):
    term, base = term_of(name)
    data = term.batch(term.rows.take(np.arange(N))).columns[: term.n_read]
    thetas = np.random.default_rng(1).normal(0.3, np.linspace(0, 0.6, 25)[:, None], (25, 3))
    phis = np.array([base.phi(theta) for theta in thetas])
    with np.errstate(all="ignore"):
        cells, members, exact = divide(term, data, phis[:1], target, np.inf)
        batch, counts = stand_ins(term, data, cells, members, exact)
        bounds = np.array([cells.errors(phi).sum() for phi in phis])
    np.testing.assert_array_equal(np.sort(np.concatenate([exact, *members])), np.arange(N))
    claimed = np.array([term.log_likelihood(batch, phi) @ counts for phi in phis])
    return np.abs(term.totals(phis) - claimed), bounds, len(counts)


@pytest.mark.parametrize("name", ROWS)
def test_the_bound_holds_far_from_where_the_cells_were_fitted(name):
    errors, bounds, n_nodes = errors_and_bounds(name)
    assert (errors <= bounds + 1e-8).all()
    assert bounds[0] <= 0.01
    assert n_nodes < (N if name == "heavy tails" else N / 4)


@pytest.mark.parametrize("name", ["kink", "jump", "steps in the data"])
def test_a_bound_that_ignores_breaks_is_caught(name, monkeypatch):
    monkeypatch.setattr(interpolation, "_breaks", lambda expr: [])
    errors, bounds, _ = errors_and_bounds(name)
    assert (errors > bounds + 1e-3).any()


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.floats(-3, 3), st.floats(0.5, 2))
def test_the_bound_is_attained_by_the_first_power_that_the_nodes_miss(low, width):
    p, ends = interpolation._MOST_NODES, np.array([low, low + width])
    bound = interpolation.Interpolation(argument(0) ** p, 1).errors(
        np.empty((0, 1)), *ends[:, None, None]
    )
    fitted = np.polynomial.Chebyshev.interpolate(lambda x: x**p, p - 1, ends)
    assert bound.item() == pytest.approx(abs(low**p - fitted(low)), rel=1e-3, abs=1e-7)


def test_too_many_nodes_or_endless_data_give_no_cells():
    term, base = term_of("power")
    data, phis = np.array([Y, X]), base.phi(np.full(3, 0.3))[None]
    assert divide(term, data, phis, 0.01, N)
    assert divide(term, data, phis, 0.01, 20) is None
    data[0, 7] = np.inf
    assert divide(term, data, phis, 0.01, N) is None


def test_a_program_gives_back_its_expressions():
    x, c = argument(0), make(Op.COLUMN, payload=0)
    outputs = [Op.LESS(x, c).pick(x**3, Op.EXP(c - 2)), x, -x / c]
    assert disassemble(assemble(outputs), [c], [x]) == outputs
