"""The one model of cost. Its unit is the time of one row in a sweep over the rows: about 15 ns.

It is arithmetic, not timing, so that the way which set-up chooses never depends on the machine.
"""

from pymc_tall.rows.memory import FETCH_COST

STEP = 2500  # Python's work for one proposal and its test
_BASE, _PARAMETER = 200, 2  # a gradient calls the base, and does arithmetic on each parameter
# Gradients for each independent draw: of split HMC on all rows, and of NUTS on a proxy.
SPLIT_GRADIENTS, NUTS_GRADIENTS = 4, 10
# With fewer rows for each effect or each parameter, residuals are too large to subsample.
LARGE_GROUP, ENOUGH_ROWS = 1000, 100


def of_gradient(rows: float, parameters: int) -> float:
    """Return the cost of a gradient that sweeps over ``rows``."""
    return rows + _BASE + _PARAMETER * parameters


def of_step(gradients: float, rows: float, parameters: int, fetched: float = 0.0) -> float:
    """Return the cost of a step whose test reads ``fetched`` rows at random."""
    return STEP + gradients * of_gradient(rows, parameters) + FETCH_COST * fetched


def is_quick(rows: float, all_rows: int) -> bool:
    """Say whether gradients that sweep over ``rows`` are worth spending by the thousand."""
    return rows <= max(2 * STEP, all_rows / 100)
