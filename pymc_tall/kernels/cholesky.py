"""A sparse factorisation C = L D Lᵀ, row by row (Davis 2006, chapter 4).

SciPy has none whose size is known before it is begun. L has a unit diagonal, which is not stored.
"""

from typing import NamedTuple

import numpy as np

from pymc_tall._jit import add_scaled, bare_jit, dot, jit
from pymc_tall.kernels.scattered import add_at, dot_at, take_scaled

_STRIPE = 128  # columns that are looked at together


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


@bare_jit
def _lone_row(columns: Pattern, first: int) -> int:
    """Return the row that has the only entry of each column in a stripe, or else 0.

    In a hierarchy, that is the row of the effects' mean. Such a stripe goes through SIMD lanes.
    """
    starts = columns.starts[first : first + _STRIPE + 1]
    if len(starts) <= _STRIPE or starts[-1] != starts[0] + _STRIPE:
        return 0
    below, is_lone = columns.others[starts[0] :], True
    for i in range(_STRIPE):
        is_lone &= (below[i] == below[0]) & (starts[i] != starts[i + 1])
    return np.int64(below[0]) if is_lone else 0  # type: ignore[return-value]


@jit
def solve_lower(columns: Pattern, entries: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Replace x by L⁻¹x, and return it."""
    starts, below = columns
    for first in range(0, len(x) if len(below) else 0, _STRIPE):
        row = _lone_row(columns, first)
        if row:
            x[row] -= dot(x[first:][:_STRIPE], entries[starts[first] :])
            continue
        for j in range(first, min(first + _STRIPE, len(x))):
            add_at(entries, below, starts[j], starts[j + 1], -x[j], x)
    return x


@jit
def solve_upper(columns: Pattern, entries: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Replace x by L⁻ᵀx, and return it."""
    starts, below = columns
    for first in range(len(x) - len(x) % _STRIPE if len(below) else -1, -1, -_STRIPE):
        row = _lone_row(columns, first)
        if row:
            add_scaled(x[first:][:_STRIPE], -x[row], entries[starts[first] :])
            continue
        for j in range(min(first + _STRIPE, len(x)) - 1, first - 1, -1):
            x[j] -= dot_at(entries, below, starts[j], starts[j + 1], x)
    return x


@bare_jit
def minus_products(columns: Pattern, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """Write −a_i b_j for each entry (i, j) of L."""
    starts, below = columns
    for first in range(0, len(b) if len(below) else 0, _STRIPE):
        row = _lone_row(columns, first)
        if row:
            part, own = out[starts[first] :], b[first:]
            for i in range(_STRIPE):
                part[i] = -a[row] * own[i]
            continue
        for j in range(first, min(first + _STRIPE, len(b))):
            take_scaled(a, below, starts[j], starts[j + 1], -b[j], out)
