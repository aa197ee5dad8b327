"""The structure of random effects and their coordinates, against dense Hessians."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import sparse

from pymc_tall.fit.effects import factor
from pymc_tall.fit.effects.coordinates import fit_transport
from pymc_tall.fit.effects.gaussian import Conditional
from pymc_tall.fit.effects.pattern import find_pattern
from pymc_tall.fit.effects.structure import Structure
from pymc_tall.fit.effects.target import Target
from pymc_tall.fit.full.rows import gathered
from pymc_tall.fit.job import Job
from pymc_tall.kernels.density import Polynomial
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.kernels.transport import UNCHANGED
from pymc_tall.model.reader import ModelReader
from tests.helpers import hessian, jacobian, slow

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SIDE, SIZE = 12, 144
rng = np.random.default_rng(0)
PLACE = rng.integers(SIZE, size=1000)
Y = 5 + np.sin(PLACE / 9) + rng.normal(size=len(PLACE))
CELLS = np.arange(SIZE).reshape(SIDE, SIDE)
ONE, OTHER = (
    np.r_[CELLS[1:].ravel(), CELLS[:, 1:].ravel()],
    np.r_[CELLS[:-1].ravel(), CELLS[:, :-1].ravel()],
)


def by_hand(tau):
    level = pm.Flat("u", shape=SIZE)
    pm.Potential(
        "smooth", -pt.sum((level[ONE] - level[OTHER]) ** 2) / (2 * tau**2) - SIZE * pt.log(tau)
    )
    return level


def icar(tau):
    w = np.zeros((SIZE, SIZE), int)
    w[ONE, OTHER] = w[OTHER, ONE] = 1
    return 5 + tau * pm.ICAR("u", W=w)


FIELDS = {
    "nested": lambda tau: pm.Normal(
        "u", pm.Normal("v", pm.Normal("m", 0, 9), tau, shape=SIDE).repeat(SIDE)
    ),
    "walk": lambda tau: (
        pm.Normal("m", 0, 9)
        + pm.GaussianRandomWalk("u", sigma=tau, init_dist=pm.Normal.dist(0, 9), shape=SIZE)
    ),
    "cumsum": lambda tau: pm.Normal("m", 0, 9) + (tau * pm.Normal("u", shape=SIZE)).cumsum(),
    "uneven steps": lambda tau: (
        5
        + (
            tau * pm.Normal("u", shape=SIZE) * np.linspace(0.1, 2, SIZE)[ONE[:SIZE] % 7 * 20]
        ).cumsum()
    ),
    "twice summed": lambda tau: 5 + tau / 9 * pm.Normal("u", shape=SIZE).cumsum().cumsum(),
    "table": lambda tau: 5 + (tau * pm.Normal("u", shape=(SIDE, SIDE))).cumsum(axis=1).ravel(),
    "by hand": by_hand,
    "icar": icar,
}
GAUSSIAN = ["walk", "cumsum", "by hand", *slow("nested", "uneven steps", "twice summed", "table")]


def on_all_rows(model):
    job = Job(ModelReader(model).split())
    rows = gathered(job, [np.arange(term.rows.n) for term in job.model.terms])
    return job, Target(job, rows, Polynomial.zero(len(job.is_dense))), Structure(job)


@cache
def fitted(name):
    with pm.Model() as model:
        pm.Normal("y", FIELDS[name](pm.HalfNormal("tau", initval=0.3))[PLACE], observed=Y)
    job, target, structure = on_all_rows(model)
    theta, sds = job.model.parameters.initial.copy(), np.full(job.d, 0.2)
    conditional = Conditional(target, structure, theta, theta, sds)
    return target, conditional, fit_transport(conditional), theta


@pytest.mark.parametrize("name", GAUSSIAN)
def test_the_effects_are_a_standard_normal_at_every_scale(name):
    target, _, transport, theta = fitted(name)
    assert len(transport.columns.others) < 12 * SIZE  # a dense factor has 72 for each
    for shift in (-0.45, 0.1, 0.5):  # between the knots
        w = np.r_[transport.from_model(theta + shift * np.eye(len(theta))[0])[0], 0 * theta[1:]]
        values = np.linalg.eigvalsh(hessian(density := target.density(transport), w)[1:, 1:])
        assert 0.9 < values.min() <= values.max() < 1.1
        assert abs(State.at(density, w).gradient[1:]).max() < 0.1
    assert np.linalg.cond(hessian(target.density(UNCHANGED), theta)[1:, 1:]) > 5


@pytest.mark.parametrize("name", ["cumsum", "icar"])
def test_inverse_jacobian_and_gradient(name):
    target, _, transport, theta = fitted(name)
    density, plain = target.density(transport), target.density(UNCHANGED)
    for shift in (0.3, -0.9):  # the second is beyond the last knot
        w = np.r_[theta[0] + shift, np.random.default_rng(0).normal(size=len(theta) - 1)]
        np.testing.assert_allclose(transport.from_model(transport.to_model(w)), w, atol=1e-6)
        gain = State.at(density, w).logp - State.at(plain, transport.to_model(w)).logp
        assert gain == pytest.approx(
            np.linalg.slogdet(jacobian(transport.to_model, w))[1], abs=1e-3
        )
        slopes = jacobian(lambda x: np.array(State.at(density, x).logp), w)
        np.testing.assert_allclose(State.at(density, w).gradient, slopes, atol=1e-3, rtol=1e-5)


def test_a_constraint_on_the_mean_stays_out_of_the_factor():
    target, _, transport, theta = fitted("icar")
    assert len(transport.columns.others) < 12 * SIZE
    for shift in (0, -0.45, 0.5):  # the rows' hold on the mean changes with the scale
        w = np.r_[transport.from_model(theta + shift * np.eye(len(theta))[0])[0], 0 * theta[1:]]
        values = np.linalg.eigvalsh(hessian(target.density(transport), w)[1:, 1:])
        assert 0.7 < values.min() <= values.max() < 1.4


def test_a_factor_that_is_too_large_is_never_begun(monkeypatch):
    target, conditional, _, theta = fitted("by hand")
    monkeypatch.setattr(factor, "_MOST_ENTRIES", 500)
    monkeypatch.delattr(factor, "factorise")
    small = Conditional(target, conditional.structure, theta, theta, conditional.sds)
    assert len(small.gaussian.entries) == 0


@pytest.mark.parametrize("through_the_mean", [0, 5])
def test_a_random_pattern_is_found(through_the_mean):
    rng = np.random.default_rng(1)
    matrix = sparse.csr_array(
        (rng.uniform(1, 2, 3000), rng.integers(1000, size=(2, 3000))), (1000, 1000)
    )
    calls = []

    def response(x):
        calls.append(x)
        return matrix @ x + through_the_mean * x.sum()

    pattern, balances = find_pattern(response, 1000, False, rng)
    assert balances == bool(through_the_mean)
    assert ((matrix != 0) > (pattern != 0)).nnz == 0
    assert pattern.nnz < 1.02 * matrix.nnz
    assert len(calls) < 700


def test_a_likelihood_in_the_base_is_straightened_at_every_scale():
    """Only the scale is a hyperparameter. The location and the exposures join the factor."""
    with pm.Model() as model:
        rates = pm.HalfNormal("tau", initval=0.3) * pm.Normal("z", shape=2) + pm.Normal("mu")
        exposure = pm.Normal("exposure", 9, 0.1, shape=2)
        pm.Poisson("y", pt.exp(rates + exposure), observed=[8000, 8500])
    job = Job(ModelReader(model).split())
    target, structure = Target(job, [], Polynomial.zero(len(job.is_dense))), Structure(job)
    assert np.flatnonzero(structure.is_hyper).tolist() == [0]
    theta, sds = job.model.parameters.initial, np.full(job.d, 0.5)
    transport = fit_transport(Conditional(target, structure, theta, theta, sds))
    for shift in (-2, 0.1, 0.5):
        w, density = np.r_[theta[0] + shift, 0 * theta[1:]], target.density(transport)
        values = np.linalg.eigvalsh(hessian(density, w)[1:, 1:])
        assert 0.9 < values.min() <= values.max() < 1.1
        assert abs(State.at(density, w).gradient[1:]).max() < 0.2


def autoregression(one, two):
    rho = pt.stack([1.2 + one / 9, two / 9 - 0.4])
    return pm.AR("u", rho, 0.3, init_dist=pm.Normal.dist(shape=2), shape=SIZE)


def spectrum(one, two):
    return pm.Normal("u", shape=SIZE) * pt.exp(one - two * np.linspace(0, 1, SIZE))


@pytest.mark.slow
@pytest.mark.parametrize(("build", "follows"), [(autoregression, True), (spectrum, False)])
def test_splines_follow_a_ridge_unless_it_only_scales_the_effects(build, follows):
    with pm.Model() as model:
        pm.Normal("y", build(pm.Normal("one"), pm.Normal("two"))[PLACE], observed=Y - 5)
    job, target, structure = on_all_rows(model)
    theta, sds = job.model.parameters.initial, np.full(job.d, 0.2)
    root = 0.2 * np.linalg.cholesky([[1, -0.99], [-0.99, 1]])
    mixes = fit_transport(Conditional(target, structure, theta, theta, sds), root).mixes
    np.testing.assert_allclose(mixes, [[1, 0], [0.99 * follows, 1]], atol=1e-9)
