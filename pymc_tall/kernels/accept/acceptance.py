"""What lies behind a ``Decision``: the move, and the access to the rows.

The log Metropolis ratio of a move is ``known + Σ_i r_i``. The known part holds the base, the direct
rows, the proxy and the Hastings term. r_i is the change in row i's residual.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from pymc_tall._jit import jit


class Point(Protocol):
    """A value of θ, with what the rows have said about it so far."""

    inside: bool  # the trust region


class Move(NamedTuple):
    """A move that awaits a decision."""

    current: Point
    proposed: Point
    known: float


class Bound(NamedTuple):
    """A bound B_i on the size of each row's residual."""

    total: float  # Σ B_i
    heaviest: float  # at least the sum of any one row's weights
    factors: np.ndarray  # the part that depends on θ

    @property
    def largest(self) -> float:
        """At least max B_i."""
        return self.heaviest * self.factors.max()


class Sample(Protocol):
    """Some rows, fetched and ready to be evaluated."""

    positions: np.ndarray
    bounds: np.ndarray  # empty if the rows were fetched without a bound


class Residuals(Protocol):
    """A chain's access to the rows. It counts every row that it evaluates."""

    n: int
    pass_cost: float  # reading this many rows at random takes as long as a pass

    @property
    def shuffle(self) -> "Shuffle":
        """The order in which rows are drawn without replacement."""

    def move_bound(self, move: Move) -> Bound | None:
        """Bound |r_i|, the same way for a move and its reverse. None: only a pass can tell."""

    def region_bound(self) -> Bound | None:
        """Bound each residual at all points of the trust region."""

    def error_bound(self, point: Any) -> float:
        """Bound the size of the sum of all residuals, for a proxy on cells."""

    def draw(self, bound: Bound, size: int, rng: np.random.Generator) -> Sample:
        """Draw rows with replacement, in proportion to their bounds."""

    def take(self, positions: np.ndarray, bound: Bound | None = None) -> Sample:
        """Fetch the rows at ``positions``."""

    def at(self, sample: Any, *points: Any) -> np.ndarray:
        """Return the residuals at each point, as (points, rows), checked against their bounds."""

    def change(self, sample: Any, move: Move) -> np.ndarray:
        """Return r_i for each row, checked against its bound."""

    def totals(self, *points: Any) -> list[float]:
        """Return the sum of all residuals at each point. It costs a full pass, once a point."""


def next_look(count: int, batch_size: int) -> int:
    """Add one batch, or 5% once that is more: a long test then needs few looks."""
    return count + batch_size * max(1, count // (20 * batch_size))


class Shuffle:
    """Rows drawn uniformly without replacement, at a cost that does not depend on their number."""

    def __init__(self, n: int) -> None:
        self._order = np.arange(n)

    def rows(self, start: int, stop: int, rng: np.random.Generator) -> np.ndarray:
        """Continue a draw that has ``start`` rows until it has ``stop``; return the new ones."""
        _fisher_yates(self._order, start, rng.random(stop - start))
        return self._order[start:stop].copy()


@jit
def _fisher_yates(order: np.ndarray, start: int, uniforms: np.ndarray) -> None:
    for k in range(len(uniforms)):
        i = start + k
        j = i + int(uniforms[k] * (len(order) - i))
        order[i], order[j] = order[j], order[i]
