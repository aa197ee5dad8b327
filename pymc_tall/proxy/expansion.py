"""The Taylor expansion of the rows' sum in φ, added up chunk by chunk."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from pymc_tall.kernels.density import Polynomial
from pymc_tall.kernels.predictors import Batch, Design, add_gradient, add_squares, dense_part
from pymc_tall.model.terms.term import Term
from pymc_tall.proxy.region import Region

_LARGEST_DENSE = 200  # coefficients; up to here, adding dense matrices beats SciPy's overhead
_MOST_UNDONE = 0.75  # of the quadratic: the most that the cubic may undo in a proposal


@dataclass
class Expansion:
    """The sum of some rows' log-likelihoods at the anchor, with its derivatives."""

    value: float
    gradient: np.ndarray
    hessian: Any  # dense if it is small, else sparse
    cubic: np.ndarray  # Polynomial.cubic, with Polynomial.coupling below it; or a lone zero
    spread: np.ndarray  # a positive scale for each coefficient's curvature, for damping

    @classmethod
    def zero(cls, size: int) -> "Expansion":
        """Return the expansion of no rows."""
        zeros = np.zeros(size)
        hessian = (np.zeros if size <= _LARGEST_DENSE else sparse.csr_array)((size, size))
        return cls(0.0, zeros, hessian, np.zeros(()), zeros)

    def __add__(self, other: "Expansion") -> "Expansion":
        return Expansion(*(a + b for a, b in zip(vars(self).values(), vars(other).values())))

    def __mul__(self, factor: float) -> "Expansion":
        return Expansion(*(factor * part for part in vars(self).values()))

    def polynomial(
        self,
        anchor: np.ndarray,
        damping: float = 0.0,
        region: Region | None = None,
    ) -> Polynomial:
        """Return the proxy. The cubic is in terms of the ``region`` of its survey."""
        cubic, taming, hessian = np.empty(0), np.empty(0), sparse.csr_array(self.hessian)
        hessian.sum_duplicates()  # which sorts each row
        coupling = whitening = loadings = np.empty((0, 0))
        if region is not None and self.cubic.any():
            cubic, coupling = self.cubic[0], self.cubic[1:]
            whitening, loadings = region.whitening, region.loadings
            places = np.flatnonzero(self.cubic.any(axis=0))
            if 2 * len(places) < len(loadings):  # few groups feel few mixtures of the factors
                mixtures = np.linalg.qr(np.hstack([loadings[:, places], coupling[:, places]]))[0].T
                coupling, whitening, loadings = mixtures @ np.array([coupling, whitening, loadings])
            precision = np.minimum(-self.hessian.diagonal(), region.least_precision)
            taming = (0.5 * _MOST_UNDONE * precision).clip(1e-100) ** -2.0
        return Polynomial(
            anchor,
            self.gradient,
            hessian.indptr.astype(np.uint32),  # unsigned, so numba skips its test for −1
            hessian.indices.astype(np.uint32),
            hessian.data.astype(float),
            damping * self.spread,
            cubic,
            coupling,
            taming,
            whitening,
            loadings,
        )


def expand(term: Term, batch: Batch, derivatives: np.ndarray, size: int) -> Expansion:
    """Carry ``derivatives``, the outputs of ``Formula.expansion``, from η over to φ."""
    design, k, pairs = term.design, term.design.n_predictors, term.formula.pairs
    slopes, curvature = derivatives[1 : 1 + k], dict(zip(pairs, derivatives[1 + k :]))
    gradient, spread = np.zeros(size), np.zeros(size)
    add_gradient(design, batch, slopes, gradient)
    scale = np.abs([curvature[j, j] for j in range(k)]) + slopes**2
    add_squares(design, batch, scale, spread)
    seconds = hessian(design, batch, curvature, size)
    return Expansion(derivatives[0].sum(), gradient, seconds, np.zeros(()), spread)


def expand_cubic(
    design: Design, batch: Batch, thirds: np.ndarray, along_factors: np.ndarray, size: int
) -> np.ndarray:
    """Return ``Expansion.cubic``, from each f_jjj and ``Boxes.along_factors``.

    A predictor moves by δ + Σ_k x_k, where δ is from the factors and x_k is the rest of a group's move.
    Of the third-order terms f_jjj (δ + Σ x_k)³ / 6, the large ones are kept: x_k³ and 3 x_k² δ.
    """
    cubic = np.zeros((1 + along_factors.shape[1], size))
    for (j, column), index in zip(design.indexed, batch.indices):
        multiplier = batch.columns[column]
        scaled = thirds[j] * multiplier**2 / 2
        for row, factor in zip(cubic, [multiplier / 3, *along_factors[j]]):
            row += np.bincount(index, scaled * factor, size)
    return cubic


def hessian(design: Design, batch: Batch, curvature: dict, size: int) -> Any:
    """Return Σ_i Σ_jl f_jl a_ij a_ilᵀ, where a_ij holds the multipliers of row i's predictor j."""
    dense = [dense_part(design, batch, j) for j in range(design.n_predictors)]
    indexed = [(j, batch.columns[c], index) for (j, c), index in zip(design.indexed, batch.indices)]
    entries = []  # one triangle, so blocks on the diagonal count half

    def add(values: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
        entries.append([a.ravel() for a in np.broadcast_arrays(values, rows, columns)])

    for (j, k), f in curvature.items():
        (x, rows), (y, columns) = dense[j], dense[k]
        if j == k:
            add(_weighted_squares(x, f) / 2, rows[:, None], columns)
        elif np.any(f):  # in a sum of squares, most pairs of predictors do not meet
            add((x * f) @ y.T, rows[:, None], columns)
    for q, (j, multiplier, index) in enumerate(indexed):
        groups = np.flatnonzero(np.bincount(index))
        local = np.cumsum(np.bincount(index) > 0)[index] - 1
        for k, (y, columns) in enumerate(dense):
            values = multiplier * curvature[min(j, k), max(j, k)]
            by_group = sparse.csc_array((values, local, np.arange(len(local) + 1)))
            add(by_group @ y.T, groups[:, None], columns)
        add(np.bincount(local, multiplier**2 * curvature[j, j] / 2), groups, groups)
        for k, other, other_index in indexed[:q]:
            add(multiplier * other * curvature[min(j, k), max(j, k)], index, other_index)
    values, rows, columns = (np.concatenate(parts) for parts in zip(*entries))
    if size <= _LARGEST_DENSE:
        half = np.bincount(rows * size + columns, values, size * size).reshape(size, size)
    else:
        half = sparse.csr_array((values, (rows, columns)), shape=(size, size))
    return half + half.T


def _weighted_squares(x: np.ndarray, f: np.ndarray) -> np.ndarray:
    """Return x diag(f) xᵀ, for mostly negative f. A matrix times its transpose is half the work."""
    roots = x * np.sqrt(abs(f))
    convex = roots.compress(f > 0, axis=1)
    return 2 * (convex @ convex.T) - roots @ roots.T
