"""The Metropolis methods that use no bounds, and so cannot limit their error."""

from functools import partial
from typing import Any

from pymc_tall.chains.metropolis_recipe import Method
from pymc_tall.chains.trial import Trial
from pymc_tall.fit.job import Needs
from pymc_tall.kernels.accept.austerity import austerity_test
from pymc_tall.kernels.accept.barker import barker_test
from pymc_tall.kernels.accept.naive import naive_test
from pymc_tall.steps import arguments
from pymc_tall.steps.docstrings import with_shared_docs
from pymc_tall.steps.metropolis import MetropolisStep

_BARKER_ACCEPTANCE = 0.65  # relative to the rule of Metropolis, at the best step sizes


@with_shared_docs
class AusterityMH(MetropolisStep):
    """Metropolis–Hastings that stops reading rows when a t-test is significant.

    Parameters
    ----------
    %(vars)s
    epsilon : float, default 0.05
        The level of each look. 0 gives full-data Metropolis; 0.5 always decides on one batch.
    batch_size : int, default 500
        The rows added at each look.
    %(metropolis)s
    %(shared)s

    %(errors)s

    Notes
    -----
    **Guarantee.** None. The test assumes that a batch's mean is normal, and does not correct for
    repeated looks. With heavy tails or rare influential rows it stops early and wrongly, and the
    posterior can be off by many standard deviations with no sign of it in R-hat.

    **Departures** from Korattikara, Chen & Welling (2014). After 20 batches, each look adds 5% of
    the rows seen so far. The default is ``proxy=None``, as published.
    """

    _needs, _needs_memory = Needs(bounds=False), "AusterityMH"

    def __init__(
        self,
        vars: Any = None,
        *,
        epsilon: float = 0.05,
        batch_size: int = 500,
        proxy: str | None = None,
        **shared: Any,
    ) -> None:
        self._epsilon = arguments.number("epsilon", epsilon, below=1, zero=True)
        self._batch_size = arguments.count("batch_size", batch_size, least=2)
        super().__init__(vars, proxy=proxy, **shared)

    def _method(self, proposal: str) -> Method:
        return Method(partial(austerity_test, epsilon=self._epsilon, batch_size=self._batch_size))

    _claims = (
        "none: heavy tails or rare rows bias it, silently",
        "that a batch's mean is normal",
        "looks grow by 5% after the first 20",
    )


@with_shared_docs
class MinibatchBarker(MetropolisStep):
    """Barker's acceptance rule, with a minibatch supplying part of its noise.

    Batches stay small only with a high ``temperature``, tiny steps or ``proxy="taylor"``.

    Parameters
    ----------
    %(vars)s
    batch_size : int, default 100
        The rows added at a time, until the estimate's variance is below 1.
    %(metropolis)s
    %(shared)s

    %(errors)s

    Notes
    -----
    **Guarantee.** Approximate: it is exact if a batch's mean is normal with the estimated variance.
    Heavy tails and rare influential rows break that.

    **Departures** from Seita, Pan, Chen & Canny (2017). It stops on the variance rule alone. The
    correction distribution is found by non-negative least squares. After 20 batches, each look adds
    5% of the rows seen so far, and a test that would need all rows is exact Barker on a full pass.
    The default is ``proxy=None``, as published.
    """

    _needs, _needs_memory = Needs(bounds=False), "MinibatchBarker"

    def __init__(
        self, vars: Any = None, *, batch_size: int = 100, proxy: str | None = None, **shared: Any
    ) -> None:
        self._batch_size = arguments.count("batch_size", batch_size, least=2)
        super().__init__(vars, proxy=proxy, **shared)

    def _method(self, proposal: str) -> Method:
        return Method(
            partial(barker_test, batch_size=self._batch_size), acceptance=_BARKER_ACCEPTANCE
        )

    _claims = (
        "approximate: heavy tails or rare rows bias it",
        "that a batch's mean is normal, with the estimated variance",
        "stops on the variance rule alone; the correction is fitted by least squares",
    )


@with_shared_docs
class NaiveMH(MetropolisStep):
    """Metropolis–Hastings on one minibatch, scaled up. It samples the wrong distribution.

    It is for teaching, and always warns.

    Parameters
    ----------
    %(vars)s
    batch_size : int, default 100
        The rows read in each step.
    noise_decides : bool, default False
        Draw no uniform, and accept whenever the estimated log ratio is positive. That is roughly
        Barker's rule at a temperature set by the noise.
    %(metropolis)s
    %(shared)s

    %(errors)s

    Notes
    -----
    **Guarantee.** None; the draws are too spread out, the more so as ``batch_size`` shrinks.

    **Departures** from Bardenet, Doucet & Holmes (2017, §6.1). Each step uses one new batch for both
    points, where the paper carries the old estimate forward, which hardly ever moves. The default is
    ``proxy=None``.
    """

    _needs, _needs_memory = Needs(bounds=False), "NaiveMH"

    def __init__(
        self,
        vars: Any = None,
        *,
        batch_size: int = 100,
        noise_decides: bool = False,
        proxy: str | None = None,
        **shared: Any,
    ) -> None:
        self._batch_size = arguments.count("batch_size", batch_size)
        self._noise_decides = arguments.choice("noise_decides", noise_decides, (True, False))
        super().__init__(vars, proxy=proxy, **shared)

    def _method(self, proposal: str) -> Method:
        return Method(
            partial(naive_test, batch_size=self._batch_size, noise_decides=self._noise_decides)
        )

    _claims = (
        "none: it samples the wrong distribution",
        "that a minibatch's estimate is the truth, which is false",
        "one new batch for both points in each step",
    )

    def _warning(self, trial: Trial) -> str:
        return (
            "NaiveMH samples the wrong distribution: its posterior is too wide. It is meant for "
            "teaching; use ConfidenceMH or ExactMH for inference."
        )
