"""A proxy that interpolates in the data, for a term with few columns.

It follows a curved ridge in φ, which no Taylor expansion in φ does. As in Quiroz, Kohn, Villani &
Tran (2019), the rows are clustered: here into cells, which are boxes in the data. Within a cell,
ℓ(z) ≈ Σ_k L_k(z) ℓ(z_k) for a grid of nodes z_k. So the cell's rows add up to its nodes, each
counted Σ_i L_k(z_i) times. The error is bounded anew at each φ, and needs no trust region.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebvander
from scipy.linalg import khatri_rao

from pymc_tall._meter import STEP, spend
from pymc_tall.formula import expressions as ex
from pymc_tall.formula.assemble import disassemble
from pymc_tall.formula.interpolation import Interpolation
from pymc_tall.formula.operations import Op
from pymc_tall.formula.program import run
from pymc_tall.formula.taylor import argument
from pymc_tall.kernels.predictors import Batch
from pymc_tall.model.terms.term import Term

_BLOCK = 4096  # rows at a time, so that their polynomials take a few MB


def interpolation_of(term: Term) -> Interpolation:
    """Turn the row formula round: the data become its arguments, and each slot's φ a column."""
    (k, dense, indexed), read = term.design, [argument(j) for j in range(term.n_read)]
    columns, eta = read + disassemble(term.derive, read, []), [ex.ZERO] * k
    for slot, (j, column) in enumerate([*dense[:, :2], *indexed]):
        eta[j] += columns[column] * ex.make(Op.COLUMN, payload=slot)
    (f,) = disassemble(term.formula.value(), columns, eta)
    return Interpolation(f, len(read), columns[len(columns) - len(indexed) :])


def _batch(term: Term, points: np.ndarray) -> Batch:
    """Return made-up rows. An index that no real row has becomes 0; its cell has no bound."""
    derived = run(term.derive, np.ascontiguousarray(points), np.empty((0, 0)))
    columns, indices = np.split(derived, [len(derived) - len(term.design.indexed)])
    columns = np.ascontiguousarray(np.vstack([points, columns]))
    return Batch(columns, np.nan_to_num(indices).astype(np.int32))


class Cells(NamedTuple):
    """Boxes in the data. Arrays have a column for each."""

    interpolation: Interpolation
    lows: np.ndarray
    highs: np.ndarray
    sizes: np.ndarray  # their numbers of rows
    places: np.ndarray  # in φ, of each slot's coefficient

    @classmethod
    def around(
        cls, term: Term, interpolation: Interpolation, data: np.ndarray, members: Sequence
    ) -> "Cells":
        """Return the smallest boxes that hold each set of rows."""
        lows, highs = np.empty((2, len(data), len(members)))
        for c, rows in enumerate(members):
            lows[:, c], highs[:, c] = (z := data.take(rows, axis=1)).min(axis=1), z.max(axis=1)
        dense = term.design.dense[:, 2:].repeat(len(members), axis=1)
        places = np.vstack([dense, _batch(term, lows).indices])
        return cls(interpolation, lows, highs, np.array([len(rows) for rows in members]), places)

    @property
    def nodes(self) -> np.ndarray:
        """The number of nodes on each axis."""
        return self.interpolation.nodes(self.lows, self.highs)

    def errors(self, phi: np.ndarray) -> np.ndarray:
        """Bound the sum of each cell's residuals at φ, in a part for each axis."""
        return self.sizes * self.interpolation.errors(phi[self.places], self.lows, self.highs)


def divide(
    term: Term, data: np.ndarray, phis: np.ndarray, error: float, most_nodes: float
) -> tuple[Cells, list[np.ndarray], np.ndarray] | None:
    """Halve cells until their residuals add up to under ``error``, on average over ``phis``.

    Return them, the rows of each, and the direct rows: those too few for a cell's nodes.
    None: it would take more than ``most_nodes`` of nodes and direct rows, or a box would be endless.
    """
    if not np.isfinite(data).all():
        return None
    kept: list[tuple[np.ndarray, float, int, int]] = []  # rows, error, worst axis, nodes
    new, direct, spans = [np.arange(data.shape[1])], [np.empty(0, int)], np.ptp(data, axis=1)
    interpolation = interpolation_of(term)
    while new:
        spend(sum(map(len, new)) + len(new) * (STEP + len(phis) * term.expansion_cost * len(data)))
        cells = Cells.around(term, interpolation, data, new)
        errors = np.mean([cells.errors(phi) for phi in phis], axis=0)
        nodes = cells.nodes.prod(axis=0)
        # Among axes with no bound, the least divided one is the likeliest to gain one.
        shares = np.nan_to_num((cells.highs - cells.lows) / spans[:, None]) * np.isinf(errors)
        axes = np.where(shares.any(axis=0), shares.argmax(axis=0), errors.argmax(axis=0))
        found = list(zip(new, errors.sum(axis=0), axes, nodes))
        direct += [rows for rows, *_, count in found if len(rows) <= count]
        kept += [cell for cell in found if len(cell[0]) > cell[3]]
        if sum(map(len, direct)) + sum(cell[3] for cell in kept) > most_nodes:
            return None
        limit = error / len(kept) if sum(cell[1] for cell in kept) > error else np.inf
        new = [half for rows, e, j, _ in kept if e > limit for half in _halves(data[j], rows)]
        kept = [cell for cell in kept if cell[1] <= limit]
    members = [rows for rows, *_ in kept]
    return (
        Cells.around(term, interpolation, data, members),
        members,
        np.sort(np.concatenate(direct)),
    )


def _halves(column: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    z = column[rows]
    is_low = (z <= z.min() / 2 + z.max() / 2) & (z < z.max())  # the middle may round to an end
    return rows[is_low], rows[~is_low]


def stand_ins(
    term: Term, data: np.ndarray, cells: Cells, members: Sequence, direct: np.ndarray
) -> tuple[Batch, np.ndarray]:
    """Return the direct rows and the nodes, with their counts. A node's may be negative."""
    points = [data[:, direct]]
    counts: list = [np.ones(len(direct))]
    for rows, lows, highs, nodes in zip(members, cells.lows.T, cells.highs.T, cells.nodes.T):
        grid = (
            low + (high - low) * (chebpts1(p) + 1) / 2 for low, high, p in zip(lows, highs, nodes)
        )
        points.append(np.array(list(product(*grid))).T)
        widths = np.where(highs > lows, highs - lows, 1)[:, None]
        blocks = (data[:, rows[k : k + _BLOCK]] for k in range(0, len(rows), _BLOCK))
        counts.append(sum(_counts(2 * (z - lows[:, None]) / widths - 1, nodes) for z in blocks))
    return _batch(term, np.hstack(points)), np.concatenate(counts)


def _counts(points: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Return Σ_i L_k(z_i) for each node k of a grid, for points z_i in [−1, 1] on every axis."""
    *first, last = (
        np.linalg.inv(chebvander(chebpts1(p), p - 1)).T @ chebvander(z, p - 1).T
        for z, p in zip(points, nodes)
    )
    return (reduce(khatri_rao, first, np.ones((1, points.shape[1]))) @ last.T).ravel()
