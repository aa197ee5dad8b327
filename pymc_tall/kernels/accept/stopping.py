"""Stopping rules: is the mean of a stream of values in [−S, S] above the threshold ψ?

Each rule sees the values in batches, and gives a wrong answer with probability at most δ, however
many batches it sees.
"""

import math
from typing import Protocol

import numpy as np

from pymc_tall._jit import jit

# Of the values so far. Less would take many looks, and more would trust a few values too far.
_LEAST_GROWTH, _MOST_GROWTH = 0.25, 7


class StoppingRule(Protocol):
    """The state of one decision."""

    def next_size(self) -> int:
        """Return how many values should have been seen at the next look."""

    def look(self, values: np.ndarray) -> bool | None:
        """Take in more values. Say whether the mean is above the threshold, or None if unsure."""


class Betting:
    """Bet on both sides of the threshold, and stop when one side's wealth passes 1/δ.

    If the mean is at most ψ, the wealth Π(1 + λ(Z − ψ)) is a supermartingale, so by Ville's
    inequality it ever reaches 1/δ with probability at most δ. Likewise Π(1 − λ(Z − ψ)) on the other
    side. See Waudby-Smith & Ramdas (2024).
    """

    def __init__(self, threshold: float, limit: float, delta: float) -> None:
        self._threshold, self._goal = threshold, -math.log(delta)
        self._largest_bet = 0.97 / (limit + abs(threshold))  # keeps both products positive
        self._limit = limit
        self._state = np.zeros(4)  # log wealth above, log wealth below, Σ(Z − ψ), Σ(Z − ψ)²
        self._count = 0

    def next_size(self) -> int:
        """Look first when values of 0 would have won, as a good proxy leaves little else.

        If the threshold is near 0 that is never, so look by the time that a gap of ½ would show.
        """
        if self._count:
            return self._count + math.ceil(self._more_values())
        gain = math.log1p(self._largest_bet * abs(self._threshold))
        return math.ceil(min(1.1 * self._goal / (gain + 1e-12), 64 + 10 * self._limit))

    def _more_values(self) -> float:
        """Guess, hopefully, how many more would decide. A look costs as much as hundreds of rows.

        The bets are made value by value, so the guess changes the cost and never the answer.
        """
        n, (above, below, total, squares) = self._count, self._state.tolist()
        gap = (abs(total) + math.sqrt(max(squares - total**2 / n, 0))) / n  # plus a standard error
        bet = min(self._largest_bet, n * gap / squares) if squares else 0
        gain = bet * gap - bet**2 * squares / n / 2  # in log wealth, for each value
        needed = 1.1 * (self._goal - max(above, below)) / (gain + 1e-12)
        return min(max(needed, _LEAST_GROWTH * n + 4), _MOST_GROWTH * n + 4)

    def look(self, values: np.ndarray) -> bool | None:
        """Take in more values. Say whether the mean is above the threshold, or None if unsure."""
        self._count += len(values)
        side = _bet(values, self._threshold, self._largest_bet, self._goal, self._state)
        return None if side == 0 else side > 0


@jit
def _bet(
    values: np.ndarray, threshold: float, largest: float, goal: float, state: np.ndarray
) -> int:
    above, below, total, squares = state[0], state[1], state[2], state[3]
    for value in values:
        # The best bet is about mean / mean square. It may use earlier values only.
        bet = min(largest, abs(total) / squares) if squares > 0 else largest
        gap = value - threshold
        above += math.log1p(bet * gap)
        below += math.log1p(-bet * gap)
        if above >= goal or below >= goal:
            return 1 if above >= goal else -1
        total += gap
        squares += gap * gap
    state[0], state[1], state[2], state[3] = above, below, total, squares
    return 0


class Bernstein:
    """The empirical Bernstein bound, at sample sizes that double (Bardenet et al. 2017)."""

    def __init__(self, threshold: float, limit: float, delta: float) -> None:
        self._threshold, self._width, self._delta = threshold, 2 * limit, delta
        self._looks = self._count = 0
        self._total = self._squares = 0.0

    def next_size(self) -> int:
        """Double the sample."""
        return max(2 * self._count, 32)  # fewer rows could not decide

    def look(self, values: np.ndarray) -> bool | None:
        """Take in more values. Say whether the mean is above the threshold, or None if unsure."""
        self._looks += 1
        self._count += len(values)
        self._total += values.sum()
        self._squares += np.square(values).sum()
        mean = self._total / self._count
        sd = math.sqrt(max(self._squares / self._count - mean**2, 0))
        delta = self._delta / (2 * self._looks**2)  # these add up to less than δ
        if abs(mean - self._threshold) < self._radius(self._count, sd, delta):
            return None
        return bool(mean > self._threshold)

    def _radius(self, t: int, sd: float, delta: float) -> float:
        level = math.log(3 / delta)
        return sd * math.sqrt(2 * level / t) + 3 * self._width * level / t


class Serfling(Bernstein):
    """The Bernstein–Serfling bound, for draws from n values without replacement.

    Bardenet & Maillard (2015), Theorem 4.3. One side is enough: only one error can flip a decision.
    """

    def __init__(self, threshold: float, limit: float, delta: float, n: int) -> None:
        super().__init__(threshold, limit, delta)
        self._n = n

    def next_size(self) -> int:
        """Double the sample, up to all rows."""
        return min(super().next_size(), self._n)

    def _radius(self, t: int, sd: float, delta: float) -> float:
        n, level, kappa = self._n, math.log(5 / delta), 7 / 3 + 3 / math.sqrt(2)
        if t == n:
            return 0.0
        rho = 1 - (t - 1) / n if t <= n / 2 else (1 - t / n) * (1 + 1 / t)
        return sd * math.sqrt(2 * rho * level / t) + kappa * self._width * level / t
