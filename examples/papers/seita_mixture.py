"""The mixture experiment of Seita, Pan, Chen & Canny (2017): how many rows does each test read?

A million rows at temperature 10,000, batches of 50, a walk of sd 0.15, and no proxy.
"""

import warnings

import numpy as np
import pymc as pm

import pymc_tall as tall

SETTINGS = {"temperature": 1e4, "proposal_scale": 0.15, "proxy": None, "steps_per_draw": 1}
# The method, its own arguments, the draws to take, and the mean batch in the paper.
METHODS = [
    (tall.MinibatchBarker, {"batch_size": 50}, 3000, 182),
    (tall.AusterityMH, {"batch_size": 50, "epsilon": 0.005}, 1000, 13_540),
    (tall.ConfidenceMH, {"delta": 0.01, "bound": "serfling"}, 50, 65_759),
]


def mixture(n: int = 1_000_000) -> pm.Model:
    """x ~ ½ N(θ₁, 2) + ½ N(θ₁ + θ₂, 2), where the truth is (0, 1)."""
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=n) + rng.normal(0, 2**0.5, n)
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, [10**0.5, 1])
        pm.NormalMixture("x", w=[0.5, 0.5], mu=theta.cumsum(), sigma=2**0.5, observed=x)
    return model


def mean_batch(model: pm.Model, method: type, options: dict, draws: int) -> float:
    """Return the mean rows a step."""
    with model, warnings.catch_warnings():
        warnings.simplefilter("ignore", tall.TallWarning)  # two modes, and costly tests: we know
        step = method(**SETTINGS, **options)
        idata = pm.sample(draws, tune=50, step=step, chains=2, random_seed=1, progressbar=False)
    return float(idata.sample_stats["rows_read"].mean())


if __name__ == "__main__":
    model = mixture()
    for method, options, draws, published in METHODS:
        ours = mean_batch(model, method, options, draws)
        print(f"{method.__name__:16} mean batch {ours:9,.0f}   published {published:7,}")
