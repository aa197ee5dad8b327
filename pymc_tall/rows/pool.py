"""Random rows, fetched ahead. Draws do not depend on θ, so one pass serves many tests."""

from collections.abc import Callable

import numpy as np

from pymc_tall.rows.source import Seat

# (rows wanted from each stratum, rng) → arrays of independent draws, sorted by stratum
Fetch = Callable[[np.ndarray, np.random.Generator], list[np.ndarray]]

_SPARE = 32  # more rows for each stratum, or the rare ones would run out first and force a pass


class Pool:
    """Independent draws for each stratum. A row is handed out once, and then it is gone."""

    def __init__(self, totals: np.ndarray, capacity: int, kept: tuple | None = None) -> None:
        self._proportions, self._capacity = totals / (totals.sum() or 1), capacity
        self._arrays: list[np.ndarray] = []
        self._used, self._next, self._ends = np.zeros((3, len(totals)), int)
        self.kept = kept or self._unused()

    def _unused(self) -> tuple:
        return self._arrays, self._next.copy(), self._ends

    def keep(self) -> None:
        """Keep the rows that are left, for chains to divide. That saves each chain a pass."""
        self.kept = self._unused()

    def begin(self, seat: Seat, rng: np.random.Generator) -> None:
        """Forget the last chain. Take this one's part of the kept rows, in an order of its own."""
        arrays, firsts, ends = self.kept
        parts = [
            rng.permutation(np.arange(*s, seat.chains)) for s in zip(firsts + seat.number, ends)
        ]
        places, counts = np.concatenate(parts), np.array([len(part) for part in parts])
        self._arrays, self._ends = [array[places] for array in arrays], counts.cumsum()
        self._used, self._next = 0 * counts, self._ends - counts

    def draw(self, strata: np.ndarray, fetch: Fetch, rng: np.random.Generator) -> list[np.ndarray]:
        """Hand out one row from each of ``strata``."""
        wanted = np.bincount(strata, minlength=len(self._proportions))
        self._used += wanted
        if (self._next + wanted > self._ends).any() or not self._arrays:
            # Leftovers are dropped unread, which biases nothing.
            proportions = (self._proportions + self._used / max(self._used.sum(), 1)) / 2
            ahead = (self._capacity * proportions + _SPARE).astype(int)
            counts = ahead * (self._proportions > 0) + wanted
            self._arrays = []
            self._arrays, self._ends = fetch(counts, rng), counts.cumsum()
            self._next = self._ends - counts
        places = np.empty(len(strata), int)
        firsts = self._next - (wanted.cumsum() - wanted)
        places[strata.argsort(kind="stable")] = firsts.repeat(wanted) + np.arange(len(strata))
        self._next += wanted
        return [array[places] for array in self._arrays]
