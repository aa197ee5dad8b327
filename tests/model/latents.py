"""Models whose rows or small groups have latent values. Each function adds to the current model."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.sparse
import pytensor.tensor as pt
from scipy import sparse
from scipy.special import expit

INTEGRATED, KEPT = {}, {}


def model_of(build, n=300):
    with pm.Model() as model:
        build(n, np.random.default_rng(1))
    return model


def integrated(*names):
    def register(build):
        INTEGRATED[build] = set(names)
        return build

    return register


def kept(cause):
    def register(build):
        KEPT[build] = cause
        return build

    return register


def _with_gaps(x, share, rng):
    return np.where(rng.random(x.shape) < share, np.nan, x)


@integrated("f")
def factor(n, rng):
    y = np.outer(rng.normal(size=n), [0.6, -1, 1, 0.8]) + 0.7 * rng.normal(size=(n, 4))
    mean = pm.Normal("f", shape=n)[:, None] * pm.Normal("w", 0.3, 1, shape=4)
    pm.Normal("y", mean, pm.HalfNormal("s", shape=4), observed=y)


@integrated("f")
def six_factors_along_columns(n, rng):
    mean = pm.Normal("w", shape=(8, 6)) @ pm.Normal("f", shape=(6, n))
    pm.Normal("y", mean, pm.HalfNormal("s"), observed=rng.normal(size=(8, n)))


@integrated("f")
def correlated_factors(n, rng):
    chol = pm.LKJCholeskyCov("c", n=2, eta=2, sd_dist=pm.Exponential.dist(1, shape=2))[0]
    f = pm.MvNormal("f", 0, chol=chol, shape=(n, 2))[:, [0, 0, 1, 1]]
    mean = pm.Normal("nu", shape=4) + f * pm.Normal("w", 1, shape=4)
    pm.Normal("y", mean, pm.HalfNormal("s"), observed=rng.normal(size=(n, 4)))


@integrated("f")
def prior_by_its_precision(n, rng):
    f = pm.MvNormal(
        "f", np.ones(2), tau=np.array([[2, 1], [1, 2]]) * pm.Gamma("t", 2, 1), shape=(n, 2)
    )
    pm.MvNormal("y", f, pt.eye(2) * pm.HalfNormal("s"), observed=rng.normal(size=(n, 2)))


@integrated("cause", "effect")
def structural_equations(n, rng):
    cause, b = pm.Normal("cause", shape=n), pm.Normal("b", shape=3)
    effect = pm.Normal("effect", b[0] * cause, pm.HalfNormal("t"))
    for k, f in enumerate([cause, effect]):
        pm.Normal(f"y{k}", b[1 + k] * f, 0.5, observed=rng.normal(size=n))


@integrated("f")
def named_dims(n, rng):
    pm.modelcontext(None).add_coords({"row": range(n), "item": range(3)})
    y = pmd.as_xtensor(rng.normal(size=(n, 3)), dims=("row", "item"))
    pmd.Normal("y", pmd.Normal("f", dims="row") * pmd.Normal("w", dims="item"), observed=y)


@integrated("x")
def noisy_predictor(n, rng):
    x, se = rng.normal(170, 10, n), rng.uniform(1, 4, n)
    true = pm.Normal("x", pm.Normal("mu", 160, 20), pm.HalfNormal("sd", 20), shape=n)
    pm.Normal("w", true, se, observed=rng.normal(x, se))
    mean = pm.Deterministic("mean", pm.Normal("a", 70, 10) + pm.Normal("b") * (true - 170))
    pm.Normal("y", mean, pm.HalfNormal("s", 10), observed=rng.normal(-50 + 0.7 * x, 5))


@integrated("x")
def normal_on_the_log_scale(n, rng):
    x = pm.LogNormal("x", pm.Normal("mu"), pm.HalfNormal("sd"), shape=n)
    pm.LogNormal("y", pt.log(x), 0.5, observed=rng.lognormal(size=n))


@integrated("u")
def written_by_hand(n, rng):
    u, y = pm.Normal("u", shape=n), rng.normal(size=n)
    r, s = y - pm.Normal("b") * u, pm.HalfNormal("s")
    pm.Potential("y", -(r @ r) / (2 * s**2) - n * pt.log(s))
    pm.Potential("twice", (penalty := (-(u**2)).sum()) + penalty)


@integrated("x_unobserved", "z_unobserved", "y_unobserved")
def imputed_one_by_one(n, rng):
    x = rng.normal(1, 2, n)
    z = rng.normal(0.5 * x)
    y, b, s = rng.normal(1 + x - z), pm.Normal("b", 0, 2, shape=4), pm.HalfNormal("s", 2, shape=3)
    x = pm.Normal("x", pm.Normal("mu"), s[0], observed=_with_gaps(x, 0.2, rng))
    z = pm.Normal("z", b[3] * x, s[1], observed=_with_gaps(z, 0.1, rng))
    pm.Normal("y", b[0] + b[1] * x + b[2] * z, s[2], observed=_with_gaps(y, 0.05, rng))


@integrated("x_unobserved")
def imputed_in_a_table(n, rng):
    y = rng.normal((x := rng.normal(size=(n, 8))).sum(axis=1))
    x = pm.Normal("x", pm.Normal("mu", shape=8), observed=_with_gaps(x, 0.15, rng))
    pm.Normal("y", x @ pm.Normal("b", shape=8), pm.HalfNormal("s"), observed=y)


@integrated("x_unobserved")
def imputed_jointly(n, rng):
    y = rng.normal((x := rng.normal(size=(n, 3))).sum(axis=1))
    cov = np.eye(3) + pm.HalfNormal("common") * np.ones((3, 3))
    x = pm.MvNormal("x", pm.Normal("mu", shape=3), cov, observed=_with_gaps(x, 0.2, rng))
    pm.Normal("y", x @ pm.Normal("b", shape=3), pm.HalfNormal("s"), observed=y)


@integrated("a")
def intercepts(n, rng):
    g, x = rng.integers(n // 4, size=n), rng.normal(size=(n, 2))
    y = rng.normal(x @ [1, -1] + rng.normal(3, 1, n // 4)[g], 0.8)
    a = pm.Normal("a", pm.Normal("mu", 0, 5), pm.HalfNormal("tau"), shape=n // 4)
    pm.Normal("y", a[g] + x @ pm.Normal("b", shape=2), pm.HalfNormal("s"), observed=y)


@integrated("z")
def correlated_slopes_beside_years(n, rng):
    g, x = np.arange(n) // 5, rng.normal(size=n)
    chol = pm.LKJCholeskyCov("c", n=2, eta=2, sd_dist=pm.Exponential.dist(1, shape=2))[0]
    u = (chol @ pm.Normal("z", shape=(2, n // 5))).T
    mean = u[g, 0] + u[g, 1] * x + pm.Normal("year", shape=7)[rng.integers(7, size=n)]
    pm.Normal("y", mean, pm.HalfNormal("s"), observed=rng.normal(size=n))


@integrated("z")
def intercepts_by_a_sparse_design(n, rng):
    design = sparse.csr_matrix((np.ones(n), (np.arange(n), np.arange(n) % (n // 3))))
    effects = pm.HalfNormal("tau") * pm.Normal("z", shape=(n // 3, 1))
    mean = pytensor.sparse.structured_dot(pytensor.sparse.as_sparse(design), effects)[:, 0]
    pm.Normal("y", mean, pm.HalfNormal("s"), observed=rng.normal(size=n))


@integrated("z")
def outlier_flags(n, rng):
    x = rng.normal(size=n)
    y = rng.normal(1 + 2 * x, np.where(rng.random(n) < 0.15, 5, 1))
    z, b = pm.Bernoulli("z", pm.Beta("p", 2, 10), shape=n), pm.Normal("b", 0, 3, shape=2)
    sd = pm.HalfNormal("s", 2) + z * pm.Gamma("more", 16, 4)
    pm.Normal("y", b[0] + b[1] * x, sd, observed=y)


@integrated("z")
def latent_classes(n, rng):
    z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=n)
    pm.Bernoulli("y", pm.Beta("p", 2, 2, shape=(3, 5))[z], observed=rng.integers(2, size=(n, 5)))


@integrated("z")
def classes_by_covariates(n, rng):
    x = rng.normal(size=(n, 1))
    z = pm.Categorical("z", logit_p=x * pm.Normal("b", shape=3))
    means = pm.Normal("a", shape=3) * x
    pm.StudentT("y", 4, means[np.arange(n), z], sigma=pt.as_tensor([1, 2, 3])[z], observed=x[:, 0])


@integrated("z")
def classes_of_people(n, rng):
    g, wave = rng.integers(n // 5, size=n), rng.integers(4, size=n)
    z = pm.DiscreteUniform("z", 1, 3, shape=n // 5)
    rate = pt.exp(pm.Normal("a", shape=(4, 3))[wave, z[g] - 1])
    pm.Poisson("y", rate, observed=rng.poisson(2, n))


@integrated("z")
def occupancy(n, rng):
    y = (rng.random((n, 4)) < 0.4) & (rng.random((n, 1)) < 0.6)
    z = pm.Bernoulli("z", pm.Beta("psi", 1, 1), shape=n, initval=np.ones(n, int))
    pm.Bernoulli("y", z[:, None] * pm.Beta("p", 1, 1), observed=y)


@integrated("x_unobserved", "y_unobserved")
def missing_binary_values(n, rng):
    x = rng.random((n, 3)) < [0.3, 0.6, 0.5]
    y = _with_gaps(rng.random(n) < expit(x @ [1, -1, 0]), 0.1, rng)
    x = pm.Bernoulli("x", pm.Beta("p", 1, 1, shape=3), observed=_with_gaps(x, 0.15, rng))
    pm.Bernoulli("y", logit_p=pm.Normal("a") + x @ pm.Normal("b", shape=3), observed=y)


@integrated("y_unobserved")
def missing_successes(n, rng):
    x, trials = rng.normal(size=n), rng.integers(1, 9, n)
    y = _with_gaps(rng.binomial(trials, 0.4), 0.1, rng)
    pm.Binomial("y", trials, logit_p=pm.Normal("b") * x, observed=y)


@integrated("a", "b")
def two_indices(n, rng):
    a = pm.Bernoulli("a", pm.Beta("p", 1, 1), shape=n)
    b = pm.Categorical("b", pm.Dirichlet("q", np.ones((2, 3)))[a])
    pm.Normal("y", pm.Normal("m", shape=(2, 3))[a, b], observed=rng.normal(size=n))


@integrated("z", "u")
def classes_and_intercepts(n, rng):
    z = pm.Bernoulli("z", pm.Beta("p", 1, 1), shape=n // 3)
    u = pm.Normal("u", pm.Normal("m", shape=2)[z], pm.HalfNormal("t"))
    pm.Normal("y", pt.repeat(u, 3), observed=rng.normal(size=n))


@integrated("x", "z")
def flags_and_a_noisy_predictor(n, rng):
    x, z = pm.Normal("x", pm.Normal("mu"), shape=n), pm.Bernoulli("z", pm.Beta("p", 1, 9), shape=n)
    pm.Normal("w", x, 0.5, observed=rng.normal(size=n))
    sd = pt.switch(z, 5, pm.HalfNormal("s"))
    pm.Normal("y", pm.Normal("b") * x, sd, observed=rng.normal(size=n))


@integrated("z")
def flags_beside_values_that_stay(n, rng):
    z, u = pm.Bernoulli("z", pm.Beta("p", 1, 9), shape=n), pm.Normal("u", shape=n)
    pm.Poisson("y", pt.exp(u + z * pm.Normal("b")), observed=rng.poisson(2, n))


def _one_value_a_row(outcome, prior=pm.Normal, **options):
    def build(n, rng):
        u = prior("u", shape=n, **options)
        outcome(u, pm.HalfNormal("s"), abs(rng.normal(size=n)).round() + 1)

    return build


for name, outcome in {
    "counts": lambda u, s, y: pm.Poisson("y", pt.exp(s * u), observed=y),
    "heavy_tails": lambda u, s, y: pm.StudentT("y", 3, u, sigma=s, observed=y),
    "a_square": lambda u, s, y: pm.Normal("y", u * u, s, observed=y),
    "a_kink": lambda u, s, y: pm.Normal("y", pt.maximum(u, -50), s, observed=y),
    "a_scale": lambda u, s, y: pm.Normal("y", 0, s * pt.exp(u), observed=y),
    "a_bound": lambda u, s, y: pm.TruncatedNormal("y", u, s, lower=0, observed=y),
    "a_limit": lambda u, s, y: pm.Censored(
        "y", pm.Normal.dist(u, s), None, 2, observed=y.clip(0, 2)
    ),
}.items():
    kept("not quadratic")(build := _one_value_a_row(outcome)).__name__ = name


def _normal(u, s, y):
    pm.Normal("y", u, s, observed=y)


kept("not quadratic")(_one_value_a_row(_normal, pm.HalfNormal)).__name__ = "positive_values"
kept("flat")(_one_value_a_row(_normal, pm.Flat)).__name__ = "flat_values"


@kept("ties 301 rows")
def neighbours(n, rng):
    u = pm.Normal("u", shape=n + 1)
    pm.Normal("y", u[1:] - u[:-1], pm.HalfNormal("s"), observed=rng.normal(size=n))


@kept("works across rows")
def a_walk(n, rng):
    pm.Normal("y", pm.Normal("u", shape=n).cumsum(), pm.HalfNormal("s"), observed=np.zeros(n))


@kept("ties its entries")
def a_prior_with_one_density(n, rng):
    u = pm.GaussianRandomWalk("u", sigma=pm.HalfNormal("s"), init_dist=pm.Normal.dist(), shape=n)
    pm.Normal("y", u, observed=np.zeros(n))


@kept("the limit is 6")
def seven_factors(n, rng):
    mean = pm.Normal("u", shape=(n, 7)) @ pm.Normal("w", shape=(7, 8))
    pm.Normal("y", mean, observed=rng.normal(size=(n, 8)))
