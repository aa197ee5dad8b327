"""Outcomes that each row has seen only up to a limit of its own."""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_tall as tall
from pymc_tall.diagnostics.survival import kaplan_meier
from tests.diagnostics.test_groups import as_result

N, QUIET = 4000, {"progressbar": False}
rng = np.random.default_rng(0)
arm, end = rng.integers(2, size=N), rng.uniform(0, 2, N)
RATES = rng.gamma(1e4, 1e-4, 300)


def censored(life, side="upper"):
    is_seen = life < end if side == "upper" else life > end
    limits = {side: np.where(is_seen, np.inf if side == "upper" else -np.inf, end)}
    with pm.Model() as model:
        each = pm.Exponential.dist(pm.HalfFlat("rate") * (1 + arm))
        y = np.where(is_seen, life, end)
        pm.Censored("t", each, **({"lower": None, "upper": None} | limits), observed=y)
    return model


def test_the_curve_is_scipys():
    times, is_event = rng.integers(9, size=200), rng.random(200) < 0.6
    theirs = stats.ecdf(stats.CensoredData.right_censored(times, ~is_event)).sf
    ordered, curve = kaplan_meier(times, is_event)
    np.testing.assert_allclose(
        curve[ordered.searchsorted(theirs.quantiles, "right")], theirs.probabilities
    )


def test_predictions_are_of_the_event():
    model, idata = censored(rng.exponential(1 / (1 + arm))), as_result(rate=RATES)
    found = tall.predict(idata, model, by=arm, **QUIET)["t"].sel(summary="mean")
    np.testing.assert_allclose(found, [1, 0.5], rtol=0.01)
    curves = tall.predict(idata, model, by=arm, times=[0.5, 3], prob=0.8, **QUIET)["t"]
    truth = np.exp(-RATES[:, None, None] * np.outer([1, 2], [0.5, 3]))
    assert curves.dims == ("group", "time", "summary")
    np.testing.assert_allclose(curves.sel(summary="mean"), truth.mean(axis=0))
    np.testing.assert_allclose(curves.sel(summary="upper"), np.quantile(truth, 0.9, axis=0))


@pytest.mark.parametrize("side", ["upper", "lower"])
@pytest.mark.parametrize("shape", [1.0, 1.3])
def test_a_check_passes_the_true_model_and_finds_a_rising_hazard(shape, side):
    life = np.random.default_rng(1).weibull(shape, N) / (1 + arm)
    check = tall.predictive_check(as_result(rate=RATES), censored(life, side), by=arm, **QUIET)
    table = check.table
    gaps = 4 * abs(table["observed"] - table["mean"]) / (table["upper"] - table["lower"])
    assert (gaps.max() < 4) == (shape == 1)  # the interval is about 4 sds wide
    assert (stats.kstest(check.pit, "uniform").pvalue > 0.001) == (shape == 1)
    plt.switch_backend("agg")
    assert [ax.get_title()[:3] for ax in check.plot()] == ["all", "0", "1", "PIT"]
