"""Choose a way: always go on with the one whose forecast is lowest, until that one is ready."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Protocol, TypeVar

from pymc_tall._errors import NotTallError
from pymc_tall.fit.cells.way import OnCells
from pymc_tall.fit.full.way import FullPasses, SmallGroups
from pymc_tall.fit.job import Job
from pymc_tall.fit.result import Rivals, Setup, Way
from pymc_tall.fit.search.mode import Mode
from pymc_tall.fit.taylor.way import OnProxy
from pymc_tall.fit.tuning import tuned

WAYS = (SmallGroups(), FullPasses(), OnProxy(), OnCells())  # of equal forecasts, the first wins


class Tried(Protocol):
    """The outcome of a trial run."""

    @property
    def cost(self) -> float:
        """The measured cost of an independent draw."""


T = TypeVar("T", bound=Tried)


def choose(job: Job, mode: Mode, try_out: Callable[[Setup], T]) -> T:
    """Return the trial run of the cheapest way. No work is spent on a way that cannot win."""
    rivals, ways = Rivals(), [way for way in WAYS if job.needs.way in ("auto", way.name)]
    attempts = {way: way.attempt(job, mode, rivals) for way in ways}
    costs, obstacles = dict.fromkeys(ways, -math.inf), {}
    tried: dict[Way, T] = {}
    while costs:
        way = min(costs, key=lambda way: (costs[way], way not in tried))
        if way in tried:
            return tried[way]
        rivals.cost = min(
            (cost for other, cost in costs.items() if other is not way), default=math.inf
        )
        forecast = next(attempts[way])
        costs[way], rivals.setup = forecast.cost, forecast.setup or rivals.setup
        if forecast.obstacle:
            obstacles[way] = forecast.obstacle
            del costs[way]
        elif forecast.is_ready and forecast.setup:
            tried[way] = try_out(tuned(job, mode, forecast.setup))
            costs[way] = tried[way].cost
    raise NotTallError(next(obstacles[way] for way in ways if way.name == "proxy" or not ways[1:]))


def set_up(job: Job, mode: Mode) -> Setup:
    """Return the set-up of the first way that is ready, with no trial run."""
    return choose(job, mode, lambda setup: SimpleNamespace(setup=setup, cost=-math.inf)).setup
