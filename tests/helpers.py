"""Models with known posteriors, and comparisons in Monte Carlo standard errors."""

import warnings
from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_tall as tall
from pymc_tall.kernels.propose.proposal import State

Z_LIMIT = 4.0
# The start of a script. The package's own __init__ would import PyMC, which takes seconds.
KERNELS_ONLY = f"""
import sys, types, numpy as np
sys.modules["pymc_tall"] = package = types.ModuleType("pymc_tall")
package.__path__ = {list(tall.__path__)}
"""


def slow(*values):
    """Mark some of a test's parameters as long runs."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def slowest(*values):
    """Mark some of a test's parameters as too long for CI."""
    return [pytest.param(value, marks=[pytest.mark.slow, pytest.mark.slowest]) for value in values]


def quietly(method, model, **options):
    """Build a step without its warnings about cost."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tall.TallWarning)
        return method(model=model, **options)


def sample(model, step, **options):
    """Call pm.sample with a fixed seed and no output."""
    defaults = {"draws": 500, "tune": 200, "chains": 2, "cores": 1, "random_seed": 1}
    quiet = {"progressbar": False, "compute_convergence_checks": False}
    return pm.sample(model=model, step=step, **(defaults | quiet | options))


def mcse(x):
    """Return the Monte Carlo standard error of the mean. ArviZ 0.x wraps it in an array."""
    return np.asarray(az.mcse(x)).item()


def z_scores(draws, mean, sd):
    """Return the errors of the mean and of the variance of (chain, draw) draws."""
    x = (np.asarray(draws) - mean) / sd
    return np.array([(y.mean() - at) / mcse(y) for y, at in ((x, 0), (x**2, 1))])


def share_z(is_in, truth):
    """Return the error of a share of (chain, draw) draws. It is never surer than independent ones."""
    x = 1.0 * np.asarray(is_in)
    se = max(np.nan_to_num(mcse(x)), (truth * (1 - truth) / x.size) ** 0.5)
    return abs(x.mean() - truth) / se


def worst_z(idata, truth):
    """Return the largest error, for ``truth`` = {name: (means, sds)}. NaN counts as infinite."""
    errors = []
    for name, (means, sds) in truth.items():
        draws = idata.posterior[name].values
        columns = np.moveaxis(draws.reshape(*draws.shape[:2], -1), -1, 0)
        errors += map(z_scores, columns, np.ravel(means), np.ravel(sds))
    return np.nan_to_num(np.abs(errors), nan=np.inf).max()


def two_sample_z(a, b):
    """Return the larger gap between the means, or the variances, of two (chain, draw) arrays."""
    pairs = [(a, b), ((a - a.mean()) ** 2, (b - b.mean()) ** 2)]
    return max(abs(x.mean() - y.mean()) / np.hypot(mcse(x), mcse(y)) for x, y in pairs)


def moments(grid, log_density):
    """Return a mean and an sd by quadrature."""
    weights = special.softmax(log_density)
    mean = (weights * grid).sum()
    return mean, np.sqrt((weights * (grid - mean) ** 2).sum())


def logistic(n=20_000, d=3):
    """Logistic regression, with its data in pm.Data."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, d))
    y = rng.random(n) < special.expit(x @ np.linspace(-1, 1, d))
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 2, shape=d)
        pm.Bernoulli("y", logit_p=pm.Data("x", x) @ beta, observed=pm.Data("y_data", y.astype(int)))
    return model


def normal(y):
    """A normal model, flat in (mu, log_sigma), and the closed form of its posterior."""
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), pm.math.exp(pm.Flat("log_sigma")), observed=y)
    n, squares = len(y), ((y - y.mean()) ** 2).sum()
    half = (n - 1) / 2  # squares / (2 σ²) is Gamma(half)
    return model, {
        "mu": (y.mean(), np.sqrt(squares / n / (n - 3))),
        "log_sigma": (
            (np.log(squares / 2) - special.digamma(half)) / 2,
            np.sqrt(special.polygamma(1, half)) / 2,
        ),
    }


def toy_data(kind, n):
    """The data of Bardenet, Doucet & Holmes's toy experiment."""
    y = np.random.default_rng(1).normal(size=n)
    return y if kind == "gaussian" else np.exp(y)


@cache
def rare_counts(events=4, n=4000):
    """A Poisson log-rate from a few events, and its skewed posterior."""
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(pm.Flat("a", initval=-5.0)), observed=np.arange(n) < events)
    return model, stats.loggamma(events, loc=-np.log(n))


def zarr_trace():
    from pymc.backends.zarr import ZarrTrace
    from zarr.storage import MemoryStore

    try:
        return ZarrTrace(store=MemoryStore(), draws_per_chunk=100)
    except (RuntimeError, ImportError, TypeError) as error:
        pytest.skip(f"this PyMC's ZarrTrace needs another Zarr: {error}")


def elpd(result):
    """ArviZ 0.x has another name for it."""
    return result.elpd if hasattr(result, "elpd") else result.elpd_loo


def jacobian(function, x, step=1e-5):
    """By central differences."""
    return np.array([function(x + h) - function(x - h) for h in step * np.eye(len(x))]).T / (
        2 * step
    )


def hessian(density, theta):
    """Return minus the Hessian of one of our densities."""
    return -jacobian(lambda x: State.at(density, x).gradient, theta)


def pointwise(result):
    """Return each row's score, from either version of ArviZ."""
    return np.asarray(result.elpd_i if hasattr(result, "elpd_i") else result.loo_i)
