"""MH-SS: an exact test that thins a Poisson number of rows (Prado, Nemeth & Sherlock 2024)."""

import numpy as np

from pymc_tall.kernels.acceptance import PASS_COST, AcceptanceTest, Move


class PoissonTest(AcceptanceTest):
    """Row i is kept Poisson(φ_i) times, and the reverse move would keep it Poisson(φ′_i) times.

    Because φ′_i − φ_i = r_i, the product of the kept ratios φ′/φ satisfies detailed balance.
    """

    def accepts(self, move: Move) -> bool:
        """Decide."""
        bound = self.residuals.move_bound(move)
        # The choice of a pass must be the same for the reverse move: use the rate, not the count.
        if bound is None or bound.total >= PASS_COST * self.residuals.n:
            return self.log_uniform() < move.known + self.full_pass(move)
        if self.log_uniform() >= move.known:
            return False
        count = self.rng.poisson(bound.total)
        if count == 0:
            return True
        sample = self.residuals.draw(bound, count, self.rng)
        r = self.residuals.change(sample, move)
        forward, reverse = sample.bounds - np.maximum(r, 0), sample.bounds - np.maximum(-r, 0)
        kept = self.rng.random(count) * sample.bounds < forward
        return self.log_uniform() < np.log(reverse[kept] / forward[kept]).sum()
