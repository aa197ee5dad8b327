"""The confidence test (Bardenet, Doucet & Holmes 2014, 2017).

Metropolis–Hastings accepts when Σ r_i > ψ = log u − known. Read rows until a stopping rule is sure
on which side the sum lies.
"""

import numpy as np

from pymc_tall.kernels.acceptance import PASS_COST, AcceptanceTest, Bound, Move, Residuals, Shuffle
from pymc_tall.kernels.stopping import Bernstein, Betting, Serfling, StoppingRule


class ConfidenceTest(AcceptanceTest):
    """Each decision is that of Metropolis–Hastings with probability at least 1 − δ."""

    def __init__(
        self, residuals: Residuals, rng: np.random.Generator, delta: float, rule: str
    ) -> None:
        super().__init__(residuals, rng)
        self._delta, self._rule = delta, rule
        self._shuffle = Shuffle(residuals.n if rule == "serfling" else 0)

    def accepts(self, move: Move) -> bool:
        """Decide."""
        threshold = self.log_uniform() - move.known
        bound, decision = self.residuals.move_bound(move), None
        if bound is not None:
            if abs(threshold) >= bound.total:  # no sum of residuals could reach it
                return threshold < 0
            subsample = self._uniformly if self._rule == "serfling" else self._by_weight
            decision = subsample(move, bound, threshold)
        return self.full_pass(move) > threshold if decision is None else decision

    def _by_weight(self, move: Move, bound: Bound, threshold: float) -> bool | None:
        """With row i drawn in proportion to B_i, Z = S r_i / B_i has mean Σ r_i and |Z| ≤ S."""
        rule_type = Betting if self._rule == "betting" else Bernstein
        rule: StoppingRule = rule_type(threshold, bound.total, self._delta)
        seen, decision = 0, None
        while decision is None and (size := rule.next_size()) <= PASS_COST * self.residuals.n:
            sample = self.residuals.draw(bound, size - seen, self.rng)
            decision = rule.look(
                self.residuals.change(sample, move) * (bound.total / sample.bounds)
            )
            seen = size
        return decision

    def _uniformly(self, move: Move, bound: Bound, threshold: float) -> bool:
        """The 2014 test: Z = n r_i, without replacement, so the last look is exact."""
        n = self.residuals.n
        rule = Serfling(threshold, n * bound.largest, self._delta, n)
        seen, decision = 0, None
        while decision is None:
            size = rule.next_size()
            sample = self.residuals.take(self._shuffle.rows(seen, size, self.rng), bound)
            decision = rule.look(n * self.residuals.change(sample, move))
            seen = size
        return decision
