"""Fits of models whose latent values are integrated out, and all that follows a fit."""

from functools import cache

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_tall as tall
from pymc_tall.model.latent.conditional import Draw
from tests.helpers import (
    Z_LIMIT,
    elpd,
    quietly,
    sample,
    share_z,
    slow,
    slowest,
    two_sample_z,
    worst_z,
)
from tests.model import latents as models
from tests.model.latents import model_of

pytestmark = pytest.mark.filterwarnings("ignore:Data in .* contains missing values")
N, NOISE, OWN = 400, 0.3, np.hypot(1, 0.3)
Y = np.random.default_rng(0).normal(2, OWN, N)
MU = Y.sum() / OWN**2 / (PRECISION := 0.01 + N / OWN**2), PRECISION**-0.5


def own_means(y=Y):
    """Each row has a mean of its own, and all has a closed form."""
    with pm.Model() as model:
        y = pm.Data("y_data", y)
        u = pm.Normal("u", pm.Normal("mu", 0, 10), shape=y.shape[0])
        pm.Deterministic("doubled", 2 * u)
        pm.Normal("y", u, NOISE, observed=y, shape=y.shape)
    return model


@cache
def fitted(is_stored):
    step = quietly(tall.ConfidenceMH, model := own_means())
    return model, step, sample(model, step, var_names=None if is_stored else ["mu"])


def latent_z(idata):
    share = NOISE**2 / OWN**2  # of the mean, that is mu's
    sds = np.full(20, np.sqrt(share + (share * MU[1]) ** 2))
    return worst_z(idata, {"mu": MU, "u": (share * MU[0] + (1 - share) * Y[:20], sds)})


def test_latent_values_and_their_deterministics_are_stored():
    _, step, idata = fitted(True)
    assert latent_z(idata) < Z_LIMIT
    np.testing.assert_array_equal(idata.posterior["doubled"], 2 * idata.posterior["u"])
    assert "u (400 values): integrated out" in repr(step.plan)


def test_latent_values_drawn_without_noise_are_caught(monkeypatch):
    class Quiet:
        random = standard_normal = staticmethod(lambda out: out.fill(0.1))

    call, (model, step, _) = Draw.__call__, fitted(True)
    monkeypatch.setattr(Draw, "__call__", lambda self, values, rng: call(self, values, Quiet))
    assert latent_z(sample(model, step)) > Z_LIMIT


def test_leaving_them_out_spares_the_pass_and_changes_no_draw():
    whole, small = (fitted(is_stored)[2] for is_stored in (True, False))
    np.testing.assert_array_equal(whole.posterior["mu"], small.posterior["mu"])
    assert whole.sample_stats["rows_read"].min() >= N
    assert small.sample_stats["rows_read"].mean() < N / 10


def test_tuning_draws_that_are_kept_have_them_too():
    model, step, _ = fitted(True)
    idata = sample(model, step, draws=5, tune=20, discard_tuned_samples=False)
    assert (idata.warmup_posterior["u"].std("draw") > NOISE / 4).all()


def test_a_deterministic_alone_has_them_drawn():
    model, step, whole = fitted(True)
    idata = sample(model, step, var_names=["doubled"])
    np.testing.assert_array_equal(idata.posterior["doubled"], whole.posterior["doubled"])


@pytest.mark.parametrize("start", ["fork", *slow("spawn")])
@pytest.mark.parametrize("is_stored", [True, False])
def test_workers_give_the_same_draws(start, is_stored):
    model, step, idata = fitted(is_stored)
    names = list(idata.posterior.data_vars)
    again = sample(model, step, var_names=names, cores=2, mp_ctx=start)
    for name in names:
        np.testing.assert_allclose(again.posterior[name], idata.posterior[name])


def test_the_warning_about_memory_says_what_leaving_them_out_saves(monkeypatch):
    model, step, _ = fitted(True)
    monkeypatch.setattr("pymc_tall.steps.request._LARGE_DRAWS", 1000)
    with pytest.warns(tall.TallWarning, match=r"var_names=\['mu'\].*No draw then reads all rows"):
        sample(model, step, draws=5, tune=0)


