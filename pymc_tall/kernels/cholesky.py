"""A sparse factorisation C = L D Lᵀ, row by row (Davis 2006, chapter 4).

SciPy has none whose size is known before it is begun. L has a unit diagonal, which is not stored.
"""

from typing import NamedTuple

import numpy as np

from pymc_tall._jit import jit
from pymc_tall.kernels.scattered import add_at, dot_at


class Pattern(NamedTuple):
    """Where a sparse matrix has entries: those of line j are ``others[starts[j]:starts[j + 1]]``."""

    starts: np.ndarray  # unsigned, so that numba skips its test for negative indices
    others: np.ndarray

    @classmethod
    def of(cls, starts: np.ndarray, others: np.ndarray) -> "Pattern":
        """Take SciPy's ``indptr`` and ``indices``."""
        return cls(starts.astype(np.uint32), others.astype(np.uint32))


@jit
def fill_in(lower: Pattern, out: Pattern) -> bool:
    """Write the pattern of L by rows, given that of C's lower triangle. Say whether it had room.

    Row k has the entries on the paths from C's entries up the elimination tree.
    """
    n, count = len(lower.starts) - 1, 0
    parents, visited = np.full(n, n), np.full(n, n)
    for k in range(n):
        visited[k] = k
        for p in range(lower.starts[k], lower.starts[k + 1]):
            j = np.int64(lower.others[p])
            while visited[j] != k:
                if count == len(out.others):
                    return False
                out.others[count], visited[j], parents[j] = j, k, min(parents[j], k)
                count, j = count + 1, parents[j]
        out.starts[k + 1] = count
    return True


@jit
def factorise(
    lower: Pattern, values: np.ndarray, rows: Pattern, columns: Pattern
) -> tuple[np.ndarray, np.ndarray]:
    """Return L by columns, and D. C has a unit diagonal, and ``rows`` must be sorted."""
    n = len(lower.starts) - 1
    entries, pivots, row = np.empty(len(rows.others)), np.ones(n), np.zeros(n)
    ends, below = columns.starts.copy(), columns.others
    for k in range(n):
        for p in range(lower.starts[k], lower.starts[k + 1]):
            row[lower.others[p]] = values[p]
        for p in range(rows.starts[k], rows.starts[k + 1]):
            j = rows.others[p]
            x, row[j] = row[j], 0.0
            for q in range(columns.starts[j], ends[j]):
                row[below[q]] -= entries[q] * x
            entries[ends[j]] = x / pivots[j]
            pivots[k] -= x * x / pivots[j]
            ends[j] += 1
    return entries, pivots


@jit
def solve_lower(columns: Pattern, entries: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Replace x by L⁻¹x, and return it."""
    starts, below = columns
    for j in range(len(x) if len(below) else 0):
        add_at(entries, below, starts[j], starts[j + 1], -x[j], x)
    return x


@jit
def solve_upper(columns: Pattern, entries: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Replace x by L⁻ᵀx, and return it."""
    starts, below = columns
    for j in range(len(x) - 1 if len(below) else -1, -1, -1):
        x[j] -= dot_at(entries, below, starts[j], starts[j + 1], x)
    return x
