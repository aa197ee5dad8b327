"""The life of a chain, which is the same for every step method."""

import time
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import pymc as pm
from pymc.stats.convergence import SamplerWarning, WarningType

from pymc_tall._compat import Step
from pymc_tall._errors import warn
from pymc_tall._progress import spinner
from pymc_tall.kernels.adaptation import blas_threads, steps_needed
from pymc_tall.model.reader import ModelReader
from pymc_tall.model.split import Split
from pymc_tall.proxy.setup import Needs, Proxy, set_up
from pymc_tall.steps import arguments
from pymc_tall.steps.forecast import SEVERAL_MODES, Trial, describe, doubts, trial_run
from pymc_tall.steps.handover import Handover
from pymc_tall.steps.plan import Plan

STATS: dict[str, tuple[Any, Any]] = {
    "rows_read": (np.int64, []),
    "full_passes": (np.int64, []),
    "accepted": (np.float64, []),
    "step_size": (np.float64, []),
    "n_steps": (np.int64, []),
    # A step cannot add attributes to the result, so these three are repeated with every draw.
    "total_rows": (np.int64, []),
    "setup_seconds": (np.float64, []),
    "setup_passes": (np.float64, []),
    "warning": (SamplerWarning, None),
}


class Chain(Protocol):
    """What a method does for one chain. It starts out tuning."""

    @property
    def theta(self) -> np.ndarray:
        """The current θ."""

    def advance(self, steps: int) -> dict[str, Any]:
        """Take some steps, and return the stats of the draw that they make."""

    def stop_tuning(self) -> None:
        """Freeze all settings."""


