"""Drive one chain, in the same way for every method: start, tune, draw."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pymc_tall.chains.mode_jumps import ModeJumps, Modes
from pymc_tall.chains.recipe import Chain, Recipe
from pymc_tall.chains.watch import Watch
from pymc_tall.kernels.density import in_model
from pymc_tall.kernels.propose.adaptation import steps_needed

# The steps a draw are tuned on windows of draws that double. One noisy window may not raise them far.
_FIRST_WINDOW, _LONGEST_WINDOW, _MOST_GROWTH = 50, 300, 4
_WATCHED = 10_000  # parameters at most, so that a window stays small
_PATIENCE = 20  # tuning draws in which other step methods may catch up with a dispersed chain


class ChainDriver:
    """One chain, which has a recipe for each mode.

    With no ``start`` it is dispersed, and with no ``steps`` a draw they are tuned. With ``modes``,
    it jumps between them.
    """

    def __init__(
        self,
        recipes: Sequence[Recipe],
        first: int,
        modes: Modes | None,
        name: str,
        rng: np.random.Generator,
        start: np.ndarray | None = None,
        steps: int | None = None,
    ) -> None:
        """The NaNs in a ``start`` are dispersed."""
        self._recipes, self._modes, self._rng, self._tuning = recipes, modes, rng, True
        recipe, self._start_was_given = recipes[first], start is not None
        if start is not None:
            if np.isnan(start).any():
                start = np.where(np.isnan(start), recipe.setup.to_model(recipe.start(rng)), start)
            recipe = recipes[first := modes.label(start, rng) if modes else first]
        if recipe.held is not None:  # more steps would not make the other methods mix
            steps = steps or recipe.first_steps
        self._mode, self._refilled = first, recipe.refills()
        self._jumps = ModeJumps(modes, rng) if modes else None
        self._chains: dict[int, Chain] = {}
        self._enter(first, recipe.start(rng) if start is None else recipe.setup.from_model(start))
        self._watch = Watch(name, recipe.tuned)
        self._steps = steps or recipe.first_steps
        self._window_length = 0 if steps else _FIRST_WINDOW
        self._window: list[np.ndarray] = []
        self._draws = 0
        self._enough = recipe.tuning_draws if start is None and not modes else math.inf
        # Discrete values alone may rightly never move.
        still = recipe.setup.model.parameters.is_discrete
        self._must_move = not (still if recipe.held is None else still | recipe.held).all()

    @property
    def _recipe(self) -> Recipe:
        return self._recipes[self._mode]

    @property
    def _chain(self) -> Chain:
        return self._chains[self._mode]

    def _enter(self, mode: int, theta: np.ndarray) -> None:
        """Go to a θ in the coordinates of a mode."""
        self._mode = mode
        if mode in self._chains:
            self._chain.move_to(theta)
            return
        chain = self._chains[mode] = self._recipe.chain(theta, self._rng)
        chain.log_share = partial(self._modes.log_share, mode) if self._modes else None
        if not self._tuning:
            chain.stop_tuning()

    def stop_tuning(self) -> None:
        """Freeze all settings."""
        self._tuning = False
        for chain in self._chains.values():
            chain.stop_tuning()

    def draw_given(self, theta: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        """Do ``draw`` from the θ that other step methods have left."""
        chain, held = self._chain, self._recipe.held
        if self._draws or held is None or not chain.move_to(np.where(held, theta, chain.theta)):
            chain.move_to(theta)
        self._draws += 1
        if self._tuning and self._draws <= _PATIENCE:
            return chain.theta, {}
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
        steps = min(self._steps, recipe.most_steps) if self._window_length else self._steps
        stats, theta = self._chain.advance(steps), self._chain.theta
        moved = before is not theta and bool((before != theta).any()) or not self._must_move
        if self._tuning and self._watch.needs_restart(moved):
            del self._chains[self._mode]
            self._enter(self._mode, theta := recipe.start(self._rng))
            self._draws = 0
            if self._start_was_given:
                stats["warning"], self._start_was_given = self._watch.left_its_start(), False
        elif self._tuning:
            stats["warning"] = None
            self._tune_steps(theta)
        if self._jumps:
            mode, theta = self._jumps.jump(self._mode, theta)
            self._enter(mode, theta)
            for name, count in zip(("rows_read", "full_passes"), self._jumps.reads()):
                stats[name] += count
        if passes := recipe.refills() - self._refilled:
            self._refilled += passes
            stats["full_passes"] += round(passes)
            stats["rows_read"] += round(passes * recipe.setup.proxy.n_rows)
        if not self._tuning:
            stats["warning"] = self._watch.warning(moved, stats, self._jumps)
        return in_model(self._chain.density, theta), stats

    def _tune_steps(self, theta: np.ndarray) -> None:
        if not self._window_length:
            return
        recipe = self._recipe
        if self._modes:  # as a jump sees it, so that the draws of all modes make one series
            theta = self._modes.whiten(self._mode, theta)
        self._window.append(theta[:: 1 + len(theta) // _WATCHED].copy())
        if len(self._window) == self._window_length:
            needed = steps_needed(np.array(self._window), self._steps, recipe.correlation)
            most = min(_MOST_GROWTH * self._steps, recipe.most_steps)
            self._steps = min(max(needed, recipe.fewest_steps), most)
            self._window, self._window_length = [], min(2 * self._window_length, _LONGEST_WINDOW)
