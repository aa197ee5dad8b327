"""What every step does for PyMC: set-up, draws, checks of the model, and pickling."""

import time
from collections.abc import Callable
from copy import copy, deepcopy
from typing import Any, Self
from uuid import uuid4
from weakref import WeakValueDictionary

import numpy as np
import pymc as pm
from pymc.stats.convergence import SamplerWarning

from pymc_tall._compat import Step
from pymc_tall._errors import recording, warn
from pymc_tall._hooks import sample_locals, watch_run
from pymc_tall._interrupts import interruptible
from pymc_tall._progress import spinner
from pymc_tall._provenance import attributes
from pymc_tall.chains.life import Life, Recipe
from pymc_tall.fit.curves import on_cells
from pymc_tall.fit.explore import Job, Needs
from pymc_tall.fit.groups.setup import on_groups
from pymc_tall.fit.identification import is_separated
from pymc_tall.fit.mode import Hints
from pymc_tall.fit.result import Setup
from pymc_tall.fit.ways import set_up
from pymc_tall.kernels.density import quietly
from pymc_tall.kernels.propose.adaptation import blas_threads
from pymc_tall.model.graph.snapshot import Snapshot
from pymc_tall.model.reader import ModelReader
from pymc_tall.model.split import Split
from pymc_tall.rows.source import Seat
from pymc_tall.steps import arguments
from pymc_tall.steps.forecast import SEPARATED, Trial, about_modes, describe, little_gain, trial_run
from pymc_tall.steps.handover import Handover
from pymc_tall.steps.plan import Plan
from pymc_tall.steps.request import Request, Sizes, check_target_accept, review