class TallStep(Step):
    """Set-up, starts, thinning, warnings and pickling. A method supplies its ``Chain``."""

    stats_dtypes_shapes = STATS
    default_tune_steps = 500  # set-up has done most of the tuning

    # What a subclass may change, on the class or before it calls __init__.
    _taylor = True  # whether there is a proxy
    _cubic = True  # whether it has a cubic for indexed coefficients
    _bounds = True  # whether there are bounds, exact rows and a trust region
    _recentre = True  # whether chains may use other coordinates than the model's
    _needs_memory = ""  # the method's name, if it cannot take data=
    _correlation = 0.45  # between draws, that tuning aims at: an ESS near 1,500 from 4 × 1,000
    _fewest_steps, _most_steps = 1, 1000  # that tuning may choose for a draw

    def __init__(
        self,
        vars: Any = None,
        *,
        model: pm.Model | None = None,
        rng: Any = None,
        data: Mapping[str, Any] | None = None,
        steps_per_draw: int | None = None,
        temperature: float = 1.0,
        disperse: bool = True,
    ) -> None:
        started = time.perf_counter()
        model = pm.modelcontext(model)
        self.vars = arguments.all_variables(vars, model)
        if steps_per_draw is not None:
            steps_per_draw = arguments.count("steps_per_draw", steps_per_draw)
        self._fixed_steps = steps_per_draw
        self._disperse = arguments.choice("disperse", disperse, (True, False))
        temperature = arguments.number("temperature", temperature)
        if data is not None and self._needs_memory:
            raise ValueError(
                f"{self._needs_memory} cannot take data=: it reads rows by their positions, which "
                "would cost a pass for each batch. Use ConfidenceMH or ExactMH with their defaults."
            )
        self._handover: Handover | None = None

        name = type(self).__name__
        with (
            spinner(name) as report,
            blas_threads().limit(limits=1),  # our passes bring their own threads
            np.errstate(all="ignore"),  # searches stray into overflow, and check for it
        ):
            self._reader: ModelReader | None = ModelReader(model, data)
            report("splitting and compiling the model")
            split = self._reader.split()
            self._reader.warn_of_row_deterministics()
            self._inspect(self._reader, split)
            self._proxy: Proxy = set_up(
                split,
                Needs(self._taylor, self._cubic, self._bounds, self._recentre),
                temperature,
                report,
            )
            report("checking the split against the model")
            ends = map(self._proxy.to_model, self._proxy.pilot.thetas[[0, -1]])
            checked = self._reader.verify(split, np.array(list(ends)))
            report("making a trial run")
            fixed = np.random.default_rng(0)
            self._prepare(fixed)
            trial = self._trial(fixed)
        guarantee, assumes, departs = self._claims()
        self._plan = Plan(
            rows=self._proxy.split.n_rows,
            exact_rows=self._proxy.n_exact,
            passes=self._proxy.passes + checked + self._refills() + trial.passes,
            seconds=time.perf_counter() - started,
            rows_per_draw=trial.rows_per_draw,
            guarantee=guarantee,
            _title=name,
            _details=(*describe(self._proxy), *self._details()),
            _fine_print=(("assumes", assumes), ("departs", departs)),
        )
        self._constant = {
            "total_rows": self._plan.rows,
            "setup_seconds": self._plan.seconds,
            "setup_passes": self._plan.passes,
        }
        if self._proxy.several_modes:
            warn(SEVERAL_MODES)
        if message := self._doubts(trial):
            warn(message)
        self._start_chain(np.random.default_rng(rng))

    @property
    def plan(self) -> Plan:
        """What set-up found, what a draw will cost, and the guarantee that holds. Print it."""
        return self._plan

    def _inspect(self, reader: ModelReader, split: Split) -> None:
        """Take from the model what else the method needs, or refuse it, before any pass."""

    def _prepare(self, rng: np.random.Generator) -> None:
        """Finish set-up, once ``self._proxy`` exists."""

    def _new_chain(self, theta: np.ndarray, rng: np.random.Generator) -> Chain:
        raise NotImplementedError

    def _trial(self, rng: np.random.Generator) -> Trial:
        """Run a chain briefly. That also loads every kernel, once, before PyMC forks."""
        chain = self._new_chain(self._proxy.pilot.thetas[-1], rng)
        return trial_run(chain, self._fixed_steps or self._first_steps(), self._proxy)

    def _first_steps(self) -> int:
        """Return the steps a draw with which tuning begins."""
        return 1

    def _claims(self) -> tuple[str, str, str]:
        """Return the guarantee, what it assumes, and where the method departs from its paper."""
        raise NotImplementedError

    def _details(self) -> list[tuple[str, str]]:
        """Return the method's own lines of the plan."""
        return []

    def _doubts(self, trial: Trial) -> str | None:
        """Return why this model gains little from this step, if so."""
        return doubts(self._proxy, trial)

    def _refills(self) -> float:
        """Return the passes made so far just to fetch random rows."""
        split = self._proxy.split
        return sum(term.rows.refills * term.rows.n / split.n_rows for term in split.terms)

    def _check_data(self) -> None:
        if self._reader is not None and (changed := self._reader.changed_data()):
            raise ValueError(
                f"pm.set_data has changed {changed} since this step was built, and its proxy "
                f"describes the old data. Build a new one: step={type(self).__name__}()."
            )

    def _start_chain(self, rng: np.random.Generator) -> None:
        """Forget the last chain. PyMC reuses one step for chains that run one after another."""
        self._check_data()
        for term in self._proxy.split.terms:
            term.rows.forget()
        self.rng, self.tune, self._refilled = rng, True, self._refills()
        self._chain: Chain | None = None
        self._steps = self._fixed_steps or self._first_steps()
        self._window: list[np.ndarray] = []
        self._window_length = 50
        self._draws = self._moves = self._unmoved = 0
        self._warned = False

    def stop_tuning(self) -> None:
        """Freeze all settings. PyMC calls this before the first draw that it keeps."""
        self.tune = False
        if self._chain:
            self._chain.stop_tuning()

    def step(self, point: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[dict]]:
        """Make one draw. PyMC calls this.

        Parameters
        ----------
        point : dict of str to ndarray
            The last draw. It is read only at the start of a chain, and only if ``disperse=False``.

        Returns
        -------
        point : dict of str to ndarray
            The new draw.
        stats : list of dict
            Its sampler stats.
        """
        if self._chain is None:
            starts = self._proxy.pilot.thetas
            theta = self.rng.choice(starts) if self._disperse else self._proxy.from_point(point)
            self._chain = self._new_chain(theta, self.rng)
            if not self.tune:
                self._chain.stop_tuning()
        before = self._chain.theta
        with np.errstate(all="ignore"):
            stats = self._chain.advance(self._steps)
        theta = self._chain.theta
        if passes := self._refills() - self._refilled:
            self._refilled += passes
            stats["full_passes"] += round(passes)
            stats["rows_read"] += round(passes * self._plan.rows)
        warning = None
        if self.tune:
            self._tune_steps(theta)
        elif not self._warned:  # PyMC logs a warning again with every draw that carries it
            warning = stats.get("warning") or self._stuck(before, theta)
            self._warned = warning is not None
        new = self._proxy.split.parameters.unravel(self._proxy.to_model(theta))
        return point | new, [stats | self._constant | {"warning": warning}]

    def _tune_steps(self, theta: np.ndarray) -> None:
        if self._fixed_steps is None:
            self._window.append(theta)
            if len(self._window) == self._window_length:
                needed = steps_needed(np.array(self._window), self._steps, self._correlation)
                self._steps = min(
                    max(needed, self._fewest_steps), 4 * self._steps, self._most_steps
                )
                self._window, self._window_length = [], min(2 * self._window_length, 300)

    def _stuck(self, before: np.ndarray, after: np.ndarray) -> SamplerWarning | None:
        """Warn of a halt too long for chance. R-hat and ESS miss a chain that never moves."""
        moved = before is not after and not np.array_equal(before, after)
        self._draws, self._moves = self._draws + 1, self._moves + moved
        self._unmoved = 0 if moved else self._unmoved + 1
        if self._unmoved < 25:
            return None
        halting = 1 - self._moves / (self._draws - self._unmoved + 1)
        if self._unmoved < 100 and halting**self._unmoved > 1e-12:
            return None
        return SamplerWarning(
            WarningType.BAD_ACCEPTANCE,
            f"{type(self).__name__}: a chain is stuck; it has not moved for {self._unmoved} draws. "
            "The proposals do not fit the posterior there, so the draws may be wrong. Compare with "
            "NUTS on a subset of the rows.",
            "warn",
        )

    def __reduce__(self) -> tuple:
        """Pickle for spawned workers: without the model, and with the rows in a shared file."""
        self._check_data()
        self._handover = self._handover or Handover(self._proxy)
        dropped: dict[str, Any] = {"vars": [], "_reader": None, "_handover": None, "_chain": None}
        return Step.__new__, (type(self),), self.__dict__ | dropped | {"_proxy": self._handover}
