"""The piecewise-deterministic samplers: Zig-Zag and the bouncy particle."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pymc_tall._errors import NotTallError
from pymc_tall.chains.piecewise import PiecewiseRecipe, run_bouncy, run_zigzag
from pymc_tall.fit.job import Needs
from pymc_tall.fit.result import Setup
from pymc_tall.model.reader import ModelReader
from pymc_tall.model.split import Split
from pymc_tall.steps import arguments
from pymc_tall.steps.docstrings import with_shared_docs
from pymc_tall.steps.gradient_step import GradientStep

_MOST_PARAMETERS = 200  # each event costs their cube
_ASSUMES = "that the bounds on the rates hold; each proposed event is checked against its own"
_DEPARTS = "whitened; automatic bounds; rows drawn by weight; the proxy as control variate"


class PiecewiseStep(GradientStep):
    """A subclass supplies ``_process``."""

    _needs = Needs(cubic=False, recentre=False)  # the bounds on the rates know neither

    def _process(self, d: int) -> tuple[Callable, Callable, int]:
        """Return the kernel, what draws its first velocity, and its first steps a draw."""
        raise NotImplementedError

    def _inspect(self, reader: ModelReader, split: Split) -> None:
        super()._inspect(reader, split)
        try:
            if (d := len(split.parameters.initial)) > _MOST_PARAMETERS:
                raise NotTallError(f"it has {d:,} parameters, and the limit is {_MOST_PARAMETERS}")
            if unbounded := [op for term in split.terms for op in term.formula.unbounded_ops]:
                raise NotTallError(f"there is no interval rule for {', '.join(unbounded)}")
            self._slopes = reader.slopes()
        except NotTallError as cause:
            raise self._refusal(cause) from None

    def _new_recipe(self, setup: Setup, rng: np.random.Generator) -> PiecewiseRecipe:
        self._check_continuous(setup)
        if np.isin(setup.proxy.region.frozen, self._slopes[1][:, 0]).any():
            raise self._refusal("a coefficient that can move never did in the pilot run")
        return PiecewiseRecipe(
            setup, self._slopes, *self._process(len(setup.model.parameters.initial))
        )

    def _refusal(self, cause: object) -> NotTallError:
        return NotTallError(
            f"{type(self).__name__} needs a bound on the gradient, and has none for this model: "
            f"{cause}. Use ExactMH."
        )

    _claims = "exact", _ASSUMES, _DEPARTS


@with_shared_docs
class ZigZag(PiecewiseStep):
    """The Zig-Zag sampler: straight lines, on which one coordinate turns back at a time.

    A step is a fixed time along the path, and a proposed turn reads one row of each term.

    Parameters
    ----------
    %(vars)s
    %(control_variate)s
    %(shared)s

    %(errors)s

    Notes
    -----
    **Guarantee.** The process has exactly the posterior as its target, provided that the bounds on
    its rates hold. Each proposed event is checked, and a violation raises
    ``pymc.exceptions.SamplingError``. A model whose gradient cannot be bounded is refused.

    **Departures** from Bierkens, Fearnhead & Roberts (2019). Coordinates are whitened, the control
    variate is of second order, and rows are drawn by weight. The bounds come from interval
    arithmetic on short stretches of the path. At the trust region's edge, one pass bounds the rows
    again on a larger region.

    Examples
    --------
    >>> with model:  # doctest: +SKIP
    ...     idata = pm.sample(step=ZigZag())
    """

    def _process(self, d: int) -> tuple[Callable, Callable, int]:
        return run_zigzag, lambda rng, d: rng.choice([-1.0, 1.0], d), 1


@with_shared_docs
class BouncyParticle(PiecewiseStep):
    """The bouncy particle sampler: straight lines that reflect off the density's contours.

    A step is a fixed time along the path, and a proposed bounce reads one row of each term.

    Parameters
    ----------
    %(vars)s
    refresh_rate : float, default 1.0
        How often the velocity is drawn again, for each unit of time. In that time a whitened
        coordinate moves by about one posterior sd. Without refreshment the sampler is not ergodic.
    %(control_variate)s
    %(shared)s

    %(errors)s

    Notes
    -----
    **Guarantee.** As for `ZigZag`: exact, provided that the bounds on the rates hold.

    **Departures** from Bouchard-Côté, Vollmer & Doucet (2018). They are those of `ZigZag`.
    """

    def __init__(self, vars: Any = None, *, refresh_rate: float = 1.0, **shared: Any) -> None:
        self._refresh_rate = arguments.number("refresh_rate", refresh_rate)
        super().__init__(vars, **shared)

    def _process(self, d: int) -> tuple[Callable, Callable, int]:
        process = partial(run_bouncy, refresh_rate=self._refresh_rate)
        # Only refreshment changes the distance from the mode, and slowly among many parameters.
        return process, lambda rng, d: rng.standard_normal(d), 1 + d // 8
