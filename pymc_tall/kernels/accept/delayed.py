"""Tests that read every row: plain Metropolis, and delayed acceptance (Christen & Fox 2005)."""

from pymc_tall.kernels.accept.acceptance import AcceptanceTest, Move


class FullDataTest(AcceptanceTest):
    """The Metropolis–Hastings rule itself."""

    def accepts(self, move: Move) -> bool:
        """Decide."""
        return self.log_uniform() < move.known + self.full_pass(move)


class DelayedTest(AcceptanceTest):
    """Test the two factors of the ratio in turn. Only moves that the proxy accepts cost a pass."""

    def accepts(self, move: Move) -> bool:
        """Decide."""
        return self.log_uniform() < move.known and self.log_uniform() < self.full_pass(move)
