"""Tests that read more and more rows until a stopping rule decides.

Metropolis–Hastings accepts when Σ r_i > ψ = log u − known. Each row that is read gives a value Z
whose mean is Σ r_i, and the rule says on which side of ψ that mean lies.
"""

from collections.abc import Iterator

import numpy as np

from pymc_tall.kernels.accept.acceptance import AcceptanceTest, Bound, Move
from pymc_tall.kernels.accept.stopping import StoppingRule


class SequentialTest(AcceptanceTest):
    """A subclass supplies ``rule`` and ``values``."""

    most_rows = np.inf  # beyond this, a pass decides

    def rule(self, bound: Bound | None, threshold: float) -> StoppingRule:
        """Return the rule for one decision."""
        raise NotImplementedError

    def values(self, move: Move, bound: Bound | None, start: int, stop: int) -> np.ndarray:
        """Read more rows, so that ``start`` becomes ``stop``, and return their Z."""
        raise NotImplementedError

    def looks(
        self, move: Move, bound: Bound | None, threshold: float
    ) -> Iterator[tuple[np.ndarray, bool | None]]:
        """Yield each look's new values, and the rule's answer."""
        rule, count, decision = self.rule(bound, threshold), 0, None
        while decision is None and (size := rule.next_size()) <= self.most_rows:
            values = self.values(move, bound, count, size)
            count, decision = size, rule.look(values)
            yield values, decision

    def decide(self, move: Move, bound: Bound | None, threshold: float) -> bool:
        """Say whether Σ r_i is above the threshold."""
        for _, decision in self.looks(move, bound, threshold):
            if decision is not None:
                return decision
        return self.full_pass(move) > threshold
