"""A table of people by items is read row by row, also where PyMC picks each cell's category."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_tall.model.graph.facts import Graph
from tests import uncompiled

PEOPLE, LEVELS = 300, 3


def graded(ability, answers):
    steps = np.tile([-1.0, 1.0], (answers.shape[1], 1))
    cutpoints = pm.Normal("c", steps, transform=pm.distributions.transforms.ordered)
    pm.OrderedLogistic("y", ability, cutpoints, observed=answers, compute_p=False)


def partial_credit(ability, answers):
    steps = ability[..., None] - pm.Normal("d", shape=(answers.shape[1], LEVELS - 1))
    totals = pt.concatenate([pt.zeros((*answers.shape, 1)), steps.cumsum(-1)], axis=-1)
    pm.Categorical("y", logit_p=totals, observed=answers)


def by_hand(ability, answers):
    levels = pm.Normal("d", shape=(answers.shape[1], LEVELS))
    utilities = ability[..., None] * np.arange(LEVELS) + levels
    taken = (utilities * np.eye(LEVELS)[answers]).sum(-1)
    pm.Potential("y", taken - pt.logsumexp(utilities, axis=-1))


@pytest.mark.parametrize("items", [4, 40])  # a person is a row; and each answer is one
@pytest.mark.parametrize("build", [graded, partial_credit, by_hand])
def test_the_base_computes_no_table_of_all_answers(build, items):
    answers = np.random.default_rng(0).integers(LEVELS, size=(PEOPLE, items))
    with pm.Model() as model:
        build(pm.Normal("ability", shape=(PEOPLE, 1)) + pm.Normal("ease", shape=items), answers)
    parts = uncompiled.split(model)
    (term,) = parts.terms
    assert term.rows.n == (PEOPLE if items == 4 else answers.size)
    assert term.design.n_predictors <= 4 * LEVELS
    assert len(parts.base.phi(parts.parameters.initial)) < 3 * len(parts.parameters.initial)
    uncompiled.assert_equals_logp(model, parts)
    uncompiled.assert_every_row(model)


def test_one_invalid_cell_makes_the_whole_table_impossible():
    """No answer is of the category whose probability is negative."""
    shift = np.zeros((PEOPLE, 40))
    shift[7, 3] = 10
    with pm.Model() as model:
        p = 0.3 + pm.Normal("a", shape=40) * (0.1 - shift)
        pm.Categorical("y", pt.stack([p, 0.6 - p, 0.4 + 0 * p], -1), observed=2 + 0 * shift)
    parts = uncompiled.split(model)
    assert parts.terms[0].rows.n == shift.size
    for a, is_possible in (0.01, True), (0.1, False):
        phi = parts.base.phi(theta := np.full(40, a))
        assert np.isfinite(parts.base.logp(theta) + parts.terms[0].totals([phi])[0]) == is_possible


@pytest.mark.parametrize(
    ("table", "predictors"),
    [(lambda a, b: a[:, :1] + b[:, 0], 1), (lambda a, b: pt.exp(a @ b.T), 4)],
    ids=["sums", "products"],
)
def test_rows_that_take_few_cells_of_a_table_compute_only_those(table, predictors):
    i, j, y = np.random.default_rng(0).integers([100, 80, 3], size=(2000, 3)).T
    with pm.Model() as model:
        cells = table(pm.Normal("a", shape=(100, 2)), pm.Normal("b", shape=(80, 2)))
        pm.Normal("y", cells[i, j], observed=y)
    parts = uncompiled.split(model)
    assert parts.terms[0].design.n_predictors == predictors
    assert len(parts.base.phi(parts.parameters.initial)) <= len(parts.parameters.initial)
    uncompiled.assert_equals_logp(model, parts)
    uncompiled.assert_every_row(model)


def test_a_cell_beyond_the_table_is_named():
    i, j = np.random.default_rng(0).integers([100, 80], size=(2000, 2)).T
    j[1234] = 80
    with pm.Model() as model:
        cells = pm.Normal("a", shape=(100, 1)) + pm.Normal("b", shape=80)
        pm.Normal("y", cells[i, j], observed=np.zeros(2000))
    with pytest.raises(ValueError, match="Row 1234 of 'y' has a group index beyond"):
        uncompiled.sum_of_rows(model)


def test_a_column_that_is_spread_over_a_table_is_not_copied():
    x = np.random.default_rng(0).normal(size=(PEOPLE, 1))
    table = Graph({}).value(pt.broadcast_to(x, (PEOPLE, 50)))
    np.testing.assert_array_equal(table, np.tile(x, 50))
    assert table.strides[1] == 0
