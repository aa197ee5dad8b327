"""The full-data decision, with no row read unless a bound on all residuals leaves it open."""

from pymc_tall.kernels.accept.acceptance import AcceptanceTest, Move


class SqueezeTest(AcceptanceTest):
    """For a proxy so good that the bound is far below 1."""

    def accepts(self, move: Move) -> bool:
        """Decide."""
        threshold, bound = self.log_uniform() - move.known, self.residuals.error_bound
        if abs(threshold) > bound(move.current) + bound(move.proposed):
            return threshold < 0
        return self.full_pass(move) > threshold
