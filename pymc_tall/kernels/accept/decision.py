"""The protocol of acceptance tests: a test is a function from a ``Decision`` to a bool."""

import math
from collections.abc import Callable
from functools import cached_property
from numbers import Integral

import numpy as np

from pymc_tall.kernels.accept.acceptance import Bound, Move, Residuals


class Decision:
    """A move that an acceptance test must accept or reject, and the rows that it may read.

    The log Metropolis ratio is ``known + Σ r_i``, where r_i is the change in row i's remainder.
    With no proxy, that is the change in its log-likelihood. It is 0 for a direct row, and −inf if
    the move makes the row impossible. Full-data Metropolis–Hastings is
    ``decision.total() > decision.threshold``. `SubsampledMH` makes these objects.

    Attributes
    ----------
    n : int
        The number of rows.
    known : float
        The part of the log ratio that needs no subsample: the priors, the direct rows, the proxy
        and the Hastings term.
    rng : numpy.random.Generator
        The chain's own. Use no other, and ``random_seed`` fixes the draws.
    """

    def __init__(self, move: Move, residuals: Residuals, rng: np.random.Generator) -> None:
        self.n, self.known, self.rng = residuals.n, move.known, rng
        self._move, self._residuals, self._shuffled = move, residuals, 0

    @cached_property
    def threshold(self) -> float:
        """log u − ``known``, for one uniform u. Accept if Σ r_i is above it."""
        return -self.rng.standard_exponential() - self.known

    @cached_property
    def _bound(self) -> Bound | None:
        return self._residuals.move_bound(self._move)

    @property
    def bound(self) -> float:
        """S = Σ B_i, for bounds |r_i| ≤ B_i that the reverse move shares. inf if there are none."""
        return math.inf if self._bound is None else self._bound.total

    def uniform(self, size: int, replace: bool = False) -> np.ndarray:
        """Read random rows, each as likely as any other.

        Parameters
        ----------
        size : int
            How many. Without ``replace`` there are fewer, once all rows have been read.
        replace : bool, default False
            Whether a row may come again, in this call or a later one.

        Returns
        -------
        ndarray
            Their r_i. Each ``n * r_i`` has the mean Σ r_i.
        """
        _check_size(size)
        if replace:
            positions = self.rng.integers(self.n, size=size)
        else:
            start, self._shuffled = self._shuffled, min(self._shuffled + size, self.n)
            positions = self._unread(start, self._shuffled)
        return self._residuals.change(self._residuals.take(positions, self._bound), self._move)

    def _unread(self, start: int, stop: int) -> np.ndarray:
        return self._residuals.shuffle.rows(start, stop, self.rng)

    def weighted(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Read random rows in proportion to their bounds, with replacement.

        Parameters
        ----------
        size : int
            How many. ``bound`` must be finite, and above 0 unless this is 0.

        Returns
        -------
        r, B : ndarray
            Their r_i and B_i. Each ``bound * r_i / B_i`` has the mean Σ r_i, and lies in ±S.
        """
        _check_size(size)
        if self._bound is None or (size and not self._bound.total):
            raise ValueError(
                f"No rows can be drawn by their bounds, since decision.bound is {self.bound}. "
                "Where it is inf, use decision.total(); where it is 0, so is every r_i."
            )
        sample = self._residuals.draw(self._bound, size, self.rng)
        return self._residuals.change(sample, self._move), sample.bounds

    def total(self) -> float:
        """Return Σ r_i, for the price of a pass."""
        before, after = self._residuals.totals(self._move.current, self._move.proposed)
        return after - before if after > -math.inf else -math.inf


Test = Callable[[Decision], bool]


def _check_size(size: int) -> None:
    if not isinstance(size, Integral) or size < 0:
        raise ValueError(f"A test must ask for a whole number of rows, not {size!r}.")
