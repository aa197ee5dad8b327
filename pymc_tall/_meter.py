"""The meter, which counts all work of set-up and stops any that passes its budget.

The unit is the time of one plain row in a sweep over the rows: about 15 ns. Work is priced by
arithmetic and never timed, so what set-up chooses does not depend on the machine.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

ENTRIES = 15  # of an array, for a unit: arithmetic on each takes about 1 ns
CALL = 300  # of a kernel, from Python
STEP = 2500  # Python's work for one proposal and its test


class OverBudget(Exception):
    """A meter has passed its limit."""


@dataclass
class Meter:
    """Counts the work that is done while it runs. Several may run at once."""

    limit: float = math.inf
    spent: float = 0.0
    rows: int = 0  # that gradients have read, from copies that the rows' own count does not see

    @contextmanager
    def running(self) -> Iterator["Meter"]:
        """Count the block's work, in this thread."""
        token = _RUNNING.set((*_RUNNING.get(), self))
        try:
            yield self
        finally:
            _RUNNING.reset(token)


_RUNNING: ContextVar[tuple[Meter, ...]] = ContextVar("meters", default=())


def spend(cost: float, rows: int = 0) -> None:
    """Put some work on the running meters, and raise if that is more than one of them allows."""
    require(cost)
    for meter in _RUNNING.get():
        meter.spent += cost
        meter.rows += rows


def require(cost: float) -> None:
    """Raise unless so much work can be paid for. That spares beginning what could not be finished."""
    for meter in _RUNNING.get():
        if meter.spent + cost > meter.limit:
            raise OverBudget
