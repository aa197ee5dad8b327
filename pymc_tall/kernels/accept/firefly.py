"""Firefly Monte Carlo (Maclaurin & Adams 2014)."""

import numpy as np

from pymc_tall.kernels.accept.acceptance import AcceptanceTest, Move


class FireflyTest(AcceptanceTest):
    """Draw each row's bit given θ, then move θ given the bits, which reads bright rows only.

    In the trust region, a row's residual R_i is at least −B_i, so proxy − B_i is a lower bound on
    its log-likelihood, with the gap G_i = R_i + B_i in [0, 2B_i]. The row is bright with probability
    1 − exp(−G_i), and then contributes the odds exp(G_i) − 1.
    """

    def accepts(self, move: Move) -> bool:
        """Decide."""
        bound = self.residuals.region_bound()
        inside = move.current.inside and move.proposed.inside
        if bound is None or not inside or 2 * bound.total >= self.residuals.pass_cost:
            # A move with the bits summed out. That is exact, as the next step draws them all anew.
            return self.log_uniform() < move.known + self.full_pass(move)

        # 1 − exp(−G_i) is the chance that a Poisson(G_i) count is not 0. Thinning Poisson(2B_i)
        # counts gives them all, and the dark rows, which are nearly all rows, are never visited.
        sample = self.residuals.draw(bound, self.rng.poisson(2 * bound.total), self.rng)
        gaps = self.residuals.at(sample, move.current, move.proposed) + sample.bounds
        hits = np.flatnonzero(self.rng.random(gaps.shape[1]) * 2 * sample.bounds < gaps[0])
        bright = hits[np.unique(sample.positions[hits], return_index=True)[1]]

        before, after = np.log(np.expm1(gaps[:, bright])).sum(axis=1)
        return self.log_uniform() < move.known + after - before
