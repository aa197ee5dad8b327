"""Our split is PyMC's model on every row, whatever its types, masks, mixtures, casts and closures."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import pymc_tall as tall
from pymc_tall.model.reader import ModelReader
from tests import helpers, uncompiled

N = 600
rng = np.random.default_rng(0)
K, Y, MASK = rng.integers(10, size=N), rng.normal(size=N), rng.random(N) < 0.7

# Each makes a column of 0 to 10 whose value depends on rounding, or on the type's range.
INDICES = {
    "tenths": lambda data: (data(K / 10) * 10).astype("int32"),
    "single": lambda data: (data(np.float32(K / 10)) * np.float32(10)).astype("int64"),
    "quotient": lambda data: pt.floor(data(K / 10) / 0.1).astype("int64"),
    "decades": lambda data: pt.log10(data(10.0**K)).astype("int64"),
    "threshold": lambda data: 1 * (data(K / 10) * 3 > 0.3 * 3),
    "wrapping": lambda data: (data(np.int32(K * 2**27)) * np.int32(4) < 0).astype("int64"),
    "nanoseconds": lambda data: pt.constant(2**60 + K) - np.int64(2**60),
}
MEANS = {
    "indexed": lambda a, k: a[k],
    "scaled": lambda a, k: a[0] * k,
    "masked": lambda a, k: pt.switch(MASK, a[k], a[0]),
    "last write": lambda a, k: pt.inc_subtensor(
        (a[1] * pt.ones((N, 2)))[:, [0, 0]], pt.stack([a[k], a[2] * k], 1), ignore_duplicates=True
    ).sum(1),
    "last row": lambda a, k: pt.inc_subtensor(
        (a[1] * pt.ones(N))[np.arange(N) // 2], a[k], ignore_duplicates=True
    ),
}


def closure(mu, s):
    weight = pm.Data("weight", 1.0 + K)
    return pm.CustomDist(
        "y", mu, logp=lambda v, m: weight * pm.logp(pm.Normal.dist(m), v), observed=Y
    )


LIKELIHOODS = {
    "normal": lambda mu, s: pm.Normal("y", mu, s, observed=Y),
    "mixture": lambda mu, s: pm.Mixture(
        "y", [0.3, 0.7], [pm.Normal.dist(mu, s), pm.Laplace.dist(0 * mu, 2)], observed=Y
    ),
    "inflated": lambda mu, s: pm.ZeroInflatedPoisson("y", 0.7, 30 * s + mu, observed=K * MASK),
    "censored": lambda mu, s: pm.Censored(
        "y", pm.Normal.dist(mu, 3), None, 1, observed=Y.clip(max=1)
    ),
    "masked": lambda mu, s: pm.Potential(
        "y", pt.switch(MASK, pm.logp(pm.Normal.dist(mu, s), Y), 0)
    ),
    "closure": closure,
}


@settings(
    max_examples=25, derandomize=True, deadline=None, database=None,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
@given(
    st.sampled_from(list(INDICES)),
    st.sampled_from(list(MEANS)),
    st.sampled_from(list(LIKELIHOODS)),
    st.sampled_from(["float32", "float64"]),
    st.booleans(),
)
@example("tenths", "indexed", "normal", "float32", True)
@example("single", "last write", "mixture", "float64", False)
@example("quotient", "last row", "closure", "float64", True)
@example("decades", "indexed", "masked", "float64", True)
@example("threshold", "masked", "inflated", "float32", True)
@example("wrapping", "indexed", "normal", "float64", False)
@example("nanoseconds", "scaled", "censored", "float64", False)
def test_every_row_is_pymcs(index, mean, likelihood, float_x, is_data):
    with pytensor.config.change_flags(floatX=float_x):
        with pm.Model() as model:
            k = INDICES[index]((lambda x: pm.Data("x", x)) if is_data else pt.constant)
            mu = MEANS[mean](pm.Normal("a", shape=11), k)
            LIKELIHOODS[likelihood](mu, pm.HalfNormal("s"))
        parts = uncompiled.split(model)
        (term,), theta = parts.terms, np.linspace(-0.5, 0.5, 12)
        mode = pytensor.compile.mode.FAST_COMPILE.including(
            "canonicalize", "stabilize", "specialize"
        )
        logp = model.compile_logp([model["y"]], sum=False, mode=mode)
        ours = term.log_likelihood(term.batch(term.rows.take(np.arange(N))), parts.base.phi(theta))
        np.testing.assert_allclose(ours, logp(parts.parameters.unravel(theta))[0], 1e-4, 1e-4)
        uncompiled.assert_every_row(model)


@pytest.mark.parametrize("remote", [False, True])
def test_one_misread_row_among_many_is_caught(remote):
    y = rng.normal(size=200_000)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), observed=pm.Data("v", y[: 10 if remote else None]))
    reader = ModelReader(model, {"v": y} if remote else None)
    split, thetas = reader.split(), np.array([[0.0], [0.01]])
    reader.verify(split, thetas)
    (term,) = split.terms
    batch = term.batch

    def misread(self, chunk, skip=()):
        found = batch(chunk, skip)
        found.columns[:, np.asarray(chunk.positions) == 123_457] += 0.1
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(term), "batch", misread)
        with pytest.raises(tall.NotTallError, match="Row 123457 of 'y' has the log-likelihood"):
            reader.verify(split, thetas)


@pytest.mark.parametrize("likelihood", ["inflated", "masked"])
def test_a_check_covers_the_rows_that_a_mixture_or_a_mask_hides(likelihood):
    hidden = 1.0 * (np.arange(N) == np.argmin(MASK))
    with pm.Model() as model:
        a = pm.Normal("a")
        mu, s = (-100 * a * hidden, 1.0) if likelihood == "inflated" else (a, 1 - 2 * a * hidden)
        LIKELIHOODS[likelihood](mu, s)
    parts, logp = uncompiled.split(model), model.compile_logp(mode="FAST_COMPILE")
    for a in (0.1, 1.0):
        total = parts.terms[0].totals([parts.base.phi(np.array([a]))])[0]
        assert np.isfinite(total) == np.isfinite(logp({"a": a})) == (a < 1)


def test_minus_one_is_an_appended_entry_unless_that_group_has_rows_of_its_own():
    def build(codes):
        with pm.Model() as model:
            a = pt.concatenate([pm.Normal("a", shape=9), [0]])
            pm.Normal("y", a[pm.Data("codes", codes)], observed=Y)
        return model

    uncompiled.assert_equals_logp(model := build(K - 1), uncompiled.split(model))
    with pytest.raises(tall.BadDataError, match=r"Row 5 of 'y' has the index -1 \(codes"):
        uncompiled.split(build(np.where(np.arange(N) == 5, -1, K)))


@pytest.mark.parametrize("hide", [lambda u, m: pt.switch(m, u, -np.inf), lambda u, m: u * m])
def test_a_nan_under_a_mask_is_to_be_filled(hide):
    price, offered = rng.normal(size=(N, 3, 5)), np.arange(3) <= 1 + K[:, None] % 2
    with pm.Model() as model:
        utility = np.where(offered[..., None], price, np.nan) @ pm.Normal("b", shape=5)
        pm.Categorical("y", logit_p=hide(utility, offered), observed=K % 2)
    with pytest.raises(tall.BadDataError, match="reads NaN.*Fill the masked cells") as caught:
        helpers.quietly(tall.ExactMH, model)
    assert "dropna" not in str(caught.value)
