"""The confidence sampler."""

from functools import partial
from typing import Any

import numpy as np

from pymc_tall.chains.life import Recipe
from pymc_tall.chains.metropolis import Method, MetropolisRecipe
from pymc_tall.fit.explore import Job, Needs
from pymc_tall.fit.result import Setup
from pymc_tall.kernels.accept.confidence import confidence_test
from pymc_tall.kernels.accept.poisson import poisson_test
from pymc_tall.steps import arguments
from pymc_tall.steps.docstrings import with_shared_docs
from pymc_tall.steps.forecast import Trial
from pymc_tall.steps.metropolis import ASSUMES_BOUNDS, MetropolisStep

_DEAR = 2500  # rows a draw, which take about as long as all else in it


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
        The stopping rule. Betting and Bernstein's bound draw rows by weight, and betting needs
        fewer. Serfling's draws rows uniformly, without replacement. "auto" bets, unless that reads
        thousands of rows a draw and the test of `ExactMH` reads fewer. It then uses that test, and
        ``plan.guarantee`` says so.
    %(metropolis)s
    %(shared)s

    %(errors)s

    Notes
    -----
    **Guarantee.** Each decision is that of full-data Metropolis–Hastings with probability at least
    1 − δ, provided that the bounds hold. Each row that is read is checked against its bound. With
    the test of `ExactMH`, the posterior is exact instead.

    **Departures** from Bardenet, Doucet & Holmes (2014, 2017). The bounds come from the model's
    graph, and hold in a trust region; outside it a full pass decides. By default rows are drawn by
    weight, the stopping rule is a bet, and the proposal is NUTS on the proxy posterior; with
    those two, the tuning draws use the test of `ExactMH`.
    ``ConfidenceMH(proxy=None, proposal="random_walk", bound="serfling", steps_per_draw=1)`` is the
    method of 2014.

    Examples
    --------
    >>> with model:  # doctest: +SKIP
    ...     idata = pm.sample(step=ConfidenceMH())
    """

    _delta: float

    def __init__(
        self, vars: Any = None, *, delta: float = 0.01, bound: str = "auto", **shared: Any
    ) -> None:
        self._delta = arguments.number("delta", delta, below=1)
        self._bound = arguments.choice("bound", bound, ("auto", "betting", "bernstein", "serfling"))
        self._needs = Needs(full_passes=bound == "auto")  # the other ways have no such test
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

    def _try(self, job: Job, setup: Setup) -> Trial:
        """Try ExactMH's test too. If the bounds total S, it reads S rows, and a bet 10 to 50 S."""
        trial, recipe = super()._try(job, setup), self._recipe
        if self._bound != "auto" or trial.rows_per_draw < _DEAR:
            return trial
        if not (isinstance(recipe, MetropolisRecipe) and (exact := recipe.method.tuning_test)):
            return trial
        self._recipe = recipe.with_test(exact)
        other = self._trial(np.random.default_rng(0))
        passes = trial.passes + other.passes
        if not (self._is_sound(other) and other.is_cheaper_than(trial)):
            self._recipe, other = recipe, trial
        return other._replace(passes=passes)

    def _guarantee(self) -> str:
        def of(recipe: Recipe) -> str:
            if recipe.setup.proxy.n_exact == recipe.setup.proxy.n_rows:
                return "exact, since no row is left to a test"
            if recipe.setup.proxy.cells:
                return "exact: each decision is that of the full data"
            method = recipe.method if isinstance(recipe, MetropolisRecipe) else self._chosen
            is_exact = method.test is method.tuning_test
            return "exact, by the test of ExactMH, which is cheaper here" if is_exact else sure

        sure = self._claims[0]
        return "; or ".join(dict.fromkeys(map(of, [self._recipe, *self._rivals])))
