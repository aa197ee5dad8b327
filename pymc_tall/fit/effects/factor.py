"""Choose which ties between effects the factor keeps, and the order that makes it smallest."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spilu

from pymc_tall._meter import ENTRIES, spend
from pymc_tall.kernels.cholesky import Pattern, factorise, fill_in

# Entries of L: few enough to be free; and the most, at which their splines take about a gigabyte.
_FREE_ENTRIES, _MOST_ENTRIES = 40_000, 16_000_000
_MOST_WORK = 2e10  # multiplications in a factorisation, which take half a minute
# A table of coefficients is nested with others if each of those meets about one of its entries.
# Beside a field it may be a few, as for the intercept and some slopes.
_NESTED, _FEW = 1.5, 8
_DOMINANT = 1e3  # a diagonal so many times the rest of its row is never pivoted away
_MAP = 4  # times n log₂ n entries: twice what the factor of a map has
_DENSE_ROW = 10  # times √n entries make a row dense, as in the minimum-degree code AMD


class Factor(NamedTuple):
    """The pattern of L, before any number in it is known."""

    kept: sparse.csr_array  # marks the entries of the rows' curvature H that it allows for
    order: np.ndarray
    rows: Pattern
    columns: Pattern

    def of(self, q: sparse.csr_array, s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return L and D for diag(s) Q diag(s), whose diagonal is taken to be 1."""
        spend(q.nnz + _work(self.columns) / ENTRIES)
        if not len(self.rows.others):
            return np.empty(0), np.ones(len(s))
        q, ranks = q.tocoo(), np.empty(len(s), int)
        ranks[self.order] = np.arange(len(s))
        i, j = ranks[q.row], ranks[q.col]
        lower = sparse.csr_array(((q.data * s[i] * s[j])[j < i], (i[j < i], j[j < i])), q.shape)
        return factorise(Pattern.of(lower.indptr, lower.indices), lower.data, *self[2:])


def factors(
    jacobian: sparse.csr_array,
    prior: sparse.csr_array,
    curvature: sparse.csr_array,
    tables: np.ndarray,
    is_last: np.ndarray,
    is_tied: bool,
) -> Iterator[Factor]:
    """Yield affordable factors for Q_prior + JᵀHJ, from the most complete down to a diagonal one."""
    jacobian, prior, n = _ones(jacobian), _ones(prior), len(is_last)

    def analysed(kept: sparse.csr_array, room: float) -> list[Factor]:
        pattern = jacobian.T @ kept @ jacobian + prior
        return _analysed(kept, pattern, is_last, int(min(room, _MOST_ENTRIES)))

    diagonal = sparse.eye_array(len(tables), format="csr")
    for needed in analysed(diagonal, _MOST_ENTRIES):
        # The rows' ties may double the work that the prior's need.
        room = max(2 * len(needed.rows.others) + _FEW * n, _FREE_ENTRIES)
        for most in (np.inf, _FEW, _NESTED) if is_tied else (_NESTED,):
            kept = _thinned(curvature, np.diff(jacobian.indptr) > 0, tables, most)
            room = max(room, _MAP * n * np.log2(n) * (most == _NESTED))
            if len(tables) < kept.nnz <= len(tables) + 2 * room:
                yield from analysed(kept, room)
        yield needed
    yield from _analysed(diagonal, sparse.eye_array(n, format="csr"), is_last, 0)


def _ones(matrix: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array((np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape)


def _thinned(
    h: sparse.csr_array, is_moved: np.ndarray, tables: np.ndarray, most: float
) -> sparse.csr_array:
    """Mark whole blocks of H, so that it stays positive definite: those of nested tables.

    Crossed factors would fill L in. They trade only their means, which Lanczos's directions undo.
    """
    (i, j), sizes = h.tocoo().coords, np.bincount(tables, is_moved)
    i, j = (x[is_moved[i] & is_moved[j]] for x in (i, j))
    counts = sparse.csr_array((np.ones(len(i)), (tables[i], tables[j])), (len(sizes),) * 2)
    clusters = np.full(len(sizes), -1)  # each table joins the first that it is nested with
    for table in np.argsort(-sizes)[: np.count_nonzero(sizes)]:
        meetings = counts[[table]].toarray()[0]
        if meetings[table] <= max(_FEW * sizes[table], _FREE_ENTRIES * (most > _NESTED)):
            met, whole = (np.bincount(clusters + 1, x)[1:] for x in (meetings, sizes))
            each = max(meetings[table] / sizes[table], 1)  # 2, for an intercept and a slope
            clusters[table] = np.append(met <= most * each * whole, True).argmax()
    kept = (clusters[tables[i]] == clusters[tables[j]]) & (clusters[tables[i]] >= 0)
    blocks = sparse.csr_array((np.ones(kept.sum()), (i[kept], j[kept])), h.shape)
    return _ones(blocks + sparse.eye_array(len(tables), format="csr"))


def _analysed(
    kept: sparse.csr_array, pattern: sparse.csr_array, is_last: np.ndarray, room: int
) -> list[Factor]:
    """Return the factor of a pattern, unless it would need more ``room`` or too much work."""
    pattern, n = sparse.csr_array(pattern), len(is_last)
    if pattern.nnz - n > 2 * room:
        return []
    order = _least_fill(pattern, is_last)
    lower = sparse.tril(pattern[order][:, order], -1, "csr")
    starts, others = rows = Pattern(np.zeros(n + 1, np.uint32), np.empty(room, np.uint32))
    if lower.nnz and not fill_in(Pattern.of(lower.indptr, lower.indices), rows):
        return []
    by_rows = sparse.csr_array((np.ones(starts[-1]), others[: starts[-1]], starts), (n, n))
    by_rows.sort_indices()
    rows, columns = (Pattern.of(x.indptr, x.indices) for x in (by_rows, by_rows.tocsc()))
    return [Factor(kept, order, rows, columns)] if _work(columns) <= _MOST_WORK else []


def _work(columns: Pattern) -> float:
    """Return the multiplications of a factorisation."""
    return (np.diff(columns.starts) ** 2.0).sum() / 2


def _least_fill(pattern: sparse.csr_array, is_last: np.ndarray) -> np.ndarray:
    """Return a minimum-degree order. Dense rows would slow its search, so they come last."""
    degrees = np.diff(pattern.indptr)
    is_last = is_last | (degrees > _DENSE_ROW * len(degrees) ** 0.5)
    first, rest = np.flatnonzero(~is_last), np.flatnonzero(is_last)
    part = _ones(pattern[first][:, first])
    if part.nnz > len(first):  # SuperLU orders it, and then drops all that it would compute
        dominant = sparse.csc_array(part + sparse.diags_array(_DOMINANT * (1.0 + degrees[first])))
        options = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
        first = first[np.argsort(spilu(dominant, drop_tol=1, fill_factor=1, **options).perm_c)]
    return np.concatenate([first, rest[np.argsort(degrees[rest], kind="stable")]])
