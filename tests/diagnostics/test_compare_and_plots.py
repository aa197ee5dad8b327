"""The table of costs, and the two plots."""

from functools import cache

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_tall as tall
from pymc_tall._compat import result_of
from pymc_tall.diagnostics.decision import recipe_with_test, record
from tests import helpers

N, DRAWS = 5000, ("chain", "draw")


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
    sampling = results["ours"].posterior.attrs["sampling_time"]
    assert ours.seconds == pytest.approx(step.plan.seconds + sampling, rel=1e-12)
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


def shifted(idata, by):
    new = idata.copy()
    new["posterior"]["beta"] = idata.posterior["beta"] + by * idata.posterior["beta"].std(DRAWS)
    return new


def test_errors_come_with_their_monte_carlo_error_and_their_parameter():
    nuts, ours, _ = runs()[2].values()
    table = tall.compare({"NUTS": nuts, "ours": ours, "off": shifted(ours, np.array([0, 0.5, 0]))})
    right, off = table.loc["ours"], table.loc["off"]
    assert right.mean_error < helpers.Z_LIMIT * right.mean_error_mcse
    assert right.sd_error < helpers.Z_LIMIT * right.sd_error_mcse
    assert abs(off.mean_error - 0.5) < helpers.Z_LIMIT * off.mean_error_mcse < 0.5
    assert off.mean_error_in == "beta[1]"
    x, y = (idata.posterior["beta"].values[..., 1] for idata in (nuts, ours))
    assert off.mean_error_mcse == pytest.approx(np.hypot(*map(helpers.mcse, (x, y))) / x.std())
    assert table.r_hat["NUTS"] == pytest.approx(float(az.rhat(nuts)["beta"].max()))
    assert table.divergences["NUTS"] == 0


def test_the_monte_carlo_error_of_an_sd_is_that_of_independent_normal_draws():
    draws = np.random.default_rng(0).normal(size=(2, 4, 5000))
    fits = [result_of({"posterior": xr.Dataset({"x": (("chain", "draw"), x)})}) for x in draws]
    error = tall.compare(dict(zip("ab", fits))).sd_error_mcse["b"]
    assert error == pytest.approx(draws[0].size ** -0.5, rel=0.05)  # each fit's is 1 / √(2n)


def test_a_poor_reference_is_warned_of():
    nuts, ours, _ = runs()[2].values()
    with pytest.warns(tall.TallWarning, match="reference 'short' has an ESS of"):
        tall.compare({"short": nuts.isel(draw=slice(30)), "ours": ours})


def test_plot_cost():
    model, _, results = runs()
    ax = tall.plot_cost(results["ours"])
    assert sum(bar.get_height() for bar in ax.patches) == pytest.approx(100)
    mean = results["ours"].sample_stats["rows_read"].values.mean()
    assert [line.get_xdata()[0] for line in ax.lines] == [mean, N]
    nuts = N * results["NUTS"].sample_stats["n_steps"].values.mean()
    assert [line.get_xdata()[0] for line in tall.plot_cost(results["NUTS"]).lines] == [nuts, N]
    means = {line.get_label(): line.get_xdata()[0] for line in tall.plot_cost(results).lines}
    assert list(means.values())[:2] == [nuts, mean]
    assert [label.split(":")[0] for label in means] == [*results, "All rows"]
    with pytest.raises(ValueError, match="'walk' does not say"):
        tall.plot_cost({"walk": helpers.sample(model, pm.Metropolis(model=model), draws=5, tune=0)})


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (tall.ConfidenceMH, {}),
        (tall.ConfidenceMH, {"bound": "bernstein"}),
        (tall.ConfidenceMH, {"bound": "serfling", "proxy": None}),
        (tall.AusterityMH, {"batch_size": 100}),
    ],
)
def test_a_test_stops_where_the_threshold_leaves_its_funnel(method, options):
    step, rng = helpers.quietly(method, runs()[0], **options), np.random.default_rng(0)
    chain = recipe_with_test(step).dispersed(rng)
    chain.stop_tuning()
    typical, hard = (record(chain, which, rng) for which in ("typical", "hard"))
    assert not typical.took_a_pass
    assert len(typical.estimates) <= len(hard.estimates)
    assert typical.needed[typical.others == typical.threshold] == len(typical.estimates)
    gaps = np.abs(typical.others - typical.truth)
    assert typical.needed[gaps.argmax()] <= len(typical.estimates) <= typical.needed.max()
    assert "of 5,000 rows" in tall.plot_decision(step).get_title()


def test_the_default_picture_stops_early():
    title = tall.plot_decision(runs()[1]).get_title()
    assert int(title.split("after ")[1].split()[0].replace(",", "")) < N / 20


def test_a_wrong_decision_on_request():
    step = helpers.quietly(tall.AusterityMH, runs()[0], batch_size=100, epsilon=0.3)
    ax = tall.plot_decision(step, which="wrong")
    estimate, threshold, truth = (line.get_ydata()[-1] for line in ax.lines[:3])
    assert (estimate > threshold) != (truth > threshold)
    assert ax.get_title().startswith("Wrongly")
    with pytest.raises(ValueError, match="which"):
        tall.plot_decision(step, which="best")


def test_plot_decision_needs_a_sequential_test():
    with pytest.raises(TypeError, match="ConfidenceMH"):
        tall.plot_decision(tall.ExactMH(model=runs()[0]))
