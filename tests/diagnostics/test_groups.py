"""Leave-one-group-out, against closed forms and against refits."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pymc_tall as tall
from pymc_tall._compat import result_of
from pymc_tall.diagnostics import integrated
from tests import helpers
from tests.helpers import pointwise

pytestmark = pytest.mark.usefixtures("as_written")

GROUPS = 40
rng = np.random.default_rng(0)
g = rng.permutation(np.repeat(np.arange(GROUPS), rng.integers(2, 30, GROUPS)))
x = rng.normal(size=len(g))


def as_result(**draws):
    arrays = {
        name: (["chain", "draw", *(f"{name}_{k}" for k in range(v.ndim - 1))], v[None])
        for name, v in draws.items()
    }
    return result_of({"posterior": xr.Dataset(arrays)})


def gaussian(d, centred):
    """A mean, and d effects for each group. Return the model, exact draws and the true scores."""
    rng = np.random.default_rng(1)
    basis = np.cos(np.outer(x, np.arange(d)))
    Z = (basis[:, None, :] * (g[:, None] == np.arange(GROUPS))[..., None]).reshape(len(g), -1)
    y = 1 + Z @ rng.normal(0, 2, GROUPS * d) + rng.normal(size=len(g))
    with pm.Model() as model:
        mu, u = pm.Normal("mu", 0, 3), pm.Normal("u", 0, 2 if centred else 1, shape=(GROUPS, d))
        pm.Normal("y", mu + (u[g] * basis).sum(axis=1) * (1 if centred else 2), observed=y)
    design = np.c_[np.ones(len(g)), Z]
    covariance = np.linalg.inv(
        design.T @ design + np.diag(np.r_[1 / 9, np.full(GROUPS * d, 1 / 4)])
    )
    draws = rng.multivariate_normal(covariance @ design.T @ y, covariance, 1000)
    u = draws[:, 1:].reshape(-1, GROUPS, d) / (1 if centred else 2)
    # Given the other rows, a group's rows are normal, with its block of the joint precision.
    precision, truth = np.linalg.inv(9 + 4 * Z @ Z.T + np.eye(len(g))), []
    for rows in g == np.arange(GROUPS)[:, None]:
        own = np.linalg.inv(precision[np.ix_(rows, rows)])
        truth.append(stats.multivariate_normal(cov=own).logpdf(own @ (precision @ y)[rows]))
    return model, as_result(mu=draws[:, 0], u=u), np.array(truth)


@pytest.mark.parametrize("d", [1, *helpers.slow(2), *helpers.slowest(5)])
def test_a_gaussian_hierarchy(d):
    model, idata, truth = gaussian(d, centred=d != 2)
    result = tall.loo(idata, model, groups=g, progressbar=False)
    # A weight's log has an sd of up to 0.4, so 1,000 draws give each score an error of up to 0.013.
    assert abs(pointwise(result) - truth).max() < 4 * 0.013
    assert not result.warning


def test_a_score_that_does_not_integrate_is_caught(monkeypatch):
    model, idata, truth = gaussian(1, True)
    find = integrated.own_effects
    monkeypatch.setattr(integrated, "own_effects", lambda *args: find(*args[:-1], ~args[-1]))
    result = tall.loo(idata, model, groups=g, progressbar=False)
    assert abs(pointwise(result) - truth).max() > 4 * 0.013
    assert result.warning


def test_an_effect_that_only_a_prior_reads_is_integrated_out():
    rng, room = np.random.default_rng(0), np.arange(360) // 4
    design = np.c_[np.ones(360), np.eye(30)[room // 3], np.eye(90)[room]]
    y = rng.normal(design @ rng.normal(size=121))
    covariance = np.linalg.inv(design.T @ design + np.eye(121))
    draws = rng.multivariate_normal(covariance @ design.T @ y, covariance, 1000)
    schools = draws[:, :1] + draws[:, 1:31]
    idata = as_result(mu=draws[:, 0], school=schools, room=schools.repeat(3, 1) + draws[:, 31:])
    with pm.Model() as model:
        school = pm.Normal("school", pm.Normal("mu"), shape=30)
        pm.Normal("y", pm.Normal("room", school[np.arange(90) // 3])[room], observed=y)
    each = stats.multivariate_normal(cov=design[:12, 1:] @ design[:12, 1:].T + np.eye(12))
    logs = each.logpdf(y.reshape(30, 12) - draws[:, :1, None])
    result = tall.loo(idata, model, groups=room // 3, progressbar=False)
    truth = np.log(1000) - special.logsumexp(-logs, axis=0)
    np.testing.assert_allclose(pointwise(result), truth, atol=0.02)


def test_a_discrete_effect_of_each_group_is_refused():
    rng = np.random.default_rng(0)
    z = rng.integers(2, size=GROUPS)
    y = rng.normal(9 * z[g])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu") + 9 * pm.Bernoulli("z", 0.5, shape=GROUPS)[g], observed=y)
    mu = rng.normal((y - 9 * z[g]).mean(), len(g) ** -0.5, 200)
    with pytest.raises(ValueError, match="'z' has entries that belong to single groups"):
        tall.loo(as_result(mu=mu, z=np.tile(z, (200, 1))), model, groups=g, progressbar=False)


@pytest.mark.slow
@pytest.mark.slowest
def test_many_skewed_effects_get_more_points(monkeypatch):
    """Each row has its own Gamma rate, so a group's likelihood is a product of negative binomials."""
    rng, n = np.random.default_rng(0), 400
    y = rng.negative_binomial(8, 0.8, n)
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 8, 4, shape=n)[np.arange(n)], observed=y)
    idata = as_result(rate=rng.gamma(8 + y, 1 / 5, (100, n)))
    truth = stats.nbinom.logpmf(y, 8, 0.8).reshape(4, -1).sum(axis=1)

    def error():
        found = tall.loo(idata, model, groups=np.arange(n) // 100, progressbar=False)
        return abs(pointwise(found) - truth).mean()

    assert error() < 0.05
    monkeypatch.setattr(integrated, "_CLOSE", np.inf)
    assert error() > 0.05


def binary(keep):
    effects = np.random.default_rng(2).normal(0, 1.5, GROUPS)
    y = np.random.default_rng(3).random(len(g)) < special.expit(effects[g] + x)
    with pm.Model() as model:
        a = pm.Normal("a", pm.Normal("mu"), pm.HalfNormal("sd", 2), shape=GROUPS)
        pm.Bernoulli("y", logit_p=a[g[keep]] + pm.Normal("b") * x[keep], observed=y[keep])
    return model, y


@pytest.mark.slow
@pytest.mark.slowest
def test_a_binary_hierarchy_against_refits():
    model, y = binary(g >= 0)
    idata = helpers.sample(model, pm.NUTS(model=model), tune=500)
    result = tall.loo(idata, model, groups=[f"group {k:02}" for k in g], progressbar=False)
    assert not result.warning
    nodes, weights = special.roots_hermitenorm(80)
    for k in np.argsort(pointwise(result))[[0, 20]]:
        rest = binary(g != k)[0]
        refit = helpers.sample(rest, pm.NUTS(model=rest), tune=500).posterior
        mu, sd, b = (refit[name].values[..., None, None] for name in ("mu", "sd", "b"))
        eta = (mu + sd * nodes[:, None] + b * x[g == k]) * (2 * y[g == k] - 1)
        each = special.expit(eta).prod(axis=-1) @ weights / weights.sum()
        error = np.sqrt(2) * helpers.mcse(each) / each.mean()
        assert abs(pointwise(result)[k] - np.log(each.mean())) < 4 * error

    with pm.Model() as pooled:
        pm.Bernoulli("y", logit_p=pm.Normal("mu") + pm.Normal("b") * x, observed=y)
    other = helpers.sample(pooled, pm.NUTS(model=pooled))
    other = tall.loo(other, pooled, groups=[f"group {k:02}" for k in g], progressbar=False)
    assert list(az.compare({"pooled": other, "groups": result}).index) == ["groups", "pooled"]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (g[1:], "one value for each of"),
        (np.where(g == 3, np.nan, g), "Row .* is missing"),
        ("h", "'h'"),
    ],
)
def test_bad_groups(groups, message):
    model, idata, _ = gaussian(1, True)
    with pytest.raises(ValueError, match=message):
        tall.loo(idata, model, groups=groups, progressbar=False)
