"""The base is PyMC's own logp and gradient, whether it is interpreted, compiled or both."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from scipy import sparse, special, stats

from pymc_tall.kernels.propose.proposal import State
from pymc_tall.model import base, opening
from pymc_tall.model.graph.traversal import ancestors
from pymc_tall.model.reader import ModelReader
from tests import helpers

CHAIN = np.eye(4, k=1) + np.eye(4, k=-1)


def covariance(groups):
    root, *_ = pm.LKJCholeskyCov("root", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal("slopes", pm.Normal("mean", shape=3), chol=root, shape=(groups, 3))


def one_factor():
    w, sd = pm.Normal("w", shape=5), pm.HalfNormal("sd", shape=5)
    pm.MvStudentT("x", nu=4, mu=np.zeros(5), scale=pt.outer(w, w) + pt.diag(sd**2))


def upper_triangles():
    a = pm.Normal("a", shape=(2, 3, 3))
    upper = pt.linalg.cholesky(a @ a.mT + np.eye(3), lower=False)
    solved = pt.linalg.solve_triangular(upper, np.arange(3.0), lower=False, b_ndim=1)
    pm.Potential("p", -((solved - [1, 2, 4]) ** 2).sum())


def rearranged():
    x = pm.Normal("x", shape=6)
    joined = pt.concatenate([x[::-2], [1, 2], x[[0, 0]]])
    counted = pt.zeros(3)[[0, 2, 2, 1, 0, 2, 1]].inc(joined)[1].set(3)
    pm.Potential("p", -(counted**2).sum() - pt.trace(pt.repeat(x, 2).reshape((3, 4))) ** 2)


def constrained():
    shares = pm.Dirichlet("shares", [1, 2, 3])
    ordered = pm.Normal("cuts", [-1, 0, 1], transform=pm.distributions.transforms.ordered)
    pm.NormalMixture("m", shares, ordered, pm.Uniform("sd", 0.5, 2))
    pm.TruncatedNormal("t", pm.ZeroSumNormal("z", shape=3), lower=-1)


def beyond_the_interpreter():
    x = pm.Normal("x", [0.0, 1, 2])
    pm.Potential(
        "p", pt.log(pt.linalg.det(pt.diag(pt.exp(x)) + 1)) - pm.HalfNormal("s") * x[0] ** 2
    )


def penalised():
    x = pm.Flat("x", shape=4)
    pm.Potential("p", -x @ (3 * np.eye(4) - CHAIN) @ x)


MODELS = {
    "penalised": (penalised, False),
    "few groups": (lambda: covariance(4), False),
    "many groups": (lambda: covariance(300), True),
    "one factor": (one_factor, False),
    "upper triangles": (upper_triangles, False),
    "rearranged": (rearranged, False),
    "constrained": (constrained, False),
    "beyond the interpreter": (beyond_the_interpreter, True),
}


def check(build, mode="FAST_COMPILE"):
    with pm.Model() as model:
        build()
    split, logp = ModelReader(model).split(), model.compile_logp(mode=mode)

    def theirs(theta):
        return np.atleast_1d(logp(split.parameters.unravel(theta)))

    rng = np.random.default_rng(0)
    for theta in rng.normal(split.parameters.initial, 0.7, (3, len(split.parameters.initial))):
        state, axes = State.at(split.base.prior, theta), rng.normal(size=(3, len(theta)))
        np.testing.assert_allclose(state.logp, theirs(theta), rtol=1e-7)
        slopes = helpers.jacobian(lambda y: theirs(theta + y @ axes), np.zeros(3))  # noqa: B023
        np.testing.assert_allclose(axes @ state.gradient, slopes.ravel(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_it_agrees_with_pymc_and_compiles_only_what_it_must(name, monkeypatch):
    (build, is_compiled), compiled, own = MODELS[name], [], base._compile
    monkeypatch.setattr(base, "_compile", lambda *args: compiled.append(args) or own(*args))
    check(build)
    assert bool(compiled) == is_compiled


def walk(kind, **arguments):
    return kind("x", init_dist=pm.MvNormal.dist(np.zeros(3), np.eye(3)), steps=3, **arguments)


# Of a positive number, a vector and a covariance matrix.
PRIORS = {
    "precision": lambda s, v, c: pm.MvNormal("x", v, tau=c),
    "stick breaking": lambda s, v, c: pm.StickBreakingWeights("x", s, 3),
    "two zero sums": lambda s, v, c: pm.ZeroSumNormal("x", s, shape=(2, 3), n_zerosum_axes=2),
    "correlations": lambda s, v, c: pm.LKJCorr("x", n=3, eta=2),
    "matrix": lambda s, v, c: pm.MatrixNormal("x", pt.outer(v, v), rowcov=c, colcov=c),
    "Kronecker": lambda s, v, c: pm.KroneckerNormal("x", np.zeros(9), covs=[c, c], sigma=s),
    "intrinsic": lambda s, v, c: pm.ICAR("x", CHAIN, s),
    "walk": lambda s, v, c: walk(pm.MvGaussianRandomWalk, mu=v, cov=c),
    "heavy walk": lambda s, v, c: walk(pm.MvStudentTRandomWalk, nu=s + 2, mu=v, scale=c),
    "AR": lambda s, v, c: pm.AR("x", v / 3, s, init_dist=pm.Normal.dist(shape=3), steps=4),
    "truncated": lambda s, v, c: pm.Truncated("x", pm.Gamma.dist(2, s), lower=0.1, upper=4),
    "angle": lambda s, v, c: pm.VonMises("x", v / 9, s),
    "Rice": lambda s, v, c: pm.Rice("x", s, 1),
    "skewed": lambda s, v, c: pm.SkewStudentT("x", a=s, b=s + 1, mu=v, sigma=s),
}


@pytest.mark.slow
@pytest.mark.slowest
@pytest.mark.parametrize("name", PRIORS)
def test_pymcs_structured_priors_may_depend_on_parameters(name):
    def build():
        v = pm.Normal("v", shape=3)
        PRIORS[name](pm.LogNormal("s"), v, pt.outer(v, v) + np.diag([1, 2, 3]))

    check(build)


@pytest.mark.parametrize(
    "form", [np.array, pytest.param(sparse.csr_matrix, marks=pytest.mark.slow)]
)
def test_a_prior_on_neighbours(form):
    # Its logp sums a scalar along an axis, which PyTensor's Python code refuses.
    mode = Mode("py", "o1").including("local_useless_reduce").excluding("constant_folding")
    check(
        lambda: pm.CAR("x", np.zeros(4), form(CHAIN), pm.Beta("a", 2, 2), pm.Gamma("t", 2, 1)), mode
    )


@pytest.mark.parametrize("entries", [[1, 0, 0.3, 1], [-1, 0, 0.3, 1], [1, 0.2, 0.3, 1]])
def test_a_cholesky_factor_is_read_as_pymc_compiles_it(entries):
    """Only its lower triangle counts, and a negative diagonal is impossible. L Lᵀ would hide both."""
    with pm.Model() as model:
        root = pm.Flat("root", shape=4, initval=[1, 0, 0, 1])[[[0, 1], [2, 3]], ...]
        pm.MvNormal("y", np.zeros(2), chol=root, observed=[1.0, 2.0])
    lower = np.tril(np.reshape(entries, (2, 2)))
    expected = stats.multivariate_normal.logpdf([1, 2], cov=lower @ lower.T)
    found = State.at(ModelReader(model).split().base.prior, np.array(entries, float)).logp
    assert found == pytest.approx(expected if entries[0] > 0 else -np.inf)


def test_a_factor_is_not_factorised_again():
    with pm.Model() as model:
        pm.MvNormal("x", np.zeros(50), chol=pm.HalfNormal("s") * np.tri(50))
    ops = [str(x.owner.op) for x in ancestors(ModelReader(model)._logps) if x.owner]
    assert any("Solve" in op for op in ops)
    assert not any("Cholesky" in op for op in ops)


TAILS = {
    "1 + erf": (
        lambda v: pt.log(1 + pt.erf(v)),
        lambda v: np.log(2) + special.log_ndtr(2**0.5 * v),
    ),
    "1 - erf": (
        lambda v: pt.log(1 - pt.erf(v)),
        lambda v: np.log(2) + special.log_ndtr(-(2**0.5) * v),
    ),
    "skewed": (lambda v: pm.logp(pm.SkewNormal.dist(3), v), stats.skewnorm(3).logpdf),
    "probit": (lambda v: pt.log1p(-pm.math.invprobit(v)), stats.norm.logsf),
    "sigmoid": (lambda v: pt.exp(v) / (1 + pt.exp(v)), special.expit),
    "softmax": (lambda v: (pt.exp(v) / pt.exp(v).sum())[0], lambda v: special.softmax(v)[0]),
}


@pytest.mark.parametrize("name", TAILS)
def test_a_tail_that_pytensor_keeps_finite_is_no_wall(name):
    written, truth = TAILS[name]
    with pm.Model() as model:
        pm.Potential("p", written(pm.Flat("v", shape=3)))
    prior = ModelReader(model).split().base.prior
    for v in np.outer([-800, -45, -7, 7, 45, 800], [1, 1.001, 0.1]):
        state = State.at(prior, v)
        assert state.logp == pytest.approx(truth(v).sum(), rel=1e-6)
        assert np.isfinite(state.gradient).all()


def test_a_wrong_substitution_is_caught(monkeypatch):
    solved = opening._solved
    monkeypatch.setattr(opening, "_solved", lambda a, b, is_lower: solved(a, b, not is_lower))
    with pytest.raises(AssertionError):
        check(one_factor)


def test_a_failed_check_makes_the_density_zero():
    with pm.Model() as model:
        pm.Beta("p", pm.Normal("a", 1), 1)
        pm.MvNormal("x", 0, cov=pt.eye(2) + pm.Normal("r") * (1 - pt.eye(2)))
    prior = ModelReader(model).split().base.prior
    logps = [
        State.at(prior, np.array([a, 0, r, 1.0, 1])).logp for a, r in [(1, 0), (-1, 0), (1, 2)]
    ]
    assert np.isfinite(logps).tolist() == [True, False, False]


@pytest.mark.parametrize(("steps", "is_drawn"), [(50, True), (5000, False)])
def test_a_long_recursion_is_not_drawn_from_its_prior(steps, is_drawn):
    with pm.Model() as model:
        sigma = pm.Uniform("sigma", 0.01, 0.02)
        series = pm.AR("u", 0.5, sigma, init_dist=pm.Normal.dist(0, 0.01), shape=steps)
        pm.Normal("y", series[np.arange(6000) % steps], observed=np.zeros(6000))
    draws = ModelReader(model).prior_draws(30, 0)
    assert (draws[:, 1:].std() < 0.1) == is_drawn
    assert 1 < draws[:, 0].std() < 3  # a logistic variable has 1.8
