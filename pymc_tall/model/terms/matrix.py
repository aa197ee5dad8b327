"""A shortcut for the X of ``X @ beta``: multiply its rows where they lie, and never transpose it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from pymc_tall.kernels.predictors import Design, add_products

_NARROWEST = 8  # a shorter row is less than a cache line, and cheap to transpose


class Matrix(NamedTuple):
    """One of a term's arrays whose columns serve only as the multipliers of dense slots."""

    source: int  # its place among the arrays
    slots: np.ndarray  # as in ``Design.dense``, with columns counted within the array
    rest: Design  # all other slots

    @classmethod
    def find(
        cls, design: Design, widths: Sequence[int], whole: Sequence[bool], needed: Collection[int]
    ) -> "Matrix | None":
        """Return the widest array, if it is read ``whole`` and none of its columns is ``needed``."""
        if max(widths, default=0) < _NARROWEST:
            return None
        source = int(np.argmax(widths))
        columns = sum(widths[:source]) + np.arange(widths[source])
        if not whole[source] or np.isin(columns, [*needed, *design.indexed[:, 1]]).any():
            return None
        is_inside = np.isin(design.dense[:, 1], columns)
        slots = design.dense[is_inside] - [0, columns[0], 0]
        return cls(source, slots, design._replace(dense=design.dense[~is_inside]))

    @staticmethod
    def is_packed(rows: np.ndarray) -> bool:
        """Say whether each row is a run of float64, as the shortcut needs."""
        return rows.flags.c_contiguous and rows.dtype == np.float64

    def add(self, rows: np.ndarray, phis: np.ndarray, etas: np.ndarray) -> None:
        """Add the array's part to η, which is (φ, predictors, rows)."""
        vectors = np.zeros((*etas.shape[:2], rows.shape[1]))
        predictor, column, coefficient = self.slots.T
        np.add.at(np.moveaxis(vectors, 0, -1), (predictor, column), phis.T[coefficient])
        vectors = vectors.reshape(-1, rows.shape[1])
        places = np.flatnonzero(vectors.any(axis=1))
        add_products(rows, vectors[places], places, etas.reshape(len(vectors), -1))
