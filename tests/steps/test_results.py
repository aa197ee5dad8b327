"""What a result says about how it was made, and what users see on the way."""

import logging
import warnings
from types import SimpleNamespace

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_tall as tall
from tests import helpers


def test_a_stored_result_says_how_it_was_made(tmp_path):
    model = helpers.logistic()
    step = helpers.quietly(tall.NaiveMH, model)
    idata = helpers.sample(model, step, draws=5, tune=5)
    idata.to_netcdf(tmp_path / "fit.nc")
    xr.Dataset(attrs=idata.posterior.attrs).to_zarr(tmp_path / "fit.zarr")
    for stored in (
        az.from_netcdf(tmp_path / "fit.nc").posterior,
        xr.open_zarr(tmp_path / "fit.zarr"),
    ):
        assert stored.attrs["pymc_tall_step"] == "NaiveMH"
        assert stored.attrs["pymc_tall_version"] == tall.__version__
        assert stored.attrs["pymc_tall_guarantee"] == step.plan.guarantee
        assert stored.attrs["pymc_tall_plan"] == str(step.plan)
        assert "wrong distribution" in stored.attrs["pymc_tall_warnings"]


def test_a_healthy_fit_has_its_delta_and_no_warning_and_pymcs_own_have_no_mark():
    model = helpers.logistic()
    ours = helpers.sample(model, tall.ConfidenceMH(model=model, delta=0.02), draws=5).posterior
    assert (ours.attrs["pymc_tall_delta"], ours.attrs["pymc_tall_warnings"]) == (0.02, "")
    with pm.Model() as model:
        pm.Normal("a")
        theirs = helpers.sample(model, pm.Metropolis(), draws=5, tune=5).posterior
    assert not [name for name in theirs.attrs if "tall" in name]


def test_the_plan_and_the_progress_bar_read_well():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), observed=helpers.toy_data("gaussian", 5000))
    step = tall.ConfidenceMH(model=model)
    for words in ("5,000 rows, 1 predictor a row", "priors of 1 parameter\n", "direct rows none"):
        assert words in str(step.plan)
    column = step._progressbar_config()[0][-1]
    task = SimpleNamespace(elapsed=0.1, completed=100, fields={"sampling_speed": 0, "accepted": 1})
    assert str(column.render(task)) == "1.00"
    assert task.fields["sampling_speed"] == 1000


def test_initvals_that_a_chain_cannot_leave_are_given_up_with_a_warning(caplog):
    model = helpers.logistic()
    step, start = tall.ExactMH(model=model), {"beta": np.array([-40.0, 0, 40])}
    with caplog.at_level(logging.WARNING):
        idata = helpers.sample(model, step, draws=5, tune=50, chains=1, initvals=start)
    assert abs(idata.posterior["beta"]).max() < 2
    assert "could not move from its initvals" in caplog.text
    assert "could not move from its initvals" in idata.posterior.attrs["pymc_tall_warnings"]


@pytest.mark.parametrize("partly", [False, True])
def test_separation_warns(partly):
    rng = np.random.default_rng(0)
    x = rng.integers(-20, 20, 20_000) + 0.5
    x, y = (1.0 * (x > 5), (x > 5) | (rng.random(20_000) < 0.4)) if partly else (x, x > 0)
    with pm.Model(), pytest.warns(tall.TallWarning, match="show separation"):  # noqa: PT031
        b = pm.Normal("b", 0, 10, shape=2)
        pm.Bernoulli("y", logit_p=b[0] + b[1] * x, observed=y)
        tall.ConfidenceMH()


def test_censored_times_with_no_predictor_are_not_separated():
    rng = np.random.default_rng(0)
    times, ends = rng.weibull(1.5, 4000), rng.uniform(0, 1, 4000)
    with pm.Model(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*separation")
        shape = pm.math.exp(pm.Normal("log_shape"))
        scale = pm.math.exp(pm.Normal("mu", 0, 100) / shape)
        pm.Weibull("died", shape, scale, observed=times[times < ends])
        pm.Potential("lived", -((ends[times >= ends] / scale) ** shape))
        assert tall.ConfidenceMH(way="full").plan.exact_rows == 4000


@pytest.mark.slow
def test_a_posterior_against_an_edge_of_the_support_is_not_blamed_on_a_jump():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 5000)
    with pm.Model(), pytest.warns(tall.TallWarning, match="edge of the support"):  # noqa: PT031
        p = pm.math.exp(pm.Normal("a", -1) + pm.Normal("b") * x)
        pm.Bernoulli("y", p, observed=rng.random(5000) < np.exp(1.2 * x - 1))
        tall.ConfidenceMH(way="proxy", steps_per_draw=100)
