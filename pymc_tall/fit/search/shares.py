"""Share the density out among the modes, with no fences (Pompe, Holmes & Łatuszyński 2020).

Mode i gets the share r_i(θ) = w_i Q_i(θ) / Σ_j w_j Q_j(θ), where Q_i is a heavy-tailed fit of it and
w_i its mass. The shares add up to 1 at every θ, so poor fits cost time and never correctness.
"""

from collections.abc import Sequence

import numpy as np

_FREEDOM = 7  # of a Student t: its tails cover a skewed mode's, and hardly reach the next mode


class Shares:
    """The fits are to θ[places]. Each root A makes a covariance AAᵀ."""

    def __init__(
        self,
        places: np.ndarray,
        is_angle: np.ndarray,
        centres: Sequence[np.ndarray],
        roots: Sequence[np.ndarray],
        log_masses: np.ndarray,
    ) -> None:
        self._places, self._turn = places, 2 * np.pi * is_angle[places]
        self._centres, self._whitenings = np.array(centres), np.linalg.inv(roots)
        self._log_heights = log_masses - np.linalg.slogdet(roots)[1]

    def logs(self, theta: np.ndarray) -> np.ndarray:
        """Return log r_i for each mode, at the model's θ."""
        steps = theta[self._places] - self._centres
        steps -= self._turn * np.round(steps / (2 * np.pi))
        squares = (np.einsum("kij,kj->ki", self._whitenings, steps) ** 2).sum(axis=1)
        logs = self._log_heights - (_FREEDOM + len(self._places)) / 2 * np.log1p(squares / _FREEDOM)
        return logs - np.logaddexp.reduce(logs)

    def log(self, mode: int, theta: np.ndarray) -> float:
        """Return one of the ``logs``."""
        return self.logs(theta)[mode]
