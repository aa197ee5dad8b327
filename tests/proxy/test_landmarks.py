"""Bounds by landmarks hold wherever a draw may point, and are far tighter on wide bases."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest

import pymc_tall as tall
from pymc_tall.kernels.predictors import Batch, Design, along
from pymc_tall.proxy.landmarks import Landmarks, watching
from pymc_tall.proxy.region import Region
from tests import helpers, uncompiled


def waves(x, count):
    return np.sin(np.pi * np.outer(x, np.arange(1, count + 1)))


@pytest.fixture(scope="module")
def rows():
    """Two predictors. The first has two bases, an intercept and groups, which follow the factors."""
    rng, n = np.random.default_rng(0), 3000
    columns = np.c_[waves(rng.random(n), 60), waves(rng.integers(9, size=n) / 9, 5), np.ones(n)].T
    dense = np.c_[np.zeros(66, int), np.arange(66), np.arange(66)]
    design = Design(2, np.r_[dense, dense[:3] + [1, 0, 66]], np.array([[0, 65]]))
    tables = np.repeat(np.arange(5), [60, 5, 1, 3, 4])
    phis = rng.normal(size=(800, 73))
    phis[:, 69:] -= 3 * phis[:, [65]]
    region = Region.around(phis, tables < 4, 0.01, 1)
    batch = Batch(np.ascontiguousarray(columns), rng.integers(69, 73, (1, n), np.int32))
    marks = Landmarks.among(design, batch.select(np.arange(400)), region, tables)
    region, (marks,) = watching(region, [marks], phis, 0.01)
    return region, along(design, batch, region.loadings), marks.sizes(batch, region)


def worst_move(region, moves, sizes):
    """Point the factors along some rows, and along the differences of neighbours."""
    some = moves[0, :, :300].T
    us = np.r_[some, np.diff(some[some[:, 0].argsort()], axis=0), moves[1, :, :20].T]
    radii = np.array([region.locate(region.anchor + u @ region.loadings).radii[0] for u in us])
    return (abs(us @ moves) / radii[:, None] / sizes[:, None]).max()


def test_no_row_moves_further_than_its_size_allows(rows):
    region, moves, sizes = rows
    assert 0.5 < worst_move(*rows) <= 1 + 1e-9
    assert worst_move(replace(region, landmarks=region.landmarks[:0]), moves, sizes) > 1.5


def test_the_sizes_are_well_below_those_of_cauchy_and_schwarz(rows):
    _, moves, sizes = rows
    plain = np.linalg.norm(moves[0], axis=0) * moves.shape[1] ** 0.5
    assert sizes[0].mean() < 0.8 * plain.mean()


@pytest.mark.slow
def test_a_wide_smooth_reads_few_rows_and_keeps_its_bounds(monkeypatch):
    rng = np.random.default_rng(1)
    x = rng.random(60_000)
    with pm.Model() as model:
        eta = waves(x, 100) @ pm.Normal("b", 0, 0.3, shape=100) + pm.Normal("a")
        pm.Bernoulli("y", logit_p=eta, observed=rng.logistic(np.sin(9 * x) - 1) > 0)

    def total():
        residuals = uncompiled.residuals(helpers.quietly(tall.ExactMH, model, way="proxy"))
        assert uncompiled.worst_ratio(residuals, tries=6) <= 1
        return residuals.proxy.weighted[0].totals.sum()

    with_landmarks = total()
    monkeypatch.setattr("pymc_tall.proxy.survey._FEWEST_FACTORS", np.inf)
    assert with_landmarks < total() / 4
