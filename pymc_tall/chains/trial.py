"""A short run from two starts, which measures what an independent draw will cost."""

import math
import time
from typing import NamedTuple

import numpy as np
from numba.core.event import install_timer

from pymc_tall._meter import Meter, spend
from pymc_tall.chains.recipe import Chain, Recipe
from pymc_tall.fit import cost
from pymc_tall.fit.job import FEWEST_DRAWS
from pymc_tall.fit.pilot import (
    SHORT_RUN,
    SLOW,
    correlation_time,
    correlations,
    slowest,
    watched_places,
)
from pymc_tall.fit.probing import FEWEST_EFFECTS
from pymc_tall.fit.tuning import COMMON
from pymc_tall.kernels.propose.proposal import NoUTurn

_PASSES = 4  # by tests. A trial that has paid for so many knows that a draw costs much of a pass
_FEWEST_EFFECTIVE = 8  # with fewer effective draws, the correlation time is only a lower limit
_ENOUGH_EFFECTIVE = 20  # they give it to within a third
_LONGEST = 10 * SHORT_RUN  # steps of a trial. Chains that still disagree count as that slow
_TESTED = cost.MOMENT / 10  # rows that tests may always read: fetching them takes about a moment
_CHEAP = cost.MOMENT / 3  # a trial that has cost less may as well go on
_UNSOUND = 1e12  # times its cost: any sound way is better, and any way is better than none
_STILL = 1e-10  # relative: a chain that stays so near its start has not moved


class Trial(NamedTuple):
    """A recipe, with the outcome of a short run."""

    recipe: Recipe
    rows_per_draw: float
    seconds_per_draw: float = 0.0
    acceptance: float = 1.0
    is_sound: bool = True  # whether the chains moved, and accepted as often as they should
    mixes: bool = True  # whether they also agreed
    cost: float = 0.0  # of an independent draw, on the meter


class _Run:
    """The record of two chains that take steps in turn."""

    def __init__(self, recipe: Recipe) -> None:
        setup, rng = recipe.setup, np.random.default_rng(0)
        # Values that our steps do not change, or change seldom, would keep two chains apart.
        self._is_free = recipe.held is None and not setup.pilot.discrete and not setup.unsettled
        self.chains: list[Chain] = [
            recipe.chain(setup.pilot.thetas[k], rng) for k in (-1, 0 if self._is_free else -1)
        ]
        for chain in self.chains:
            chain.stop_tuning()
        self._watched, self._model = watched_places(setup.model.parameters), setup.model
        self.traces = [[chain.theta[self._watched]] for chain in self.chains]
        self.meter, self.count, self.rows, self.accepted, self.tested = Meter(), 0, 0, 0.0, 0
        self._pilot, self._has_hypers = setup.pilot, len(setup.transport.splines) > 0
        self.passes = self.divergences = 0  # steps that have taken a pass, and that have diverged

    def advance(self) -> None:
        """Take a step of the chain whose turn it is."""
        chain = self.chains[self.count % 2]
        trace = self.traces[self.count % 2]
        swept = self.meter.rows
        with self.meter.running():
            stats = chain.advance(1)
            tested = max(stats["rows_read"] - (self.meter.rows - swept), 0)
            in_passes = min(stats["full_passes"] * self._model.n_rows, tested)
            spend(cost.of_test(self._model, in_passes, tested - in_passes))
        trace.append(chain.theta[self._watched])
        self.passes += in_passes > 0
        self.divergences += stats.get("diverging", False)
        self.count, self.tested = self.count + 1, self.tested + tested
        self.rows, self.accepted = self.rows + stats["rows_read"], self.accepted + stats["accepted"]

    def has_moved(self) -> bool:
        """Say whether any parameter has left its start."""
        return any((np.ptp(x, axis=0) > _STILL * (1 + abs(x[0]))).any() for x in self.traces)

    def correlation_time(self, is_cautious: bool = False) -> float:
        """Return the steps that make an independent draw of the slowest parameter, taken as AR(1).

        The cautious estimate allows nothing for chance.
        """
        if not self._is_free or self.count < 2 * _FEWEST_EFFECTIVE:  # the pilot has seen more
            of_pilot = slowest(self._pilot.traces) ** self._pilot.effort.repeats * self._is_free
            tries = 1 / max(self.accepted / self.count, 0.5)
            return tries * correlation_time(of_pilot * (of_pilot > SLOW), len(self._pilot.traces))
        traces = list(map(np.array, self.traces))
        # Among many effects, one seems slow by chance. That is no excuse for their scale.
        is_lone = self._model.parameters.sizes[self._watched] < FEWEST_EFFECTS
        each = (slowest(*(x[:, some] for x in traces)) for some in (is_lone, ~is_lone))
        found = correlations(*traces).max() if is_cautious else max(each)
        return correlation_time(found, self.count)

    def is_telling(self) -> bool:
        """Say whether the run is long enough. A few passes in it may be all its cost, and mere luck.

        Long trajectories are a sign of a bent ridge, where a short run seems to mix within one bend.
        And a hyperparameter sticks in its long tail only now and then, so a cheap run goes on.
        """
        if self._pilot.n_steps > NoUTurn.fewest_gradients and self.count < _LONGEST:
            return False
        if self._has_hypers and self.meter.spent < _CHEAP and self.count < FEWEST_DRAWS:
            return False
        has_luck = 0 < self.passes < self.count / _FEWEST_EFFECTIVE and self.count < FEWEST_DRAWS
        return not has_luck and self.count >= _ENOUGH_EFFECTIVE * self.correlation_time(True)


