"""A shortcut for the X of ``X @ beta``: multiply its rows where they lie, and never transpose it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from pymc_tall.formula.program import BLOCK
from pymc_tall.kernels.predictors import Design, add_products

_NARROWEST = 8  # a shorter row is less than a cache line, and cheap to transpose


class Matrix(NamedTuple):
    """One of a term's arrays whose columns serve only as the multipliers of dense slots."""

    source: int  # its place among the arrays
    slots: np.ndarray  # as in ``Design.dense``, with columns counted within the array
    is_own: np.ndarray  # marks those among all the dense slots

    def suits(self, rows: np.ndarray) -> bool:
        """Say whether these rows of the array are many, and each lies in one piece."""
        return len(rows) >= BLOCK and rows.dtype == np.float64 and rows.flags.c_contiguous

    def add(self, rows: np.ndarray, phis: np.ndarray, etas: np.ndarray) -> None:
        """Add the array's part to η, which is (φ, predictors, rows)."""
        vectors = np.zeros((*etas.shape[:2], rows.shape[1]))
        predictor, column, coefficient = self.slots.T
        np.add.at(np.moveaxis(vectors, 0, -1), (predictor, column), phis.T[coefficient])
        vectors = vectors.reshape(-1, rows.shape[1])
        places, flat = np.flatnonzero(vectors.any(axis=1)), etas.reshape(len(vectors), -1)
        add_products(rows, vectors[places], places, flat)


def find_matrices(
    design: Design, widths: Sequence[int], whole: Sequence[bool], needed: Collection[int]
) -> list[Matrix]:
    """Return the wide arrays that are read ``whole``, and of whose columns none is ``needed``."""
    found, needed = [], [*needed, *design.indexed[:, 1]]
    for source, width in enumerate(widths):
        columns = sum(widths[:source]) + np.arange(width)
        if width >= _NARROWEST and whole[source] and not np.isin(columns, needed).any():
            is_own = np.isin(design.dense[:, 1], columns)
            found.append(Matrix(source, design.dense[is_own] - [0, columns[0], 0], is_own))
    return found
