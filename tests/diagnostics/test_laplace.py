"""The Gaussian at the mode, against closed forms."""

import numpy as np
import pymc as pm
import pytest

import pymc_tall as tall
from tests.helpers import Z_LIMIT, rare_counts, worst_z


def test_it_is_exact_for_a_gaussian_however_badly_scaled():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(5000), rng.normal(2000, 3, 5000)])
    y = rng.normal(x @ [-600, 0.3])
    with pm.Model(coords={"effect": ["one", "year"]}):
        pm.Normal("y", x @ pm.Flat("b", dims="effect"), observed=y)
        idata = tall.laplace(draws=500, random_seed=0)
    truth = np.linalg.lstsq(x, y)[0], np.linalg.inv(x.T @ x).diagonal() ** 0.5
    assert worst_z(idata, {"b": truth}) < Z_LIMIT
    assert list(idata.posterior["effect"]) == ["one", "year"]
    assert np.isnan(tall.compare({"Laplace": idata}).rows_per_ess["Laplace"])


def test_it_is_the_gaussian_at_the_mode_and_not_the_posterior():
    model, truth = rare_counts()
    idata = tall.laplace(model, random_seed=0)
    assert worst_z(idata, {"a": (np.log(4 / 4000), 0.5)}) < Z_LIMIT
    assert worst_z(idata, {"a": (truth.mean(), truth.std())}) > Z_LIMIT
    assert not tall.audit(idata, model).passed


def test_it_counts_the_jacobian():
    with pm.Model():
        pm.Gamma("p", 3, 2)
        draws = tall.laplace(draws=500, random_seed=0)
    draws["posterior"]["log_p"] = np.log(draws.posterior["p"])
    assert worst_z(draws, {"log_p": (np.log(3 / 2), 3**-0.5)}) < Z_LIMIT


def test_a_posterior_with_no_mode_is_refused():
    with pm.Model():
        a = pm.Normal("a", 0, pm.HalfNormal("sd"), shape=8)
        pm.Normal("y", a, 10, observed=np.zeros(8))
        with pytest.raises(ValueError, match="no mode"):
            tall.laplace()
    with pm.Model():
        pm.Poisson("k", 3)
        with pytest.raises(ValueError, match="continuous"):
            tall.laplace()
