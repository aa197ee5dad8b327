"""The trust region, and how far a row's predictors can move within it.

A displacement h = φ − anchor is written as loadings·u + e. The factors u are uncorrelated, and hold the
dense coefficients and the few directions in which indexed ones move together. e is what is left of
each indexed coefficient. Row i's predictor then moves by at most

    s_i0 ρ_0 + Σ_k s_ik ρ_k,   with ρ_0 = |u| / √len(u) and ρ_k = |e_k| / sd(e_k),

where k runs over the row's own groups. Every radius ρ is about 1 in the posterior. This holds for
any whitening and loadings, so a poor pilot run makes the bounds loose, never wrong.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtri, ndtri

from pymc_tall._jit import dot, jit
from pymc_tall.kernels.density import split_displacement

_MOST_SHARED_DIRECTIONS = 40  # each adds to the cost of every bound
# Limits lie this far beyond the farthest draw. One group's draws are less Gaussian than the factors'.
_BEYOND_FACTORS, BEYOND_GROUPS = 1.1, 1.2
# New draws fit a region if few are outside, and their whitened mean and square are as 400 correlated
# draws from the same posterior would give.
_MOST_OUTSIDE, _LARGEST_SHIFT, _SQUARES = 0.01, 0.2, (0.5, 1.6)
_FARTHEST_DRAW = 4.5  # in sds; a Gaussian's thousands of draws stay within it
_THINNEST = 1e-6  # the smallest sd, over that of the coefficient; below it there is only rounding
_CORRELATION_TIME = 3  # of a pilot's draws, which inflates what chance alone gives
_LEAST_SHARE = 1e-3  # the few rows that do feel a direction get boxes under six times too wide
_WORTHWHILE = 0.1  # of a coefficient's variance, that the factors must explain to be used for it


class Position(NamedTuple):
    """Where a point lies in the region."""

    u: np.ndarray  # divided by √len(u)
    e: np.ndarray
    radii: np.ndarray  # one for each stratum: ρ_0, then each ρ_k if any coefficient is indexed
    inside: bool
    along: np.ndarray  # each of the region's landmarks


@dataclass
class Region:
    """The points whose radii are all within ``limits``."""

    anchor: np.ndarray
    whitening: np.ndarray  # (factors, coefficients): u = whitening·h
    loadings: np.ndarray  # the same shape
    sd: np.ndarray  # of each e_k; empty if no coefficient is indexed
    least_precision: np.ndarray  # the posterior's precision is at least this along each e_k
    limits: np.ndarray
    watched: np.ndarray  # 1 / sd, or 0 where only direct rows, or none, read a coefficient
    frozen: np.ndarray  # the coefficients that never moved in the pilot run, and must not
    spreads: np.ndarray  # the sd of each factor; their squares average 1
    # ρ_0 is also at least each |landmarks·u|; see ``landmarks.py``.
    landmarks: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))

    @classmethod
    def point(cls, anchor: np.ndarray) -> "Region":
        """Return the region that holds nothing but its anchor."""
        none, no_factors = np.empty(0), np.empty((0, len(anchor)))
        frozen = np.arange(len(anchor))
        return cls(anchor, no_factors, no_factors, none, none, np.zeros(1), none, frozen, none)

    @classmethod
    def around(
        cls,
        phis: np.ndarray,
        is_dense: np.ndarray,
        escape: float,
        margin: float,
        hessian: Any = None,
        is_free: np.ndarray | np.bool_ = np.False_,
    ) -> "Region":
        """Fit a region to draws of φ. A point falls outside with probability about ``escape``.

        It is ``margin`` times wider still, for proposals that are wider than the draws. With the rows'
        ``hessian``, it is widest in the directions that they hardly feel. It sets no limit to dense
        coefficients that are marked in ``is_free``.
        """
        n, size = phis.shape
        moves = np.ptp(phis, axis=0) > 0
        anchor = np.where(moves, phis.mean(axis=0), phis[0])
        h, dense, indexed = phis - anchor, is_dense & moves & ~is_free, ~is_dense & moves
        whitening, loadings = np.zeros((2, dense.sum(), size))
        whitening[:, dense], loadings[:, dense] = _whiten(h[:, dense])
        if indexed.any():
            whitening, loadings = _add_indexed(h, indexed, whitening, loadings)
        turn, spreads = _by_influence(loadings, hessian)
        whitening = turn @ whitening * spreads[:, None]
        loadings = turn @ loadings / spreads[:, None]
        u, r = h @ whitening.T, max(len(whitening), 1)
        freedom = r**2 / max((spreads**4).sum(), 1)  # Satterthwaite's, for a sum of unequal squares
        # Draws look smaller than they are in a whitening that was fitted to them.
        typical = np.sqrt(chdtri(freedom, escape) / freedom / (1 - r / n))
        limits = np.array(
            [max(typical, _BEYOND_FACTORS * np.linalg.norm(u, axis=1).max() / np.sqrt(r))]
        )
        sd = watched = least_precision = np.empty(0)
        if not is_dense.all():
            e = (h - u @ loadings) * indexed
            e /= 1 - r / n * loadings.any(axis=0)  # as a regression's errors on new draws
            sd = np.maximum(np.sqrt((e**2).mean(axis=0)), _THINNEST * h.std(axis=0) * indexed)
            watched = np.divide(1, sd, out=np.zeros(size), where=indexed)
            least_precision = watched**2 / _largest_correlation(e[:, indexed] * watched[indexed])
            typical = -ndtri(escape / (2 * max(indexed.sum(), 1)))
            limits = np.append(
                limits, np.maximum(typical, BEYOND_GROUPS * np.abs(e * watched).max(axis=0))
            )
        return cls(
            anchor,
            whitening,
            loadings,
            sd,
            least_precision,
            margin * limits,
            watched,
            np.flatnonzero(~moves & ~is_free),
            spreads,
        )

    def within(self, anchor: np.ndarray, places: np.ndarray) -> "Region":
        """Return this region of φ[places] as one of φ. Only direct rows read the other coefficients."""

        def spread(array: np.ndarray, rest: float | np.ndarray = 0.0) -> np.ndarray:
            whole = np.zeros((*array.shape[:-1], len(anchor))) + rest
            whole[..., places] = array if array.shape[-1] else 0
            return whole

        limits = np.append(self.limits[0], spread(self.limits[1:]))
        return Region(
            spread(self.anchor, anchor),
            spread(self.whitening),
            spread(self.loadings),
            spread(self.sd),
            spread(self.least_precision),
            limits,
            spread(self.watched),
            places[self.frozen],
            self.spreads,
        )

    def locate(self, phi: np.ndarray) -> Position:
        """Return the position of φ."""
        shape = self.whitening, self.loadings, self.landmarks, self.watched, self.limits
        return Position(*located(phi - self.anchor, *shape, self.frozen))

    def holds(self, phis: np.ndarray) -> bool:
        """Say whether new draws are centred on the anchor and as spread as expected."""
        positions = [self.locate(phi) for phi in phis]
        if np.mean([not p.inside for p in positions]) > _MOST_OUTSIDE:
            return False
        blocks = [np.array([p.u for p in positions]) * np.sqrt(len(self.whitening))]
        if self.watched.any():
            blocks.append(np.array([p.e * self.watched for p in positions])[:, self.watched > 0])
        return all(
            np.mean(z.mean(axis=0) ** 2) < _LARGEST_SHIFT
            and _SQUARES[0] < np.mean(z**2) < _SQUARES[1]
            for z in blocks
            if z.size
        )


@jit
def located(
    h: np.ndarray,
    whitening: np.ndarray,
    loadings: np.ndarray,
    landmarks: np.ndarray,
    watched: np.ndarray,
    limits: np.ndarray,
    frozen: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool, np.ndarray]:
    """Do ``Region.locate`` for a displacement from the anchor."""
    (u, e), radii, inside = split_displacement(whitening, loadings, h), np.empty(len(limits)), True
    along, shared = np.empty(len(landmarks)), math.sqrt(dot(u, u) / max(len(u), 1))
    for k in range(len(along)):
        along[k] = dot(landmarks[k], u)
        shared = max(shared, abs(along[k]))
    for f in range(len(u)):
        u[f] /= math.sqrt(len(u))
    for b in range(len(radii)):
        radii[b] = abs(e[b - 1]) * watched[b - 1] if b else shared
        inside &= radii[b] <= limits[b]
    for k in frozen:
        inside &= h[k] == 0
    return u, e, radii, inside, along


def _largest_correlation(z: np.ndarray) -> float:
    """Return the largest eigenvalue of standardised draws' covariance, over what chance gives."""
    n, size = z.shape
    largest = np.linalg.eigvalsh(z @ z.T if n < size else z.T @ z).max(initial=0) / n
    return max(largest / (1 + np.sqrt(size / n)) ** 2, 1.0)


