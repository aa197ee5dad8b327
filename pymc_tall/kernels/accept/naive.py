"""Naive subsampling, which is wrong (Bardenet, Doucet & Holmes 2017, §6)."""

import numpy as np

from pymc_tall.kernels.accept.acceptance import AcceptanceTest, Move, Residuals, Shuffle


class NaiveTest(AcceptanceTest):
    """Scale one minibatch up to all rows, and treat the estimate as the truth.

    It is unbiased for the log-likelihood, but acceptance is not linear in that. The noise lets bad
    moves through, as a higher temperature would.
    """

    def __init__(
        self, residuals: Residuals, rng: np.random.Generator, batch_size: int, noise_decides: bool
    ) -> None:
        super().__init__(residuals, rng)
        self._size, self._noise_decides = min(batch_size, residuals.n), noise_decides
        self._shuffle = Shuffle(residuals.n)

    def accepts(self, move: Move) -> bool:
        """Decide."""
        sample = self.residuals.take(self._shuffle.rows(0, self._size, self.rng))
        estimate = self.residuals.change(sample, move).sum() * self.residuals.n / max(self._size, 1)
        return move.known + estimate > (0 if self._noise_decides else self.log_uniform())
