"""What every step does for PyMC: set-up, draws, checks of the model, and pickling."""

import time
from collections.abc import Mapping
from copy import copy, deepcopy
from typing import Any, Self
from uuid import uuid4
from weakref import WeakValueDictionary

import numpy as np
import pymc as pm
from pymc.stats.convergence import SamplerWarning

from pymc_tall._compat import Step, sample_arguments
from pymc_tall._errors import warn
from pymc_tall._interrupts import interruptible
from pymc_tall._progress import spinner
from pymc_tall.chains.life import Life, Recipe
from pymc_tall.fit.explore import Job, Needs
from pymc_tall.fit.groups.setup import on_groups
from pymc_tall.fit.result import Setup
from pymc_tall.fit.ways import may_read_all, set_up
from pymc_tall.kernels.propose.adaptation import blas_threads
from pymc_tall.model.graph.snapshot import Snapshot
from pymc_tall.model.reader import ModelReader
from pymc_tall.model.split import Split
from pymc_tall.rows.memory import THREADS
from pymc_tall.steps import arguments
from pymc_tall.steps.forecast import SEVERAL_MODES, Trial, describe, little_gain, trial_run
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


class TallStep(Step):
    """A method supplies its ``Recipe`` for chains, and its claims."""

    stats_dtypes_shapes = STATS
    default_tune_steps = 500  # set-up has done most of the tuning

    # What a subclass may change, on the class or before it calls __init__.
    _claims: tuple[str, str, str]  # the guarantee, what it assumes, and its departures
    _needs = Needs()
    _needs_memory = ""  # the method's name, if it cannot take data=
    _recipe: Recipe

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
            job = Job.of(split, self._needs, temperature, report)
            setup = set_up(job)
            report("checking the split against the model")
            ends = map(setup.fit.to_model, setup.fit.pilot.thetas[[0, -1]])
            checked = reader.verify(split, np.array(list(ends)))
            trial = self._try(job, setup)
            if may_read_all(job) and (reason := self._why_read_all(trial)):
                first = self._recipe, trial, self._is_sound(trial)
                checked += trial.passes
                trial = self._try(job, on_groups(job, reason, may_mix=False))
                if first[2] and not trial.is_cheaper_than(first[1]):
                    self._recipe, trial = first[:2]
                setup = self._recipe.setup
        if disperse:
            self.default_tune_steps = int(min(self.default_tune_steps, self._recipe.tuning_draws))
        guarantee, assumes, departs = self._claims
        self._plan = Plan(
            rows=split.n_rows,
            exact_rows=setup.proxy.n_exact,
            passes=job.likelihood.passes + checked + self._recipe.refills() + trial.passes,
            seconds=time.perf_counter() - started,
            rows_per_draw=trial.rows_per_draw,
            guarantee=guarantee,
            _title=name,
            _details=(*describe(setup), *self._recipe.details()),
            _fine_print=(("assumes", assumes), ("departs", departs)),
        )
        blocks = split.parameters.slices
        self._sizes = {rv.name: b.stop - b.start for rv, b in zip(model.free_RVs, blocks)}
        self._threads = THREADS
        self._constant = {
            "total_rows": self._plan.rows,
            "setup_seconds": self._plan.seconds,
            "setup_passes": self._plan.passes,
        }
        if setup.fit.several_modes:
            warn(SEVERAL_MODES)
        if message := self._warning(trial):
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
            review(asked, type(self).__name__, self._plan.rows, self._sizes)
            self._threads = max(THREADS // min(asked["cores"], asked["chains"]), 1)  # idle cores
        return self._vars

    @property
    def plan(self) -> Plan:
        """What set-up found, what a draw will cost, and the guarantee that holds. Print it."""
        return self._plan

    def _inspect(self, reader: ModelReader, split: Split) -> None:
        """Take from the model what else the method needs, or refuse it, before any pass."""

    def _new_recipe(self, setup: Setup, rng: np.random.Generator) -> Recipe:
        raise NotImplementedError

    def _try(self, job: Job, setup: Setup) -> Trial:
        job.report("making a trial run")
        fixed = np.random.default_rng(0)
        self._recipe = self._new_recipe(setup, fixed)
        return self._trial(fixed)

    def _why_read_all(self, trial: Trial) -> str | None:
        """Return why full passes would do better than the proxy that was tried, if they would."""
        return None

    def _is_sound(self, trial: Trial) -> bool:
        """Say whether the chains of a trial can be relied on to mix."""
        return True

    def _trial(self, rng: np.random.Generator) -> Trial:
        """Run a chain briefly. That also loads every kernel, once, before PyMC forks."""
        recipe = self._recipe
        chain = recipe.chain(recipe.setup.fit.pilot.thetas[-1], rng)
        return trial_run(chain, self._fixed_steps or recipe.first_steps, recipe.setup.proxy.n_rows)

    def _warning(self, trial: Trial) -> str | None:
        """Return why this model gains little from this step, if so."""
        return little_gain(self._recipe.setup, trial)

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
        self.rng, self.tune = rng, True
        self._life: Life | None = None

    def stop_tuning(self) -> None:
        """Freeze all settings. PyMC calls this before the first draw that it keeps."""
        self.tune = False
        if self._life:
            self._life.stop_tuning()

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
            parameters = self._recipe.setup.model.parameters
            if self._life is None:
                self._recipe.threads = self._threads
                start = None if self._disperse else parameters.ravel(point)
                self._life = Life(
                    self._recipe, type(self).__name__, self.rng, start, self._fixed_steps
                )
                if not self.tune:
                    self._life.stop_tuning()
            theta, stats = self._life.draw()
            return point | parameters.unravel(theta), [stats | self._constant]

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
        self._handover = self._handover or Handover(self._recipe)
        _PICKLED[key := uuid4().int] = self
        dropped = dict.fromkeys(["_vars", "_snapshot", "_handover", "_life", "_reviewed"])
        return _unpickle, (key, type(self), self.__dict__ | dropped | {"_recipe": self._handover})


_PICKLED: WeakValueDictionary[int, TallStep] = WeakValueDictionary()


def _unpickle(key: int, cls: type[TallStep], state: dict[str, Any]) -> TallStep:
    """Where the original lives, copy it, and so keep its model."""
    if key in _PICKLED:
        return copy(_PICKLED[key])
    step = Step.__new__(cls)
    step.__dict__.update(state)
    return step
