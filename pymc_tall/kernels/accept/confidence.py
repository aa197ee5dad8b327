"""The confidence test (Bardenet, Doucet & Holmes 2014, 2017): a sequential test with a guarantee."""

import numpy as np

from pymc_tall.kernels.accept.acceptance import Bound, Move, Residuals, Shuffle
from pymc_tall.kernels.accept.sequential import SequentialTest
from pymc_tall.kernels.accept.stopping import Bernstein, Betting, Serfling, StoppingRule


class ConfidenceTest(SequentialTest):
    """Each decision is that of Metropolis–Hastings with probability at least 1 − δ."""

    def __init__(
        self, residuals: Residuals, rng: np.random.Generator, delta: float, rule: str
    ) -> None:
        super().__init__(residuals, rng)
        self._delta, self._rule = delta, rule
        if rule == "serfling":
            self._shuffle = Shuffle(residuals.n)
        else:
            self.most_rows = residuals.pass_cost

    def accepts(self, move: Move) -> bool:
        """Decide."""
        threshold = self.log_uniform() - move.known
        bound = self.residuals.move_bound(move)
        if bound is None:
            return self.full_pass(move) > threshold
        if abs(threshold) >= bound.total:  # no sum of residuals could reach it
            return threshold < 0
        return self.decide(move, bound, threshold)

    def rule(self, bound: Bound | None, threshold: float) -> StoppingRule:
        """Return the rule for one decision, given the range of Z."""
        assert bound is not None
        n = self.residuals.n
        if self._rule == "serfling":
            return Serfling(threshold, n * bound.largest, self._delta, n)
        return (Betting if self._rule == "betting" else Bernstein)(
            threshold, bound.total, self._delta
        )

    def values(self, move: Move, bound: Bound | None, start: int, stop: int) -> np.ndarray:
        """Read more rows, and return their Z."""
        assert bound is not None
        residuals = self.residuals
        if self._rule == "serfling":  # the test of 2014: without replacement, so it ends exact
            sample = residuals.take(self._shuffle.rows(start, stop, self.rng), bound)
            return residuals.n * residuals.change(sample, move)
        # With row i drawn in proportion to its bound B_i, Z = S r_i / B_i lies within ±S = Σ B_i.
        sample = residuals.draw(bound, stop - start, self.rng)
        return residuals.change(sample, move) * (bound.total / sample.bounds)
