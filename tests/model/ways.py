"""Ways in which people write tall models. Each function fills the open model."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.sparse
import pytensor.tensor as pt
import scipy.sparse
from pytensor.tensor.signal import convolve1d

N = 600
rng = np.random.default_rng(0)
X, x = rng.normal(size=(N, 3)), rng.normal(size=N)
y = X @ [1, -1, 0.5] + rng.normal(size=N)
positive, counts, binary = np.exp(y / 3), rng.poisson(2, N), (y > 0).astype(int)
g, h, level = rng.integers(7, size=N), rng.integers(5, size=N), rng.integers(4, size=N)
WAYS = {}


def way(predictors):
    """Register a model, with the most predictors that a row may need."""

    def register(function):
        WAYS[function.__name__] = function, predictors
        return function

    return register


def beta(name="beta", shape=3):
    return pm.Normal(name, shape=shape)


def normal(mu, observed=y):
    pm.Normal("y", mu, pm.HalfNormal("sigma"), observed=observed)


def rate():
    return pt.exp(X @ beta() / 3)


@way(2)
def data_with_dims():
    pm.modelcontext(None).add_coords({"row": range(N), "column": list("abc")})
    mu = pm.Data("X", X, dims=("row", "column")) @ pm.Normal("b", dims="column")
    pm.Normal("y", mu, pm.HalfNormal("s"), observed=pm.Data("v", y, dims="row"), shape=mu.shape)


@way(2)
def pandas_in_a_named_model():
    table = pd.DataFrame({"x": x, "y": y}, index=2 * np.arange(N))
    with pm.Model("inner"):
        normal(pm.Normal("a") + pm.Normal("b") * table.x, table.y)


@way(2)
def sum_of_many_products():
    normal(sum(pm.Normal(f"b{k}", 0, 0.1) * np.roll(x, k) for k in range(12)))


@way(2)
def rows_last():
    normal(beta(shape=(1, 3)) @ X.T, y[None])


@way(2)
def columns():
    normal(X @ beta(shape=(3, 1)) + pm.Normal("b") * x[:, None], y[:, None])


@way(2)
def einsum():
    normal(pt.einsum("ij,j->i", X, beta()))


@way(2)
def sparse_design():
    design = scipy.sparse.random(N, 20, 0.1, "csc", random_state=0)
    normal(pytensor.sparse.dot(pytensor.sparse.as_sparse_variable(design), beta(shape=20)))


@way(2)
def standardised_in_the_graph():
    data = pm.Data("X", (3 + X).astype("float32"))
    normal(((data - data.mean(0)) / data.std(0) * beta()).sum(-1))


@way(2)
def lagged():
    mu = X @ beta()
    normal(mu[1:] + pm.Uniform("rho", -1, 1) * (y - mu)[:-1], y[1:])


@way(2)
def masked_and_reversed():
    mu = X @ beta() + beta("a", 7)[g]
    normal(mu[x > 0][::-1], y[x > 0][::-1])


@way(2)
def two_data_sets_stacked():
    b = beta()
    normal(pt.concatenate([X[:200] @ b, pm.Normal("a") + x[200:] * b[0]]))


@way(2)
def written_into():
    mu = X @ beta()
    normal(pt.inc_subtensor(mu[np.flatnonzero(x > 1)], pm.Normal("shift")))


@way(1)
def several_observed():
    eta = X @ beta()
    pm.Bernoulli("one", logit_p=eta, observed=binary)
    pm.Poisson("two", pt.exp(eta[:300]), observed=counts[:300])
    pm.Normal("few", eta[:3], observed=y[:3])


@way(1)
def weighted_potential():
    pm.Potential("rows", positive * pm.logp(pm.Bernoulli.dist(logit_p=X @ beta()), binary))


@way(1)
def summed_potential():
    pm.Potential("rows", pt.dot(positive, pm.logp(pm.Poisson.dist(rate()), counts)) / 2)


@way(2)
def potential_by_hand():
    s = pm.HalfNormal("s")
    pm.Potential("rows", -0.5 * pt.sum((y - X @ beta()) ** 2) / s**2 - N * pt.log(s))


@way(1)
def huber_loss():
    def logp(value, mu):
        return -pt.switch(abs(value - mu) < 1, (value - mu) ** 2 / 2, abs(value - mu) - 0.5)

    pm.CustomDist("y", X @ beta(), logp=logp, observed=y)


@way(2)
def custom_dist_from_a_graph():
    def dist(mu, sigma, size):
        return pt.exp(pm.Normal.dist(mu, sigma, size=size))

    pm.CustomDist("y", X @ beta(), pm.HalfNormal("s"), dist=dist, observed=positive)


@way(2)
def scale_for_each_row():
    pm.Normal("y", X @ beta(), pt.exp(X @ beta("c") / 3) * positive, observed=y)


@way(1)
def trials():
    pm.Binomial("y", counts + 3, pm.math.invprobit(X @ beta()), observed=counts)


@way(2)
def censored():
    latent = pm.Normal.dist(X @ beta(), pm.HalfNormal("s"))
    pm.Censored("y", latent, lower=-1, upper=2, observed=y.clip(-1, 2))


@way(2)
def truncated():
    pm.TruncatedNormal("y", X @ beta(), pm.HalfNormal("s"), lower=0, observed=positive)


@way(2)
def censored_weibull():
    latent = pm.Weibull.dist(pm.HalfNormal("k"), rate())
    pm.Censored("y", latent, lower=None, upper=2, observed=positive.clip(0, 2))


@way(3)
def zero_inflated():
    psi, alpha = pm.math.sigmoid(X @ beta("c")), pm.HalfNormal("alpha")
    pm.ZeroInflatedNegativeBinomial("y", psi, mu=rate(), alpha=alpha, observed=counts)


@way(6)
def mixture_of_regressions():
    w, s = pm.Dirichlet("w", np.ones(2)), pm.HalfNormal("s", shape=2)
    pm.NormalMixture("y", w, X @ beta(shape=(3, 2)), s, observed=y)


@way(3)
def ordinal():
    cuts = pm.Normal("c", [-1, 0, 1], transform=pm.distributions.transforms.ordered)
    pm.OrderedProbit("y", eta=X @ beta(), cutpoints=cuts, observed=level, compute_p=False)


@way(3)
def softmax():
    eta = pt.zeros((N, 4))[:, 1:].set(X @ beta(shape=(3, 3)))
    pm.Categorical("y", logit_p=eta, observed=level)


@way(3)
def multinomial():
    p = pm.math.softmax(X @ beta(shape=(3, 3)), axis=-1)
    pm.Multinomial("y", 5, p, observed=rng.multinomial(5, [0.2, 0.3, 0.5], N))


@way(4)
def multivariate():
    chol = pt.tril(beta("off", (3, 3)), -1) + pt.diag(pm.HalfNormal("d", shape=3))
    pm.MvNormal("y", x[:, None] * beta(), chol=chol, observed=X)


@way(4)
def hill_curve():
    top, half, slope = pm.HalfNormal("p", shape=3)
    dose = np.maximum(x, 0)
    normal(top * dose**slope / (half**slope + dose**slope))


@way(2)
def gamma():
    alpha = pm.HalfNormal("alpha")
    pm.Gamma("y", alpha, alpha / rate(), observed=positive)


@way(2)
def beta_regression():
    pm.Beta(
        "y", mu=pm.math.sigmoid(X @ beta()), nu=pm.HalfNormal("nu"), observed=1 / (1 + positive)
    )


@way(3)
def student_t_by_group():
    mu, sigma = beta("a", 7)[g], pm.HalfNormal("s", shape=5)[h]
    pm.StudentT("y", pm.Gamma("nu", 2, 0.5), mu=mu, sigma=sigma, observed=y)


@way(1)
def crossed_and_scaled_late():
    eta = pm.HalfNormal("s") * beta("z", 7)[g] + (X @ beta()) * pm.HalfNormal("t")
    pm.Bernoulli("y", logit_p=eta + beta("cell", (7, 5))[g, h - 5], observed=binary)


@way(2)
def correlated_slopes():
    effects = beta("z", (7, 3)) @ pt.tril(beta("root", (3, 3))).T
    normal((effects[g] * X).sum(axis=1))


@way(2)
def group_level_predictor():
    normal((X[:7] @ beta() + pm.HalfNormal("tau") * beta("z", 7))[g])


@way(2)
def repeated_and_tiled():
    normal(pt.repeat(beta("a", 7), np.bincount(g)) + pt.tile(beta("b", 6), N // 6))


@way(2)
def ravelled_panel():
    normal((beta("a", (6, 1)) + pm.Normal("b") * x.reshape(6, -1)).ravel())


@way(2)
def wide_table():
    normal(beta("a", 50) + pm.Normal("b") * x[:100, None], np.outer(y[:100], x[:50]))


@way(1)
def masked_potential():
    pm.Potential("rows", pm.logp(pm.Bernoulli.dist(logit_p=X @ beta()), binary)[x > 0].sum())


@way(2)
def hurdle():
    pm.HurdlePoisson("y", pm.math.sigmoid(X @ beta("c")), rate(), observed=counts)


@way(3)
def hurdle_with_dispersion():
    pm.HurdleNegativeBinomial("y", pm.Beta("p", 1, 1), rate(), pm.HalfNormal("a"), observed=counts)


@way(2)
def counts_from_three_up():
    dist = pm.NegativeBinomial.dist(3 * rate(), pm.HalfNormal("a"))
    pm.Truncated("y", dist, lower=3, observed=counts + 3)


@way(5)
def factor_with_a_free_diagonal():
    root = pm.expand_packed_triangular(2, pm.Normal("root", [3, 0, 3]))
    pm.MvNormal("y", x[:, None] * beta(shape=2), chol=root, observed=X[:, :2])


@way(2)
def named_dims():
    import pymc.dims as pmd

    pm.modelcontext(None).add_coords({"row": range(N), "column": range(3), "group": range(7)})
    mu = (pmd.Data("X", X, dims=("row", "column")) * pmd.Normal("b", dims="column")).sum("column")
    mu = mu + pmd.Normal("a", dims="group")[pmd.Data("g", g, dims="row")]
    pmd.Normal("y", mu, pmd.HalfNormal("s"), observed=pmd.Data("v", y, dims="row"))


OFFERS = np.random.default_rng(2).normal(size=(N, 4, 3))  # (choosers, alternatives, features)
LONG = OFFERS.reshape(-1, 3)
UTILITIES = {
    "dot": lambda: pm.math.dot(OFFERS, beta()),
    "einsum": lambda: pt.einsum("njf,f->nj", OFFERS, beta()),
    "tensordot": lambda: pt.tensordot(OFFERS.transpose(1, 2, 0), beta(), [[1], [0]]).T,
    "two_products": lambda: pt.dot(OFFERS, beta(shape=(3, 2))).sum(-1),
    "reshape": lambda: (LONG @ beta() + beta("a", 7)[g.repeat(4)]).reshape((N, 4)),
    "index": lambda: (LONG @ beta())[np.random.default_rng(3).permutation(4 * N).reshape(N, 4)],
}
for _name, _utility in UTILITIES.items():
    WAYS[f"choice_by_{_name}"] = (
        lambda utility=_utility: pm.Categorical("y", logit_p=utility(), observed=level),
        4,
    )


@way(2)
def as_many_columns_as_groups():
    normal(beta("a", (3, 3))[g % 3] @ np.ones(3) + X @ beta())


# Blocks of rows, short series, and operations that PyTensor keeps whole.
PEOPLE = 120
who = rng.integers(PEOPLE, size=N)  # some have no row
first_of = np.unique(who, return_index=True)[1]
INDICATORS = scipy.sparse.csr_matrix((positive, (who, np.arange(N))), shape=(PEOPLE, N))
TOTALS = {
    "inc": lambda v: pt.zeros(PEOPLE)[who].inc(v),
    "bincount": lambda v: pt.bincount(who, v, minlength=PEOPLE),
    "sparse": lambda v: pytensor.sparse.structured_dot(INDICATORS, v[:, None])[:, 0],
    "sparse_vector": lambda v: pytensor.sparse.dot(INDICATORS, v),
    "cells": lambda v: pt.zeros((PEOPLE, 2))[who, binary].inc(v).sum(axis=1),
}
for _name, _total in TOTALS.items():
    WAYS[f"blocks_by_{_name}"] = (
        lambda total=_total: pm.Potential("y", -pt.log1p(total(rate()))),
        3,
    )


@way(3)
def a_total_spread_back():
    weight = rate()
    pm.Bernoulli("y", 0.9 * weight / TOTALS["inc"](weight)[who], observed=binary)


@way(3)
def one_row_of_each_block():
    u = X @ beta()
    pm.Potential("y", (u - pt.log(TOTALS["inc"](pt.exp(u)))[who])[first_of])


@way(5)
def blocks_with_their_own_effects():
    u = X @ beta() * pt.exp(beta("a", PEOPLE) / 9)[who]
    pm.Potential("y", -pt.log1p(TOTALS["inc"](pt.exp(u))))


@way(3)
def blocks_within_blocks():
    people = pt.log1p(TOTALS["inc"](rate()))
    pm.Potential("y", -pt.sqrt(1 + pt.zeros(60)[np.arange(PEOPLE) % 60].inc(people)))


SERIES = np.random.default_rng(4).normal(size=(7, N))


def scan(*args, **options):
    return pytensor.scan(*args, **options, return_updates=False)


@way(3)
def scan_with_two_lags():
    def step(now, older, old, k):
        return now + k[0] * old + k[1] * older, (now - old) ** 2

    start = {"initial": pt.zeros((2, N)), "taps": [-2, -1]}
    level, errors = scan(step, [pt.as_tensor(SERIES)], [start, None], [beta(shape=2) / 4])
    normal(level[-1] + errors.mean(axis=0))


@way(2)
def scan_that_sets_an_entry_of_each_row():
    """Q-learning. If each step read those before it twice over, this would never end."""
    who, choices = np.arange(N), np.random.default_rng(3).integers(2, size=(25, N))

    def step(choice, q, rate):
        return q[who, choice].set(q[who, choice] + rate * (X[:, 0] - q[who, choice]))

    k = beta(shape=2)
    q = scan(step, [pt.as_tensor(choices)], pt.zeros((N, 2)), [pt.sigmoid(k[0])])
    normal(k[1] * (q[-1, :, 1] - q[-1, :, 0]))


@way(4)
def scan_over_the_rows_without_a_state():
    normal(scan(lambda row, b: pt.tanh(row @ b), [pt.as_tensor(X)], None, [beta()]))


@way(2)
def series_longer_than_they_are_many():
    steps = pt.exp(pm.Normal("b") * np.random.default_rng(5).normal(size=(55, 220)) / 9)
    pm.Potential("y", -pt.sqrt(steps.cumsum(axis=1)))


for _mode in ("full", "same", "valid"):
    WAYS[f"convolution_{_mode}"] = (
        lambda mode=_mode: normal(convolve1d(SERIES.T, beta(), mode).sum(axis=1)),
        4,
    )


@way(5)
def convolution_along_the_rows():
    normal(convolve1d(pt.tanh(pm.Normal("k") * x), beta())[:N])


@way(2)
def interpolation_of_data():
    normal(pt.interp(x, np.linspace(-2, 2, 5), beta(shape=5)))


@way(8)
def interpolation_of_a_predictor():
    normal(pt.interp(X @ beta(), np.linspace(-2, 2, 4), beta("heights", 4)))


@way(2)
def choose():
    b = beta()
    normal(pt.choose(g % 3, [b[0] * x, b[1] * y, b[2] * x * y]))


@way(4)
def sorted_within_a_row():
    normal(pt.sort(X * beta(), axis=1)[:, 1])


@way(3)
def one_entry_set():
    normal((X @ beta())[0].set(pm.Normal("first")))


@way(3)
def offers_that_may_be_missing():
    offered = np.random.default_rng(6).random((N, 4)) < 0.4
    offered[np.arange(N), level] = True
    pm.Categorical("y", logit_p=pt.where(offered, OFFERS @ beta(), -np.inf), observed=level)


@way(2)
def latent_classes_of_many_answers():
    answers = np.random.default_rng(7).integers(2, size=(N, 1, 25))
    each = pm.logp(pm.Bernoulli.dist(logit_p=beta(shape=(2, 25))), answers).sum(axis=2)
    pm.Potential("y", pt.logsumexp(each + pt.log(pm.Dirichlet("share", [2, 2])), axis=1))


@way(1)
def subtotals_of_a_few_groups():
    pm.Potential("y", pt.zeros(7)[g].inc(pm.logp(pm.Poisson.dist(rate()), counts)))
