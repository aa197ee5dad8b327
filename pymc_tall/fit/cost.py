"""What a draw will cost, and all that set-up may spend. The unit is that of ``_meter.py``."""

from pymc_tall._meter import STEP
from pymc_tall.model.split import Split
from pymc_tall.rows.memory import FETCH_COST

# Gradients for each independent draw: of split HMC, of NUTS with a dense metric, and of NUTS among
# so many parameters that its metric is diagonal.
SPLIT_GRADIENTS, NUTS_GRADIENTS, WIDE_NUTS_GRADIENTS = 4, 10, 20
# With fewer rows for each effect or each parameter, residuals are too large to subsample.
LARGE_GROUP, ENOUGH_ROWS = 1000, 100
UNUSUAL = 5  # sds: what lies further out is not chance
WANTED_DRAWS = 1000  # the ESS within which more set-up must pay for itself

MOMENT = 3e7  # half a second, which nobody notices
_BLINK = MOMENT / 100  # for a draw: 4 × 1,000 of them then take 20 seconds
PATIENCE = 3e8  # under five seconds, which anybody will wait
SCANS = 4e8  # for the search on few rows. A mode that it misses costs more than time
# In gradients on all rows. A way's first budget is a quarter of the least that NUTS spends on a fit,
# and about twice what a plain hierarchy needs. A way that comes late still gets a third of it.
_FIRST_TURN, _LATE_TURN, _TRIAL = 2500, 800, 300
# A loop that refines a guess settles in two or three rounds, or else hardly ever. On a small model,
# its budget alone would let it go on for thousands.
ROUNDS = 8


def unusual_change(d: int) -> float:
    """Return a change in the log-density that is beyond chance. Between two draws, its sd is √d."""
    return UNUSUAL * (2 + d**0.5)


def of_gradient(model: Split, rows: float) -> float:
    """Return the cost of a gradient that sweeps over ``rows``."""
    return model.base.cost + model.row_cost * rows


def of_test(model: Split, swept: float, fetched: float) -> float:
    """Return the cost of a test that reads some rows in passes, and some at random."""
    return model.row_cost * (swept + fetched) + (FETCH_COST - 1) * fetched


def of_step(model: Split, gradients: float, rows: float, fetched: float = 0.0) -> float:
    """Return the cost of a step whose gradients sweep over ``rows``."""
    return STEP + gradients * of_gradient(model, rows) + of_test(model, 0, fetched)


def on_all_rows(model: Split, gradients: float) -> float:
    """Return the cost of a step whose gradients are passes."""
    return of_step(model, gradients, model.n_rows)


def first_budget(model: Split) -> float:
    """Return what a way may spend in its first turn."""
    return max(PATIENCE, on_all_rows(model, _FIRST_TURN))


def least_budget(model: Split) -> float:
    """Return what a way may spend even if the ways before it have used all that."""
    return max(PATIENCE, on_all_rows(model, _LATE_TURN))


def warm_up(model: Split, rows: float) -> float:
    """Return what a pilot of plain NUTS is likely to cost, if its gradients sweep over ``rows``."""
    return MOMENT + of_step(model, 2 * _FIRST_TURN, rows)


def of_plain_nuts(model: Split, rows: float) -> float:
    """Return the likely cost of its independent draws. Half of that is each chain's warm-up."""
    return 2 * of_step(model, WIDE_NUTS_GRADIENTS, rows)


def search_budget(model: Split) -> float:
    """Return what the search for modes may spend."""
    return max(2 * SCANS, first_budget(model))


def trial_budget(model: Split, rows: float) -> float:
    """Return what a trial run may spend, if its gradients sweep over ``rows``."""
    return max(MOMENT, of_step(model, _TRIAL, rows))


def dearest_draw(model: Split) -> float:
    """Return what a draw of several steps may cost: milliseconds, or one of plain NUTS."""
    return max(_BLINK, on_all_rows(model, NUTS_GRADIENTS))


def is_quick(rows: float, all_rows: int) -> bool:
    """Say whether gradients that sweep over ``rows`` are worth spending by the thousand."""
    return rows <= max(2 * STEP, all_rows / ENOUGH_ROWS)
