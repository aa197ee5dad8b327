"""The life of a chain, which is the same for every method: start, tune, draw."""

import math
from typing import Any, Protocol, cast

import numpy as np

from pymc_tall.chains.watch import Watch
from pymc_tall.fit.result import Setup
from pymc_tall.kernels.propose.adaptation import steps_needed
from pymc_tall.rows.memory import THREADS

# The steps a draw are tuned on windows of draws that double. One noisy window may not raise them far.
_FIRST_WINDOW, _LONGEST_WINDOW, _MOST_GROWTH = 50, 300, 4
_WATCHED = 10_000  # parameters at most, so that a window stays small
_PATIENCE = 20  # tuning draws in which other step methods may catch up with a dispersed chain


class Chain(Protocol):
    """What a method does for one chain. It starts out tuning."""

    @property
    def theta(self) -> np.ndarray:
        """The current θ."""

    def advance(self, steps: int) -> dict[str, Any]:
        """Take some steps, and return the stats of the draw that they make."""

    def stop_tuning(self) -> None:
        """Freeze all settings."""


class Movable(Chain, Protocol):
    """A chain that can take turns with other step methods."""

    def move_to(self, theta: np.ndarray) -> bool:
        """Go to θ, if that is possible, and say whether it is."""


class Recipe:
    """The settings that all chains of a method start from. It is the one way to build a chain."""

    setup: Setup
    tuned = True  # whether tuning chooses the proposal's size
    correlation = 0.45  # between draws, that tuning aims at: an ESS near 1,500 from 4 × 1,000
    first_steps, fewest_steps, most_steps = 1, 1, 1000  # in a draw; more would seem like a hang
    tuning_draws = math.inf  # after so many, a dispersed chain is tuned, and stands still
    threads = THREADS  # that a chain may use
    held: np.ndarray | None = None  # marks what other step methods move; chains are then Movable

    def chain(self, theta: np.ndarray, rng: np.random.Generator) -> Chain:
        """Return a chain at θ."""
        raise NotImplementedError

    def dispersed(self, rng: np.random.Generator) -> Chain:
        """Return a chain at a draw from the proxy posterior."""
        return self.chain(rng.choice(self.setup.fit.pilot.thetas), rng)

    def details(self) -> list[tuple[str, str]]:
        """Return the method's lines of the plan."""
        return []

    def refills(self) -> float:
        """Return the passes made so far just to fetch random rows."""
        proxy = self.setup.proxy
        return sum(term.rows.refills * term.rows.n / proxy.n_rows for term in proxy.terms)


class Life:
    """One chain. With no ``start`` it is dispersed, and with no ``steps`` a draw they are tuned."""

    def __init__(
        self,
        recipe: Recipe,
        name: str,
        rng: np.random.Generator,
        start: np.ndarray | None = None,
        steps: int | None = None,
    ) -> None:
        """The NaNs in a ``start`` are dispersed."""
        if start is not None and np.isnan(start).any():
            dispersed = recipe.setup.fit.to_model(rng.choice(recipe.setup.fit.pilot.thetas))
            start = np.where(np.isnan(start), dispersed, start)
        self._start_was_given = start is not None
        if recipe.held is not None:  # more steps would not make the other methods mix
            steps = steps or recipe.first_steps
        self._recipe, self._rng, self._refilled = recipe, rng, recipe.refills()
        self._chain = (
            recipe.dispersed(rng)
            if start is None
            else recipe.chain(recipe.setup.fit.from_model(start), rng)
        )
        self._watch, self._tuning = Watch(name, recipe.tuned), True
        self._steps, self._window_length = (
            steps or recipe.first_steps,
            0 if steps else _FIRST_WINDOW,
        )
        self._window: list[np.ndarray] = []
        self._draws, self._enough = 0, recipe.tuning_draws if start is None else math.inf
        # Discrete values alone may rightly never move.
        still = recipe.setup.model.parameters.is_discrete
        self._must_move = not (still if recipe.held is None else still | recipe.held).all()

    def stop_tuning(self) -> None:
        """Freeze all settings."""
        self._tuning = False
        self._chain.stop_tuning()

    def draw_given(self, theta: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        """Do ``draw`` from the θ that other step methods have left."""
        chain = cast(Movable, self._chain)
        if self._draws or not chain.move_to(np.where(self._recipe.held, theta, chain.theta)):  # type: ignore[arg-type]
            chain.move_to(theta)
        self._draws += 1
        if self._tuning and self._draws <= _PATIENCE:
            return chain.theta, {"rows_read": 0, "accepted": 0.0, "warning": None}
        return self._advance()

    def draw(self) -> tuple[np.ndarray, dict[str, Any]]:
        """Return the next θ, in the model's own coordinates, and its stats."""
        if self._tuning and self._draws >= self._enough:
            return self._last[0], self._last[1] | {"rows_read": 0, "full_passes": 0, "n_steps": 0}
        self._last: tuple[np.ndarray, dict[str, Any]] = self._advance()
        self._draws += 1
        return self._last

    def _advance(self) -> tuple[np.ndarray, dict[str, Any]]:
        recipe, before = self._recipe, self._chain.theta
        stats, theta = self._chain.advance(self._steps), self._chain.theta
        if passes := recipe.refills() - self._refilled:
            self._refilled += passes
            stats["full_passes"] += round(passes)
            stats["rows_read"] += round(passes * recipe.setup.proxy.n_rows)
        moved = before is not theta and not np.array_equal(before, theta) or not self._must_move
        stats["warning"] = None if self._tuning else self._watch.warning(moved, stats)
        if self._tuning and self._watch.needs_restart(moved):
            self._chain, self._draws = recipe.dispersed(self._rng), 0
            if self._start_was_given:
                stats["warning"], self._start_was_given = self._watch.left_its_start(), False
        elif self._tuning and self._window_length:
            self._tune_steps(theta)
        return recipe.setup.fit.to_model(theta), stats

    def _tune_steps(self, theta: np.ndarray) -> None:
        self._window.append(theta[:: 1 + len(theta) // _WATCHED].copy())
        if len(self._window) == self._window_length:
            recipe = self._recipe
            needed = steps_needed(np.array(self._window), self._steps, recipe.correlation)
            self._steps = min(
                max(needed, recipe.fewest_steps), _MOST_GROWTH * self._steps, recipe.most_steps
            )
            self._window, self._window_length = [], min(2 * self._window_length, _LONGEST_WINDOW)
