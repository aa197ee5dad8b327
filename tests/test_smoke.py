"""One fit that touches each dependency. CI runs it at the lowest versions that we allow."""

import arviz as az
import dask.dataframe as dd
import matplotlib
import pandas as pd
import pymc as pm
import pytest

import pymc_tall as tall
from tests import helpers


def test_a_fit_is_right_and_can_be_compared_scored_plotted_and_stored(tmp_path):
    matplotlib.use("agg")
    y = helpers.toy_data("gaussian", 5000)
    data = dd.from_pandas(pd.DataFrame({"values": y}), npartitions=2)
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), observed=pm.Data("values", y))
    steps = {"memory": tall.ConfidenceMH(model=model), "dask": tall.ExactMH(model=model, data=data)}
    fits = {name: helpers.sample(model, step, draws=1000) for name, step in steps.items()}
    for idata in fits.values():
        assert helpers.worst_z(idata, {"mu": (y.mean(), len(y) ** -0.5)}) < helpers.Z_LIMIT
    row = tall.compare(fits).loc["dask"]
    assert row.sd_error < helpers.Z_LIMIT * row.sd_error_mcse
    at_the_mean = -len(y) * (y.var() + 1.8378771) / 2  # log 2π; leaving a row out costs about 1
    assert helpers.elpd(tall.loo(fits["memory"], model)) == pytest.approx(at_the_mean - 1, abs=0.5)
    assert tall.plot_cost(fits["memory"])
    fits["memory"].to_netcdf(tmp_path / "fit.nc")
    assert az.from_netcdf(tmp_path / "fit.nc").posterior.attrs["pymc_tall_step"] == "ConfidenceMH"
