"""The life of a chain, which is the same for every step method."""

import time
from collections.abc import Mapping
from copy import copy, deepcopy
from typing import Any, Protocol, Self
from uuid import uuid4
from weakref import WeakValueDictionary

import numpy as np
import pymc as pm
from pymc.stats.convergence import SamplerWarning

from pymc_tall._compat import Step, sample_arguments
from pymc_tall._errors import warn
from pymc_tall._interrupts import interruptible
from pymc_tall._progress import spinner
from pymc_tall.chains.watch import Watch
from pymc_tall.fit.setup import Needs, Proxy, set_up
from pymc_tall.kernels.propose.adaptation import blas_threads, steps_needed
from pymc_tall.model.graph.snapshot import Snapshot
from pymc_tall.model.reader import ModelReader
from pymc_tall.model.split import Split
from pymc_tall.steps import arguments
from pymc_tall.steps.forecast import SEVERAL_MODES, Trial, describe, doubts, trial_run
from pymc_tall.steps.handover import Handover
from pymc_tall.steps.plan import Plan
from pymc_tall.steps.request import review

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
    _tuned = True  # whether tuning chooses the proposal's size

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        arguments.keywords(cls, args, kwargs)
        return super().__new__(cls)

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
        self._vars = arguments.all_variables(vars, model)
        self._reviewed: object = None  # marks the last call of pm.sample
        self._snapshot: Snapshot | None = Snapshot(model)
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
            interruptible(wait=False),
            spinner(name) as report,
            blas_threads().limit(limits=1),  # our passes bring their own threads
            np.errstate(all="ignore"),  # searches stray into overflow, and check for it
        ):
            reader = ModelReader(model, data)
            report("splitting and compiling the model")
            split = reader.split()
            reader.warn_of_row_deterministics()
            self._inspect(reader, split)
            self._proxy: Proxy = set_up(
                split,
                Needs(self._taylor, self._cubic, self._bounds, self._recentre),
                temperature,
                report,
            )
            report("checking the split against the model")
            ends = map(self._proxy.to_model, self._proxy.pilot.thetas[[0, -1]])
            checked = reader.verify(split, np.array(list(ends)))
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
    def vars(self) -> list:
        """The value variables that the step samples. ``pm.sample`` reads them before it starts."""
        if self._snapshot is None:
            raise ValueError(
                f"This step was pickled, and its model is not at hand. Build a new one:"
                f" step={type(self).__name__}()."
            )
        if (asked := sample_arguments()) and asked["random_seed_list"] is not self._reviewed:
            self._reviewed = asked["random_seed_list"]
            self._check_model()
            review(asked, type(self).__name__, self._plan.rows)
        return self._vars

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

    def _check_model(self) -> None:
        if self._snapshot is None:  # in a worker, whose parent has checked
            return
        if changed := self._snapshot.changed_variables():
            change = f"The model has gained or changed {changed}"
        elif changed := self._snapshot.changed_data():
            change = f"pm.set_data has changed {changed}"
        else:
            return
        raise ValueError(
            f"{change} since this step was built, and its proxy describes the old model. Build a "
            f"new one: step={type(self).__name__}()."
        )

    def _start_chain(self, rng: np.random.Generator) -> None:
        """Forget the last chain. PyMC reuses one step for chains that run one after another."""
        self._check_model()
        for term in self._proxy.split.terms:
            term.rows.forget()
        self.rng, self.tune, self._refilled = rng, True, self._refills()
        self._chain: Chain | None = None
        self._steps = self._fixed_steps or self._first_steps()
        self._window: list[np.ndarray] = []
        self._window_length = 50
        self._watch = Watch(type(self).__name__, self._tuned)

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
        with interruptible(wait=True), np.errstate(all="ignore"):
            return self._draw(point)

    def _draw(self, point: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[dict]]:
        if self._chain is None:
            starts = self._proxy.pilot.thetas
            theta = self.rng.choice(starts) if self._disperse else self._proxy.from_point(point)
            self._chain = self._new_chain(theta, self.rng)
            if not self.tune:
                self._chain.stop_tuning()
        before = self._chain.theta
        stats = self._chain.advance(self._steps)
        theta = self._chain.theta
        if passes := self._refills() - self._refilled:
            self._refilled += passes
            stats["full_passes"] += round(passes)
            stats["rows_read"] += round(passes * self._plan.rows)
        warning, moved = None, before is not theta and not np.array_equal(before, theta)
        if not self.tune:
            warning = self._watch.warning(moved, stats)
        elif self._watch.needs_restart(moved):
            self._chain = self._new_chain(self.rng.choice(self._proxy.pilot.thetas), self.rng)
        else:
            self._tune_steps(theta)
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

    def __copy__(self) -> Self:
        """Share the model and what set-up left, which never changes, but not the chain."""
        new = Step.__new__(type(self))
        new.__dict__.update(self.__dict__)
        new._start_chain(deepcopy(self.rng))
        return new

    def __deepcopy__(self, memo: dict) -> Self:
        return copy(self)

    def __reduce__(self) -> tuple:
        """Pickle for spawned workers: without the model, and with the rows in a shared file."""
        self._check_model()
        self._handover = self._handover or Handover(self._proxy)
        _PICKLED[key := uuid4().int] = self
        dropped = dict.fromkeys(["_vars", "_snapshot", "_handover", "_chain", "_reviewed"])
        return _unpickle, (key, type(self), self.__dict__ | dropped | {"_proxy": self._handover})


_PICKLED: WeakValueDictionary[int, TallStep] = WeakValueDictionary()


def _unpickle(key: int, cls: type[TallStep], state: dict[str, Any]) -> TallStep:
    """Where the original lives, copy it, and so keep its model."""
    if key in _PICKLED:
        return copy(_PICKLED[key])
    step = Step.__new__(cls)
    step.__dict__.update(state)
    return step
