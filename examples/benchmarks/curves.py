"""Non-linear curves, each seen over too short a range to pin its parameters down one by one."""

import numpy as np
import pymc as pm

ROWS = 200_000


def power(n, rng):
    x = rng.lognormal(0, 0.5, n)
    curve = pm.Normal("base", 0, 5) + pm.HalfNormal("scale", 5) * x ** pm.Normal("exponent")
    pm.Normal("y", curve, pm.HalfNormal("sigma"), observed=rng.normal(1 + 2 * x**0.4))


def gompertz(n, rng):
    age = rng.uniform(0, 4, n)
    size = rng.normal(6 * np.exp(-3 * np.exp(-0.3 * age)), 0.7)
    top, delay, rate = pm.HalfNormal("top", 10), pm.HalfNormal("delay", 5), pm.HalfNormal("rate")
    curve = top * pm.math.exp(-delay * pm.math.exp(-rate * age))
    pm.Normal("y", curve, pm.HalfNormal("sigma"), observed=size)


def hill(n, rng):
    dose = rng.uniform(0.05, 2, n)
    response = rng.normal(0.5 + 5 / (1 + (3 / dose) ** 1.3))
    half, steepness = pm.LogNormal("half", 0, 1), pm.LogNormal("steepness", 0, 0.5)
    curve = pm.Normal("base") + pm.HalfNormal("top", 10) / (1 + (half / dose) ** steepness)
    pm.Normal("y", curve, pm.HalfNormal("sigma"), observed=response)


def binary_doses(n, rng):
    dose = rng.uniform(-2, 1, n)
    responded = rng.random(n) < 0.1 + 0.7 / (1 + np.exp(-1.5 * (dose - 0.7)))
    low, rise = pm.Beta("low", 1, 4), pm.Beta("rise", 2, 1)
    shape = pm.math.sigmoid(pm.HalfNormal("slope", 3) * (dose - pm.Normal("middle")))
    pm.Bernoulli("y", low + (1 - low) * rise * shape, observed=responded)


def two_decays(n, rng):
    time = rng.uniform(0, 3, n)
    level = 3 * np.exp(-2 * time) + 2 * np.exp(-0.5 * time) + 0.5 * rng.standard_t(5, n)
    slow, amounts = pm.LogNormal("slow", -1, 1), pm.HalfNormal("amounts", 5, shape=2)
    fast = slow + pm.LogNormal("faster", 0, 1)
    curve = amounts[0] * pm.math.exp(-fast * time) + amounts[1] * pm.math.exp(-slow * time)
    pm.StudentT("y", nu=5, mu=curve, sigma=pm.HalfNormal("sigma"), observed=level)


CURVES = {curve.__name__: curve for curve in (power, gompertz, hill, binary_doses, two_decays)}


def model_of(name: str, n: int = ROWS) -> pm.Model:
    with pm.Model() as model:
        CURVES[name](n, np.random.default_rng(0))
    return model
