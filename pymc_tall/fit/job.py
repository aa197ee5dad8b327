"""What every stage of set-up is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_tall._errors import BadDataError
from pymc_tall._interrupts import was_interrupted
from pymc_tall._meter import Meter, OverBudget
from pymc_tall.fit.cost import ENOUGH_ROWS, LARGE_GROUP
from pymc_tall.fit.probing import FEW_ENTRIES
from pymc_tall.model.split import Split
from pymc_tall.proxy.likelihood import Likelihood
from pymc_tall.rows.memory import MOST_FETCHED, MemoryRows

FEWEST_DRAWS, _MOST_DRAWS = 400, 4000  # of a pilot: they give sds to 4% and to 1%
_FEW_EFFECTS = 50  # fewer cost a proxy little, however small their groups
DRAWS_TO_WHITEN, DRAWS_TO_CORRELATE = 10, 4  # for each direction: to fit it well, or just to see it
# Passes for leaving the trust region may cost so many rows a draw, reckoned for at least so many rows.
_ESCAPE_ROWS, _FEWEST_ROWS = 30, 10_000


class Needs(NamedTuple):
    """What a method asks of set-up."""

    taylor: bool = True  # a proxy
    cubic: bool = True  # with a cubic for indexed coefficients
    bounds: bool = True  # bounds and direct rows
    recentre: bool = True  # chains may use other coordinates than the model's
    hamiltonian: bool = False  # chains use the pilot's own proposal, so it is worth tuning
    nuts: bool = False  # that proposal must be NUTS even on a Gaussian: the user has set its target
    way: str = "proxy"  # the name of a way, or "auto"


@dataclass
class Job:
    """A model to set up. The seed is fixed, so that ``random_seed`` alone fixes the draws."""

    model: Split
    needs: Needs = field(default_factory=Needs)
    temperature: float = 1.0
    report: Callable[[str], None] = lambda stage: None
    prior_draws: Callable[[int, int], np.ndarray] | None = None  # (count, seed) → values of θ
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    meter: Meter = field(default_factory=Meter)  # of all its work
    refining: Meter = field(default_factory=Meter)  # the part of that which has tuned proposals
    setbacks: dict[str, str] = field(default_factory=dict)  # what has failed, and how
    has_spike: bool = False  # whether a climb has found the density to be unbounded

    @cached_property
    def likelihood(self) -> Likelihood:
        """All terms together."""
        return Likelihood(self.model, 1 / self.temperature)

    @cached_property
    def is_dense(self) -> np.ndarray:
        """Mark the coefficients that every row of a term reads."""
        marks = np.full(self.model.base.n_coefficients, not self.model.terms)
        for term in self.model.terms:
            marks[term.design.dense[:, 2]] = True
        return marks

    @cached_property
    def is_free(self) -> np.ndarray:
        """Mark those of a marginal's coefficients that only quadratics read. They need no limit."""
        marks = self.is_mixed & self.needs.hamiltonian
        for term in self.model.terms:
            is_exact = term.formula.is_quadratic and not len(term.design.indexed)
            marks[term.design.dense[:, 2]] &= is_exact
        return marks

    @property
    def is_mixed(self) -> np.ndarray:
        """Mark the coefficients of a marginal. They mix all parameters, and so show no hierarchy."""
        return self.is_dense & bool(self.model.integrated)

    @cached_property
    def tables(self) -> np.ndarray:
        """For each coefficient: the number of the array that it belongs to."""
        return np.searchsorted(self.model.base.table_ends, np.arange(len(self.is_dense)), "right")

    @property
    def d(self) -> int:
        """The number of parameters."""
        return len(self.model.parameters.initial)

    @property
    def n_effects(self) -> int:
        """The number of coefficients that only some rows read, if there are that many parameters."""
        return min(int((~self.is_dense).sum()), self.d)

    @property
    def fits_in_memory(self) -> bool:
        """Whether all rows may be fetched."""
        remote = (term for term in self.model.terms if not isinstance(term.rows, MemoryRows))
        return sum(term.bytes_in_memory for term in remote) <= MOST_FETCHED

    @property
    def draws(self) -> int:
        """A pilot's draws: to whiten the dense coefficients, and to see a few groups correlate."""
        size = len(self.is_dense) - self.is_free.sum()
        wanted = max(
            DRAWS_TO_WHITEN * (self.is_dense & ~self.is_free).sum(),
            DRAWS_TO_CORRELATE * size * (size <= FEWEST_DRAWS),
        )
        return int(np.clip(wanted, FEWEST_DRAWS, _MOST_DRAWS))

    @property
    def escape(self) -> float:
        """The chance that a draw leaves the trust region. Each time, that costs a pass."""
        return _ESCAPE_ROWS / max(self.model.n_rows, _FEWEST_ROWS)

    @property
    def has_small_groups(self) -> bool:
        """Whether split HMC is likely to serve. It needs no mode, and the rows' Hessian may be huge."""
        return self.d > FEW_ENTRIES and bool(self.why_rows_are_few())

    def why_rows_are_few(self) -> str:
        """Return why no subsample can pay, if the counts alone show that."""
        n, effects = self.model.n_rows, self.n_effects
        if n and effects >= _FEW_EFFECTS and n < LARGE_GROUP * effects:
            return f"{effects:,} effects have only {n:,} rows, or {n / effects:,.1f} for each"
        if 0 < n < ENOUGH_ROWS * self.d:
            return f"the rows are only {n / self.d:,.1f} times as many as the parameters"
        return ""

    @property
    def has_floor(self) -> bool:
        """Whether plain NUTS can take over from whatever fails."""
        return self.needs.way == "auto" and self.fits_in_memory

    def excuse(self, error: Exception) -> str:
        """Say in words how a part of set-up has failed. Raise if the floor is no answer."""
        if isinstance(error, BadDataError) or was_interrupted() or not self.has_floor:
            raise error
        return "ran out of its budget" if isinstance(error, OverBudget) else f"raised {error!r}"

    @property
    def passes(self) -> float:
        """The passes over all rows so far."""
        return self.model.passes + self.meter.rows / max(self.model.n_rows, 1)
