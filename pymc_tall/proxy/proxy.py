"""The rows, with what stands for them: an expansion, direct rows and bounds."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from pymc_tall._jit import dot
from pymc_tall.kernels.density import DirectRows, Polynomial
from pymc_tall.model.terms.term import DOUBLE, Term
from pymc_tall.proxy.bounds import SMOOTH_JOIN
from pymc_tall.proxy.cells import Cells
from pymc_tall.proxy.expansion import Expansion
from pymc_tall.proxy.kinds import Kind
from pymc_tall.proxy.region import Region
from pymc_tall.rows.source import Chunk, Weighted

_PRECISION = 256 * DOUBLE  # special functions and long sums lose up to two digits more


@dataclass(frozen=True)
class Proxy:
    """tempering × Σ_i ℓ_i(φ) = expansion.value + polynomial(φ) + direct rows + the residuals.

    The lists have an entry for each term.
    """

    terms: list[Term]
    tempering: float  # 1 / temperature
    kind: Kind
    region: Region  # until a survey, it is just the anchor
    expansion: Expansion  # of the rows that are not direct
    direct: list[DirectRows]  # identical rows are merged
    direct_positions: list[np.ndarray]  # sorted
    weighted: list[Weighted] | None = None  # None if there are no bounds
    damping: float = 0.0  # extra curvature that only proposals see, in units of the rows'
    cells: list[Cells] | None = None  # with them, ``direct`` also holds their nodes

    @cached_property
    def polynomial(self) -> Polynomial:
        """The expansion, as the kernels take it."""
        return self.expansion.polynomial(self.region.anchor, self.damping, self.region)

    @property
    def n_rows(self) -> int:
        """The rows of all terms."""
        return sum(term.rows.n for term in self.terms)

    @property
    def n_direct(self) -> int:
        """The direct rows, before identical ones are merged."""
        return sum(map(len, self.direct_positions))

    @property
    def is_whole(self) -> bool:
        """Whether every row is direct, so that none is left to a test."""
        return self.n_direct == self.n_rows

    @property
    def n_merged(self) -> int:
        """The rows that one evaluation of the density reads."""
        return sum(len(rows.counts) for rows in self.direct)

    def direct_total(self, phi: np.ndarray) -> float:
        """Return the log-likelihood of the direct rows."""
        pairs = zip(self.terms, self.direct)
        return sum(dot(term.log_likelihood(rows.batch, phi), rows.counts) for term, rows in pairs)

    def error_bound(self, phi: np.ndarray) -> float:
        """Bound the size of the sum of all residuals, as tightly as can be done with no row read."""
        if self.cells is None:
            return 0.0 if self.is_whole else np.inf
        return self.tempering * sum(cells.errors(phi).sum() for cells in self.cells)

    def rounding(self, phi: np.ndarray) -> float:
        """Bound what rounding adds to the sum of all residuals at φ. It takes a pass."""
        anchor, h = self.region.anchor, abs(phi - self.region.anchor)
        rows = sum(term.rows.sum(partial(_total, term, anchor, phi)) for term in self.terms)
        return self.tempering * rows + _PRECISION * h @ (abs(self.expansion.hessian) @ h)


def rounding(term: Term, anchor: np.ndarray, phi: np.ndarray, chunk: Chunk) -> np.ndarray:
    """Bound what rounding adds to each row's residual at φ."""
    batch = term.batch(chunk)
    errors = sum(term.rounding(batch, x, _PRECISION) for x in (anchor, phi))
    return errors + SMOOTH_JOIN * term.changes_branch(batch, anchor, phi)


def _total(term: Term, anchor: np.ndarray, phi: np.ndarray, chunk: Chunk) -> float:
    return rounding(term, anchor, phi, chunk).sum()
