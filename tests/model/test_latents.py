"""Marginals against PyMC's logp, quadrature and enumeration."""

from itertools import product

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from pymc_tall import BadDataError, NotTallError
from pymc_tall.formula import expressions as ex
from pymc_tall.formula.assemble import assemble
from pymc_tall.formula.derivatives import degree
from pymc_tall.formula.operations import Op
from pymc_tall.formula.program import run
from pymc_tall.formula.taylor import argument
from pymc_tall.model.checks.probes import logps
from pymc_tall.model.latent import integral as module
from pymc_tall.model.latent.integral import integral
from pymc_tall.model.reader import ModelReader
from pymc_tall.model.rules.summands import summands
from pymc_tall.model.terms.layout import Coefficients
from tests.helpers import Z_LIMIT
from tests.model.latents import (
    INTEGRATED,
    KEPT,
    factor,
    intercepts,
    model_of,
    named_dims,
    six_factors_along_columns,
)

pytestmark = pytest.mark.filterwarnings("ignore:Data in .* contains missing values")
SEEDED = settings(derandomize=True, deadline=None, database=None)


def name_of(build):
    return build.__name__


def reader_of(model):
    return ModelReader(model, allow_discrete=True, offered=model.value_vars)


def gap(model, reader, rng):
    """Return log p(θ, u) − log p(θ) − log p(u | θ), for the arrays that read a latent value."""
    latents, graph = reader.latents, reader.latents.graph
    point, reading = graph.random_point(0.3, rng), latents.reading(phi := Coefficients(graph))
    point = {var: point[var] for var in graph.point}
    values = np.concatenate([*graph.values(phi.pieces(), point), []])
    ours = sum(term.totals([values])[0] for term, _ in reading.terms)
    conditional, read = latents.conditional()
    drawn, log_density = conditional(graph.values(read, point), rng)
    whole = point | {var: drawn[var.name] for var in graph.latent}
    arrays = (array for logp in reader._logps for array in summands(graph, logp))
    theirs = sum(np.sum(x) for x in graph.values([*filter(graph.by_latent, arrays)], whole))
    return theirs - ours - sum(graph.values(reading.rest, point)) - log_density


@pytest.mark.parametrize("build", INTEGRATED, ids=name_of)
def test_the_joint_is_the_marginal_times_the_conditional(build):
    reader = reader_of(model := model_of(build))
    assert {model.values_to_rvs[var].name for var in reader.latent} == INTEGRATED[build]
    assert abs(gap(model, reader, np.random.default_rng(0))) < 1e-3  # PyMC has float32 constants


@pytest.mark.parametrize("build", KEPT, ids=name_of)
def test_anything_else_stays_a_parameter(build):
    reader = reader_of(model := model_of(build))
    assert not reader.latent
    assert KEPT[build] in reader._obstacles[model.rvs_to_values[model["u"]]]


@pytest.mark.parametrize("build", [factor, six_factors_along_columns, named_dims], ids=name_of)
def test_the_marginal_of_a_factor_is_its_own_proxy(build):
    latents = reader_of(model_of(build)).latents
    ((term, _),) = latents.reading(Coefficients(latents.graph)).terms
    assert term.formula.is_quadratic


def test_a_wrong_marginal_is_caught_before_sampling(monkeypatch):
    def verify():
        split = (reader := reader_of(model_of(intercepts))).split()
        reader.verify(split, split.parameters.initial + np.array([[0.1], [0.2]]))

    verify()
    monkeypatch.setattr(module, "over", lambda a, b: a / (1.01 * b))
    with pytest.raises(NotTallError, match="cannot be trusted"):
        verify()


def test_discrete_values_that_cannot_be_summed_out_are_refused_with_the_cause():
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.5, shape=(300, 6))
        pm.Normal("y", z @ pm.Normal("b", shape=6), observed=np.zeros(300))
    with pytest.raises(NotTallError, match="'z' is discrete.*64 joint states"):
        reader_of(model)
    with pm.Model() as model:
        x = pm.Poisson("x", 2, observed=np.r_[1, 2, np.nan, np.nan, np.ones(296)])
        pm.Normal("y", pm.Normal("b") * x, observed=np.zeros(300))
    with pytest.raises(BadDataError, match="first in row 2.*at most 32 states"):
        reader_of(model)


def evaluate(outputs, arguments):
    arguments = np.array(np.broadcast_arrays(*arguments), float).reshape(len(arguments), -1)
    return run(assemble(outputs), np.empty((0, arguments.shape[1])), arguments)