def _whiten(h: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a square whitening of the draws ``h``, and the loadings that undo it."""
    if h.shape[1] == 0:
        return np.empty((0, 0)), np.empty((0, 0))
    sd = h.std(axis=0)
    _, spreads, directions = np.linalg.svd(h / sd, full_matrices=False)
    # Coefficients that are functions of each other leave directions that are thin and long-tailed.
    longest = np.abs(h / sd @ directions.T).max(axis=0)
    spreads = np.maximum(
        spreads / np.sqrt(len(h)), np.maximum(longest / _FARTHEST_DRAW, _THINNEST / 10)
    )[:, None]
    return directions / sd / spreads, directions * sd * spreads


def _by_influence(loadings: np.ndarray, hessian: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return a rotation of whitened factors, and the sds for them that make the bounds tightest.

    Let the rows give the share λ_f of factor f's precision. With variances v, the product of ρ_0² and
    the rows' total s_i0² is in proportion to Σ v_f × Σ λ_f / v_f, which is least at v_f = √λ_f. So
    weights that a prior shrinks away, whose tails are heavy too, hardly count.
    """
    if hessian is None or not (seen := np.nan_to_num(loadings @ (hessian @ loadings.T))).any():
        return np.eye(len(loadings)), np.ones(len(loadings))
    shares, directions = np.linalg.eigh(seen)
    variances = np.sqrt(abs(shares / abs(shares).max()).clip(_LEAST_SHARE))
    return directions.T, np.sqrt(variances / variances.mean())


def _add_indexed(
    h: np.ndarray, indexed: np.ndarray, whitening: np.ndarray, loadings: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Take out of the indexed coefficients what they share with the dense ones and each other.

    An intercept and its group effects are each far less certain than their sum.
    """
    x = h[:, indexed]
    slopes = _regression(h @ whitening.T, x)
    shared = _shared_directions(x - h @ whitening.T @ slopes, _THINNEST * x.std(axis=0))
    # They act on what the dense factors leave of the indexed coefficients.
    more = -(shared @ slopes.T) @ whitening
    more[:, indexed] += shared
    whitening, loadings = np.vstack([whitening, more]), np.vstack([loadings, np.zeros_like(more)])

    u = h @ whitening.T
    slopes = _regression(u, x)
    # Slopes that explain little of a coefficient are mostly noise, and would only add to s_i0.
    fitted, by_chance = u @ slopes, _CORRELATION_TIME * len(slopes) / len(h)
    worthwhile = fitted.var(axis=0) > (_WORTHWHILE + by_chance) * (x - fitted).var(axis=0)
    loadings[:, indexed] = slopes * worthwhile
    return whitening, loadings


def _regression(u: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(u, x, rcond=1e-3)[0]  # u is whitened, so smaller directions are empty


def _shared_directions(x: np.ndarray, least_sd: np.ndarray) -> np.ndarray:
    """Return the principal components of draws that stand above chance, each scaled to an sd of 1."""
    (n, size), sd = x.shape, np.maximum(x.std(axis=0), least_sd)
    z = x / sd
    variances, vectors = np.linalg.eigh(z @ z.T / n if n < size else z.T @ z / n)
    by_chance = (1 + np.sqrt(_CORRELATION_TIME * size / n)) ** 2  # Marchenko and Pastur's edge
    kept = np.flatnonzero(variances > by_chance)[-_MOST_SHARED_DIRECTIONS:]
    variances = variances[kept, None]
    directions = vectors[:, kept].T @ z if n < size else vectors[:, kept].T
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    # A direction cancels something only in coefficients that the directions mostly explain.
    explained = directions**2 * variances
    is_strong = explained[:, explained.sum(axis=0) > 1 / 2].sum(axis=1) > 1 / 4
    return (directions / sd / np.sqrt(variances))[is_strong]
