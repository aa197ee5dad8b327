"""Posteriors with several modes."""

import arviz as az
import numpy as np
import pymc as pm
import pytest

import pymc_tall as tall
from tests import helpers


def two_modes(seed=0, prior_mean=4.0, prior_sd=6.0):
    """The modes are at 0 and 10, and every start near the prior's mean climbs to the first."""
    y = 2.5 + np.random.default_rng(seed).normal(size=20_000)
    with pm.Model() as model:
        mu = pm.Normal("mu", prior_mean, prior_sd, initval=0.5)
        pm.Normal("y", (mu - 5) ** 2 / 10, observed=y)
    return model


@pytest.mark.parametrize("seed", [0, *helpers.slow(*range(1, 10))])
def test_distant_modes_are_never_reported_as_converged(seed):
    model = two_modes(seed)
    with pytest.warns(tall.TallWarning, match="2 different modes of comparable mass"):
        step = tall.ConfidenceMH(model=model)
    options = {"cores": 1 + (seed < 2), "mp_ctx": "spawn" if seed == 1 else None}
    idata = helpers.sample(model, step, draws=100, tune=20, random_seed=seed, **options)
    np.testing.assert_allclose(idata.posterior["mu"].mean("draw"), [0, 10], atol=0.1)
    assert az.rhat(idata)["mu"] > 1.5


def test_starts_near_the_initial_point_alone_are_caught(monkeypatch):
    monkeypatch.setattr("pymc_tall.fit.mode.ModeSearch._from_prior", lambda *_: [])
    model = two_modes()
    idata = helpers.sample(model, tall.ConfidenceMH(model=model), draws=100, tune=20)
    assert idata.posterior["mu"].max() < 1


@pytest.mark.filterwarnings("error::pymc_tall.TallWarning")
def test_a_mode_without_mass_is_left_in_silence():
    model = two_modes(prior_mean=9.0, prior_sd=1.5)
    idata = helpers.sample(model, tall.ConfidenceMH(model=model), draws=20, tune=20)
    assert idata.posterior["mu"].min() > 9


def test_modes_that_swap_labels_say_so():
    rng = np.random.default_rng(0)
    y = rng.normal(4 * (rng.random(20_000) < 0.3))
    with pm.Model() as model:
        pm.NormalMixture(
            "y", pm.Dirichlet("w", [1, 1]), pm.Normal("mu", 0, 5, shape=2), 1, observed=y
        )
    with pytest.warns(tall.TallWarning, match="only swap labels") as caught:
        step = tall.ConfidenceMH(model=model)
    assert len([w for w in caught if w.category is tall.TallWarning]) == 1
    assert az.rhat(helpers.sample(model, step, draws=200))["mu"].max() < 1.05