@pytest.mark.parametrize("is_stored", [True, False])
def test_all_that_follows_a_fit(is_stored):
    model, _, idata = fitted(is_stored)
    others = (Y.sum() - Y) / OWN**2 / (precision := PRECISION - OWN**-2)
    loo = tall.loo(idata, model, progressbar=False)
    truth = stats.norm.logpdf(Y, others, np.sqrt(OWN**2 + 1 / precision)).sum()
    assert elpd(loo) == pytest.approx(truth, abs=0.3)
    assert np.nanmax(loo.pareto_k) < 0.5

    audit = tall.audit(idata, model)
    assert audit.passed
    assert list(audit.table.index) == ["mu"]

    evidence = tall.evidence(idata, model)
    truth = stats.multivariate_normal(0 * Y, OWN**2 * np.eye(N) + 100).logpdf(Y)
    assert abs(evidence.log_evidence - truth) < Z_LIMIT * evidence.se + 1e-3

    # The fitted rows keep their own values.
    means = tall.predict(idata, model, progressbar=False)["y"].sel(summary="mean")
    assert abs(means - (MU[0] + (Y - MU[0]) / OWN**2)).max() < 5 * NOISE * (2 / 1000) ** 0.5

    # New rows have new ones.
    new, sd = np.linspace(-1, 5, 30), np.hypot(OWN, MU[1])
    truth = stats.norm.logpdf(new, MU[0], sd).sum()
    for other, data in (own_means(new), None), (model, {"y_data": new}):
        options = {"data": data, "progressbar": False}
        assert elpd(tall.score(idata, other, **options)) == pytest.approx(truth, abs=0.1)
        found = tall.predict(idata, other, **options)["y"].mean(axis=0)
        np.testing.assert_allclose(found[:2], [MU[0], sd], atol=0.03)


@pytest.mark.parametrize("start", [None, *slowest("spawn")])
def test_rows_in_dask(start):
    dask = pytest.importorskip("dask.array")
    y, model = np.random.default_rng(0).normal(2, OWN, 60_000), own_means(Y[:5])
    data = {"y_data": dask.from_array(y, chunks=20_000)}
    step = tall.ConfidenceMH(model=model, data=data)
    with pytest.warns(tall.TallWarning, match=r"leave out \['doubled'"):
        idata = sample(model, step, cores=2 if start else 1, mp_ctx=start)
    assert list(idata.posterior.data_vars) == ["mu"]
    assert worst_z(idata, {"mu": (y.mean(), OWN / len(y) ** 0.5)}) < Z_LIMIT
    truth = stats.norm.logpdf(y, y.mean(), OWN).sum() - 1
    assert elpd(tall.loo(idata, model, data=data, progressbar=False)) == pytest.approx(truth, abs=1)


def test_loo_leaves_out_one_row_of_a_group_with_the_effect_integrated_out():
    rng = np.random.default_rng(0)
    g = rng.integers(80, size=240)
    y = rng.normal(rng.normal(1, 1, 80)[g], NOISE)
    with pm.Model() as model:
        a = pm.Normal("a", pm.Normal("mu", 0, 10), shape=80)
        pm.Normal("y", a[pm.Data("g", g)], NOISE, observed=y)
    idata = sample(model, quietly(tall.ConfidenceMH, model), var_names=["mu"], cores=2)
    covariance = 100 + (g == g[:, None]) + NOISE**2 * np.eye(240)
    precision = np.linalg.inv(covariance)
    truth = stats.norm.logpdf(precision @ y / precision.diagonal(), 0, precision.diagonal() ** -0.5)
    loo = tall.loo(idata, model, progressbar=False)
    np.testing.assert_allclose(loo.elpd_i if hasattr(loo, "elpd") else loo.loo_i, truth, atol=0.05)
    whole = stats.multivariate_normal(0 * y, covariance).logpdf(y)
    rests = ((y[k], covariance[np.ix_(k, k)]) for k in (g != j for j in np.unique(g)))
    truth = sum(whole - stats.multivariate_normal(0 * x, cov).logpdf(x) for x, cov in rests)
    assert elpd(tall.loo(idata, model, groups=g, progressbar=False)) == pytest.approx(
        truth, abs=0.3
    )
    halves = tall.loo(idata, model, groups=np.arange(240) // 2, progressbar=False)  # across groups
    assert elpd(halves) == pytest.approx(elpd(loo), rel=0.25)
    pm.set_data({"g": g[::-1]}, model)
    with pytest.raises(ValueError, match=r"lacks the model's free variables \['a'\]"):
        tall.predict(idata, model)


def test_loo_leaves_out_a_person_with_a_latent_class():
    rng, person = np.random.default_rng(0), np.arange(300) // 3
    y = rng.poisson(np.where(rng.random(100) < 0.3, 4, 1)[person])
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("p", 1, 1), shape=100)
        pm.Poisson("y", 1 + 3 * z[person], observed=y)
    idata, p = sample(model, quietly(tall.ConfidenceMH, model)), np.linspace(0, 1, 1001)[:, None]
    low, high = (stats.poisson.pmf(y, rate).reshape(100, 3).prod(axis=1) for rate in (1, 4))
    each = (1 - p) * low + p * high
    truth = -np.log(special.softmax(np.log(each).sum(axis=1)) @ (1 / each)).sum()
    found = tall.loo(idata, model, groups=person, progressbar=False)
    assert elpd(found) == pytest.approx(truth, abs=0.3)