@settings(SEEDED, max_examples=30)
@given(st.integers(0, 2), st.lists(st.integers(1, 3), max_size=2), st.integers(0, 10**6))
def test_integrals_and_draws_agree_with_quadrature(k, counts, seed):
    rng, unknowns = np.random.default_rng(seed), [argument(3 + j) for j in range(k + len(counts))]
    reals, states = unknowns[:k], dict(zip(unknowns[k:], counts))

    def linear(terms):
        return ex.total([ex.constant(rng.normal()), *(x * rng.normal(0, 0.5) for x in terms)])

    prior = ex.total([linear(unknowns), *(-Op.SQUARE(u - rng.normal()) for u in reals)])
    rows = ex.total([-0.5 * Op.SQUARE(linear(unknowns) * linear(states)) for _ in range(3)])
    rows += 0.2 * linear(reals[:1]) * linear(reals[1:])
    f = prior + rows
    axes = [np.linspace(-9, 9, 361)] * k + [np.arange(count) for count in counts]
    grid = np.array(list(product(*axes))).T
    (logs,) = evaluate([f], [0, 0, 0, *grid])
    found, n = integral(prior, rows, reals, states), 4000
    value, log_density, *draws = evaluate(
        [found.value, found.log_density, *found.draws], [rng.random(n), *rng.normal(size=(2, n))]
    )
    np.testing.assert_allclose(value, special.logsumexp(logs) + k * np.log(0.05), atol=1e-6)
    np.testing.assert_allclose(log_density, evaluate([f], [0, 0, 0, *draws])[0] - value, atol=1e-9)
    for i, j in product(range(len(draws)), repeat=2):
        for sampled, exact in (draws[i], grid[i]), (draws[i] * draws[j], grid[i] * grid[j]):
            mean, square = special.softmax(logs) @ np.transpose([exact, exact**2])
            assert abs(sampled.mean() - mean) <= Z_LIMIT * np.sqrt(abs(square - mean**2) / n) + 1e-9


U, V, OTHER = map(argument, range(3))
BINARY = [ex.add, ex.subtract, ex.multiply, ex.divide, ex.power, ex.logaddexp, Op.LESS]
UNARY = [Op.SQUARE, Op.NEG, Op.EXP, Op.SQRT, Op.ABS, Op.FLOOR, Op.SIN, ex.log]
FORMULAS = st.recursive(
    st.sampled_from([U, V, OTHER, ex.constant(2), ex.constant(3)]),
    lambda x: st.one_of(
        st.builds(lambda op, a, b: op(a, b), st.sampled_from(BINARY[:3] * 2 + BINARY), x, x),
        st.builds(lambda op, a: op(a), st.sampled_from(UNARY), x),
        st.builds(lambda a, b, c: ex.switch(Op.LESS(a, ex.ONE), b, c), x, x, x),
    ),
    max_leaves=7,
)


def is_quadratic_on_random_lines(f):
    start, step = np.random.default_rng(0).normal(0, 2, (2, 2, 50, 1))
    values = evaluate([f], [*(start + step * np.arange(4)), 0.7]).reshape(50, 4)
    values = values[~(~np.isfinite(values)).all(axis=1)]  # it may be undefined for all u
    return (abs(np.diff(values, 3)) <= 1e-9 * abs(values).max(initial=0)).all()


@settings(SEEDED, max_examples=400)
@given(FORMULAS)
def test_what_is_not_quadratic_is_never_taken_for_it(f):
    assert degree(f, {U, V}) > 2 or is_quadratic_on_random_lines(f)


@pytest.mark.parametrize("f", [U * U * V, Op.ABS(U), U / V, ex.switch(Op.LESS(U, V), U, V)])
def test_the_random_lines_can_tell(f):
    assert degree(f, {U, V}) > 2
    assert not is_quadratic_on_random_lines(f)


def test_the_marginal_of_small_groups_is_their_multivariate_normal():
    rng, g = np.random.default_rng(0), np.random.default_rng(1).integers(60, size=200)
    y = rng.normal(size=200)
    with pm.Model() as model:
        a = pm.Normal("a", 1, pm.math.exp(pm.Flat("log_tau")), shape=60)
        pm.Normal("y", a[g], 0.7, observed=y)
    split = reader_of(model).split()
    ours = logps(split, np.array([[0.3]]))
    truth = stats.multivariate_normal(
        np.ones(200), np.exp(0.6) * (g == g[:, None]) + 0.49 * np.eye(200)
    )
    assert ours[0] == pytest.approx(truth.logpdf(y), abs=1e-3)
