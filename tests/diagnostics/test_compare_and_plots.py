"""The table of costs, and the two plots."""

from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest

import pymc_tall as tall
from pymc_tall.diagnostics.decision import record
from tests import helpers

N = 5000


@cache
def runs():
    model = helpers.logistic(N)
    step = tall.ConfidenceMH(model=model)
    steps = {
        "NUTS": pm.NUTS(model=model),
        "ours": step,
        "naive": helpers.quietly(tall.NaiveMH, model),
    }
    return model, step, {name: helpers.sample(model, s) for name, s in steps.items()}


@pytest.fixture(autouse=True)
def _no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_compare():
    _, step, results = runs()
    table = tall.compare(results)
    nuts, ours, naive = (row for _, row in table.iterrows())
    assert ours.seconds == step.plan.seconds + results["ours"].posterior.attrs["sampling_time"]
    assert ours.ess_per_second == ours.ess / ours.seconds
    assert nuts.rows_per_ess * nuts.ess == pytest.approx(
        N * results["NUTS"].sample_stats["n_steps"].values.sum()
    )
    assert N * step.plan.passes / ours.ess < ours.rows_per_ess < nuts.rows_per_ess / 3
    assert nuts.mean_error == nuts.sd_error == 0
    assert ours.sd_error < 0.2 < 1 < naive.sd_error
    assert tall.compare(results, seconds={"NUTS": 7.0}).seconds["NUTS"] == 7
    with pytest.raises(ValueError, match="in common"):
        tall.compare(results, var_names=["gamma"])


def test_plot_cost():
    results = runs()[2]
    ax = tall.plot_cost(results["ours"])
    assert sum(bar.get_height() for bar in ax.patches) == pytest.approx(100)
    mean = results["ours"].sample_stats["rows_read"].values.mean()
    assert [line.get_xdata()[0] for line in ax.lines] == [mean, N]
    with pytest.raises(ValueError, match="rows_read"):
        tall.plot_cost(results["NUTS"])


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (tall.ConfidenceMH, {}),
        (tall.ConfidenceMH, {"bound": "bernstein"}),
        (tall.ConfidenceMH, {"bound": "serfling", "proxy": None}),
        (tall.AusterityMH, {"batch_size": 100}),
    ],
)
def test_an_interval_closes_until_it_leaves_out_the_threshold(method, options):
    step, rng = helpers.quietly(method, runs()[0], **options), np.random.default_rng(0)
    chain = step._recipe.chain(step._recipe.setup.fit.pilot.thetas[-1], rng)
    decision = record(chain, chain.test, rng)
    low, high = decision.intervals.T
    undecided = (low < decision.threshold) & (decision.threshold < high)
    assert undecided[:-1].all()
    assert undecided[-1] == (decision.accepted is None)
    assert high[-1] - low[-1] < (high[0] - low[0]) / 2
    if method is tall.ConfidenceMH:
        assert ((low - 1e-6 < decision.truth) & (decision.truth < high + 1e-6)).all()
    assert "of 5,000 rows" in tall.plot_decision(step).get_title()


def test_plot_decision_needs_a_sequential_test():
    with pytest.raises(TypeError, match="ConfidenceMH"):
        tall.plot_decision(tall.ExactMH(model=runs()[0]))
