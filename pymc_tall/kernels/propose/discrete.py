"""Moves for discrete parameters, which θ holds as whole numbers.

A flip alone seldom succeeds on tall data: the continuous parameters fit the old value to a
thousandth. So each value z of the discrete parameters has a Gaussian fit (m, A) of the continuous
ones, and a move from z to z′ carries those along, to m′ + A′A⁻¹(θ − m). This is a reversible
jump (Green 1995) with the Jacobian |A′| / |A|. A poor fit costs acceptances, never correctness.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pymc_tall.kernels.density import Density, add_base, coefficients_at
from pymc_tall.kernels.laplace import Gaussian, laplace
from pymc_tall.kernels.propose.metric import DenseMetric
from pymc_tall.kernels.propose.proposal import Moves, State

MOST_CARRIED = 200  # continuous parameters in one fit: it costs a few gradients for each
_FEW_VALUES = 32  # up to this many are proposed uniformly, as they may have no order
_WIDEST = 2**30  # of a step among more values
_CACHE = 2**23  # entries of each of the fits' matrices, or 64 MB
_MOST_MOVES = 500  # in a sweep; more steps a draw make up for the rest
# The shares of moves that swap two entries, as for rival predictors, and that step by one.
_SWAPS, _UNIT_STEPS = 0.2, 0.1


class Discrete(NamedTuple):
    """Where the discrete parameters lie in θ, and the values that each was seen to allow."""

    places: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    is_scale: np.ndarray  # for each entry of θ: a group scale, which must not be maximised
    linked: list[np.ndarray]  # for each: the continuous parameters that it switches or governs

    @classmethod
    def of(
        cls, prior: Density, theta: np.ndarray, places: np.ndarray, is_scale: np.ndarray
    ) -> "Discrete":
        """Step away from θ until the prior ends."""

        def end(k: int, sign: int) -> float:
            moved, reach = theta.copy(), 0
            while reach < _WIDEST:
                further = reach + 1 if reach < _FEW_VALUES else 2 * reach
                moved[k] = theta[k] + sign * further
                if State.at(prior, moved).logp == -math.inf:
                    break
                reach = further
            return theta[k] + sign * reach

        lowest, highest = (np.array([end(k, sign) for k in places]) for sign in (-1, 1))
        linked = [_linked(prior, theta, k, ends) for k, *ends in zip(places, lowest, highest)]
        return cls(places, lowest, highest, is_scale, [np.setdiff1d(x, places) for x in linked])

    def neighbour(self, theta: np.ndarray, own: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Change θ at one or two of ``places[own]``. The way back is just as likely."""
        kind, first, second, size, side = rng.random(5)
        j, new = own[int(first * len(own))], theta.copy()
        k, span, sign = self.places[j], self.highest[j] - self.lowest[j], 1 - 2 * (side < 0.5)
        if kind < _SWAPS and len(own) > 1:
            other = self.places[own[int(second * len(own))]]
            new[k], new[other] = theta[other], theta[k]
        elif kind > 1 - _UNIT_STEPS or not span:  # other parameters may have moved the ends
            new[k] += sign
        elif span >= _FEW_VALUES:  # any order of magnitude
            new[k] += sign * math.floor(span**size)
        elif 0 <= (position := theta[k] - self.lowest[j]) <= span:
            new[k] = self.lowest[j] + (position + 1 + math.floor(size * span)) % (span + 1)
        return new


def _linked(prior: Density, theta: np.ndarray, k: int, ends: Sequence[float]) -> np.ndarray:
    """Return the entries of θ whose prior, or whose effect on φ, changes with entry k."""
    rng = np.random.default_rng(0)
    v, gradients = rng.normal(size=len(coefficients_at(prior, theta))), np.zeros((2, len(theta)))
    for value, gradient in zip(
        (theta[k], max(ends, key=lambda end: abs(end - theta[k]))), gradients
    ):
        add_base(prior, np.where(np.arange(len(theta)) == k, value, theta), v, gradient)
    return np.flatnonzero(gradients[0] != gradients[1])


