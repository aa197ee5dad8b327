"""A fitted Bambi model on new tables, against Bambi's own predictions."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pymc_tall as tall
from pymc_tall._compat import result_of
from tests import helpers

bambi = pytest.importorskip("bambi")
pytestmark = pytest.mark.slow
QUIET = {"progressbar": False}

COMMON = [
    "x", "scale(x)", "center(z)", "bs(z, df=4)", "poly(x, 2)", "kind", "C(k)", "S(kind)", "x:kind",
    "np.log(z)", "I(x * z)", "g:kind",
]  # fmt: skip
GROUPS = ["(1 | g)", "(x | g)", "(0 + kind | g)", "(1 | g:kind)", "(0 + scale(z) | k)"]


def of_vote(rows, p, _):
    return np.log(p[:, np.arange(len(rows)), rows["vote"].map("lmr".index).to_numpy(int)])


def of_said(rows, p, _):
    return stats.bernoulli.logpmf(rows["said"] == "yes", p)


FAMILIES = [
    ("y", "gaussian", "mu", lambda rows, mu, sd: stats.norm.logpdf(rows["y"], mu, sd)),
    ("said['yes']", "bernoulli", "p", of_said),
    ("said", "bernoulli", "p", lambda rows, p, _: of_said(rows, 1 - p, _)),  # of the first level
    ("count", "poisson", "mu", lambda rows, mu, _: stats.poisson.logpmf(rows["count"], mu)),
    (
        "p(count, trials)",
        "binomial",
        "p",
        lambda rows, p, _: stats.binom.logpmf(rows["count"], rows["trials"], p),
    ),
    ("vote", "categorical", "p", of_vote),
    ("vote", "cumulative", "p", of_vote),
]


def table(n, seed):
    rng = np.random.default_rng(seed)
    labels = {"kind": "abc", "g": "PQRS", "vote": "lmr", "said": ["no", "yes"]}
    rows = pd.DataFrame({name: rng.choice(list(x), n) for name, x in labels.items()})
    numbers = {"x": rng.normal(size=n), "z": rng.uniform(1, 3, n), "y": rng.normal(size=n)}
    counts = {"k": rng.integers(3, size=n), "count": rng.integers(4, size=n)}
    return rows.assign(**numbers, **counts, trials=rng.integers(4, 9, n))


def made_up(formula, rows, **options):
    """Any draws will do, if they are laid out as Bambi's."""
    spec = bambi.Model(formula, rows, auto_scale=False, **options)
    spec.build()
    model, rng, draws = spec.backend.model, np.random.default_rng(0), {}
    for x in model.free_RVs + model.deterministics:
        dims = model.named_vars_to_dims.get(x.name, ())
        if "__obs__" not in dims and not x.name.endswith(("_offset", "_weights")):
            shape = [len(model.coords[dim]) for dim in dims]
            values = rng.uniform(0.2, 0.5, shape) + rng.uniform(0, 0.01, (1, 40, *shape))
            values = values.cumsum(axis=-1) if x.name == "threshold" else values
            draws[x.name] = xr.DataArray(values, dims=("chain", "draw", *dims))
    posterior = xr.Dataset(draws, {"chain": [0], "draw": range(40)})
    posterior = posterior.assign_coords(
        {k: list(v) for k, v in model.coords.items() if k in posterior.dims}
    )
    last = [dim for dim in posterior.dims if dim.endswith("__factor_dim")]
    return spec, result_of({"posterior": posterior.transpose("chain", "draw", ..., *last)})


@pytest.mark.parametrize("seed", [*range(7), *helpers.slowest(*range(7, 42))])
def test_random_formulas_and_tables(seed):
    rng, (outcome, family, parameter, logpdf) = (
        np.random.default_rng(seed),
        FAMILIES[seed % len(FAMILIES)],
    )
    terms = [*rng.choice(COMMON, 2, replace=False), *rng.choice(GROUPS, rng.integers(2))]
    terms += ["offset(z)"] * (family == "poisson")
    spec, idata = made_up(f"{outcome} ~ {' + '.join(terms)}", table(300, 0), family=family)
    new = table(400, 1).query("1.1 < z < 2.9").assign(x=lambda rows: rows["x"] + 1)
    theirs = spec.predict(idata, data=new, inplace=False).posterior
    draws = theirs[parameter].values[0], theirs.get("sigma", theirs["draw"]).values.reshape(-1, 1)
    scores = special.logsumexp(logpdf(new, *draws), axis=0) - np.log(40)
    is_kept = [new["z"] > 0, (new["kind"] == "b") & (new["k"] == 2), new["y"] == new["y"].max()]
    is_kept = is_kept[seed % 3].to_numpy()  # all rows, constant columns, or one row
    bare = new[is_kept].drop(columns=["y", "said", "count", "vote"])
    ours = tall.predict(idata, spec, data=bare, var_names=parameter, **QUIET)[parameter]
    np.testing.assert_allclose(ours.sel(summary="mean"), draws[0].mean(axis=0)[is_kept], rtol=1e-6)
    ours = tall.score(idata, spec, data=new[is_kept], **QUIET)
    np.testing.assert_allclose(helpers.pointwise(ours), scores[is_kept], rtol=1e-5)


