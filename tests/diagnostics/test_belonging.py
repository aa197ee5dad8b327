"""``loo`` and ``audit`` refuse draws from other rows or another model, and take all the rest."""

from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_tall as tall
from pymc_tall.model.terms.term import Term
from tests import helpers
from tests.diagnostics.test_loo import field

N = 2000
_rng = np.random.default_rng(0)
X = _rng.normal(size=(N, 2))
Y = X @ [1, -1] + _rng.normal(size=N)
BOTH = pytest.mark.parametrize("check", [tall.loo, tall.audit])


def regression(x=X, y=Y, prior=1.0, name="y", labels="uv", **options):
    with pm.Model(coords={"k": list(labels)}) as model:
        pm.Data("grid", np.zeros(3))
        mu = pm.Data("x", x) @ pm.Normal("b", 0, prior, dims="k")
        pm.Normal(name, mu, 1, observed=pm.Data("y_data", y), **options)
    return model


@cache
def fitted():
    model = regression()
    return helpers.sample(model, helpers.quietly(tall.ExactMH, model))


def exact(weight=1.0, prior=1.0, width=1.0, shift=0.0):
    """Return independent draws and nothing else. ``shift`` is in sds."""
    covariance = np.linalg.inv(weight * X.T @ X + np.eye(2) / prior**2)
    mean = weight * covariance @ X.T @ Y + shift * np.sqrt(np.diag(covariance))
    b = np.random.default_rng(1).multivariate_normal(mean, width**2 * covariance, (2, 300))
    return {
        "posterior": xr.Dataset(
            {"b": (("chain", "draw", "k"), b)}, {"chain": [0, 1], "draw": range(300)}
        )
    }


def elpd(*args, **options):
    return float(field(tall.loo(*args, observations=100, **options), "elpd", "elpd_loo"))


def truth():
    """Return the closed form of the score, but for the weak prior."""
    leverage = np.einsum("ij,ji->i", X, np.linalg.pinv(X))
    errors = (Y - X @ np.linalg.lstsq(X, Y)[0]) / (1 - leverage)
    return stats.norm.logpdf(errors, 0, (1 - leverage) ** -0.5).sum()


@BOTH
def test_other_rows(check):
    model = regression()
    pm.set_data({"grid": np.ones(7)}, model)  # logp does not read it
    check(fitted(), model)
    pm.set_data({"x": np.where(np.arange(N)[:, None] == 7, 0, X)}, model)
    with pytest.raises(ValueError, match=r"Row 7 of 'x' .* undo any pm.set_data"):
        check(fitted(), model)
    pm.set_data({"x": X, "y_data": np.zeros(N)}, model)
    with pytest.raises(ValueError, match="Row 0 of 'y'"):
        check(fitted(), model)
    pm.set_data({"x": X[:500], "y_data": Y[:500]}, model)
    with pytest.raises(ValueError, match="from 2,000 rows, not 500"):
        check(fitted(), model)
    with pytest.raises(ValueError, match=r"'y' has the shape \(500,\)"):
        check({name: fitted()[name] for name in ("posterior", "observed_data")}, model)


@BOTH
def test_another_model(check):
    with pytest.raises(ValueError, match=r"observed \['y'\], not \['z'\]"):
        check(fitted(), regression(name="z"))
    with pytest.raises(ValueError, match="other labels along 'k'"):
        check(fitted(), regression(labels="st"))
    idata = exact()
    b = idata["posterior"]["b"]
    lp = -((Y - b.values @ X.T) ** 2).sum(axis=-1) / 2 - (b**2).sum("k") / 2
    idata["sample_stats"] = xr.Dataset({"lp": lp})
    check(idata, regression())
    with pytest.raises(ValueError, match="lp and the model's logp differ"):
        check(idata, regression(prior=0.2))


def test_labels_in_another_order():
    turned = {"posterior": fitted()["posterior"].isel(k=[1, 0])}
    assert elpd(turned, regression()) == pytest.approx(truth(), abs=0.5)


def test_distant_draws_have_no_score_but_an_audit():
    with pytest.raises(ValueError, match="of their sds from this model's posterior"):
        elpd(exact(shift=30), regression())
    with pytest.warns(tall.TallWarning, match="of their sds"):
        elpd(exact(shift=4.5), regression())
    assert "FAILED" in repr(tall.audit(exact(shift=30), regression()))


@pytest.mark.filterwarnings("ignore:Estimated shape", "error::pymc_tall.TallWarning")
@pytest.mark.parametrize(
    "options", [{"width": 25}, {"width": 0.1, "shift": 1}, {"weight": 1e-3, "prior": 0.05}]
)
def test_approximate_and_tempered_draws_have_a_score(options):
    assert np.isfinite(elpd(exact(**options), regression(prior=options.get("prior", 1.0))))


def test_a_reloaded_result(tmp_path):
    pytest.importorskip("h5netcdf")
    fitted().to_netcdf(tmp_path / "fit.nc")
    assert elpd(az.from_netcdf(tmp_path / "fit.nc"), regression()) == elpd(fitted(), regression())


def test_a_result_that_holds_stand_ins():
    pytest.importorskip("dask")
    short, data = regression(X[:100], Y[:100]), {"x": X, "y_data": Y}
    with short:
        idata = helpers.sample(short, helpers.quietly(tall.ExactMH, short, data=data))
    assert elpd(idata, short, data=data) == pytest.approx(truth(), abs=0.5)
    assert elpd(idata, regression()) == pytest.approx(truth(), abs=0.5)
    with pytest.raises(ValueError, match=r"from 2,000 rows, not 100\. .* data="):
        elpd(idata, short)


def test_total_size_does_not_scale_the_score():
    idata = exact(weight=10)
    log_likelihood = stats.norm.logpdf(Y, idata["posterior"]["b"].values @ X.T).reshape(-1, N)
    expected = -np.log(np.exp(-log_likelihood).mean(axis=0)).sum()
    assert elpd(idata, regression(total_size=10 * N)) == pytest.approx(expected, abs=0.05)


def test_audit_takes_pymcs_gradient_if_the_split_is_wrong(monkeypatch):
    for name in ("totals", "gradients"):
        right = getattr(Term, name)
        monkeypatch.setattr(Term, name, lambda *args, right=right: 2 * right(*args))
    assert tall.audit(exact(), regression()).passed
    assert not tall.audit(exact(weight=2), regression()).passed


@pytest.mark.skipif(not hasattr(az, "update_subsample"), reason="ArviZ 0.x has none")
def test_update_subsample_names_the_remedy():
    with pytest.raises(TypeError, match="again with observations= above 100"):
        az.update_subsample(tall.loo(fitted(), regression(), observations=100), fitted(), 50)
