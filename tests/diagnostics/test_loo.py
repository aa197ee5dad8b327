"""Subsampled LOO against ArviZ's, which reads every row at every draw."""

from functools import cache

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_tall as tall
from pymc_tall.diagnostics import units
from tests import helpers


def field(result, new, old):
    return np.asarray(getattr(result, new if hasattr(result, new) else old))


@cache
def fitted(kind, n):
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=n), rng.integers(120, size=n)
    y = rng.random(n) < special.expit(x + rng.normal(0, 0.5, 120)[group])
    with pm.Model() as model:
        eta = pm.Normal("b") * x
        if kind == "groups":
            pm.Bernoulli("y", logit_p=eta + pm.Normal("a", 0, 0.5, shape=120)[group], observed=y)
        elif kind == "flat":
            pm.Bernoulli("y", logit_p=eta, observed=y)
        else:
            pm.Normal("y", eta, pm.HalfNormal("sigma"), observed=x + rng.standard_t(3, n))
    return model, helpers.sample(model, helpers.quietly(tall.ExactMH, model), draws=300)


def gaps(kind, n):
    """Return the errors of elpd and p, in the standard errors that subsampling adds."""
    model, idata = fitted(kind, n)
    ours = tall.loo(idata, model, observations=300)
    full = pm.compute_log_likelihood(idata.copy(), model=model, progressbar=False)
    theirs = az.loo(full, pointwise=True)
    assert ours.se == pytest.approx(theirs.se, rel=0.01)
    pairs = ("elpd", "elpd_loo"), ("p", "p_loo")
    return [abs(field(ours, *f) - field(theirs, *f)) / ours.subsampling_se for f in pairs], ours


@pytest.mark.parametrize("n", [3000, *helpers.slowest(20_000)])
@pytest.mark.parametrize("kind", ["groups", "outliers"])
def test_against_arviz(kind, n):
    (elpd, p), ours = gaps(kind, n)
    print(kind, n, elpd, p, ours.subsampling_se)
    assert elpd < 3
    assert p * ours.subsampling_se < 0.05 * field(ours, "p", "p_loo")
    assert ours.subsampling_se < 0.05 * ours.se


def test_the_subsample_corrects_a_wrong_surrogate(monkeypatch):
    moments = units._moments
    monkeypatch.setattr(units, "_moments", lambda *args: [moments(*args)[0] * 1.1])
    model, idata = fitted("flat", 3000)
    wrong = tall.loo(idata, model)
    monkeypatch.undo()
    truth = field(tall.loo(idata, model), "elpd", "elpd_loo")
    assert abs(field(wrong, "elpd", "elpd_loo") - truth) < 3 * wrong.subsampling_se < 0.01 * -truth


def test_arviz_compares_and_prints_the_results():
    results = {kind: tall.loo(*fitted(kind, 3000)[::-1]) for kind in ("flat", "groups")}
    table = az.compare(results)
    assert list(table.index) == ["groups", "flat"]
    assert abs(table.loc["flat", "elpd_diff"]) > 2 * table.loc["flat", "dse"] > 0
    assert "elpd_loo" in str(results["flat"])


def test_an_unknown_variable():
    with pytest.raises(ValueError, match=r"var_name .* \['y'\]"):
        tall.loo(*fitted("flat", 3000)[::-1], var_name="z")


def test_pointwise_values_have_the_models_labels():
    y, labels = helpers.toy_data("gaussian", 3000), [f"case {k}" for k in range(3000)]
    y[2345] = 200
    with pm.Model(coords={"case": labels}) as model:
        pm.Normal("y", pm.Normal("mu"), observed=y, dims="case")
    result = tall.loo(helpers.sample(model, tall.ExactMH(model=model)), model, observations=100)
    assert result.pareto_k.idxmax("case") == "case 2345"
    assert np.nanargmax(result.pareto_k.values) == field(result, "elpd_i", "loo_i").argmin() == 2345
    assert "Pareto k" in str(result)
    plt.switch_backend("agg")
    az.plot_khat(result)
    drawn = np.ma.vstack([points.get_offsets() for points in plt.gcf().axes[0].collections])
    assert drawn[np.ma.masked_invalid(drawn[:, 1]).argmax(), 0] == 2345


def test_total_log_likelihood_is_pymcs_summed():
    with helpers.logistic(3000) as model:
        pm.Normal("few", model["beta"][0], observed=[0.5, -1.0])
    idata = helpers.sample(model, helpers.quietly(tall.ExactMH, model), draws=50)
    ours = tall.total_log_likelihood(idata, model)
    theirs = pm.compute_log_likelihood(idata, model=model, progressbar=False).log_likelihood
    for name in ("y", "few"):
        np.testing.assert_allclose(ours[name], theirs[name].values.sum(axis=-1))


@pytest.mark.parametrize("sums", [1, 2])
def test_the_part_of_a_potential_that_reads_no_row_counts(sums):
    y = np.random.default_rng(0).normal(1, 3, 4000)
    x = np.random.default_rng(1).uniform(0.5, 2, len(y))
    with pm.Model() as model:
        mu, s = pm.Normal("mu", 0, 5), pm.HalfNormal("s", 5)
        scales = len(y) * pt.log(s) + np.log(x).sum() if sums == 1 else pt.sum(pt.log(s * x))
        pm.Potential(
            "y", -pt.sum(((y - mu) / (s * x)) ** 2) / 2 - scales - len(y) * np.log(2 * np.pi) / 2
        )
    idata = helpers.sample(model, tall.ExactMH(model=model))
    mu, s = (idata.posterior[name].values[..., None] for name in ("mu", "s"))
    rows = stats.norm.logpdf(y, mu, s * x)
    np.testing.assert_allclose(tall.total_log_likelihood(idata, model)["y"], rows.sum(axis=-1))
    found, truth = tall.loo(idata, model), -np.log(np.exp(-rows).mean(axis=(0, 1))).sum()
    assert helpers.elpd(found) == pytest.approx(truth, abs=0.3 + 4 * found.subsampling_se)


@pytest.mark.parametrize("kind", ["constant rows", "gibbs", "dims"])
def test_results_that_pymc_scores_too(kind):
    rng = np.random.default_rng(0)
    x = 1.0 * (rng.random(400) < 0.5)
    y = rng.random(400) < 0.5 + 0.2 * x
    with pm.Model(coords={"k": range(2)}) as model:
        if kind == "dims":
            dims = pytest.importorskip("pymc.dims")
            b = (dims.Normal("b", dims="k") * dims.HalfNormal("s")).values.sum()
        else:
            b = pm.Normal("b") * (pm.Bernoulli("z", 0.5) if kind == "gibbs" else 1)
        pm.Bernoulli("y", logit_p=b * x, observed=y)
        steps = (
            [pm.NUTS(), pm.BinaryGibbsMetropolis([model["z"]])] if kind == "gibbs" else pm.NUTS()
        )
        idata = helpers.sample(model, steps)
        rows = pm.compute_log_likelihood(idata, progressbar=False).log_likelihood["y"].values
    found, truth = tall.loo(idata, model), -np.log(np.exp(-rows).mean(axis=(0, 1))).sum()
    assert helpers.elpd(found) == pytest.approx(truth, abs=0.1)
    np.testing.assert_allclose(tall.total_log_likelihood(idata, model)["y"], rows.sum(axis=-1))
    assert kind == "gibbs" or len(tall.audit(idata, model).table)