def test_a_gaussian_process_and_a_second_formula(monkeypatch):
    init = pm.gp.HSGP.__init__  # Bambi 0.21 passes an argument that the latest PyMC has dropped
    monkeypatch.setattr(pm.gp.HSGP, "__init__", lambda *a, drop_first, **k: init(*a, **k))
    formula = bambi.Formula("y ~ hsgp(z, m=5, c=2, centered=True) + x", "sigma ~ kind")
    spec, idata = made_up(formula, table(300, 0))
    name = "hsgp(z, m=5, c=2, centered=True)_weights"
    weights = np.random.default_rng(0).normal(size=(1, 40, 5))
    idata.posterior[name] = xr.DataArray(
        weights, {"chain": [0], "draw": range(40), f"{name}_dim": range(5)}
    )
    new = table(50, 1).query("z < 1.5")
    theirs = spec.predict(idata, data=new, inplace=False).posterior.mean(["chain", "draw"])
    ours = tall.predict(idata, spec, data=new, var_names=["mu", "sigma"], **QUIET).sel(
        summary="mean"
    )
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-6)


def test_each_new_group_has_its_own_effect_from_the_prior():
    spec, idata = made_up("y ~ x + (1 | g)", table(300, 0))
    new = pd.DataFrame({"x": 0.0, "g": ["P", *(f"new {k}" for k in range(100))]})
    found = tall.predict(idata, spec, data=new, var_names="mu", by="g", summary=False, **QUIET)
    posterior = idata.posterior
    effects = found.predictions["mu"] - posterior["Intercept"]
    np.testing.assert_allclose(effects.sel(g="P"), posterior["1|g"].sel(g__factor_dim="P"))
    standard = (effects.drop_sel(g="P") / posterior["1|g_sigma"]).values[0]
    assert abs(helpers.z_scores(standard, 0, 1)).max() < helpers.Z_LIMIT


@pytest.mark.parametrize(
    ("term", "change", "message"),
    [
        ("kind", {"kind": list("abd")}, "Row 2 of 'kind' is 'd'"),
        ("x", {"x": [0, np.nan, 0]}, "Row 1 of 'x' is missing"),
        ("np.log(z)", {"z": [1, 1, -1]}, r"'np.log\(z\)' is NaN or infinite in row 2"),
        ("I(x - np.mean(x))", {}, "reads other rows"),
    ],
)
def test_bad_tables(term, change, message):
    spec, idata = made_up(f"y ~ {term}", table(300, 0))
    with pytest.raises(tall.BadDataError, match=message):
        tall.predict(idata, spec, data=table(3, 1).assign(**change), **QUIET)


def test_a_step_names_the_term_that_is_not_finite():
    rows = table(300, 0)
    rows.loc[7, "z"] = -1
    spec = bambi.Model("y ~ x + np.log(z)", rows)
    spec.build()
    with pytest.raises(tall.BadDataError, match=r"'np.log\(z\)' is NaN or infinite in row 7"):
        tall.ConfidenceMH(model=spec)


def test_dropped_rows_lose_their_labels_and_dask_keeps_its_own():
    dd, rows = pytest.importorskip("dask.dataframe"), table(300, 0)
    spec, idata = made_up("y ~ x", rows.assign(x=rows["x"].where(rows["z"] > 2)), dropna=True)
    kept, means = rows[rows["z"] > 2], idata.posterior.mean()
    truth = float(means["Intercept"]) + float(means["x"]) * kept.groupby("g")["x"].mean()
    for data in (None, dd.from_pandas(kept, 3).sort_values("z")):
        found = tall.predict(idata, spec, var_names="mu", by="g", data=data, **QUIET)["mu"]
        np.testing.assert_allclose(found.sel(summary="mean"), truth)


def test_a_model_of_another_table_is_refused():
    rows = table(2000, 0).eval("y = y + 2 * x")
    spec = bambi.Model("y ~ scale(x)", rows)
    idata = spec.fit(200, step=tall.ExactMH(model=spec), chains=1, random_seed=0, **QUIET)
    fitted, again = (
        tall.score(idata, x, **QUIET) for x in (spec, bambi.Model("y ~ scale(x)", rows))
    )
    assert fitted.elpd == again.elpd
    for other in (rows[:500], rows.assign(x=rows["z"])):
        with pytest.raises(ValueError, match="the new table as data="):
            tall.predict(idata, bambi.Model("y ~ scale(x)", other), **QUIET)


def test_a_censored_outcome_of_one_row():
    rows = table(300, 0).assign(status=lambda rows: np.where(rows["x"] > 0, "right", "none"))
    spec, idata = made_up("censored(z, status) ~ x", rows, family="exponential", link="log")
    row = rows[rows["status"] == "right"][:1]
    mean = np.exp(idata.posterior["Intercept"] + idata.posterior["x"] * row["x"].item()).values
    found = tall.predict(idata, spec, data=row[["x"]], by=True, weights=1, **QUIET)
    assert found.to_array().sel(summary="mean").item() == pytest.approx(mean.mean())
    truth = np.log(np.exp(-row["z"].item() / mean).mean())
    assert tall.score(idata, spec, data=row, **QUIET).elpd == pytest.approx(truth)
