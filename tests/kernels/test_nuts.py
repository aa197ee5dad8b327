"""The NUTS kernel on its own: invariance, the length of its paths, divergences and NaNs."""

from functools import cache

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

from pymc_tall.kernels.density import Polynomial, log_density
from pymc_tall.kernels.propose.metric import DenseMetric
from pymc_tall.kernels.propose.nuts import boxed, nuts
from pymc_tall.model.reader import ModelReader
from tests import helpers

STARTS = 12_000
ROOT = np.linalg.cholesky([[1.0, 1.8], [1.8, 4.0]])  # a correlation of 0.9
SHAPES = np.array([1.0, 3.0])
SKEWED_METRIC = DenseMetric(np.array([0.8, 1.7]), np.arange(2), np.array([[1.0, 0.4], [0.4, 0.9]]))
TRANSITION = "theta", "logp", "gradient", "n_steps", "acceptance", "energy", "diverging"


@cache
def compiled(logp, d):
    with pm.Model() as model:
        pm.Potential("target", logp(pm.Flat("x", shape=d, initval=np.ones(d))).sum())
    return ModelReader(model, None).split().base


def transitions(logp, starts, step_size, metric=None, max_depth=10, power=1.0, spoil=1.0):
    """Make one transition from each start, whose gradient is handed over times ``spoil``."""
    d, rng, results = starts.shape[1], np.random.default_rng(1), []
    base, metric = compiled(logp, d), metric or DenseMetric.diagonal(np.ones(d))
    density = base.density(Polynomial.zero(base.n_coefficients), power=power)
    for theta in np.ascontiguousarray(starts):
        value = log_density(density, theta, gradient := np.empty(d))
        state = theta, value, spoil * gradient
        results.append(nuts(density, metric, step_size, max_depth, *state, boxed(rng)))
    return dict(zip(TRANSITION, map(np.array, zip(*results))))


def standard(x):
    return -(x**2) / 2


def correlated(x):
    return standard((np.linalg.inv(ROOT) * x).sum(axis=1))


def log_gamma(x):
    return SHAPES * x - pm.math.exp(x)


def nan_below_zero(x):
    return pm.math.log(x) - x


# For each target: its quantile function, and the way back to independent uniforms.
EXACT = {
    correlated: (
        lambda u: special.ndtri(u) @ ROOT.T,
        lambda x: special.ndtr(x @ np.linalg.inv(ROOT).T),
    ),
    log_gamma: (stats.loggamma(SHAPES).ppf, stats.loggamma(SHAPES).cdf),
    nan_below_zero: (stats.gamma(2).ppf, stats.gamma(2).cdf),
}
CASES = {
    "correlated": (correlated, 0.65, None),
    "correlated, long paths": (correlated, 0.25, None),
    "correlated, dense metric": (correlated, 0.7, SKEWED_METRIC),
    "skewed": (log_gamma, 0.9, None),
}


def drift(logp, step_size, metric=None, **options):
    """Return the largest error after one step from exact draws, in standard errors."""
    from_uniform, to_uniform = EXACT[logp]
    starts = from_uniform(np.random.default_rng(0).random((STARTS, 2)))
    ends = transitions(logp, starts, step_size, metric, **options)
    u = to_uniform(ends["theta"]) - 0.5
    errors = [
        *u.mean(axis=0) * 12**0.5,
        *((u**2).mean(axis=0) - 1 / 12) * 180**0.5,
        u.prod(axis=1).mean() * 12,
    ]
    moved = (ends["theta"] != starts).any(axis=1)
    return np.abs(errors).max() * STARTS**0.5, ends | {"moved": moved}


@pytest.mark.parametrize("case", CASES)
def test_exact_draws_stay_exact(case):
    error, ends = drift(*CASES[case])
    assert error < helpers.Z_LIMIT
    assert ends["moved"].mean() > 0.5
    assert ends["acceptance"].mean() < 0.98  # or the weights of a path's points would not matter


@pytest.mark.parametrize("case", ["correlated", "skewed"])
@pytest.mark.parametrize("fault", [{"power": 0.8}, {"spoil": 0.0}], ids=["target", "gradient"])
def test_a_wrong_target_or_first_gradient_is_caught(case, fault):
    assert drift(*CASES[case], **fault)[0] > helpers.Z_LIMIT


def test_the_density_and_gradient_are_those_of_the_new_point():
    starts = np.random.default_rng(0).normal(size=(200, 2))
    ends = transitions(log_gamma, starts, 0.5, SKEWED_METRIC)
    x = ends["theta"]
    np.testing.assert_allclose(ends["logp"], (SHAPES * x - np.exp(x)).sum(axis=1))
    np.testing.assert_allclose(ends["gradient"], SHAPES - np.exp(x), atol=1e-12)
    assert (ends["energy"] >= -ends["logp"]).all()


@pytest.mark.parametrize(("step_size", "n_steps"), [(0.3, 15), (0.14, 31), (0.035, 127)])
def test_a_path_ends_at_the_first_doubling_past_half_a_circle(step_size, n_steps):
    """In many dimensions, a path on a standard normal is a circle that takes a time of 2π."""
    assert step_size * (n_steps // 2) < np.pi < step_size * n_steps
    ends = transitions(standard, np.random.default_rng(0).normal(size=(200, 100)), step_size)
    assert (ends["n_steps"] == n_steps).all()
    assert not ends["diverging"].any()


def test_a_path_that_comes_full_circle_is_stopped():
    """Its 8 points span just under half a circle, and the ends of 16 look as if it ran straight."""
    ends = transitions(standard, np.random.default_rng(0).normal(size=(200, 100)), 0.43)
    assert ends["n_steps"].max() == 15


def test_the_depth_is_limited():
    ends = transitions(standard, np.random.default_rng(0).normal(size=(50, 100)), 0.01, max_depth=4)
    assert (ends["n_steps"] == 15).all()


def test_a_divergence_is_flagged_and_its_point_dropped():
    starts = np.random.default_rng(0).normal(size=(50, 100))
    ends = transitions(standard, starts, 10.0)
    assert ends["diverging"].all()
    assert (ends["n_steps"] == 1).all()
    assert (ends["acceptance"] == 0).all()
    np.testing.assert_array_equal(ends["theta"], starts)


def test_a_nan_density_is_never_entered():
    error, ends = drift(nan_below_zero, 0.8)
    assert 0.05 < ends["diverging"].mean() < 0.95
    assert (ends["theta"] > 0).all()
    assert np.isfinite([ends["logp"], ends["acceptance"], ends["energy"]]).all()
    assert error < helpers.Z_LIMIT


def test_a_nan_gradient_is_a_divergence():
    starts = np.random.default_rng(0).normal(size=(50, 2))
    ends = transitions(correlated, starts, 0.1, spoil=np.nan)
    assert ends["diverging"].all()
    np.testing.assert_array_equal(ends["theta"], starts)
