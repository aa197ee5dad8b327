"""The confidence sampler."""

from functools import partial
from typing import Any

from pymc_tall.chains.metropolis import Method
from pymc_tall.fit.explore import Needs
from pymc_tall.kernels.accept.confidence import ConfidenceTest
from pymc_tall.kernels.accept.poisson import PoissonTest
from pymc_tall.steps import arguments
from pymc_tall.steps.docstrings import with_shared_docs
from pymc_tall.steps.metropolis import ASSUMES_BOUNDS, MetropolisStep


@with_shared_docs
class ConfidenceMH(MetropolisStep):
    """Metropolis–Hastings that reads rows only until its decision is clear.

    Building the step makes a few passes over the data. After that, most draws read a handful of
    rows, or none. Where groups are too small for that, it runs exact Hamiltonian Monte Carlo at a
    few passes a draw; ``plan`` says which way it took.

    Parameters
    ----------
    %(vars)s
    delta : float, default 0.01
        The largest chance that a decision differs from the one that all rows would give.
    bound : {"betting", "bernstein", "serfling"}, default "betting"
        The stopping rule. The first two draw rows by weight, and betting needs fewer. The last
        draws rows uniformly, without replacement.
    %(metropolis)s
    %(shared)s

    %(errors)s

    Notes
    -----
    **Guarantee.** Each decision is that of full-data Metropolis–Hastings with probability at least
    1 − δ, provided that the bounds hold. Each row that is read is checked against its bound.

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

    _needs = Needs(full_passes=True)
    _delta: float

    def __init__(
        self, vars: Any = None, *, delta: float = 0.01, bound: str = "betting", **shared: Any
    ) -> None:
        self._delta = arguments.number("delta", delta, below=1)
        self._rule = arguments.choice("bound", bound, ("betting", "bernstein", "serfling"))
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
        # NUTS's tuning does not depend on the test, and ExactMH's reads a tenth of the rows.
        quick = (
            partial(PoissonTest, screen=False)
            if (self._rule, proposal) == ("betting", "hmc")
            else None
        )
        return Method(
            partial(ConfidenceTest, delta=self._delta, rule=self._rule), tuning_test=quick
        )
