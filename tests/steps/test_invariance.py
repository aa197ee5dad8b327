"""Exact draws stay exact after some steps, on a skewed posterior that the proxy fits badly."""

import numpy as np
import pytest

import pymc_tall as tall
from pymc_tall.kernels.propose.langevin import Langevin
from pymc_tall.proxy.residuals import Residuals
from tests import helpers

STARTS, STEPS = 1500, 4
SUBSAMPLING = [tall.ConfidenceMH, tall.ExactMH, tall.FireflyMC, tall.PseudoMarginalMH]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("poor_proxy")]


def drift(method, starts=STARTS, **options):
    """Return the largest error after the steps, in standard errors, and their stats."""
    model, posterior = helpers.rare_counts()
    step, rng = helpers.quietly(method, model, **options), np.random.default_rng(0)
    starts, ends, stats = posterior.rvs(starts, random_state=rng), [], []
    for start in starts:
        chain = step._recipe.chain(np.array([start]), rng)
        chain.stop_tuning()
        with np.errstate(all="ignore"):
            stats.append(chain.advance(STEPS))
        ends.append(chain.theta[0])
    u = posterior.cdf(ends)  # uniform, if the ends are exact draws
    errors = [(u.mean() - 1 / 2) * 12**0.5, (((u - 0.5) ** 2).mean() - 1 / 12) * 180**0.5]
    means = {name: np.mean([s[name] for s in stats]) for name in stats[0]}
    return np.abs(errors).max() * len(starts) ** 0.5, means


@pytest.mark.parametrize("method", [*SUBSAMPLING, tall.DelayedAcceptanceMH])
def test_invariance(method):
    error, stats = drift(method)
    assert error < helpers.Z_LIMIT
    assert 0.3 < stats["accepted"] < 0.95
    if method in SUBSAMPLING:
        subsampled = stats["rows_read"] - 4000 * stats["full_passes"]
        assert subsampled > 1
        assert stats["full_passes"] < 0.1 * STEPS


@pytest.mark.parametrize("method", [*SUBSAMPLING, tall.DelayedAcceptanceMH])
def test_a_test_that_trusts_the_proxy_is_caught(method, monkeypatch):
    evaluate = Residuals._evaluate
    monkeypatch.setattr(Residuals, "_evaluate", lambda *args: 0 * evaluate(*args))
    monkeypatch.setattr(Residuals, "totals", lambda _, *points: [0.0] * len(points))
    assert drift(method)[0] > helpers.Z_LIMIT


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (tall.ExactMH, {"proposal": "random_walk"}),
        (tall.ExactMH, {"proposal": "langevin"}),
        (tall.ExactMH, {"proxy": None}),
        (tall.FireflyMC, {"proposal": "random_walk"}),
        (tall.ConfidenceMH, {"bound": "bernstein", "proposal_scale": 1.0}),
        (tall.DelayedAcceptanceMH, {"proxy": None, "proposal": "langevin", "proposal_scale": 0.1}),
    ],
)
def test_other_proposals(method, options):
    error, stats = drift(method, **options)
    assert error < helpers.Z_LIMIT
    assert stats["accepted"] > 0.1


def test_langevin_without_its_reverse_density_is_caught(monkeypatch):
    propose = Langevin.propose
    monkeypatch.setattr(Langevin, "propose", lambda *args: propose(*args)._replace(log_hastings=0))
    assert drift(tall.ExactMH, 4 * STARTS, proposal="langevin")[0] > helpers.Z_LIMIT
