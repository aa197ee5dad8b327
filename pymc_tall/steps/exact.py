"""The Metropolis methods whose chains have exactly the posterior as their target."""

from functools import partial
from typing import Any

from pymc_tall.chains.metropolis_recipe import Method
from pymc_tall.chains.trial import Trial
from pymc_tall.fit.job import Needs
from pymc_tall.kernels.accept.delayed import delayed_test, full_data_test
from pymc_tall.kernels.accept.firefly import firefly_test
from pymc_tall.kernels.accept.poisson import poisson_test
from pymc_tall.kernels.accept.pseudo_marginal import PseudoMarginalTest
from pymc_tall.steps.docstrings import with_shared_docs
from pymc_tall.steps.metropolis import ASSUMES_BOUNDS, MetropolisStep


@with_shared_docs
class ExactMH(MetropolisStep):
    """Metropolis–Hastings with scalable subsampling (MH-SS): no δ and no bias.

    Each step reads a Poisson number of rows, whose mean is the sum of the rows' bounds.

    Parameters
    ----------
    %(vars)s
    %(way)s
    %(metropolis)s
    %(shared)s

    %(errors)s

    Notes
    -----
    **Guarantee.** The chain satisfies detailed balance for the posterior, provided that the bounds
    hold. Each row that is read is checked against its bound.

    **Departures** from Prado, Nemeth & Sherlock (2024). The bounds come from the model's graph, and
    hold in a trust region; outside it, or when the Poisson rate is so high that a pass is quicker, a
    full pass decides. The default proposal is NUTS on the proxy posterior, which needs no screening, so
    it takes one uniform where the paper takes two. With no proxy, the bounds are
    inflated as in TunaMH (Zhang, Cooper & De Sa 2020), or the test would reject nearly all moves.

    Examples
    --------
    >>> with model:  # doctest: +SKIP
    ...     idata = pm.sample(step=ExactMH())
    """

    def __init__(self, vars: Any = None, *, way: str = "auto", **shared: Any) -> None:
        self._needs = Needs(way=way)
        super().__init__(vars, **shared)

    def _method(self, proposal: str) -> Method:
        return Method(partial(poisson_test, screen=proposal != "hmc"), noisy=True)

    _claims = "exact", ASSUMES_BOUNDS, "automatic bounds in a trust region, full passes outside"


@with_shared_docs
class FireflyMC(MetropolisStep):
    """Firefly Monte Carlo: only the few "bright" rows are read.

    Parameters
    ----------
    %(vars)s
    %(metropolis)s
    %(shared)s

    %(errors)s

    Notes
    -----
    **Guarantee.** The marginal of θ is exactly the posterior, provided that the bounds hold.

    **Departures** from Maclaurin & Adams (2014). A row's lower bound is its proxy less its largest
    remainder in the trust region, so none is derived by hand. Every bit is drawn again in every step,
    by Poisson thinning: like the paper's implicit update it never visits most dark rows, but it has
    no rate to tune and no slow turnover. A move with an end outside the region takes a full pass.
    """

    def _method(self, proposal: str) -> Method:
        return Method(firefly_test, noisy=True)

    _claims = "exact", ASSUMES_BOUNDS, "lower bounds from the proxy; all bits redrawn by thinning"


@with_shared_docs
class PseudoMarginalMH(MetropolisStep):
    """Metropolis–Hastings on an unbiased, positive estimate of the likelihood.

    Parameters
    ----------
    %(vars)s
    %(metropolis)s
    %(shared)s

    %(errors)s

    Notes
    -----
    **Guarantee.** The marginal of θ is exactly the posterior, provided that the bounds hold.

    **Departures** from the block-Poisson estimator of Quiroz et al. (2021). Its rate λ is above the
    bound on the remainder sum, so the estimate is never negative and the draws need no signs. Each
    factor is one row, drawn by weight. Outside the trust region the likelihood is computed in full.
    The estimate is carried forward, and a tenth of its rows is drawn again with each proposal.
    """

    _needs_memory = "PseudoMarginalMH"
    _takes_turns = False  # its estimate would go stale when they move

    def _method(self, proposal: str) -> Method:
        return Method(PseudoMarginalTest(), noisy=True)

    _claims = "exact", ASSUMES_BOUNDS, "a rate high enough that no estimate is negative"


@with_shared_docs
class DelayedAcceptanceMH(MetropolisStep):
    """The proxy screens each move, and all rows decide on those that pass.

    With ``proxy=None`` this is plain full-data Metropolis, the baseline for the other methods.

    Parameters
    ----------
    %(vars)s
    %(metropolis)s
    %(shared)s

    %(errors)s

    Notes
    -----
    **Guarantee.** The chain satisfies detailed balance for the posterior. It relies on no bound.
    Every accepted move costs a full pass.

    **Departures** from Christen & Fox (2005). The default proposal is NUTS on the proxy posterior,
    so the screen passes nearly every move, and a draw costs about one pass.
    """

    def __init__(self, vars: Any = None, *, proxy: str | None = "taylor", **shared: Any) -> None:
        self._needs = Needs(bounds=proxy is not None)  # they pick the direct rows, for a proxy
        self._claims = "exact", "nothing", "the screen is the Taylor proxy" if proxy else "none"
        super().__init__(vars, proxy=proxy, **shared)

    def _method(self, proposal: str) -> Method:
        return Method(delayed_test if self._needs.taylor else full_data_test)

    def _warning(self, trial: Trial) -> str | None:
        return super()._warning(trial._replace(rows_per_draw=0))  # passes are what was asked for
