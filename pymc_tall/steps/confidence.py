"""The confidence sampler."""

from functools import partial
from typing import Any

import numpy as np

from pymc_tall._meter import STEP
from pymc_tall.chains.metropolis_recipe import Method
from pymc_tall.chains.trial import Trial, trial_run
from pymc_tall.fit.job import Needs
from pymc_tall.fit.result import Setup
from pymc_tall.kernels.accept.confidence import confidence_test
from pymc_tall.kernels.accept.poisson import poisson_test
from pymc_tall.rows.memory import FETCH_COST
from pymc_tall.steps import arguments
from pymc_tall.steps.docstrings import with_shared_docs
from pymc_tall.steps.metropolis import ASSUMES_BOUNDS, MetropolisStep

_MANY_ROWS = STEP / FETCH_COST  # to fetch them takes as long as all the rest of a step


@with_shared_docs
class ConfidenceMH(MetropolisStep):
    """Metropolis–Hastings that reads rows only until its decision is clear.

    Building the step makes a few passes over the data. After that, most draws read a handful of
    rows, or none. Where groups are too small for that, it runs exact Hamiltonian Monte Carlo at a
    few passes a draw. On a curved ridge it interpolates in the data. ``plan`` says which way it took.

    Parameters
    ----------
    %(vars)s
    delta : float, default 0.01
        The largest chance that a decision differs from the one that all rows would give.
    bound : {"auto", "betting", "bernstein", "serfling"}, default "auto"
        The stopping rule. Betting and Bernstein's bound draw rows in proportion to their
        bounds, and betting (Waudby-Smith & Ramdas 2024) needs fewer.
        Serfling's draws rows uniformly, without replacement. "auto" bets, unless that reads
        over 600 rows a draw and the test of `ExactMH` reads fewer. It then uses that test, and
        ``plan.guarantee`` says so. Any other value is always honoured, and so implies ``way="proxy"``.
    %(way)s
    %(metropolis)s
    %(shared)s

    %(errors)s

    Notes
    -----
    **Guarantee.** Each decision is that of full-data Metropolis–Hastings with probability at least
    1 − δ, provided that the bounds hold. Each row that is read is checked against its bound. With
    the test of `ExactMH`, the posterior is exact instead.

    **Departures** from Bardenet, Doucet & Holmes (2014, 2017). The bounds come from the model's
    graph, and hold in a trust region; outside it a full pass decides. By default rows are drawn in
    proportion to their bounds, the stopping rule is betting, and the proposal is NUTS on the proxy
    posterior; with those two, the tuning draws use the test of `ExactMH`.
    ``ConfidenceMH(proxy=None, proposal="random_walk", bound="serfling", steps_per_draw=1)`` is the
    method of 2014.

    Examples
    --------
    >>> with model:  # doctest: +SKIP
    ...     idata = pm.sample(step=ConfidenceMH())
    """

    _delta: float

    def __init__(
        self,
        vars: Any = None,
        *,
        delta: float = 0.01,
        bound: str = "auto",
        way: str = "auto",
        **shared: Any,
    ) -> None:
        self._delta = arguments.number("delta", delta, below=1)
        self._bound = arguments.choice("bound", bound, ("auto", "betting", "bernstein", "serfling"))
        if bound != "auto" and way not in ("auto", "proxy"):
            raise ValueError(f'bound={bound!r} is a test on a proxy, so it needs way="proxy".')
        self._needs = Needs(way=way if bound == "auto" else "proxy")
        if bound == "serfling":
            self._needs_memory = 'bound="serfling"'
        sure = f"each decision is that of full-data MH with probability at least {1 - delta:g}"
        self._claims = (
            sure,
            ASSUMES_BOUNDS,
            "automatic bounds in a trust region, full passes outside",
        )
        super().__init__(vars, **shared)

    def _method(self, proposal: str) -> Method:
        rule = "betting" if self._bound == "auto" else self._bound
        test = partial(confidence_test, delta=self._delta, rule=rule)
        if (rule, proposal) != ("betting", "hmc"):
            return Method(test)
        # NUTS's tuning does not depend on the test, and ExactMH's reads a tenth of the rows.
        return Method(test, tuning_test=partial(poisson_test, screen=False))

    def _trial(self, setup: Setup) -> Trial:
        """Try ExactMH's test too. If the bounds total S, it reads S rows, and a bet 10 to 50 S."""
        exact = self._method(self._chosen.proposal).tuning_test
        if self._bound != "auto" or not exact or setup.way.guarantee(setup):
            return super()._trial(setup)
        recipe = self._new_recipe(setup, np.random.default_rng(0))
        claim = "exact, by the test of ExactMH, which is cheaper here"
        other = trial_run(recipe.with_test(exact, claim), self._fixed_steps)
        if 10 * other.rows_per_draw > _MANY_ROWS:  # a bet's rare long reads would escape a trial
            return other
        own = trial_run(recipe, self._fixed_steps)
        return other if own.rows_per_draw > _MANY_ROWS and other.cost < own.cost else own
