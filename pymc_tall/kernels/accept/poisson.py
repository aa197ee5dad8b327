"""MH-SS: an exact test that thins a Poisson number of rows (Prado, Nemeth & Sherlock 2024)."""

import numpy as np

from pymc_tall.kernels.accept.acceptance import AcceptanceTest, Move, Residuals


class PoissonTest(AcceptanceTest):
    """Row i is kept Poisson(φ_i) times, and the reverse move would keep it Poisson(φ′_i) times.

    Because φ′_i − φ_i = r_i, the product of the kept ratios φ′/φ satisfies detailed balance.
    """

    def __init__(self, residuals: Residuals, rng: np.random.Generator, screen: bool) -> None:
        """With ``screen``, the known part has a test of its own: fewer rows, fewer acceptances."""
        super().__init__(residuals, rng)
        self._screen = screen

    def accepts(self, move: Move) -> bool:
        """Decide."""
        bound = self.residuals.move_bound(move)
        # The choice of a pass must be the same for the reverse move: use the rate, not the count.
        if bound is None or bound.total >= self.residuals.pass_cost:
            return self.log_uniform() < move.known + self.full_pass(move)
        if self._screen and self.log_uniform() >= move.known:
            return False
        log_ratio = 0.0 if self._screen else move.known
        if count := self.rng.poisson(bound.total):
            sample = self.residuals.draw(bound, count, self.rng)
            r = self.residuals.change(sample, move)
            forward, reverse = sample.bounds - np.maximum(r, 0), sample.bounds - np.maximum(-r, 0)
            kept = self.rng.random(count) * sample.bounds < forward
            log_ratio += np.log(reverse[kept] / forward[kept]).sum()
        return self.log_uniform() < log_ratio
