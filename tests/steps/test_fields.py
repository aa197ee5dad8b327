"""Trends, maps and smooth terms, against quadrature over their scale."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest
from scipy import linalg, ndimage, signal, special, stats

import pymc_tall as tall
from pymc_tall.kernels.threaded import Threaded
from pymc_tall.kernels.transport import push_forward
from tests import helpers
from tests.fit.test_effects import FIELDS, ONE, OTHER, SIZE
from tests.helpers import Z_LIMIT, sample, worst_z

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_written")]

SUMS, EDGES = np.tri(SIZE), np.eye(SIZE)[ONE] - np.eye(SIZE)[OTHER]
LAPLACIAN = EDGES.T @ EDGES
COVARIANCES = {  # of the field, and its mean
    "walk": (lambda tau: 162 + tau**2 * (SUMS @ SUMS.T - 1), 0),
    "cumsum": (lambda tau: 81 + tau**2 * SUMS @ SUMS.T, 0),
    "icar": (lambda tau: tau**2 * np.linalg.inv(LAPLACIAN + (0.001 * SIZE) ** -2), 5),
}


@cache
def field(name, n):
    rng = np.random.default_rng(0)
    place = rng.permutation(np.arange(n) % SIZE)
    y = 5 + np.sin(place / 9) + rng.normal(size=n)
    with pm.Model() as model:
        f = pm.Deterministic("f", FIELDS[name](pm.HalfNormal("tau")))
        pm.Normal("y", f[place], observed=y)
    (covariance, mean), counts = COVARIANCES[name], np.bincount(place)
    seen, taus, found = np.bincount(place, y - mean) / counts, np.arange(0.02, 1.2, 0.004), []
    for tau in taus:
        inverse = np.linalg.inv((prior := covariance(tau)) + np.diag(1 / counts))
        logp = (np.linalg.slogdet(inverse)[1] - seen @ inverse @ seen - tau**2) / 2
        centre = mean + prior @ inverse @ seen
        found.append([logp, *centre[::30], *(centre**2 + np.diag(prior @ inverse) / counts)[::30]])
    logp = np.array(found)[:, 0]
    means, squares = (special.softmax(logp) @ np.array(found)[:, 1:]).reshape(2, -1)
    return model, {"tau": helpers.moments(taus, logp), "f": (means, (squares - means**2) ** 0.5)}


def drawn(model, step, **options):
    idata = sample(model, step, var_names=["tau", "f"], draws=700, **options)
    posterior = {"tau": idata.posterior["tau"], "f": idata.posterior["f"][..., ::30]}
    return SimpleNamespace(posterior=posterior), idata


@pytest.mark.parametrize(
    ("name", "n", "way"),
    [
        ("walk", 600, "full"),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in [("icar", 600, "full"), ("cumsum", 200_000, "proxy")]
        ),
    ],
)
def test_a_field_in_few_gradients(name, n, way):
    model, truth = field(name, n)
    some, idata = drawn(model, step := tall.ConfidenceMH(model=model))
    assert step._recipe.setup.way.name == way
    assert worst_z(some, truth) < Z_LIMIT
    assert not idata.sample_stats["diverging"].any()
    effective = (truth["tau"][1] / helpers.mcse(idata.posterior["tau"].values)) ** 2
    assert idata.sample_stats["n_steps"].sum() / effective < 40


def test_a_chain_that_forgets_the_jacobian_of_its_coordinates_is_caught(monkeypatch):
    model, truth = field("walk", 600)
    step, right = tall.ConfidenceMH(model=model), Threaded.__call__
    transport = step._recipe.setup.transport

    def without_jacobian(density, w, with_value=True):
        value, gradient = right(density, w, with_value)
        push_forward(transport, w, pushed := transport.workspace(len(w)))
        return value - pushed.log_jacobian[0], gradient

    monkeypatch.setattr(Threaded, "__call__", without_jacobian)
    assert worst_z(drawn(model, step, tune=0)[0], truth) > Z_LIMIT


@pytest.mark.slowest
def test_many_short_walks_with_their_own_scales():
    rng = np.random.default_rng(0)
    series, time = rng.integers((8, 60), size=(5000, 2)).T
    walks = (rng.normal(size=(8, 60)) * np.geomspace(0.02, 0.5, 8)[:, None]).cumsum(axis=1)
    with pm.Model() as model:
        sigma, first = pm.HalfNormal("sigma", shape=8), pm.Normal.dist(0, 2, shape=8)
        f = pm.GaussianRandomWalk("f", sigma=sigma, init_dist=first, shape=(8, 60))
        pm.Poisson(
            "y", pm.math.exp(f[series, time]), observed=rng.poisson(np.exp(walks[series, time]))
        )
    draws = (
        sample(model, tall.ConfidenceMH(model=model), var_names=["sigma"]).posterior["sigma"].values
    )
    assert min((x.std() / helpers.mcse(x)) ** 2 for x in np.moveaxis(draws, 2, 0)) > 200


def assert_right_in_few_gradients(model, name, truth):
    idata = sample(model, tall.ConfidenceMH(model=model), var_names=[name])
    assert idata.sample_stats["n_steps"].mean() < 10
    for x in np.moveaxis(idata.posterior[name].values, 2, 0):
        assert (x.std() / helpers.mcse(x)) ** 2 > 200
    assert worst_z(idata, {name: np.transpose(truth)}) < Z_LIMIT


@pytest.mark.slowest
def test_hyperparameters_on_a_ridge():
    rng, size, each = np.random.default_rng(0), 2000, 15
    series = signal.lfilter([0.2], [1, -1.2, 0.35], rng.normal(size=size))
    y = rng.normal(series.repeat(each))
    with pm.Model() as model:
        rho, first = pm.Normal("rho", [0.8, 0], 0.4), pm.Normal.dist(shape=2)
        u = pm.AR("u", rho, pm.HalfNormal("sd"), init_dist=first, shape=size)
        pm.Normal("y", u[np.arange(len(y)) // each], observed=y)
    sums, is_step = y.reshape(size, each).sum(axis=1), np.arange(size + 2) >= 2
    is_step[size:] = False

    def logp(one, two, sd):
        """The series is Gaussian, with a banded precision, so it integrates out."""
        taps, bands = np.array([1, -one, -two]) / sd, np.zeros((3, size))
        for k, last in zip(*np.triu_indices(3)):
            lag = last - k
            bands[lag] += taps[k] * taps[k + lag] * is_step[k + lag :][:size]
        bands[0] += each + ~is_step[:size]
        root = linalg.cholesky_banded(bands, lower=True)
        fit = sums @ linalg.cho_solve_banded((root, True), sums) / 2 - np.log(root[0]).sum()
        return fit - (size - 2) * np.log(sd) - ((one - 0.8) ** 2 + two**2) / 0.32 - sd**2 / 2

    axes = np.linspace(0.9, 1.5, 25), np.linspace(0.79, 0.91, 13), np.linspace(0.14, 0.27, 27)
    one, both, sd = map(np.ravel, np.meshgrid(*axes))
    logps = np.array(list(map(logp, one, both - one, sd)))
    assert_right_in_few_gradients(
        model, "rho", [helpers.moments(x, logps) for x in (one, both - one)]
    )


def test_a_field_in_a_scale_that_starts_far_off():
    """Where the scale is far too large, the rows are nearly linear in it, and Newton overshoots."""
    rng, time = np.random.default_rng(0), np.arange(10_000) // 10
    y = rng.normal(0, np.exp(rng.normal(0, 0.05, 1000).cumsum() - 4)[time])
    with pm.Model() as model:
        sd, first = pm.HalfNormal("sd", 0.2, shape=1), pm.Normal.dist(0, 3)
        v = pm.GaussianRandomWalk("v", sigma=sd[0], init_dist=first, shape=1000)
        pm.Normal("y", 0, pm.math.exp(v[time]), observed=y)
    grid, sds = np.arange(-9, -1, 0.01), np.linspace(0.025, 0.075, 26)
    rows = -10 * grid - np.bincount(time, y**2)[:, None] / 2 * np.exp(-2 * grid)
    logps = stats.norm.logpdf(sds, 0, 0.2)
    for k, step in enumerate(sds):  # the forward algorithm, on a grid of states
        state = stats.norm.pdf(grid, 0, 3)
        for likelihood in special.softmax(rows, axis=1):
            logps[k] += np.log(total := state @ likelihood)
            state = ndimage.gaussian_filter1d(state * likelihood / total, step / 0.01, truncate=6)
    assert_right_in_few_gradients(model, "sd", [helpers.moments(sds, logps)])
