"""What the rest of the package may ask of rows, wherever they live."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np


class Chunk(NamedTuple):
    """Some rows of each array, and their positions in the whole."""

    positions: range | np.ndarray
    arrays: list[np.ndarray]


class Seat(NamedTuple):
    """A chain's place in a run."""

    number: int
    chains: int
    threads: int  # that it may use


class Weights(NamedTuple):
    """The weights c of some rows. Both arrays are (entries of a row, rows).

    The bound of row i is Σ_b c_ib M_b. The weights c are fixed at set-up, and the factors M depend
    on θ. A stratum b is one of the few numbers that say how far θ is from the anchor: stratum 0
    stands for all dense coefficients, and stratum 1 + k for the indexed coefficient k.
    """

    values: np.ndarray
    strata: np.ndarray  # without the first entry, which is always in stratum 0

    def bounds(self, factors: np.ndarray) -> np.ndarray:
        """Return the bound of each row."""
        bounds = self.values[0] * factors[0]
        if len(self.strata):
            bounds += (self.values[1:] * factors[self.strata]).sum(axis=0)
        return bounds


class Weighted(Protocol):
    """Rows with their weights.

    Drawing a stratum in proportion to M_b Σ_i c_ib, then a row in proportion to c_ib, gives each
    row a chance in proportion to its bound. Within a stratum, the draw does not depend on θ.
    """

    totals: np.ndarray  # Σ_i c_ib
    heaviest: float  # at least Σ_b c_ib, for every row

    def draw(self, strata: np.ndarray, rng: np.random.Generator) -> tuple[Chunk, Weights]:
        """Draw one row from each of ``strata``, with replacement."""

    def take(self, positions: np.ndarray) -> tuple[Chunk, Weights]:
        """Fetch the rows at ``positions`` with their weights."""


class Rows(Protocol):
    """Arrays that share their first axis. They are never copied whole, and never written."""

    n: int
    chunk_size: int  # the rows that a function is given at a time
    pass_cost: float  # drawing this many rows at random takes as long as a pass
    passes: float  # made so far, with fetches as the share of a pass that they read
    refills: int  # the passes made so far just to fetch random rows

    def sum(self, function: Callable[[Chunk], Any]) -> Any:
        """Make one pass, and add up the results with ``+``, in row order."""

    def sum_beside(self, function: Callable[..., Any], others: Callable[[range], list]) -> Any:
        """Do ``sum`` for ``function(arrays, first, chunk)``.

        ``others`` gives the arrays for a block of rows, which holds the chunk and begins at ``first``.
        """

    def has_changed(self) -> bool:
        """Say whether rows that are not in memory differ from those that were read before."""

    def weigh(self, function: Callable[[Chunk], tuple[Any, Weights]], n_strata: int) -> tuple:
        """Make one pass. Return the sum of the first results, and a ``Weighted`` for the second."""

    def take(self, positions: np.ndarray) -> Chunk:
        """Fetch the rows at ``positions``."""

    def sample(self, count: int, rng: np.random.Generator) -> Chunk:
        """Draw rows uniformly, with replacement."""

    def end_set_up(self) -> None:
        """Keep the random rows that were fetched ahead and not used."""

    def begin_chain(self, seat: Seat, rng: np.random.Generator) -> None:
        """Forget the last chain. No two chains of a run may get the same random draws."""

    def deal(self, shards: int, rng: np.random.Generator) -> list:
        """Deal the rows at random into equal ``MemoryRows``, or Dask tasks that return them."""
