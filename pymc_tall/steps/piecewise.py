"""The piecewise-deterministic samplers: Zig-Zag and the bouncy particle."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from pymc.exceptions import SamplingError

from pymc_tall._errors import NotTallError
from pymc_tall.fit.setup import Proxy
from pymc_tall.formula.program import Program
from pymc_tall.kernels.dynamics import thinning
from pymc_tall.kernels.dynamics.bouncy import bouncy
from pymc_tall.kernels.dynamics.thinning import BATCH, EVENTS, LAST_BATCH, STRETCHES, Path, Stop
from pymc_tall.kernels.dynamics.zigzag import zigzag
from pymc_tall.kernels.propose.metric import colour
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.model.reader import ModelReader
from pymc_tall.model.split import Split
from pymc_tall.proxy.envelope import enlarged, envelope
from pymc_tall.proxy.gradient import StochasticGradient
from pymc_tall.steps import arguments
from pymc_tall.steps.docstrings import with_shared_docs
from pymc_tall.steps.gradient_step import GradientStep

_STEP_TIME = 2.0  # in whitened coordinates, where the speed along each is about 1
_MOST_PARAMETERS = 200  # each event costs their cube
_MOST_ENLARGEMENTS = 50
_ASSUMES = "that the bounds on the rates hold; each proposed event is checked against its own"
_DEPARTS = "whitened; automatic bounds; rows drawn by weight; the proxy as control variate"


class PiecewiseChain:
    """Runs a process, and gives it rows or a larger trust region when it asks."""

    def __init__(
        self,
        proxy: Proxy,
        slopes: tuple[Program, np.ndarray],
        process: Callable[..., tuple[Stop, float]],
        theta: np.ndarray,
        velocity: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.theta, self._slopes, self._process, self._rng = theta, slopes, process, rng
        d, horizon = len(theta), np.array([thinning.LONGEST_HORIZON])
        self._path = Path(theta.copy(), velocity, np.zeros(d), horizon, np.zeros(5, np.int64))
        self._axes = np.empty((d, d))
        for unit, axis in zip(np.eye(d), self._axes):
            colour(proxy.pilot.metric, unit, axis)
        self._use(proxy)

    def _use(self, proxy: Proxy) -> None:
        self._proxy, self._envelope = proxy, envelope(proxy, *self._slopes)
        self._gradient = StochasticGradient(proxy, None, self._rng)
        self._refill()

    def _refill(self) -> None:
        batches = self._gradient.reserve(1 << 30)
        self._path.counts[[BATCH, LAST_BATCH]] = batches.start, batches.stop

    def advance(self, steps: int) -> dict[str, Any]:
        """Follow the path for a fixed time, and return the stats of the draw at its end."""
        path, counts, left, stop = self._path, self._path.counts, steps * _STEP_TIME, None
        counts[EVENTS] = rows = passes = proposals = 0
        while stop != Stop.TIME_UP:
            gradient, first, counts[STRETCHES] = self._gradient, counts[BATCH], 0
            stop, left = self._process(
                gradient.density, self._envelope, gradient.buffer, self._axes, path, left, self._rng
            )
            proposals += counts[BATCH] - first
            rows += (counts[BATCH] - first) * gradient.cost
            rows += (counts[STRETCHES] + 1) * self._proxy.n_merged
            if stop == Stop.NO_ROWS:
                self._refill()
            elif stop == Stop.EDGE and passes < _MOST_ENLARGEMENTS:
                self._use(enlarged(self._proxy))
                passes += 1
            elif stop == Stop.VIOLATION:
                raise SamplingError(
                    "An event's rate passed its bound, so the draws cannot be trusted. If you "
                    "changed the data in place, build the step again. Otherwise use "
                    "DelayedAcceptanceMH or NUTS, and please report this model as a bug."
                )
            elif stop != Stop.TIME_UP or State.at(gradient.density, path.theta).logp == -np.inf:
                raise SamplingError(
                    "The path reached a point where the density is 0 or its gradient has no bound, "
                    "such as an edge of the support that depends on the parameters. Use ExactMH."
                )
        self.theta = path.theta.copy()
        return {
            "rows_read": rows + passes * self._proxy.split.n_rows,
            "full_passes": passes,
            "accepted": counts[EVENTS] / proposals if proposals else 1.0,
            "step_size": _STEP_TIME,
            "n_steps": proposals,
        }

    def stop_tuning(self) -> None:
        """There is nothing to freeze."""


class PiecewiseStep(GradientStep):
    """A subclass supplies ``_process``."""

    _recentre = _cubic = False  # the bounds on the rates know neither
    _most_steps = 200

    def _process(self, d: int, rng: np.random.Generator) -> tuple[Callable, np.ndarray]:
        """Return the kernel, and a first velocity."""
        raise NotImplementedError

    def _inspect(self, reader: ModelReader, split: Split) -> None:
        try:
            if (d := len(split.parameters.initial)) > _MOST_PARAMETERS:
                raise NotTallError(f"it has {d:,} parameters, and the limit is {_MOST_PARAMETERS}")
            if unbounded := [op for term in split.terms for op in term.formula.unbounded_ops]:
                raise NotTallError(f"there is no interval rule for {', '.join(unbounded)}")
            self._slopes = reader.slopes()
        except NotTallError as cause:
            raise self._refusal(cause) from None

    def _prepare(self, rng: np.random.Generator) -> None:
        super()._prepare(rng)
        if np.isin(self._proxy.region.frozen, self._slopes[1][:, 0]).any():
            raise self._refusal("a coefficient that can move never did in the pilot run")

    def _refusal(self, cause: object) -> NotTallError:
        return NotTallError(
            f"{type(self).__name__} needs a bound on the gradient, and has none for this model: "
            f"{cause}. Use ExactMH."
        )

    def _new_chain(self, theta: np.ndarray, rng: np.random.Generator) -> PiecewiseChain:
        process, velocity = self._process(len(theta), rng)
        return PiecewiseChain(self._proxy, self._slopes, process, theta, velocity, rng)

    def _claims(self) -> tuple[str, str, str]:
        return "exact", _ASSUMES, _DEPARTS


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

    def _process(self, d: int, rng: np.random.Generator) -> tuple[Callable, np.ndarray]:
        return zigzag, rng.choice([-1.0, 1.0], d)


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

    def _process(self, d: int, rng: np.random.Generator) -> tuple[Callable, np.ndarray]:
        return partial(bouncy, refresh_rate=self._refresh_rate), rng.standard_normal(d)

    def _first_steps(self) -> int:
        # Only refreshment changes the distance from the mode, and slowly among many parameters.
        return 1 + len(self._proxy.split.parameters.initial) // 8
