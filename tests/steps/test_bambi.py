import arviz as az
import numpy as np
import pandas as pd
import pytest

import pymc_tall as tall
from tests import helpers


@pytest.mark.slow
@pytest.mark.filterwarnings("error::pymc_tall.TallWarning")
def test_a_healthy_bambi_fit_has_no_warning_and_keeps_its_attributes():
    bambi = pytest.importorskip("bambi")
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(50_000, 2)), columns=["x", "y"])
    spec = bambi.Model("y ~ x", table)
    spec.build()
    step = tall.ConfidenceMH(model=spec.backend.model)
    idata = spec.fit(step=step, draws=100, tune=50, chains=1, progressbar=False)
    assert idata.posterior.attrs["pymc_tall_step"] == "ConfidenceMH"


@pytest.mark.slow
@pytest.mark.slowest
def test_bambi_with_group_terms_matches_nuts():
    bambi = pytest.importorskip("bambi")
    rng, n = np.random.default_rng(0), 4000
    table = pd.DataFrame({"x": rng.normal(size=n), "g": rng.integers(15, size=n)})
    table["y"] = rng.normal(size=15)[table.g] * (1 + table.x / 3) + table.x + rng.normal(size=n)
    spec = bambi.Model("y ~ x + (x | g)", table, categorical="g")
    spec.build()
    options = {"chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}
    ours = spec.fit(step=helpers.quietly(tall.ConfidenceMH, spec.backend.model), **options)
    theirs = spec.fit(inference_method="pymc", draws=2000, **options)
    for name in ("Intercept", "x", "sigma", "1|g_sigma", "x|g_sigma"):
        a, b = ours.posterior[name].values, theirs.posterior[name].values
        assert helpers.two_sample_z(a, b) < helpers.Z_LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("formula", [*helpers.slowest("y ~ x + f"), "y ~ x + f + (f | g)"])
def test_loo_and_audit_undo_what_bambi_did_to_the_draws(formula):
    bambi = pytest.importorskip("bambi")
    rng, n = np.random.default_rng(0), 1500
    table = pd.DataFrame({"x": rng.normal(3, 1, n), "g": rng.integers(8, size=n)})
    table["f"] = rng.choice(list("abc"), n)
    table["y"] = 0.3 * rng.normal(size=8)[table.g] + table.x + rng.normal(size=n)
    spec = bambi.Model(formula, table, categorical="g")
    spec.build()
    options = {"chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}
    idata = spec.fit(step=helpers.quietly(tall.ExactMH, spec.backend.model), **options)
    before = idata.copy(deep=True)
    ours = tall.loo(idata, spec)
    assert tall.audit(idata, spec).passed
    assert tall.loo(idata, bambi.Model(formula, table, categorical="g")).elpd == ours.elpd
    for check in (tall.loo, tall.audit):
        with pytest.raises(ValueError, match=r"bambi\.Model"):
            check(idata, spec.backend.model)
    assert idata.identical(before)
    spec.compute_log_likelihood(idata)
    assert abs(ours.elpd - az.loo(idata).elpd) < 4 * ours.subsampling_se + 0.01
