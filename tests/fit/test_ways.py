"""The choice of a way, and the option that overrides it."""

from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest

import pymc_tall as tall
from pymc_tall._meter import spend
from pymc_tall.chains.trial import trial_run
from pymc_tall.fit import cost, ways
from pymc_tall.fit.job import Job, Needs
from pymc_tall.fit.result import Forecast, Way
from tests import helpers

UNIT = cost.PATIENCE / 100  # a saving of one for each draw is worth ten budgets


class Scripted(Way):
    """It forecasts, and is then measured. With no measure it stalls, until it has a guide."""

    def __init__(self, name, forecasts, measured, guided=None):
        self.name = self.noun = name
        self.forecasts, self.measured, self.guided, self.stages = forecasts, measured, guided, 0

    def attempt(self, job, mode, rivals):
        measured = self.guided if rivals.guide else self.measured
        for forecast in self.forecasts:
            self.stages += 1
            yield Forecast(forecast * UNIT, can_refit=self.guided is not None)
        while not measured:
            spend(UNIT)
        proxy = SimpleNamespace(is_whole=False)
        setup = SimpleNamespace(way=self, cost=measured * UNIT, proxy=proxy)
        yield Forecast(np.inf, setup, is_ready=True)


@pytest.mark.parametrize(
    ("proxy", "other", "winner", "stages"),
    [
        (([0, 1], 2), ([5, 5], 5), "proxy", 1),  # a way that cannot win is not set up
        (([0, 9], 2), ([5, 5], 6), "other", 2),
        (([0, 9], 10), ([5, 5], 20), "proxy", 2),  # a way that was left is taken up again
        (([0], 10), ([1], 9), "proxy", 1),  # a gain that may be luck changes nothing
        (([0], None), ([np.inf], 7), "other", 1),  # one that stalls gives way
        (([0], None, 2), ([5], 7), "proxy", 1),  # and starts again from the other's draws
        (([0], None, 0.01), ([0.05], 0.07), "other", 1),  # unless that could not pay
    ],
)
def test_the_lowest_forecast_goes_on(proxy, other, winner, stages, monkeypatch):
    both = Scripted("proxy", *proxy), Scripted("other", *other)
    monkeypatch.setattr(ways, "WAYS", both)
    monkeypatch.setattr(ways, "tuned", lambda job, mode, setup: setup)
    model = SimpleNamespace(terms=[], n_rows=0, row_cost=1, base=SimpleNamespace(cost=0))
    job, mode = (
        Job(model, Needs(way="auto")),
        SimpleNamespace(is_searched=True, has_others=False, log_share=None),
    )
    with job.meter.running():
        chosen = ways.choose(job, mode, lambda setup: SimpleNamespace(**vars(setup), mixes=True))
    assert (chosen.way.name, both[1].stages) == (winner, stages)
    assert job.meter.spent == (0 if proxy[1] else cost.PATIENCE)


@pytest.mark.parametrize(
    ("way", "words"),
    [("proxy", "a proxy"), ("cells", "cells"), ("full", "full passes"), ("nuts", "plain NUTS")],
)
def test_each_way_can_be_asked_for(way, words):
    model, truth = helpers.normal(helpers.toy_data("gaussian", 5000))
    step = tall.ExactMH(model=model, way=way)
    assert f"way         {words}" in repr(step.plan)
    assert ("s for 1,000 draws" in repr(step.plan)) == (way != "nuts")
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


@pytest.mark.parametrize(("step_size", "is_sound"), [(1e-15, False), (1e-3, True)])
def test_a_trial_run_knows_a_chain_that_never_moves_or_only_crawls(step_size, is_sound):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), observed=helpers.toy_data("gaussian", 5000))
    recipe = tall.ExactMH(model=model, target_accept=0.85)._recipe
    assert (good := trial_run(recipe, 1)).mixes
    pilot = recipe.setup.pilot
    pilot = pilot._replace(step_size=step_size, effort=pilot.effort._replace(max_depth=2))
    recipe.setup = recipe.setup._replace(pilot=pilot)
    bad = trial_run(recipe, 1)
    assert (bad.is_sound, bad.mixes) == (is_sound, False)
    assert bad.cost > 100 * good.cost
