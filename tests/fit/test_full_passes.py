"""Each stage of set-up for many small groups, against the dense Hessian of a Gaussian model."""

from functools import cache

import numpy as np
import pymc as pm
import pytest

import pymc_tall as tall
from pymc_tall._meter import OverBudget
from pymc_tall.fit.effects.structure import Structure
from pymc_tall.fit.effects.target import Target
from pymc_tall.fit.full import pilot as full_pilot
from pymc_tall.fit.full.pilot import run_split
from pymc_tall.fit.full.rows import gathered, in_small_groups
from pymc_tall.fit.full.start import Start, find_start
from pymc_tall.fit.job import Job
from pymc_tall.fit.pilot import correlations
from pymc_tall.kernels.density import Polynomial
from pymc_tall.model.reader import ModelReader
from tests.fit.test_floor import groups
from tests.helpers import hessian, quietly

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

rng = np.random.default_rng(0)
FINE = np.r_[np.repeat(np.arange(119), 8), np.full(1200, 119)]
COARSE = FINE % 10
Y = 2 + rng.normal(0, 0.7, 120)[FINE] + rng.normal(size=10)[COARSE] + rng.normal(size=len(FINE))


@cache
def stages():
    with pm.Model() as model:
        mean, tau = pm.Normal("mean", 0, 5), pm.HalfNormal("tau")
        a, u = pm.Normal("a", 0, tau, shape=120), pm.Normal("u", shape=10)
        pm.Normal("y", mean + a[FINE] + u[COARSE], observed=Y)
    job = Job(ModelReader(model).split())
    target = Target(job, gathered(job, [np.arange(len(Y))]), Polynomial.zero(len(job.is_dense)))
    structure = Structure(job)
    cold = Start.cold(target, structure, job.model.parameters.initial)
    return job, target, structure, find_start(target, structure, cold)


def test_the_rows_of_small_groups():
    positions, is_small = in_small_groups(stages()[0])
    np.testing.assert_array_equal(positions[0], np.flatnonzero(FINE < 119))
    assert is_small.sum() == 119 + 9


def test_the_start_is_in_the_posterior_and_its_metric_whitens_it():
    _, target, _, start = stages()
    assert np.exp(start.centre[1]) == pytest.approx(0.7, abs=0.15)  # the joint mode is at 0
    root = np.array([start.metric.colour(unit) for unit in np.eye(132)]).T
    theta = start.transport.from_model(start.draw)
    values = np.linalg.eigvalsh(root.T @ hessian(target.density(start.transport), theta) @ root)
    assert 0.3 < values.min() < values.max() < 3


def test_the_pilot_mixes_in_few_gradients():
    _, target, structure, start = stages()
    pilot = run_split(target, structure, start, np.empty(0, int))[1]
    assert pilot.n_steps < 8
    assert np.median(correlations(pilot.traces)) < 0.3


def test_a_pilot_whose_budget_ends_stands_as_it_is(monkeypatch):
    window = full_pilot._window

    def first_ones_only(target, density, last, draws, **options):
        if draws > full_pilot._WINDOW:
            raise OverBudget
        return window(target, density, last, draws, **options)

    monkeypatch.setattr(full_pilot, "_window", first_ones_only)
    plan = repr(quietly(tall.ExactMH, groups()[0], way="full").plan)
    assert "split HMC" in plan
