"""The effects' posterior given the hyperparameters, as a Gaussian with a sparse factor.

With the rows as a quadratic in φ of curvature H, and J = ∂φ/∂u, its precision is Q = Q_prior + JᵀHJ.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_tall.fit.cost import ROUNDS
from pymc_tall.fit.effects.factor import factors
from pymc_tall.fit.effects.structure import Structure
from pymc_tall.fit.effects.target import Target
from pymc_tall.fit.probing import FEW_PROBES, with_entry
from pymc_tall.kernels.cholesky import Pattern, solve_lower, solve_upper
from pymc_tall.kernels.optimise import SHORTENINGS

# If one sd of a parameter changes log precisions by c, a spline saves Σc²/2 of its own precision.
_WORTHWHILE = 0.4
# An effect's curvature at one point may be 0 or negative, so it is held above this share of the sum
# of its parts' sizes; and its sd may grow by this factor from one estimate to the next.
_LEAST_CURVATURE, _MOST_GROWTH = 0.25, 30
_CLOSE = 0.1  # sds in each effect, at which Newton's method stops
_SHORT = 1e-3  # of an sd: a step over which any curvature is constant, yet far above rounding
_LEAST_PIVOT = 1e-13  # below it there is only rounding


class Gaussian(NamedTuple):
    """In the terms of ``kernels/transport.py``, and in the order of the factor's columns."""

    columns: Pattern
    entries: np.ndarray  # L
    d: np.ndarray
    s: np.ndarray
    mean: np.ndarray
    shrinkages: np.ndarray  # of each mean that the prior constrains

    def colour(self, white: np.ndarray) -> np.ndarray:
        """Return R⁻¹·white."""
        return self.s * solve_upper(self.columns, self.entries, self.d * white)

    def whiten_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Return R⁻ᵀ·gradient."""
        return self.d * solve_lower(self.columns, self.entries, self.s * gradient)

    def numbers(self, origin: np.ndarray) -> np.ndarray:
        """Return L, the log shrinkages, log d, log s and b = R (mean − origin)."""
        x = (self.mean - origin) / self.s
        b = (x + sparse.csr_array((self.entries, *self.columns[::-1]), (len(x),) * 2) @ x) / self.d
        return np.concatenate([self.entries, *map(np.log, (self.shrinkages, self.d, self.s)), b])


class Conditional:
    """Makes Gaussians of one pattern, near a centre.

    The rows are expanded at a draw and its mirror image. ``sds`` are given all else for the
    parameters in the factor, and marginal for the others.
    """

    def __init__(
        self,
        target: Target,
        structure: Structure,
        centre: np.ndarray,
        draw: np.ndarray,
        sds: np.ndarray,
    ) -> None:
        self.structure, self.centre, self.sds = structure, structure.summed(centre), sds
        self._target, self.places = target, np.flatnonzero(structure.is_inside)
        # Without rows, the base holds the likelihood. Only short steps see its thin ridges.
        self._is_in_base = not (target.model.terms or structure.constrained)
        self._steps = sds * (_SHORT if self._is_in_base else 1)
        self._noise = (
            self._steps * structure.is_inside * target.job.rng.choice([-1.0, 1.0], len(sds))
        )
        self._phis = target.model.coefficients(np.array([draw, 2 * centre - draw]))
        self._slope, self.curvature = target.gradient(self._phis), target.curvature(self._phis)
        self._jacobian, prior = self.slopes(self.centre)
        self._is_moved, self.in_rows = np.diff(self._jacobian.indptr) > 0, np.empty(0, int)
        self._ridge = (_MOST_GROWTH * sds[self.places]) ** -2
        self._ridge *= abs(self.diagonals(self.centre)).sum(axis=0) < self._ridge
        is_last, found = ~structure.is_effect[self.places], None
        for factor in factors(
            self._jacobian, prior, self.curvature, target.job.tables, is_last, structure.is_tied
        ):
            self._factor, self.order = factor, self.places[factor.order]
            self._kept = self.curvature * factor.kept
            if found := self.at(self.centre):
                break
        ones, own = np.ones(len(self.order)), self.centre[self.order]
        plain = Gaussian(self._factor.columns, np.empty(0), ones, sds[self.order], own, ones[:0])
        self.gaussian = found or self._finished(plain, self.centre, self.centre)
        self.in_rows = self._changing_the_rows()

    def _of_prior(self, theta: np.ndarray) -> np.ndarray:
        """Return the prior's gradient, averaged over the noise."""
        both = sum(self.structure.outputs(theta + x) for x in (self._noise, -self._noise))
        return np.asarray(both)[len(self._is_moved) :][self.places] / 2

    def slopes(self, theta: np.ndarray) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return J and Q_prior."""
        return self.structure.slopes(theta, self._steps)

    def _moved_to(self, theta: np.ndarray) -> np.ndarray:
        """Return the two values of φ, with those coefficients of θ that no effect moves."""
        phi = self.structure.outputs(theta)[: len(self._is_moved)]
        return np.where(self._is_moved, self._phis, phi)

    def _is_off_centre(self, theta: np.ndarray) -> bool:
        """Say whether the rows must be expanded again."""
        return bool((theta != self.centre)[self.in_rows].any())

    def _changing_the_rows(self) -> np.ndarray:
        """Return the parameters that change H much, as a noise's scale does if groups are tiny."""
        noise = np.sign(self._noise)[self.places] * self.gaussian.s[np.argsort(self.order)]
        step, found = self._jacobian @ noise, []

        def bends(theta: np.ndarray) -> np.ndarray:
            middle = self._moved_to(theta).mean(axis=0)
            change = self._target.gradient([middle - step]) - self._target.gradient([middle + step])
            return change @ self._jacobian * noise / 2

        here, is_offset = bends(self.centre), np.zeros(len(self._is_moved), bool)
        for term in self._target.model.terms:  # effects make up for an intercept, so H stays
            (predictor, _, coefficient), indexed = term.design.dense.T, term.design.indexed[:, 0]
            with_effects = np.union1d(indexed, predictor[self._is_moved[coefficient]])
            is_offset[coefficient] |= np.isin(predictor, with_effects)
        for k in np.flatnonzero(self.structure.is_small & ~self.structure.is_inside):
            theta = self.centre + self.sds * (np.arange(len(self.sds)) == k)
            if (self._moved_to(theta) != self._moved_to(self.centre))[:, ~is_offset].any():
                found += [k] * bool(((bends(theta) - here) ** 2).sum() > _WORTHWHILE)
        return np.array(found, int)

    def diagonals(self, theta: np.ndarray) -> np.ndarray:
        """Return the rows' and the prior's part in each effect's precision."""
        (jacobian, prior), curvature = self.slopes(theta), self.curvature
        if self._is_off_centre(theta):
            curvature = self._target.curvature(self._moved_to(theta))
        return np.array([curvature.diagonal() @ jacobian.power(2), prior.diagonal()])

    def at(self, theta: np.ndarray, start: np.ndarray | None = None) -> Gaussian | None:
        """Return the Gaussian at the hyperparameters of θ, if there is one. Its mean is near ``start``.

        The prior is expanded at the centre, so the result is smooth in the hyperparameters even if
        the prior has kinks. Where φ is not linear in the effects, Newton's method takes a few steps.
        """
        if self._is_in_base:
            return self._at_mode(theta, start)
        outputs, size, places = self.structure.outputs, len(self._is_moved), self.places
        slope, curvature, anchor = self._slope, self._kept, self._phis.mean(axis=0)
        if self._is_off_centre(theta):
            slope = self._target.gradient(phis := self._moved_to(theta))
            curvature = self._target.curvature(phis) * self._factor.kept
        (jacobian, prior), u, phi = self.slopes(theta), theta.copy(), outputs(theta)[:size]
        of_prior = self._of_prior(theta)

        def height(u: np.ndarray) -> float:
            move, change = (u - theta)[places], outputs(u)[:size] - anchor
            return (of_prior - prior @ move / 2) @ move + (slope - curvature @ change / 2) @ change

        for step in range(ROUNDS):
            if not (gaussian := self._gaussian(jacobian.T @ (curvature @ jacobian), prior)):
                return None
            of_rows = (slope - curvature @ (phi - anchor)) @ jacobian
            new = self._stepped(
                gaussian, of_prior - prior @ (u - theta)[places] + of_rows, u, theta
            )
            error = phi + jacobian @ (new - u)[places] - outputs(new)[:size]
            if error @ (curvature @ error) < 1 + _CLOSE**2 * len(places):
                return self._finished(gaussian, theta, new)
            if not step and start is not None:
                u = with_entry(theta, self.order, start)
            else:  # where φ is curved, a whole step may overshoot, and the next one further still
                u = max((u + share * (new - u) for share in SHORTENINGS[:FEW_PROBES]), key=height)
            jacobian, phi = self.slopes(u)[0], outputs(u)[:size]
        return self._finished(gaussian, theta, theta) if gaussian and start is None else None

    def _stepped(
        self, gaussian: Gaussian, gradient: np.ndarray, u: np.ndarray, theta: np.ndarray
    ) -> np.ndarray:
        """Take Newton's step from u. Each constrained mean is kriged back to where it is in θ."""
        u = u.copy()
        u[self.order] += gaussian.colour(gaussian.whiten_gradient(gradient[self._factor.order]))
        for where in self.structure.constrained:
            ones = (where.start <= self.order) & (self.order < where.stop)
            towards = gaussian.colour(gaussian.whiten_gradient(1.0 * ones))
            u[self.order] -= towards * (u - theta)[where].sum() / towards[ones].sum()
        return u

    def _at_mode(self, theta: np.ndarray, start: np.ndarray | None) -> Gaussian | None:
        """Do ``at`` by Newton's method on the base alone."""
        u = theta.copy() if start is None else with_entry(theta, self.order, start)
        for _ in range(2 * ROUNDS):
            prior = self.slopes(u)[1]
            if not (gaussian := self._gaussian(0 * prior, prior)):
                break
            last, gradient = u, self._of_prior(u)
            u = self._stepped(gaussian, gradient, u, theta)
            if gradient @ (u - last)[self.places] < _CLOSE**2:
                return self._finished(gaussian, theta, u)
        return None

    def _finished(self, gaussian: Gaussian, theta: np.ndarray, mean: np.ndarray) -> Gaussian:
        """The factor lacks a constraint on a mean, so shrink that mean by the ratio of its sds."""
        outputs, shrinkages = self.structure.outputs, []
        for where in self.structure.constrained:
            ones = np.zeros(len(theta))
            ones[where] = 1
            step = ones * np.linalg.norm(gaussian.whiten_gradient(ones[self.order])) / ones.sum()
            precision = (outputs(theta - step) - outputs(theta + step))[-len(ones) :] @ step / 2
            shrinkages.append((1 + abs(precision)) ** -0.5)
        return gaussian._replace(mean=mean[self.order], shrinkages=np.array(shrinkages))

    def _gaussian(self, of_rows: sparse.csr_array, prior: sparse.csr_array) -> Gaussian | None:
        parts = np.array([of_rows.diagonal(), prior.diagonal()])
        diagonal = np.maximum(parts.sum(axis=0), _LEAST_CURVATURE * abs(parts).sum(axis=0))
        s = (diagonal + self._ridge)[self._factor.order] ** -0.5
        entries, pivots = self._factor.of(of_rows + prior, s)
        if not ((pivots > _LEAST_PIVOT).all() and np.isfinite(np.log(s)).all()):
            return None
        return Gaussian(self._factor.columns, entries, pivots**-0.5, s, s, s[:0])

    def product(self, white: np.ndarray) -> np.ndarray:
        """Multiply by the precision of w at the centre, with the rows' ties that the factor lacks."""
        step, order, out = np.empty(len(self.order)), self._factor.order, white.copy()
        step[order] = self.gaussian.colour(white[self.order])
        moved = self._jacobian @ step
        lacking = (self.curvature @ moved - self._kept @ moved) @ self._jacobian
        out[self.order] += self.gaussian.whiten_gradient(lacking[order])
        return out