class Flips(Moves):
    """Metropolis moves of the discrete parameters on a density. ``held`` entries stay as they are.

    Where they are few, one fit covers the linked parameters and the others that there is room for.
    Otherwise a move fits only those that are linked to the entries that it changes.
    """

    def __init__(
        self, density: Density, discrete: Discrete, near: np.ndarray, held: np.ndarray
    ) -> None:
        super().__init__(density)
        self._discrete, self._near = discrete, near
        self._own = np.flatnonzero(~held[discrete.places])
        self._linked = [places[~held[places]] for places in discrete.linked]
        bits = np.log2(1 + discrete.highest - discrete.lowest)[self._own].clip(min=1)
        self._moves = min(math.ceil(bits.sum()), _MOST_MOVES)
        moving = np.setdiff1d(np.flatnonzero(~held), discrete.places)
        linked = np.unique(np.concatenate(self._linked))
        self._carried = next((x for x in (moving, linked) if len(x) <= MOST_CARRIED), linked[:0])
        self.carries_all = len(self._carried) == len(moving)
        self._fit: Callable = lru_cache(_CACHE // max(len(self._carried), 32) ** 2)(self._new_fit)
        self._sds: Callable = lru_cache(_CACHE // 32**2)(self._new_sds)
        if len(self._carried):  # every fit starts from it, so that it is a function of z alone
            self._first = laplace(self._objective, near, self._carried, discrete.is_scale)

    def _objective(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        return self._at(theta)[1:]

    def _new_fit(self, z: bytes) -> Gaussian:
        theta = self._first.mode.copy()
        theta[self._discrete.places] = np.frombuffer(z)
        return laplace(self._objective, theta, self._carried, self._discrete.is_scale, self._first)

    def _local_fit(self, theta: np.ndarray, places: np.ndarray) -> Gaussian:
        """Fit some parameters given the rest of θ. It must not depend on where they are now."""
        start = theta.copy()
        start[places] = self._near[places]
        return laplace(self._objective, start, places, self._discrete.is_scale)

    def _fits(self, old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, list[Gaussian]]:
        """Return the parameters that a move carries, and their fits at its two ends."""
        z = self._discrete.places
        if len(self._carried):
            return self._carried, [self._fit(theta[z].tobytes()) for theta in (old, new)]
        places = np.unique(
            np.concatenate([self._linked[j] for j in np.flatnonzero(old[z] != new[z])])
        )
        if not 0 < len(places) <= _FEW_VALUES:
            return places[:0], []
        return places, [self._local_fit(theta, places) for theta in (old, new)]

    def sweep(self, state: State, rng: np.random.Generator) -> State:
        """Make about one move for each bit of the discrete parameters."""
        for _ in range(self._moves):
            theta, log_jacobian = self._discrete.neighbour(state.theta, self._own, rng), 0.0
            if (theta == state.theta).all():
                continue
            places, fits = self._fits(state.theta, theta)
            if fits:
                old, new = fits
                white = old.inverse @ (theta - old.mode)[places]
                theta[places] = new.mode[places] + new.scale * (new.matrix @ white)
                log_jacobian = new.log_volume - old.log_volume
            state = self._decide(state, theta, log_jacobian, rng)
        return state

    def _new_sds(self, j: int, value: float) -> np.ndarray:
        theta = self._near.copy()
        theta[self._discrete.places[j]] = value
        return self._local_fit(theta, self._linked[j]).scale

    def metric(self, theta: np.ndarray, rest: DenseMetric) -> DenseMetric:
        """Return the metric that fits the discrete values in θ, given one for the ``rest``."""
        scale, z = rest.scale.copy(), theta[self._discrete.places]
        if len(self._carried):
            fit = self._fit(z.tobytes())
            scale[self._carried] = fit.scale
            return DenseMetric(scale, self._carried, fit.matrix)
        for j, places in enumerate(self._linked):
            if 0 < len(places) <= _FEW_VALUES:
                scale[places] = self._sds(j, z[j])
        return DenseMetric.diagonal(scale)
