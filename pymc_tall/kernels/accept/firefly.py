"""Firefly Monte Carlo (Maclaurin & Adams 2014)."""

import numpy as np

from pymc_tall.kernels.accept.decision import Decision


def firefly_test(d: Decision) -> bool:
    """Draw each row's bit given θ, then move θ given the bits, which reads bright rows only.

    In the trust region, a row's residual R_i is at least −B_i, so proxy − B_i is a lower bound on
    its log-likelihood, with the gap G_i = R_i + B_i in [0, 2B_i]. The row is bright with probability
    1 − exp(−G_i), and then contributes the odds exp(G_i) − 1.
    """
    residuals, (current, proposed, _) = d._residuals, d._move  # it needs R_i at each end
    bound, inside = residuals.region_bound(), current.inside and proposed.inside
    if bound is None or not inside or 2 * bound.total >= residuals.pass_cost:
        # A move with the bits summed out. That is exact, as the next step draws them all anew.
        return d.threshold < d.total()

    # 1 − exp(−G_i) is the chance that a Poisson(G_i) count is not 0. Thinning Poisson(2B_i)
    # counts gives them all, and the dark rows, which are nearly all rows, are never visited.
    sample = residuals.draw(bound, d.rng.poisson(2 * bound.total), d.rng)
    gaps = residuals.at(sample, current, proposed) + sample.bounds
    hits = np.flatnonzero(d.rng.random(gaps.shape[1]) * 2 * sample.bounds < gaps[0])
    bright = hits[np.unique(sample.positions[hits], return_index=True)[1]]

    before, after = np.log(np.expm1(gaps[:, bright])).sum(axis=1)
    return d.threshold < after - before
