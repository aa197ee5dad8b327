"""Choose a way. Rivals take turns, the likeliest first, and plain NUTS lies under them all.

A way that raises, passes its budget or does not mix costs infinitely much. Once another has sound
draws, it may start again from those, on twice the budget. The contest ends when no further turn could
pay for itself.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Generic, Protocol, TypeVar

from pymc_tall._errors import NotTallError
from pymc_tall._meter import Meter
from pymc_tall.fit import cost
from pymc_tall.fit.cells.way import OnCells
from pymc_tall.fit.full.floor import PlainNuts
from pymc_tall.fit.full.way import FullPasses, SmallGroups
from pymc_tall.fit.job import Job
from pymc_tall.fit.pilot import kept_to
from pymc_tall.fit.result import Forecast, Rivals, Setup, Way
from pymc_tall.fit.search.mode import Mode
from pymc_tall.fit.taylor.explore import Strayed
from pymc_tall.fit.taylor.way import OnProxy
from pymc_tall.fit.tuning import tuned

_CLEARLY = 0.75  # a trial knows its cost to within a third, so a smaller gain may well be luck
FLOOR = PlainNuts()
# Of equal forecasts, the first wins.
WAYS = SmallGroups(), FullPasses(), OnProxy(), OnCells(), FLOOR


class Tried(Protocol):
    """The outcome of a trial run."""

    @property
    def cost(self) -> float:
        """The measured cost of an independent draw."""

    @property
    def mixes(self) -> bool:
        """Whether its chains moved, and agreed."""


T = TypeVar("T", bound=Tried)


@dataclass
class _Rival:
    """A way, as far as it has got."""

    way: Way
    stages: Iterator[Forecast]
    meter: Meter
    stake: float = 0.0  # the least that its turn must be able to save
    is_guided: bool = False  # whether it has started from another's draws
    forecast: Forecast = Forecast(-math.inf)

    def saving(self, to_beat: float) -> float:
        """Return the most that it could save, beside a way whose independent draws cost so much."""
        gain = to_beat - self.forecast.cost if to_beat < math.inf else math.inf
        return cost.WANTED_DRAWS * gain


class _Contest(Generic[T]):
    """For one mode."""

    def __init__(self, job: Job, mode: Mode, try_out: Callable[[Setup], T]) -> None:
        self._job, self._mode, self._try_out, self._others = job, mode, try_out, Rivals()
        self._budget = cost.first_budget(job.model)
        self._uncounted = job.meter.spent  # the search and each mode have budgets of their own
        ways = WAYS if mode.is_searched else [FLOOR]
        self._live = [self._entered(way) for way in ways if job.needs.way in ("auto", way.name)]
        self._waiting: list[Way] = []  # for sound draws to start again from
        self._obstacles: dict[str, NotTallError] = {}
        self._best: T | None = None
        self._is_hopeless = FLOOR.noun in job.setbacks  # nothing has mixed in an earlier mode
        self._at_last_gain = self._uncounted  # the job's meter

    def _entered(self, way: Way, is_second_try: bool = False) -> _Rival:
        model = self._job.model
        stake = (
            cost.warm_up(model, model.n_rows) if way is FLOOR else 2 * self._budget * is_second_try
        )
        return _Rival(way, way.attempt(self._job, self._mode, self._others), Meter(), stake)

    def _could_pay(self, rival: _Rival) -> bool:
        """The stake doubles: it is twice what the rival has spent, or all since the last gain."""
        if self._best and self._is_hopeless:
            return False
        in_vain = self._job.meter.spent - self._at_last_gain
        return rival.saving(self._to_beat) > max(rival.stake, 2 * max(rival.meter.spent, in_vain))

    def _limit(self, rival: _Rival) -> float:
        """All first tries share one budget. A later one gets twice as much."""
        job, spent = self._job, rival.meter.spent
        if not job.has_floor:
            return math.inf
        if rival.way is FLOOR:
            return spent + rival.saving(self._to_beat)
        if rival.stake or rival.forecast.is_ready:
            return spent + 2 * self._budget
        left = self._budget - (job.meter.spent - self._uncounted)
        return max(spent + left, cost.least_budget(job.model))

    @property
    def _to_beat(self) -> float:
        return self._best.cost if self._best else math.inf

    def winner(self) -> T:
        """Give turns to the lowest forecast, while any could pay."""
        others = self._others
        while hopeful := list(filter(self._could_pay, self._live)):
            rival = min(hopeful, key=lambda rival: rival.forecast.cost)
            forecasts = [x.forecast.cost for x in hopeful if x is not rival]
            others.cost = min([self._to_beat, *forecasts])
            others.need_draws = bool(self._best or self._waiting or self._mode.has_others)
            if not rival.meter.spent and others.guide:
                rival.is_guided = True
            self._turn(rival)
            while self._waiting and others.guide:
                self._live.append(self._entered(self._waiting.pop(), is_second_try=True))
        if self._best is None:
            raise self._obstacles.get("proxy") or self._obstacles.popitem()[1]
        return self._best

    def _turn(self, rival: _Rival) -> None:
        job, way, rival.meter.limit = self._job, rival.way, self._limit(rival)
        try:
            with rival.meter.running():
                rival.forecast = forecast = next(rival.stages)
            self._others.setup = forecast.setup or self._others.setup
            if not (forecast.is_ready and forecast.setup):
                return
            trial = self._try_out(setup := tuned(job, self._mode, forecast.setup))
        except NotTallError as obstacle:
            self._obstacles[way.name] = obstacle
            self._leave(rival, "strayed from the rows" * isinstance(obstacle, Strayed))
        except Exception as error:
            if way is FLOOR and not self._best:
                raise
            self._leave(rival, job.excuse(error))
        else:
            if not self._best or trial.cost < _CLEARLY * self._best.cost:
                self._best, self._at_last_gain = trial, job.meter.spent
            if trial.mixes and way is not FLOOR:  # at its second try, perhaps
                job.setbacks.pop(way.noun, None)
            self._others.guide = setup if trial.mixes else self._others.guide
            if setup.proxy.is_whole:
                self._price_floor(setup.proxy.n_merged)
            if forecast.cost == math.inf:  # it has nothing more to try
                has_mixed = self._others.guide and self._others.guide.way is way
                self._leave(rival, "" if has_mixed else "did not mix in a trial run")
                if way is FLOOR and not self._others.need_draws:  # it was the last hope
                    self._live.clear()

    def _price_floor(self, rows: int) -> None:
        """Identical rows are read once. How many that leaves is known when a way has merged them."""
        model = self._job.model
        for rival in self._live:
            if rival.way is FLOOR and not rival.forecast.is_ready:
                rival.forecast = Forecast(cost.of_plain_nuts(model, rows))
                rival.stake = cost.warm_up(model, rows)

    def _leave(self, rival: _Rival, failure: str) -> None:
        self._live.remove(rival)
        if failure and self._job.has_floor:
            self._job.setbacks[rival.way.noun] = failure
            self._waiting += [rival.way] * (rival.forecast.can_refit and not rival.is_guided)


def choose(job: Job, mode: Mode, try_out: Callable[[Setup], T]) -> T:
    """Return the trial run of the cheapest way. No work is spent on a way that cannot win."""
    with kept_to(mode.log_share):
        return _Contest(job, mode, try_out).winner()


def set_up(job: Job, mode: Mode) -> Setup:
    """Return the set-up of the first way that is ready, with no trial run."""
    return choose(job, mode, lambda setup: SimpleNamespace(setup=setup, cost=0, mixes=True)).setup
