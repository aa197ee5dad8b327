"""Simulation-based calibration: a truth drawn from the prior ranks uniformly among the draws.

Each replicate costs a set-up, so its model holds several independent hierarchies side by side. The
rows' log-likelihood is ranked too: a sampler that ignored the rows would pass on the rest.
"""

from functools import cache

import numpy as np
import pymc as pm
import pytest
from scipy import special

import pymc_tall as tall
from tests import helpers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_written")]

GROUPS, GROUP_ROWS = 4, 750  # in each hierarchy: 500 rows for each parameter
MU, LOG_TAU = (-4.5, 0.5), (-0.5, 0.3)  # the priors' means and sds: about 8 events in a group
TUNE, DRAWS, THIN = 30, 19, 6
METROPOLIS = [
    tall.ConfidenceMH,
    tall.ExactMH,
    tall.FireflyMC,
    tall.PseudoMarginalMH,
    tall.DelayedAcceptanceMH,
]
PIECEWISE = [tall.ZigZag, tall.BouncyParticle]
# Replicates, and hierarchies in each. The cost of an event grows fast with the parameters.
SIZES = dict.fromkeys(METROPOLIS, (16, 6)) | dict.fromkeys(PIECEWISE, (24, 2))


def group_of_rows(width):
    return np.arange(width * GROUPS * GROUP_ROWS) % (width * GROUPS)


@cache
def hierarchies(width):
    """One graph serves all replicates, so PyTensor compiles it once."""
    with pm.Model() as model:
        mu = pm.Normal("mu", *MU, shape=width)
        tau = pm.math.exp(pm.Normal("log_tau", *LOG_TAU, shape=width))
        a = pm.Normal("a", mu, tau, shape=(GROUPS, width))
        y = pm.Data("events", np.zeros_like(group_of_rows(width)))
        pm.Bernoulli("y", logit_p=a.ravel()[group_of_rows(width)], observed=y)
    return model


def simulate(width, rng):
    """Return a point from the prior, and rows from its likelihood."""
    mu, log_tau = rng.normal(*MU, width), rng.normal(*LOG_TAU, width)
    a = rng.normal(mu, np.exp(log_tau), (GROUPS, width))
    y = rng.binomial(1, special.expit(a.ravel()[group_of_rows(width)]))
    return {"mu": mu, "log_tau": log_tau, "a": a}, y


def quantities(point, events):
    """Return what is ranked, as (quantities, hierarchies)."""
    a = point["a"]
    log_likelihood = (events * a - GROUP_ROWS * np.logaddexp(0, a)).sum(axis=0)
    return np.vstack([point["mu"], point["log_tau"], a, log_likelihood])


def run(step):
    """Return thinned draws and all their stats. ``pm.sample`` would compile anew each time."""
    point, points, stats = {}, [], []
    for _ in range(TUNE):
        point, _ = step.step(point)
    step.stop_tuning()
    for _ in range(DRAWS * THIN):
        point, (draw_stats,) = step.step(point)
        points.append(point)
        stats.append(draw_stats)
    return points[THIN - 1 :: THIN], stats


def miscalibration(method, **options):
    """Return the largest error in the ranks' mean or spread, in standard errors, and mean stats."""
    replicates, width = SIZES[method]
    model, ranks, stats = hierarchies(width), [], []
    for replicate in range(replicates):
        rng = np.random.default_rng(replicate)
        truth, y = simulate(width, rng)
        model.set_data("events", y)
        step = helpers.quietly(method, model, rng=rng, **options)
        points, new_stats = run(step)
        events = y.reshape(GROUP_ROWS, GROUPS, width).sum(axis=0)
        draws = np.array([quantities(point, events) for point in points])
        assert np.isfinite(draws).all()
        ranks.append((draws < quantities(truth, events)).sum(axis=0))
        stats += [s | {"exact_share": step.plan.exact_rows / len(y)} for s in new_stats]
    ranks, uniform = np.hstack(ranks) - DRAWS / 2, np.arange(DRAWS + 1) - DRAWS / 2
    errors = [((ranks**k).mean(axis=1) - (uniform**k).mean()) / (uniform**k).std() for k in (1, 2)]
    names = "accepted", "full_passes", "exact_share"
    means = {name: np.mean([s[name] for s in stats]) for name in names}
    return np.abs(errors).max() * ranks.shape[1] ** 0.5, means


@pytest.mark.parametrize("method", [*METROPOLIS[:1], *helpers.slowest(*METROPOLIS[1:], *PIECEWISE)])
def test_ranks_are_uniform(method):
    error, stats = miscalibration(method)
    assert error < helpers.Z_LIMIT
    assert stats["exact_share"] < 0.25  # most rows are left to the proxy
    if method in METROPOLIS:
        assert 0.5 < stats["accepted"] < 0.95  # and it is imperfect
    if method is not tall.DelayedAcceptanceMH:
        assert stats["full_passes"] < 0.25


@pytest.mark.parametrize("method", [tall.ExactMH, *helpers.slowest(tall.BouncyParticle)])
def test_a_sampler_that_miscounts_the_rows_is_caught(method):
    temperature = 0.5 if method in METROPOLIS else 0.3
    assert miscalibration(method, temperature=temperature)[0] > helpers.Z_LIMIT
