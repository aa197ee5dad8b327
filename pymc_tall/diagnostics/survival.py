"""Compare censored outcomes with their replicates, by the Kaplan–Meier curve.

A replicate must be censored as the data were. For a row whose event was seen, the time of censoring
is unknown but later, so it is drawn from the curve of the censoring times (Davison & Hinkley 1997).
"""

import numpy as np

SURVIVAL = "survival at "  # and a time, is the name of a statistic
_TIMES = 10  # at which the curves are compared: so many quantiles of the events seen


def kaplan_meier(times: np.ndarray, is_event: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted times, and the curve before the first and after each."""
    order = np.lexsort([~is_event, times])  # a row that is censored at an event was at risk of it
    hazards = is_event[order] / np.arange(len(times), 0, -1)
    return times[order], np.append(1, np.cumprod(1 - hazards))


class Censoring:
    """Of the rows of each group. With a ``sign`` of −1 it is on the left, and time runs backwards."""

    def __init__(self, y: np.ndarray, limits: np.ndarray, sign: int, groups: list) -> None:
        self._y, self._sign, self._groups = sign * y, sign, groups
        self.is_censored = self._y >= sign * limits
        shares = np.arange(0.5, _TIMES) / _TIMES
        self.times = np.unique(
            [float(f"{t:.4g}") for t in np.quantile(y[~self.is_censored], shares)]
        )
        self.names = [f"{SURVIVAL}{t:g}" for t in self.times]
        self._ends = [kaplan_meier(self._y[rows], self.is_censored[rows]) for rows in groups]

    def curves(self, x: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        """Return (times, groups): of a replicate ``x`` of the events' times, or else of the data."""
        found = []
        for rows, (ends, staying) in zip(self._groups, self._ends):
            y, is_event = self._y[rows], ~self.is_censored[rows]
            if x is not None:
                level = staying[ends.searchsorted(y)] * rng.random(len(y))
                later = np.append(ends, np.inf)[(-staying[1:]).searchsorted(-level)]
                end, event = np.where(is_event, later, y), self._sign * x[rows]
                y, is_event = np.minimum(event, end), event < end
            times, curve = kaplan_meier(y, is_event)
            side = "right" if self._sign > 0 else "left"
            found.append(curve[times.searchsorted(self._sign * self.times, side)])  # type: ignore[call-overload]
        return np.transpose(found) if self._sign > 0 else 1 - np.transpose(found)
