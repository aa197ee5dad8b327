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
from pymc_tall.fit.result import Forecast, Rivals, Setup, Way
from pymc_tall.fit.search.mode import Mode
from pymc_tall.fit.taylor.explore import Strayed
from pymc_tall.fit.taylor.way import OnProxy
from pymc_tall.fit.tuning import tuned

FLOOR = PlainNuts()
WAYS = (
    SmallGroups(),
    FullPasses(),
    OnProxy(),
    OnCells(),
    FLOOR,
)  # of equal forecasts, the first wins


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
    is_guided: bool = False  # whether it has started again, from another's draws
    forecast: Forecast = Forecast(-math.inf)

    def could_pay(self, to_beat: float) -> bool:
        """Its next stage is taken to cost twice as much as all before."""
        saving = cost.WANTED_DRAWS * (to_beat - self.forecast.cost)
        return to_beat == math.inf or saving > max(2 * self.meter.spent, self.stake)


class _Contest(Generic[T]):
    """For one mode."""

    def __init__(self, job: Job, mode: Mode, try_out: Callable[[Setup], T]) -> None:
        self._job, self._mode, self._try_out, self._others = job, mode, try_out, Rivals()
        self._budget = cost.first_budget(job.model)
        self._uncounted = job.meter.spent * mode.has_others  # each mode has a budget of its own
        ways = WAYS if mode.is_searched else [FLOOR]
        self._live = [self._entered(way) for way in ways if job.needs.way in ("auto", way.name)]
        self._waiting: list[Way] = []  # for sound draws to start again from
        self._obstacles: dict[str, NotTallError] = {}
        self._best: T | None = None

    def _entered(self, way: Way, is_guided: bool = False) -> _Rival:
        stake = cost.warm_up(self._job.model) if way is FLOOR else 2 * self._budget * is_guided
        return _Rival(
            way, way.attempt(self._job, self._mode, self._others), Meter(), stake, is_guided
        )

    def _limit(self, rival: _Rival) -> float:
        """All first tries share one budget with the search. A later one gets twice as much."""
        if rival.way is FLOOR or not self._job.has_floor:  # nothing lies under it
            return math.inf
        if rival.is_guided or rival.forecast.is_ready:
            return rival.meter.spent + 2 * self._budget
        left = self._budget - (self._job.meter.spent - self._uncounted)
        return max(rival.meter.spent + left, cost.least_budget(self._job.model))

    def winner(self) -> T:
        """Give turns to the lowest forecast, while any could pay."""
        while True:
            to_beat = self._best.cost if self._best else math.inf
            if not (hopeful := [rival for rival in self._live if rival.could_pay(to_beat)]):
                break
            rival = min(hopeful, key=lambda rival: rival.forecast.cost)
            self._others.cost = min(
                [to_beat, *(x.forecast.cost for x in hopeful if x is not rival)]
            )
            self._others.need_draws = bool(self._best or self._waiting or self._mode.has_others)
            self._turn(rival)
            while self._waiting and self._others.guide:
                self._live.append(self._entered(self._waiting.pop(), is_guided=True))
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
                trial = self._try_out(tuned(job, self._mode, forecast.setup))
        except NotTallError as obstacle:
            self._obstacles[way.name] = obstacle
            self._leave(rival, "strayed from the rows" * isinstance(obstacle, Strayed))
        except Exception as error:
            if way is FLOOR:
                raise
            self._leave(rival, job.excuse(error))
        else:
            self._best = min(self._best or trial, trial, key=lambda trial: trial.cost)
            self._others.guide = forecast.setup if trial.mixes else self._others.guide
            if forecast.cost == math.inf:  # it has nothing more to try
                self._leave(rival, "" if trial.mixes else "did not mix in a trial run")
                if way is FLOOR and not self._others.need_draws:
                    self._live.clear()

    def _leave(self, rival: _Rival, failure: str) -> None:
        self._live.remove(rival)
        if failure and self._job.has_floor:
            self._job.setbacks[rival.way.noun] = failure
            self._waiting += [rival.way] * (rival.forecast.can_refit and not rival.is_guided)


def choose(job: Job, mode: Mode, try_out: Callable[[Setup], T]) -> T:
    """Return the trial run of the cheapest way. No work is spent on a way that cannot win."""
    return _Contest(job, mode, try_out).winner()


def set_up(job: Job, mode: Mode) -> Setup:
    """Return the set-up of the first way that is ready, with no trial run."""
    return choose(job, mode, lambda setup: SimpleNamespace(setup=setup, cost=0, mixes=True)).setup
