"""The choice of a way, and the option that overrides it."""

from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest

import pymc_tall as tall
from pymc_tall.fit import ways
from pymc_tall.fit.result import Forecast, Way
from tests import helpers


class Scripted(Way):
    def __init__(self, name, forecasts, measured):
        self.name, self.forecasts, self.measured, self.stages = name, forecasts, measured, 0

    def attempt(self, job, mode, rivals):
        for cost in self.forecasts:
            self.stages += 1
            yield Forecast(cost)
        yield Forecast(0, self, is_ready=True) if self.measured else Forecast(0, obstacle=self.name)


@pytest.mark.parametrize(
    ("proxy", "other", "winner", "stages"),
    [
        (([0, 1], 2), ([5, 5], 5), "proxy", 1),  # a way that cannot win is not set up
        (([0, 9], 2), ([5, 5], 6), "other", 2),
        (([0, 9], 10), ([5, 5], 20), "proxy", 2),  # a way that was left is taken up again
        (([0], None), ([np.inf], 7), "other", 1),
    ],
)
def test_the_lowest_forecast_goes_on(proxy, other, winner, stages, monkeypatch):
    both = Scripted("proxy", *proxy), Scripted("other", *other)
    monkeypatch.setattr(ways, "WAYS", both)
    monkeypatch.setattr(ways, "tuned", lambda job, mode, setup: setup)
    job = SimpleNamespace(needs=SimpleNamespace(way="auto"))
    chosen = ways.choose(job, None, lambda way: SimpleNamespace(name=way.name, cost=way.measured))
    assert (chosen.name, both[1].stages) == (winner, stages)


@pytest.mark.parametrize(
    ("way", "words"), [("proxy", "a proxy"), ("cells", "cells"), ("full", "full passes")]
)
def test_each_way_can_be_asked_for(way, words):
    model, truth = helpers.normal(helpers.toy_data("gaussian", 5000))
    step = tall.ExactMH(model=model, way=way)
    assert f"way         {words}" in repr(step.plan)
    assert "s for 1,000 draws" in repr(step.plan)
    assert helpers.worst_z(helpers.sample(model, step), truth) < helpers.Z_LIMIT


def test_a_way_that_cannot_serve_says_why():
    with helpers.logistic(d=6):
        with pytest.raises(tall.NotTallError, match="Cells cannot serve.*1 to 5 columns"):
            tall.ExactMH(way="cells")
        with pytest.raises(ValueError, match="way='full' needs the default proposal"):
            tall.ExactMH(way="full", proposal="random_walk")
        with pytest.raises(ValueError, match='needs way="proxy"'):
            tall.ConfidenceMH(way="full", bound="betting")
        with pytest.raises(ValueError, match="way must be one of"):
            tall.ConfidenceMH(way="fast")


def test_a_trial_run_that_never_moves_is_not_sound():
    from pymc_tall.chains.trial import trial_run

    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), observed=helpers.toy_data("gaussian", 5000))
    recipe = tall.ExactMH(model=model)._recipe
    assert trial_run(recipe, 1).is_sound
    pilot = recipe.setup.pilot
    pilot = pilot._replace(step_size=1e-15, effort=pilot.effort._replace(max_depth=2))
    recipe.setup = recipe.setup._replace(pilot=pilot)
    assert not trial_run(recipe, 1).is_sound
