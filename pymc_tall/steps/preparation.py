"""A step's set-up: read the model, search for modes, choose a way for each, and make the plan."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import pymc as pm

from pymc_tall._errors import recording, warn
from pymc_tall._interrupts import interruptible
from pymc_tall._progress import spinner
from pymc_tall.chains.mode_jumps import Modes
from pymc_tall.chains.recipe import Recipe
from pymc_tall.chains.trial import Trial, trial_run
from pymc_tall.fit.job import Job, Needs
from pymc_tall.fit.probing import FEW_ENTRIES
from pymc_tall.fit.result import Setup
from pymc_tall.fit.search.identification import is_separated
from pymc_tall.fit.search.modes import Search
from pymc_tall.fit.ways import WAYS, choose
from pymc_tall.kernels.density import quietly
from pymc_tall.kernels.propose.adaptation import blas_threads
from pymc_tall.model.checks.refusals import is_imputed
from pymc_tall.model.graph.snapshot import Snapshot
from pymc_tall.model.reader import ModelReader
from pymc_tall.model.split import Split
from pymc_tall.steps import forecast
from pymc_tall.steps.ahead import compile_ahead
from pymc_tall.steps.handover import Handover
from pymc_tall.steps.plan import Plan, forecast_of
from pymc_tall.steps.request import Sizes


@contextmanager
def _sparing_old_objects() -> Iterator[None]:
    """Collect only new garbage. To look through all that PyMC has imported takes 0.2 s each time."""
    with ExitStack() as stack:
        if not gc.get_freeze_count():  # or else the program has its own plans
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield


class Preparation:
    """The part of a step that runs before any chain."""

    # What a subclass may change, on the class or before it calls __init__.
    _claims: tuple[str, str, str]  # the guarantee, what it assumes, and its departures
    _needs = Needs()
    _takes_discrete = False
    # The step's arguments.
    _vars: list  # the step's value variables
    _offered: list  # those that it may integrate out
    _others: list  # the value variables of other steps
    _data: Any
    _temperature: float
    _fixed_steps: int | None
    _snapshot: Snapshot | None  # None in a worker, whose parent has checked the model
    _conditional: Callable[[np.ndarray, np.random.Generator], dict] | None  # once it is needed

    @property
    def _recipe(self) -> Recipe:
        """That of the heaviest mode."""
        return self._recipes[0]

    @contextmanager
    def _working(self) -> Iterator[Callable[[str], None]]:
        with (
            interruptible(wait=False),
            spinner(type(self).__name__) as report,
            blas_threads().limit(limits=1),  # our passes bring their own threads
            quietly(),  # searches stray into overflow, and check for it
            _sparing_old_objects(),
        ):
            yield report

    def _set_up(self, model: pm.Model) -> None:
        """Make the recipes and the plan."""
        started = time.perf_counter()
        with self._working() as report:
            offered = self._may_integrate()
            reader = self._reader = ModelReader(model, self._data, self._takes_discrete, offered)
            snapshot = Snapshot(model, self._data, reader.as_built)
            own = [*self._vars, *reader.latent, *filter(is_imputed, offered)]
            self._vars = [var for var in model.value_vars if var in own]
            self._others = [var for var in model.value_vars if var not in self._vars]
            if self._others or reader.parameters.is_discrete.any():
                self._needs = self._needs._replace(recentre=False)  # it would move what must stay
            self._check_variables(reader)
            sizes = [b.stop - b.start for b in reader.parameters.slices]
            compile_ahead(
                len(sizes) > 2 and max(sizes) > FEW_ENTRIES
            )  # a mean, a scale and effects
            report("splitting and compiling the model")
            self._untempered = reader.split()
            self._inspect(reader, split := reader.tempered(self._untempered, self._temperature))
            others = [var.name for var in self._others]
            self._held = split.parameters.marks(others) if others else None
            sized = {rv.name: reader.size(model.rvs_to_values[rv]) for rv in model.free_RVs}
            self._sizes = Sizes(
                split.n_rows,
                sized,
                reader.row_deterministics(),
                reader.left_out(),
                reader.reading_latents(),
            )
            self._conditional = None
            job = Job(split, self._needs, self._temperature, report, reader.prior_draws)
            with job.meter.running():
                self._search = Search(job)
                self._search.check()
        self._serve_modes(started)
        self._snapshot = snapshot  # last, so that a set-up that fails is tried again

    def _may_integrate(self) -> list:
        """Return the value variables that may be integrated out."""
        if self._temperature != 1:  # it would divide their prior too
            return []
        as_written = any(way.name == self._needs.way and not way.subsamples for way in WAYS)
        return [var for var in self._offered if not (as_written and "float" in var.dtype)]

    def _serve_modes(self, started: float) -> None:
        """Set up for each mode that the search has."""
        search, job = self._search, self._search.job
        with self._working() as job.report, job.meter.running():
            trials = [choose(job, mode, self._try) for mode in search.modes]
            self._recipes: list[Recipe] = [trial.recipe for trial in trials]
            setup, setups = self._recipe.setup, [recipe.setup for recipe in self._recipes]
            may_jump = self._held is None and not job.model.parameters.is_discrete.any()
            self._modes = (
                Modes(setups, search.log_masses, job.rng)
                if len(setups) > 1 and may_jump and not search.is_unfinished
                else None
            )
            job.report(f"checking the model. {forecast_of(trials[0].seconds_per_draw)}")
            ends = np.array([setup.to_model(x) for x in setup.pilot.thetas[[0, -1]]])
            passes = self._reader.verify(self._untempered, ends, setup.edge())
            passes += self._reader.passes
            middle = ends.mean(axis=0)
            separated = setup.proxy.n_merged and is_separated(
                job.model, job.likelihood, middle, job.is_dense
            )
            for term in job.model.terms:
                term.rows.end_set_up()
        self._plan = self._new_plan(trials[0], passes + job.passes, time.perf_counter() - started)
        self._handover: Handover | None = None
        said = [*forecast.about_modes(search, len(setups), self._modes), self._warning(trials[0])]
        with recording() as self._warnings:
            for message in filter(None, [forecast.SEPARATED if separated else None, *said]):
                warn(message)

    def _new_plan(self, trial: Trial, passes: float, seconds: float) -> Plan:
        setup, others = trial.recipe.setup, [var.name for var in self._others]
        guarantees = [recipe.guarantee() for recipe in self._recipes]
        details = [
            *forecast.describe(self._search.job, setup),
            *forecast.describe_modes(len(self._recipes), self._modes),
            *trial.recipe.details(),
            *[("others", f"{others} are left to other steps; PyMC's read all rows")] * bool(others),
        ]
        has_a_test = any(not recipe.setup.way.guarantee(recipe.setup) for recipe in self._recipes)
        return Plan(
            rows=setup.model.n_rows,
            exact_rows=setup.proxy.n_direct,
            passes=passes,
            seconds=seconds,
            rows_per_draw=trial.rows_per_draw,
            seconds_per_draw=trial.seconds_per_draw,
            guarantee="; or ".join(dict.fromkeys(own or self._claims[0] for own in guarantees)),
            _title=type(self).__name__,
            _details=tuple(details),
            _fine_print=tuple(zip(("assumes", "vs. paper"), self._claims[1:])) * has_a_test,
        )

    def _let_chains_search(self, seeds: Sequence[int]) -> None:
        """Have each chain climb from a start of its own, and serve any mode that one finds."""
        started = time.perf_counter() - self._plan.seconds
        with blas_threads().limit(limits=1), quietly():
            self._search.job.report = lambda stage: None
            has_changed = self._search.let_chains_arrive(seeds)
        if has_changed:
            self._serve_modes(started)

    def _follow_model(self) -> None:
        """Set up again if the data have changed. Other changes need a new step."""
        if self._snapshot is None:
            return
        if changed := self._snapshot.changed_variables():
            raise ValueError(
                f"The model has gained or changed {changed} since this step was built, and its proxy "
                f"describes the old model. Build a new one: step={type(self).__name__}()."
            )
        setup = self._recipe.setup
        if self._snapshot.changed_data() or any(t.rows.has_changed() for t in setup.proxy.terms):
            self._set_up(self._snapshot.model)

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

    def _try(self, setup: Setup) -> Trial:
        """Return a trial run of the method on a set-up."""
        self._search.job.report("making a trial run")
        return self._trial(setup)

    def _trial(self, setup: Setup) -> Trial:
        return trial_run(self._new_recipe(setup, np.random.default_rng(0)), self._fixed_steps)

    def _warning(self, trial: Trial) -> str | None:
        """Return why this model gains little from this step, if so."""
        return forecast.little_gain(trial)
