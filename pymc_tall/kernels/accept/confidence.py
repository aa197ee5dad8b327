"""The confidence test (Bardenet, Doucet & Holmes 2014, 2017): a sequential test with a guarantee."""

import numpy as np

from pymc_tall.kernels.accept.decision import Decision
from pymc_tall.kernels.accept.sequential import decide
from pymc_tall.kernels.accept.stopping import Bernstein, Betting, Serfling


def confidence_test(d: Decision, delta: float, rule: str) -> bool:
    """Make the decision of Metropolis–Hastings, with probability at least 1 − δ."""
    if abs(d.threshold) >= d.bound:  # no sum of residuals could reach it
        return d.threshold < 0
    if d._bound is None:
        return d.total() > d.threshold
    if rule == "serfling":  # the test of 2014: without replacement, so it ends exact
        serfling = Serfling(d.threshold, d.n * d._bound.largest, delta, d.n)
        return decide(d, serfling, lambda size: d.n * d.uniform(size))

    def values(size: int) -> np.ndarray:
        r, bounds = d.weighted(size)
        return r * (d.bound / bounds)  # these lie within ±S, however unequal the rows

    stopping = (Betting if rule == "betting" else Bernstein)(d.threshold, d.bound, delta)
    return decide(d, stopping, values, d._residuals.pass_cost)