STATS: dict[str, tuple[Any, Any]] = {
    "rows_read": (np.int64, []),
    "full_passes": (np.int64, []),
    "accepted": (np.float64, []),
    "step_size": (np.float64, []),
    "n_steps": (np.int64, []),
    # These three are the same in every draw.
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
    _takes_discrete = False
    _delta: float | None = None  # the chance of a wrong decision, if the method bounds it
    _needs_memory = ""  # the method's name, if it cannot take data=
    _recipe: Recipe
    _rivals: list[Recipe]  # for the other modes
    _snapshot: Snapshot | None  # None in a worker, whose parent has checked the model
    _handover: Handover | None
    _is_current = False  # whether the model has been checked for changes in this run

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        arguments.keywords(cls, args, kwargs)
        return super().__new__(cls)

    def __init__(
        self,
        vars: Any = None,
        *,
        model: pm.Model | None = None,
        rng: Any = None,
        data: Any = None,
        steps_per_draw: int | None = None,
        temperature: float = 1.0,
        disperse: bool = True,
    ) -> None:
        model = pm.modelcontext(model)
        self._vars = arguments.variables(vars, model)
        if steps_per_draw is not None:
            steps_per_draw = arguments.count("steps_per_draw", steps_per_draw)
        self._fixed_steps, self._data = steps_per_draw, data
        self._disperse = arguments.choice("disperse", disperse, (True, False))
        self._temperature = arguments.number("temperature", temperature)
        if data is not None and self._needs_memory:
            raise ValueError(
                f"{self._needs_memory} cannot take data=: it reads rows by their positions, which "
                "would cost a pass for each batch. Use ConfidenceMH or ExactMH with their defaults."
            )
        self._others = [var for var in model.value_vars if var not in self._vars]
        if self._others or model.discrete_value_vars:
            self._needs = self._needs._replace(recentre=False)  # it would move what must stay
        self._request = Request()  # of the last call of pm.sample
        self._set_up(model)
        if disperse:
            self.default_tune_steps = int(min(self.default_tune_steps, self._recipe.tuning_draws))
        self._new_chain(np.random.default_rng(rng))

    def _set_up(self, model: pm.Model, earlier: np.ndarray | None = None) -> None:
        """Make the recipes and the plan. ``earlier`` is a draw from a fit to other rows."""
        started, snapshot, name = (
            time.perf_counter(),
            Snapshot(model, self._data),
            type(self).__name__,
        )
        with recording() as self._warnings:
            with (
                interruptible(wait=False),
                spinner(name) as report,
                blas_threads().limit(limits=1),  # our passes bring their own threads
                quietly(),  # searches stray into overflow, and check for it
            ):
                reader = ModelReader(model, self._data, self._takes_discrete)
                self._check_variables(reader)
                report("splitting and compiling the model")
                split = reader.split()
                self._inspect(reader, split)
                others = [var.name for var in self._others]
                self._held = split.parameters.marks(others) if others else None
                if earlier is not None and earlier.shape != split.parameters.initial.shape:
                    earlier = None
                hints = Hints(reader.prior_draws, earlier)
                recipe, trial, passes = self._for_one_mode(reader, split, hints, report)
                modes, self._rivals = recipe.setup.fit.other_modes, []
                for theta in modes.rivals:
                    rival, _, more = self._for_one_mode(reader, split, Hints(only=theta), report)
                    self._rivals.append(rival)
                    passes += more
                for term in recipe.setup.proxy.terms:
                    term.rows.end_set_up()
                self._recipe, over_rows = recipe, reader.row_deterministics()
            shared = [("others", f"{others} are left to other steps; PyMC's read all rows")]
            self._plan = Plan(
                rows=split.n_rows,
                exact_rows=recipe.setup.proxy.n_exact,
                passes=passes + recipe.refills() + reader.passes,
                seconds=time.perf_counter() - started,
                rows_per_draw=trial.rows_per_draw,
                guarantee=self._guarantee(),
                _title=name,
                _details=(*describe(recipe.setup), *recipe.details(), *shared[: len(others)]),
                _fine_print=self._fine_print(),
            )
            blocks = split.parameters.slices
            free = {rv.name: b.stop - b.start for rv, b in zip(model.free_RVs, blocks)}
            self._sizes, self._handover = (
                Sizes(split.n_rows, free, over_rows, reader.left_out()),
                None,
            )
            self._snapshot = snapshot  # last, so that a set-up that fails is tried again
            for message in filter(None, [*about_modes(modes), self._warning(trial)]):
                warn(message)

    def _for_one_mode(
        self, reader: ModelReader, split: Split, hints: Hints, report: Callable[[str], None]
    ) -> tuple[Recipe, Trial, float]:
        """Return the recipe of the cheaper way, its trial run, and the passes that it all took."""
        job = Job.of(split, self._needs, self._temperature, report)._replace(hints=hints)
        setup = set_up(job)
        report("checking the split against the model")
        ends = np.array([setup.fit.to_model(x) for x in setup.fit.pilot.thetas[[0, -1]]])
        checked = ends if hints.earlier is None else ends[1:]  # this graph has passed before
        passes, phis = reader.verify(split, checked), split.coefficients(ends)
        if setup.proxy.n_merged and is_separated(job.likelihood, phis, job.is_dense):
            warn(SEPARATED)
        trial = self._try(job, setup)
        passes += trial.passes
        cost = trial.rows_per_draw if self._is_sound(trial) else np.inf
        if not setup.fit.way and (found := on_cells(job, setup.fit, cost)):
            trial = self._try(job, found)
            passes += trial.passes
        if job.may_read_all and (reason := self._why_read_all(trial)):
            first = self._recipe, trial, self._is_sound(trial)
            trial = self._try(job, on_groups(job, reason, may_mix=False))
            passes += trial.passes
            if first[2] and not trial.is_cheaper_than(first[1]):
                self._recipe, trial = first[:2]
        return self._recipe, trial, passes + job.likelihood.passes

    @property
    def vars(self) -> list:
        """The value variables that the step samples. ``pm.sample`` reads them before it starts."""
        if self._snapshot is None:
            raise ValueError(
                f"This step was pickled, and its model is not at hand. Build a new one:"
                f" step={type(self).__name__}()."
            )
        if (asked := sample_locals()) is not None:
            has_nuts = any("float" in var.dtype for var in self._others)
            check_target_accept(asked, type(self).__name__, has_nuts)
            watch_run()
        return self._vars

    def _begin_run(self, asked: dict[str, Any], others: list) -> None:
        """Get ready for a call of ``pm.sample``, which has the steps ``others`` too."""
        if shared := [var for step in others for var in step.vars if var in self._vars]:
            self._check_turns(shared)
        self._follow_model()
        self._request = review(asked, self._sizes)
        self._is_current = True

    def _check_turns(self, moved: Any) -> None:
        if self._data is not None or self._temperature != 1:
            raise ValueError(
                f"Another step also moves {moved}. It knows nothing of data= or temperature=, and so "
                f"samples another posterior. Leave it out, and give {type(self).__name__} all the "
                "free variables."
            )

    @property
    def plan(self) -> Plan:
        """What set-up found, what a draw will cost, and the guarantee that holds. Print it."""
        return self._plan

    @property
    def exact_positions(self) -> dict[str, np.ndarray]:
        """For each term of the plan, which of its rows are exact, counted from 0."""
        proxy = self._recipe.setup.proxy
        found: dict[str, np.ndarray] = {}
        for term, positions in zip(proxy.terms, proxy.exact_positions):
            twins = sum(name.startswith(term.name + " #") or name == term.name for name in found)
            found[f"{term.name} #{twins + 1}" if twins else term.name] = positions.copy()
        return found

    def _end_run(self, of_chains: list[str]) -> tuple[dict[str, Any], set[str]]:
        """Return what a result says of how it was made, and the names that it must not hold."""
        self._is_current = False
        said = [*self._warnings, *self._request.warnings, *of_chains]
        found = attributes(type(self).__name__, self._plan.guarantee, said, repr(self._plan))
        delta = {} if self._delta is None else {"pymc_tall_delta": self._delta}
        return found | delta, self._sizes.left_out

    def _guarantee(self) -> str:
        """Return the guarantee of the recipes that set-up chose."""
        return self._claims[0]

    def _fine_print(self) -> tuple[tuple[str, str], ...]:
        """Return what the guarantee assumes, and how the step departs from its paper."""
        return tuple(zip(("assumes", "departs"), self._claims[1:]))

    def _check_variables(self, reader: ModelReader) -> None:
        """Refuse a choice of ``vars`` that the method cannot sample rightly."""
        if self._others:
            raise ValueError(
                f"{type(self).__name__} cannot take turns with other steps, so vars must be all the "
                f"free variables, but it lacks {self._others}. Leave vars out, or use ConfidenceMH "
                "or ExactMH."
            )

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

    def _follow_model(self) -> None:
        """Set up again if the data have changed. Other changes need a new step."""
        if self._snapshot is None:
            return
        if changed := self._snapshot.changed_variables():
            raise ValueError(
                f"The model has gained or changed {changed} since this step was built, and its proxy "
                f"describes the old model. Build a new one: step={type(self).__name__}()."
            )
        terms = self._recipe.setup.proxy.terms
        if self._snapshot.changed_data() or any(term.rows.has_changed() for term in terms):
            fit = self._recipe.setup.fit
            self._set_up(self._snapshot.model, fit.to_model(fit.pilot.thetas[-1]))

    def _start_chain(self, rng: np.random.Generator) -> None:
        """Forget the last chain. PyMC reuses one step for chains that run one after another."""
        if not self._is_current:
            self._follow_model()
        self._new_chain(rng)

    def _new_chain(self, rng: np.random.Generator) -> None:
        self.rng, self.tune = rng, True
        self._seen: tuple[np.ndarray, ...] = ()  # the last draw's start and end
        self._life: Life | None = None

    def _new_life(self, point: dict[str, np.ndarray]) -> Life:
        number, recipes = self._request.chain_number(self.rng), [self._recipe, *self._rivals]
        recipe = recipes[number % len(recipes)]
        recipe.threads, parameters = self._request.threads, recipe.setup.model.parameters
        seat = Seat(number, max(len(self._request.keys), 1), recipe.threads)
        for term in recipe.setup.proxy.terms:
            term.rows.begin_chain(seat, self.rng)
        given = parameters.marks(
            self._request.initvals[number % len(self._request.initvals)] & set(point)
        ) | (not self._disperse)
        start = np.where(given, parameters.ravel(point), np.nan) if given.any() else None
        life = Life(recipe, type(self).__name__, self.rng, start, self._fixed_steps)
        if not self.tune:
            life.stop_tuning()
        return life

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
            The last draw. A step that has all the variables reads it only for its start.

        Returns
        -------
        point : dict of str to ndarray
            The new draw.
        stats : list of dict
            Its sampler stats.
        """
        with interruptible(wait=True), quietly():
            parameters = self._recipe.setup.model.parameters
            life = self._life = self._life or self._new_life(point)
            if self._held is None:
                theta, stats = life.draw()
                if self._data is not None or self._temperature != 1:
                    self._check_unmoved(parameters.ravel(point), theta)
            else:
                theta, stats = life.draw_given(given := parameters.ravel(point))
                theta = np.where(self._held, given, theta)
            plan = self._plan
            stats = (
                self._no_stats
                | stats
                | {
                    "total_rows": plan.rows,
                    "setup_seconds": plan.seconds,
                    "setup_passes": plan.passes,
                }
            )
            return point | parameters.unravel(theta), [stats]

    def _check_unmoved(self, given: np.ndarray, new: np.ndarray) -> None:
        """Notice another step on our variables, if ``_begin_run`` had no chance to."""
        if self._seen and not any(np.allclose(given, x, 1e-6, 0) for x in self._seen):
            self._check_turns("its variables")
        self._seen = given, new

    def __copy__(self) -> Self:
        """Share the model and what set-up left, which never changes, but not the chain."""
        new = Step.__new__(type(self))
        new.__dict__.update(self.__dict__)
        new._new_chain(deepcopy(self.rng))
        return new

    def __deepcopy__(self, memo: dict) -> Self:
        return copy(self)

    def __reduce__(self) -> tuple:
        """Pickle for spawned workers: without the model, and with the rows in a shared file."""
        if not self._is_current:
            self._follow_model()
        self._handover = self._handover or Handover([self._recipe, *self._rivals])
        _PICKLED[key := uuid4().int] = self
        dropped = ["_vars", "_others", "_data", "_snapshot", "_handover", "_life", "_comparisons"]
        state = self.__dict__ | dict.fromkeys([*dropped, "_recipe", "_rivals"])
        return _unpickle, (key, type(self), state, self._handover)


_PICKLED: WeakValueDictionary[int, TallStep] = WeakValueDictionary()


def _unpickle(key: int, cls: type[TallStep], state: dict[str, Any], recipes: list) -> TallStep:
    """Where the original lives, copy it, and so keep its model."""
    if key in _PICKLED:
        return copy(_PICKLED[key])
    step = Step.__new__(cls)
    step.__dict__.update(state, _recipe=recipes[0], _rivals=recipes[1:])
    return step
