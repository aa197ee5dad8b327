"""Tighter bounds for rows of wide bases, such as splines.

Let a row's predictor move by z·u, for r factors u. Cauchy and Schwarz allow for a u that points along
z, which is √r times a typical move. But the rows of a basis lie on a curve, so a few hundred unit
vectors d, the landmarks, point nearly along all of them. Write each basis's part of z as a d + rest:

    |z·u| ≤ Σ_bases (|a| |d·u| + |rest| |u|).

A draw can afford to compute each d·u, and the largest of K is only about √(2 log K) sds. The radius
ρ_0 then covers those too. This holds for any landmarks, so poor ones make a bound loose, never wrong.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from pymc_tall.kernels.predictors import Batch, Design, along, predictors
from pymc_tall.proxy.region import BEYOND_GROUPS, Region

# Landmarks for each column of a basis. Then its fastest wave turns by an eighth between two.
_EACH_COLUMN = 4
_MOST_GROUPS = 64  # landmarks for an indexed slot. The factors explain little of more groups
_EXACT = 1e-8  # of a squared length: a smaller rest may be rounding


class _Basis(NamedTuple):
    """Some slots of one predictor. Their moves are measured from the rows' mean."""

    predictor: int
    design: Design  # of those slots alone
    indexed: list[int]  # its indexed slots, among the term's
    mean: np.ndarray = np.zeros(())
    landmarks: np.ndarray = np.empty((0, 0))  # (K, factors)

    def moves(self, batch: Batch, loadings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct values of z less the mean, and the number of each row's."""
        own = Batch(batch.columns, batch.indices[self.indexed])
        # A projection on any direction that is not special tells them apart.
        (key,) = predictors(self.design, own, np.sin(np.arange(len(loadings)) + 1) @ loadings)
        _, firsts, numbers = np.unique(key, return_index=True, return_inverse=True)
        return along(self.design, own.select(firsts), loadings)[0].T - self.mean, numbers


class Landmarks(NamedTuple):
    """Of one term."""

    bases: list[_Basis]
    means: np.ndarray  # (predictors, factors): what the bases have left out. Each is a landmark too
    reach: float = 1.0  # |d·u| is at most so many sds at a radius of 1

    @classmethod
    def among(cls, design: Design, batch: Batch, region: Region, tables: np.ndarray) -> "Landmarks":
        """Choose them among some rows. ``tables`` numbers the array of each coefficient."""
        dense, indexed = (slots * (np.arange(slots.shape[1]) > 0) for slots in design[1:])
        owners = np.c_[design.dense[:, 0], tables[dense[:, 2]]]
        bases = [
            _Basis(x[0], Design(1, dense[(owners == x).all(axis=1)], indexed[:0]), [])
            for x in np.unique(owners, axis=0)
        ]
        for s, j in enumerate(design.indexed[:, 0]):
            bases.append(_Basis(j, Design(1, dense[:0], indexed[[s]]), [s]))
        means = np.zeros((design.n_predictors, len(region.loadings)))
        for k, basis in enumerate(bases):
            z, numbers = basis.moves(batch, region.loadings)
            mean = np.bincount(numbers) @ z / len(numbers)
            count = _EACH_COLUMN * len(basis.design.dense) or _MOST_GROUPS
            bases[k] = basis._replace(mean=mean, landmarks=_spread_out(z - mean, count))
            means[basis.predictor] += mean
        return cls(bases, means)

    def sizes(self, batch: Batch, region: Region) -> np.ndarray:
        """Return how far the factors move each predictor of each row, at most, at a radius of 1."""
        sizes = np.outer(self.reach * _sds(self.means, region), np.ones(batch.columns.shape[1]))
        for basis in self.bases:
            z, numbers = basis.moves(batch, region.loadings)
            nearest = (shares := abs(z @ basis.landmarks.T)).argmax(axis=1)
            a = shares[np.arange(len(z)), nearest]
            rest = np.sqrt(z.shape[1] * ((1 + _EXACT) * np.einsum("if,if->i", z, z) - a**2))
            on_it = self.reach * a * _sds(basis.landmarks, region)[nearest]
            sizes[basis.predictor] += (on_it + rest)[numbers]
        return sizes


def _sds(z: np.ndarray, region: Region) -> np.ndarray:
    return np.sqrt(z**2 @ region.spreads**2)


def _spread_out(z: np.ndarray, count: int) -> np.ndarray:
    """Return the directions of some rows of z: each time, of the one that is farthest from all."""
    found, squares = [np.zeros(z.shape[1])], (z**2).sum(axis=1)
    rests = squares.copy()
    while len(found) <= count and rests[k := rests.argmax()] > _EXACT * squares.max():
        found.append(z[k] / squares[k] ** 0.5)
        rests = np.minimum(rests, squares - (z @ found[-1]) ** 2)
    return np.array(found)


def watching(
    region: Region, marks: list[Landmarks], phis: np.ndarray, escape: float
) -> tuple[Region, list[Landmarks]]:
    """Have ρ_0 cover the landmarks of all terms, and be about 1 at the draws ``phis``."""
    z = np.vstack([x for m in marks for x in (m.means, *(basis.landmarks for basis in m.bases))])
    z = z[(sds := _sds(z, region)) > 0] / sds[sds > 0, None]
    largest = abs((phis - region.anchor) @ (z @ region.whitening).T).max(axis=1)
    reach, farthest = np.median(largest), max(largest.max(), -ndtri(escape / 2 / len(z)))
    limits = np.r_[max(region.limits[0], BEYOND_GROUPS * farthest / reach), region.limits[1:]]
    region = replace(region, landmarks=z / reach, limits=limits)
    return region, [m._replace(reach=reach) for m in marks]