def test_a_way_on_all_rows_keeps_the_model_as_it_is_written():
    model = fitted(True)[0]
    step = quietly(tall.ConfidenceMH, model, way="full")
    assert "integrated out" not in repr(step.plan)
    assert latent_z(idata := sample(model, step)) < Z_LIMIT
    assert np.nanmax(tall.loo(idata, model, progressbar=False).pareto_k) < 0.5


def test_a_single_missing_flag_is_the_steps_own():
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.3, observed=np.r_[np.nan, np.arange(N - 1) % 2])
        pm.Normal("y", z + pm.Normal("mu"), observed=Y)
    assert quietly(tall.ConfidenceMH, model).vars == model.value_vars


def test_predictions_read_the_cells_that_were_not_missing():
    model = model_of(models.imputed_in_a_table)
    idata = sample(model, quietly(tall.ConfidenceMH, model), draws=100)
    truth = (idata.posterior["x"].values @ idata.posterior["b"].values[..., None]).mean(axis=(0, 1))
    found = tall.predict(idata, model, var_names="y", progressbar=False)["y"].sel(summary="mean")
    assert abs(found - truth[:, 0]).max() < 5 * 1.5 / 200**0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    ["noisy_predictor", "intercepts", *slowest("imputed_one_by_one", "outlier_flags")],
)
def test_parameters_and_latent_values_agree_with_pymc(build):
    model = model_of(getattr(models, build), 200)
    ours = sample(model, quietly(tall.ConfidenceMH, model), draws=2000).posterior
    theirs = sample(model, None, draws=3000, tune=1000, nuts_sampler="pymc").posterior
    for name in (rv.name for rv in model.free_RVs):
        a, b = (
            x[name].values.reshape(2, x.sizes["draw"], -1).astype(float) for x in (ours, theirs)
        )
        for k in np.argsort(-b.std(axis=(0, 1)))[:6]:
            assert two_sample_z(a[..., k], b[..., k]) < Z_LIMIT, name


@pytest.mark.slow
def test_the_sign_of_a_factor_gets_its_true_share():
    """The rows see ±w alike, so the odds of the signs are the mean of the prior's at either."""
    model = model_of(models.factor, 3000)
    idata = sample(model, quietly(tall.ConfidenceMH, model), draws=1000, chains=4)
    w, f = idata.posterior["w"].values, idata.posterior["f"].values
    signs = np.sign(w[..., 0])
    truth = special.expit(0.6 * signs * w.sum(axis=-1)).mean()
    assert 0.6 < truth < 0.8
    assert share_z(signs > 0, truth) < Z_LIMIT
    assert share_z(np.ones_like(signs), truth) > Z_LIMIT  # as from chains that keep to one sign
    assert (np.corrcoef((f * signs[..., None])[0, :50]) > 0.5).all()