def trial_run(recipe: Recipe, steps_per_draw: int | None) -> Trial:
    """Run two chains with set-up's settings. That also loads every kernel, before PyMC forks."""
    setup, steps = recipe.setup, steps_per_draw or recipe.first_steps
    if not len(setup.pilot.traces):  # there has been no pilot: the chains will find the settings
        return Trial(recipe, math.nan, math.nan)
    run, budget = _Run(recipe), cost.trial_budget(setup.model, setup.proxy.n_merged)
    most_tested = max(_PASSES * setup.proxy.n_rows, _TESTED)
    wanted = SHORT_RUN // (1 if setup.way.subsamples else 2)  # for the acceptance rate, to 0.05
    compiling: list[float] = []
    started = time.perf_counter()
    with install_timer("numba:compiler_lock", compiling.append):
        while run.count < wanted and run.meter.spent < budget and run.tested < most_tested:
            run.advance()
            if run.count == wanted and steps == 1 and not run.is_telling():
                wanted = min(2 * wanted, _LONGEST)
    count, accepted, time_needed = run.count, run.accepted / run.count, run.correlation_time()
    seconds = (time.perf_counter() - started - sum(compiling)) / count
    # Allow for the luck of a short run. One that has never left its start has measured nothing.
    has_moved = run.has_moved() or count < _FEWEST_EFFECTIVE
    is_sound = has_moved and recipe.is_sound(accepted + 0.5 / count**0.5)
    agree = count < 2 * _FEWEST_EFFECTIVE or count >= _FEWEST_EFFECTIVE * time_needed
    # Chains that cannot enter a part of the posterior agree all the better. At a wall, all diverge.
    agree &= run.divergences <= 1 + COMMON * count or setup.pilot.effort.is_discontinuous
    each, warm_up = run.meter.spent / count, 1 + setup.way.warm_up / cost.WANTED_DRAWS * 2
    # A short run cannot see how slow it is, so all that do not mix count as equally slow.
    price = each * warm_up * (time_needed if agree else _LONGEST)
    price *= 1 if is_sound else _UNSOUND
    recipe.afford(cost.dearest_draw(setup.model) / each)
    if agree and not steps_per_draw:
        steps = recipe.thin(time_needed)
    rows = steps * run.rows / count
    return Trial(recipe, rows, steps * seconds, accepted, is_sound, is_sound and agree, price)
