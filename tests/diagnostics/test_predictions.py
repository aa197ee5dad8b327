"""score, predict and predictive_check, against closed forms and PyMC's own functions."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

import pymc_tall as tall
from pymc_tall._compat import result_of
from pymc_tall.diagnostics import simulation
from tests import helpers
from tests.diagnostics.test_groups import as_result

S, QUIET = 2000, {"progressbar": False}
rng = np.random.default_rng(0)
a, b = rng.normal([-1, 0, 1], 0.2, (S, 3)), rng.normal(0.5, 0.1, S)
tau = rng.uniform(1, 2, S)
IDATA = as_result(a=a, b=b, tau=tau)


def table(n, groups=3, noise=1.0):
    rng = np.random.default_rng(n)
    rows = pd.DataFrame({"x": rng.normal(size=n), "g": rng.integers(groups, size=n)})
    return rows.assign(y=rng.normal(rows["g"] - 1 + rows["x"] / 2, noise))


def regression(rows, groups=3):
    with pm.Model() as model:
        model.add_coord("group", length=groups)
        x, g, y = (pm.Data(name, rows[name]) for name in "xgy")
        effects = pm.Normal("a", 0, pm.HalfNormal("tau"), dims="group")
        mu = pm.Deterministic("mu", effects[g] + pm.Normal("b") * x)
        pm.Normal("y_", mu, observed=y, shape=x.shape)
    return model


def means(rows):
    return a[:, rows["g"]] + np.outer(b, rows["x"])


@pytest.mark.parametrize("n", [7, 600])
def test_the_score_is_pymcs(n):
    model = regression(table(n))
    logs = pm.compute_log_likelihood(IDATA, model=model, extend_inferencedata=False, **QUIET)
    truth = special.logsumexp(logs["y_"].values[0], axis=0) - np.log(S)
    np.testing.assert_allclose(helpers.pointwise(tall.score(IDATA, model, **QUIET)), truth)


def test_a_subsample_gives_the_score_of_all_rows():
    rows = table(4000)
    truth = np.log(stats.norm.pdf(rows["y"].values, means(rows)).mean(axis=0)).sum()
    result = tall.score(IDATA, regression(rows[:5]), data=rows, observations=200, **QUIET)
    assert abs(helpers.elpd(result) - truth) < 4 * result.subsampling_se < 4
    mean_of_logs = stats.norm.logpdf(rows["y"].values, means(rows)).mean(axis=0).sum()
    assert abs(mean_of_logs - truth) > 4 * result.subsampling_se
    worse = tall.score(as_result(a=a, b=-b, tau=tau), regression(rows), observations=200, **QUIET)
    assert list(az.compare({"worse": worse, "right": result}).index) == ["right", "worse"]


def test_new_groups_come_from_the_prior():
    rows, model = table(300, groups=4), regression(table(10))
    pm.set_data(dict(rows), model=model)
    for function in (tall.score, tall.predict):
        with pytest.raises(tall.BadDataError, match="set_dim"):
            function(IDATA, model, **QUIET)
    model.set_dim("group", 4)
    new = rows[rows["g"] == 3]
    each = stats.norm.pdf(new["y"].values, np.outer(b, new["x"]), np.hypot(1, tau)[:, None])
    scores = helpers.pointwise(tall.score(IDATA, model, **QUIET))[new.index]
    # A sampled effect gives a density whose relative sd is under 4.
    assert abs(scores - np.log(each.mean(axis=0))).max() < 4 * 4 / S**0.5
    sds = tall.predict(IDATA, model, var_names="mu", **QUIET)["mu"].sel(summary="sd")
    assert sds[new.index].mean() == pytest.approx(np.mean(tau**2) ** 0.5, rel=0.07)
    assert sds.drop_isel(mu_dim_0=new.index).max() < 0.5


def test_groups_are_matched_by_label_and_tied_ones_are_refused():
    idata = as_result(a=a)
    idata.posterior["a"] = idata.posterior["a"].rename(a_0="place").assign_coords(place=list("pqr"))
    with pm.Model(coords={"place": list("rsp")}) as model:
        pm.Deterministic("copy", 1.0 * pm.Normal("a", 9, 0.01, dims="place"), dims="place")
    found = tall.predict(idata, model, var_names="copy", **QUIET)["copy"].sel(summary="mean")
    np.testing.assert_allclose(found.sel(place=list("psr")), [-1, 9, 1], atol=0.02)
    with pm.Model(coords={"place": list("pqrs")}) as model:
        pm.Deterministic("copy", 1.0 * pm.ZeroSumNormal("a", dims="place"))
    with pytest.raises(ValueError, match="ties them"):
        tall.predict(idata, model, var_names="copy", **QUIET)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(simulation, "_HELD", 70 * S)
    monkeypatch.setattr(simulation, "_CHUNK", 70)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("in_data", [False, True])
def test_predictions_are_pymcs(in_data):
    rows = table(200)
    model = regression(rows[:5] if in_data else rows)
    options = QUIET | {"var_names": ["mu", "y_"], "data": rows if in_data else None}
    found = tall.predict(IDATA, model, prob=0.8, **options)
    mu = means(rows)
    truth = [mu.mean(axis=0), mu.std(axis=0, ddof=1), *np.quantile(mu, [0.1, 0.9], axis=0)]
    np.testing.assert_allclose(found["mu"].T, truth)
    with pm.Model():  # without a dim of mutable length, for which PyMC 5 would draw from the prior
        mean = pm.Normal("a", shape=3)[rows["g"].values] + pm.Normal("b") * rows["x"].values
        pm.Normal("y_", mean, observed=rows["y"])
        theirs = pm.sample_posterior_predictive(IDATA, random_seed=1, **QUIET)
    theirs = theirs.posterior_predictive["y_"].values[0]
    error = np.sqrt(2 / S) * theirs.std(axis=0)
    assert (abs(found["y_"].sel(summary="mean") - theirs.mean(axis=0)) < 4 * error).all()
    assert (abs(found["y_"].sel(summary="sd") - theirs.std(axis=0)) < 3 * error).all()

    weights = np.exp(rows["x"])
    averages = tall.predict(IDATA, model, by="g", weights=weights, summary=False, **options)
    for k in range(3):
        truth = np.average(mu, axis=1, weights=weights * (rows["g"] == k))
        np.testing.assert_allclose(averages.predictions["mu"].sel(g=k)[0], truth)


X = table(200)["x"].values
SHAPES = {
    "a lag and a mean of the data": lambda b, m: b * m.roll(X - X.mean(), 1),
    "several columns": lambda b, m: m.stack([b * X, b + X], axis=1),
    "rows on the last axis": lambda b, m: m.stack([b * X, b + X]),
    "centred after the parameters": lambda b, m: m.exp(b * X) - m.exp(b * X).mean(),
    "a running sum": lambda b, m: m.cumsum(b * X),
    "one number": lambda b, m: m.tanh(b * X).mean(),
}


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("name", SHAPES)
def test_chunks_give_what_all_rows_do(name):
    with pm.Model() as model:
        pm.Deterministic("d", SHAPES[name](pm.Normal("b"), pt))
    found = tall.predict(IDATA, model, var_names="d", **QUIET)["d"].sel(summary="mean")
    np.testing.assert_allclose(found, np.mean([SHAPES[name](x, np) for x in b], axis=0), atol=1e-9)


OUTCOMES = {
    "censored": lambda mu: pm.Censored("y", pm.Normal.dist(mu), 0, None, observed=X**2),
    "truncated": lambda mu: pm.Truncated("y", pm.Logistic.dist(mu), 0, observed=X**2),
    "zero_inflated": lambda mu: pm.ZeroInflatedPoisson("y", 0.7, pt.exp(mu), observed=X > 0),
    "ordered": lambda mu: pm.OrderedLogistic("y", mu, [0, 1], compute_p=False, observed=X > 0),
    "pairs": lambda mu: pm.MvNormal("y", mu[:, None] * [1, 2], np.eye(2), observed=np.c_[X, X]),
}


@pytest.mark.slow
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("name", OUTCOMES)
def test_other_outcomes(name):
    with pm.Model() as model:
        OUTCOMES[name](pm.Normal("b") * X)
    found = tall.predict(IDATA, model, **QUIET)["y"].sel(summary="mean")
    theirs = pm.sample_posterior_predictive(IDATA, model, random_seed=1, **QUIET)
    theirs = theirs.posterior_predictive["y"].values[0]
    assert (abs(found - theirs.mean(axis=0)) < 4.5 * np.sqrt(2 / S) * theirs.std(axis=0)).all()


@pytest.mark.parametrize("noise", [1.0, 1.3])
def test_a_check_finds_too_much_noise(noise):
    rows = table(3000, noise=noise)
    sharp = as_result(a=(a - a.mean(0)) / 20 + [-1, 0, 1], b=(b - 0.5) / 20 + 0.5, tau=tau)
    check = tall.predictive_check(
        sharp, regression(rows), by="g", statistics={"median": np.median}, draws=300, **QUIET
    )
    observed = rows.groupby("g")["y"].agg(["mean", "min", "max", "median"])
    for name in observed:
        np.testing.assert_allclose(check.table.loc[name, "observed"][1:], observed[name])
    assert check.table.loc[("sd", "all"), "observed"] == pytest.approx(rows["y"].std(ddof=0))
    assert (0.001 < check.table.loc[("sd", "all"), "p"] < 0.999) == (noise == 1)
    assert (stats.kstest(check.pit, "uniform").pvalue > 0.001) == (noise == 1)
    plt.switch_backend("agg")
    assert [ax.get_title()[:3] for ax in check.plot()] == ["mea", "sd", "min", "max", "med", "PIT"]


def test_the_pit_of_counts_is_uniform():
    y = np.random.default_rng(0).poisson(0.5, 5000)
    with pm.Model() as model:
        pm.Poisson("y", pm.HalfNormal("b"), observed=y)
    check = tall.predictive_check(as_result(b=np.full(100, 0.5)), model, **QUIET)
    assert stats.kstest(check.pit, "uniform").pvalue > 0.001


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"var_names": "z"}, "var_names must name"),
        ({"weights": np.ones(9)}, "need by"),
        ({"by": np.ones(8)}, "each of 9 rows"),
        ({"by": True, "weights": np.arange(9) - 1}, "Row 0 of weights"),
        ({"data": {"x": np.ones(20)}}, "lengths do not fit"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        tall.predict(IDATA, regression(table(9)), **options, **QUIET)


def test_numbered_groups_are_matched_by_label_too():
    idata = as_result(a=a)
    idata.posterior["a"] = idata.posterior["a"].rename(a_0="place").assign_coords(place=range(3))
    for labels, truth in [([3, 4], [9, 9]), (list("xyz"), [9, 9, 9]), ([7, 2], [9, 1])]:
        with pm.Model(coords={"place": labels}) as model:
            pm.Deterministic("copy", 1.0 * pm.Normal("a", 9, 0.01, dims="place"))
        found = tall.predict(idata, model, var_names="copy", **QUIET)["copy"].sel(summary="mean")
        np.testing.assert_allclose(found, truth, atol=0.02)


@pytest.mark.parametrize("dims", ["row", None])
def test_new_rows_never_take_the_effects_of_the_fitted_rows(dims):
    fitted = {
        "posterior": xr.Dataset({"e": (("chain", "draw", dims or "e_0"), a[None] + 50)}),
        "observed_data": xr.Dataset({"y": ("row", np.arange(3.0))}),
    }

    def predicted(y):
        with pm.Model(coords={"row": range(len(y))}):
            pm.Normal("y", pm.Normal("e", dims=dims, shape=len(y)), observed=y, dims=dims)
            return tall.predict(result_of(fitted), **QUIET)["y"].sel(summary="mean")

    np.testing.assert_allclose(predicted(np.arange(3.0)), [49, 50, 51], atol=0.1)
    np.testing.assert_allclose(predicted(np.ones(2)), 0, atol=4 * (2 / S) ** 0.5)
    with pytest.raises(ValueError, match="an entry for each row"):
        predicted(np.ones(3))


def test_a_potential_that_ties_a_new_effect_is_refused():
    with pm.Model() as model:
        pm.Potential("walk", -(pt.diff(effects := pm.Normal("a", shape=4)) ** 2))
        pm.Normal("y", effects[[3, 3]], observed=[0, 0])
    with pytest.raises(ValueError, match="the Potential 'walk' ties"):
        tall.predict(IDATA, model, **QUIET)


def test_outcomes_share_their_draws_and_not_their_noise(monkeypatch):
    monkeypatch.setattr(simulation, "WORK", 100 * S / 2)
    with pm.Model() as model:
        level = 50 * pm.Normal("b")
        for name, n in [("u", 100), ("v", 100), ("w", 4)]:
            pm.Normal(name, level, observed=np.zeros(n))
    found = tall.predict(IDATA, model, by=True, summary=False, **QUIET).predictions
    for name, sd in [("v", 0.02**0.5), ("w", 0.26**0.5)]:
        gaps = (found["u"] - found[name]).values[..., 0]
        assert abs(helpers.z_scores(gaps, 0, sd)).max() < helpers.Z_LIMIT


CELLS = pd.DataFrame({"x": [0.0, 1, 2, 3, 4], "sex": list("fmfmf"), "age": [1, 1, 2, 2, 3]})
EXPECTED = {
    "a formula": (lambda mu: pm.Bernoulli("y", logit_p=mu, observed=np.zeros(5)), special.expit),
    "replicates": (
        lambda mu: pm.Censored("y", pm.Normal.dist(mu, 0.1), -9, None, observed=np.zeros(5)),
        lambda mu: mu,
    ),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_weights_give_the_mean_of_the_population(name, monkeypatch):
    monkeypatch.setattr("pymc_tall.diagnostics.predict.WORK", 4e6)
    observe, mean = EXPECTED[name]
    with pm.Model() as model:
        observe(pm.Normal("b") * CELLS["x"].values)
    people, options = np.arange(1e6, 6e6, 1e6), {"summary": False, **QUIET}
    found = tall.predict(IDATA, model, by=True, weights=people, **options).predictions["y"]
    truth = mean(np.outer(b, CELLS["x"])) @ people / people.sum()
    np.testing.assert_allclose(found[0, :, 0], truth, atol=0.015 * (name == "replicates"))


def test_an_outcome_without_a_mean_is_refused(monkeypatch):
    monkeypatch.setattr("pymc_tall.diagnostics.predict.WORK", 4e6)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("other", pm.Normal("b"), 5, observed=[0, 0]), observed=[0, 0])
    with pytest.raises(ValueError, match="too noisy"):
        tall.predict(IDATA, model, var_names="y", by=True, weights=1, **QUIET)


def test_each_column_of_by_is_a_dimension():
    with pm.Model() as model:
        pm.Deterministic("d", 0 * pm.Normal("b") + pm.Data("x", np.zeros(2)))
    found = tall.predict(IDATA, model, var_names="d", by=["sex", "age"], data=CELLS, **QUIET)["d"]
    truth = CELLS.pivot(index="sex", columns="age", values="x")
    pd.testing.assert_frame_equal(found.sel(summary="mean").to_pandas(), truth, check_like=True)


def test_rows_that_the_approximation_misses_are_scored_exactly(monkeypatch):
    rng, g = np.random.default_rng(0), np.arange(3000) % 30
    y = rng.normal(rng.normal(size=30)[g], 0.3)

    def errors(noise=0.3):
        with pm.Model():
            pm.Normal("y", pm.Normal("a", shape=33)[3 + g], noise, observed=y)
            found = tall.score(IDATA, observations=100, **QUIET)
        assert "loo" not in repr(found)
        return abs(helpers.pointwise(found) - stats.norm.logpdf(y, 0, np.hypot(1, noise)))

    assert errors().mean() < 0.1
    with pytest.raises(ValueError, match="few of the draws come near"):
        errors(1e-4)
    monkeypatch.setattr("pymc_tall.diagnostics.loo._CLOSE", np.inf)
    assert errors().mean() > 1


def test_a_single_row_of_data():
    rows = table(9)
    model, mu = regression(rows), means(rows[:1])
    truth = np.log(stats.norm.pdf(rows["y"][0], mu).mean())
    assert helpers.elpd(tall.score(IDATA, model, data=rows[:1], **QUIET)) == pytest.approx(truth)
    found = tall.predict(IDATA, model, var_names="mu", data=rows[:1], **QUIET)["mu"]
    np.testing.assert_allclose(found.sel(summary="mean"), [mu.mean()])


def test_the_pit_leaves_each_row_out(monkeypatch):
    rng, g = np.random.default_rng(3), np.arange(4500) // 3
    y = rng.normal(rng.normal(size=1500)[g])
    idata = as_result(a=rng.normal(np.bincount(g, y) / 4, 0.5, (300, 1500)))
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", shape=1500)[g], observed=y)
    for is_fitted in (True, False):
        pit = tall.predictive_check(idata, model, **QUIET).pit
        assert (stats.kstest(pit, "uniform").pvalue > 0.001) == is_fitted
        monkeypatch.setattr("pymc_tall.diagnostics.predictive_check._is_fitted", lambda *_: False)


def test_a_check_of_many_groups_shows_the_worst_and_labels_all():
    rng, g = np.random.default_rng(0), np.arange(20_000) % 50
    x = rng.uniform(-2, 2, len(g))  # and the outcomes take the next numbers of the same stream
    with pm.Model() as model:
        y = rng.binomial(1, special.expit(x / 2 + 3 * (g == 33)))
        pm.Bernoulli("y", logit_p=pm.Normal("b") * x, observed=y)
    check = tall.predictive_check(as_result(b=np.full(200, 0.5)), model, by=g, **QUIET)
    assert stats.kstest(check.pit[g != 33], "uniform").pvalue > 0.001
    assert "33" in repr(check).splitlines()[3].split()[:2]
    plt.switch_backend("agg")
    axes = check.plot()
    assert [ax.get_title()[:3] for ax in axes] == ["mea", "sd", "PIT"]
    assert len(axes[0].get_yticklabels()) == 51


def test_a_model_with_named_dims():
    x = pmd.as_xtensor(X, dims=("row",))
    with pm.Model(coords={"row": range(len(X))}) as model:
        pmd.Normal("y", pmd.Normal("b") * x, 1, observed=x)
    found = tall.predict(IDATA, model, **QUIET)["y"].sel(summary="mean")
    np.testing.assert_allclose(found, b.mean() * X, atol=5 * S**-0.5)
