"""The check of a split catches a wrong one, on thinned rows where it can and on all where not."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_tall as tall
from pymc_tall.model.checks import reference
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.reader import ModelReader
from pymc_tall.model.terms.term import Term

N = 200_000
_rng = np.random.default_rng(0)
X, Y, G = _rng.normal(size=(N, 9)), _rng.normal(size=N), _rng.integers(3, size=N)


def regression():
    mu = pm.Data("x", X) @ pm.Normal("b", shape=9) + pm.Normal("a", shape=3)[G]
    pm.Normal("y", mu, pm.HalfNormal("sigma"), observed=Y - Y.mean())


def lagged():
    y = pm.Data("series", Y)
    pm.Potential("y", -((y[1:] - pm.Normal("b") * y[:-1]) ** 2))


@pytest.mark.parametrize(("way", "passes"), [(regression, 1.5), (lagged, 6)])
def test_a_right_split_passes_and_a_wrong_one_does_not(way, passes):
    with pm.Model() as model:
        way()
    reader = ModelReader(model)
    split = reader.split()
    thetas = np.random.default_rng(1).normal(0, 0.3, (2, len(split.parameters.initial)))
    assert reader.verify(split, thetas) == passes
    (term,) = split.terms
    assert bool(term.matrices) == (way is regression)
    term.rows.arrays = [np.vstack([a[: N // 2], a[N // 2 :][::-1] // 2]) for a in term.rows.arrays]
    with pytest.raises(tall.NotTallError, match="cannot be trusted"):
        reader.verify(split, thetas)


def check(model, theta, data=None):
    """Check the split at a stuck chain's draws."""
    reader = ModelReader(model, data)
    return reader.verify(reader.split(), np.array([theta, theta], float))


@pytest.fixture
def efforts(monkeypatch):
    """Record each way in which PyMC's logp is computed."""
    used, function = [], reference.Reference.function

    def recorded(self, effort, rows, *rest):
        used.append((effort, bool(rows)))
        return function(self, effort, rows, *rest)

    monkeypatch.setattr(reference.Reference, "function", recorded)
    return used


def standardised(remote):
    """Return a model whose graph takes means over all rows, and its data=."""
    n = 10 if remote else N
    with pm.Model() as model:
        x, b = pm.Data("x", 3 + X[:n, 0]), pm.Normal("b", shape=2)
        errors = pm.Data("y", Y[:n]) - b[0] * (x - x.mean()) / x.std()
        pm.Potential("rows", -N * pt.mean(errors**2) / 2)
        pm.Potential("p", -(b**2).sum() * pt.maximum(b[1] > 0.5, 0.5))
    return model, {"x": 3 + X[:, 0], "y": Y} if remote else None


@pytest.mark.parametrize("remote", [False, True])
def test_a_misread_graph_is_caught_even_if_the_draws_hide_it(remote, monkeypatch, efforts):
    if remote:
        pytest.importorskip("dask")
    model, data = standardised(remote)
    check(model, [0, 0], data)
    assert efforts == [("plain", True)]  # nothing is compiled, and few rows are read

    by_parameter = Graph.by_parameter

    def frozen(self, var):  # a mask keeps its value at the initial point
        is_mask = var.owner and isinstance(
            getattr(var.owner.op, "scalar_op", 0), pytensor.scalar.GT
        )
        return not (is_mask and self.size(var) == 1) and by_parameter(self, var)

    monkeypatch.setattr(Graph, "by_parameter", frozen)
    with pytest.raises(tall.NotTallError, match="cannot be trusted"):
        check(model, [0, 0], data)


def test_an_operation_that_we_compute_wrongly_is_caught(monkeypatch):
    with pm.Model() as model:
        scale = pt.sqrt(pm.Data("variance", 4.0))
        pm.Normal("y", pm.Normal("a"), scale, observed=Y[:1000])
    compute = Graph._compute
    monkeypatch.setattr(
        Graph,
        "_compute",
        lambda self, var, x: (
            compute(self, var, x) * 1.01 if str(var).startswith("Sqrt") else compute(self, var, x)
        ),
    )
    with pytest.raises(tall.NotTallError, match="cannot be trusted"):
        check(model, [0])


def test_a_tilt_too_small_to_show_in_the_total_is_caught(monkeypatch):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a"), 1000, observed=1000 * Y[:90_000])
    check(model, [0])
    totals = Term.totals  # 0.3 a moves the posterior by 0.3 sd, and logp by 4e-7 of itself
    monkeypatch.setattr(
        Term, "totals", lambda t, phis: totals(t, phis) + 0.3 * np.array(phis)[:, 0]
    )
    with pytest.raises(tall.NotTallError, match="cannot be trusted"):
        check(model, [0])


def test_saturated_probabilities_need_no_compilation(efforts):
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("b") * 20 * X[:, 0], observed=Y > 0)
    assert check(model, [1]) < 3
    assert efforts == [("plain", True), ("stable", True)]


@pytest.mark.slow
def test_single_precision_allows_for_rounding_and_no_more(monkeypatch):
    rng = np.random.default_rng(0)
    trials = rng.integers(1, 2000, N)
    successes = rng.binomial(trials, rng.beta(20, 30, N))
    with pytensor.config.change_flags(floatX="float32"):
        with pm.Model() as model:
            a, b = pm.HalfNormal("a", 50), pm.HalfNormal("b", 50)
            pm.BetaBinomial("y", n=trials, alpha=a, beta=b, observed=successes)
        reader = ModelReader(model)
        split, thetas = reader.split(), np.log([[20, 30], [20.1, 30.1]])
        assert reader.verify(split, thetas) < 5
        totals = Term.totals
        monkeypatch.setattr(Term, "totals", lambda term, phis: 1.001 * totals(term, phis))
        with pytest.raises(tall.NotTallError, match="cannot be trusted"):
            reader.verify(split, thetas)


def test_a_long_sum_of_columns_runs_in_python():
    with pm.Model() as model:
        b = pm.Normal("b")
        pm.Normal("y", sum(b * X[:5, j % 9] for j in range(45)), observed=Y[:5])
    logps = reference.Reference(model).function("plain", {}, {})({"b": np.array(1.0)})
    np.testing.assert_allclose(logps[-1], stats.norm.logpdf(Y[:5], 5 * X[:5].sum(axis=1)))


def test_rows_at_an_odd_address():
    odd = np.frombuffer(b"." + Y[:6000].tobytes(), offset=1)
    assert not odd.flags.aligned
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), observed=pm.Data("v", Y[:10]))
    assert tall.ExactMH(model=model, data={"v": odd}).plan.rows == 6000


def test_a_basis_is_checked_on_thinned_rows(efforts):
    """PyMC writes the number of rows into its graph. All rows of a wide basis would fill memory."""
    with pm.Model() as model:
        field = pm.gp.HSGP([4], c=1.5, cov_func=pm.gp.cov.Matern32(1, 1.0)).prior("f", X[:, :1])
        pm.Normal("y", field, observed=Y)
    assert check(model, np.ones(4)) < 3
    assert efforts == [("plain", True)]
