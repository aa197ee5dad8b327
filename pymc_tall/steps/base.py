"""What every step does for PyMC: set-up, draws, checks of the model, and pickling."""

import time
from collections import deque
from copy import copy, deepcopy
from itertools import product
from typing import Any, Self
from uuid import uuid4
from weakref import WeakValueDictionary

import numpy as np
import pymc as pm
from pymc.stats.convergence import SamplerWarning

from pymc_tall._compat import Step, group
from pymc_tall._errors import warn
from pymc_tall._hooks import sample_locals, watch_run
from pymc_tall._interrupts import interruptible
from pymc_tall._provenance import LATENT, attributes
from pymc_tall.chains.driver import ChainDriver
from pymc_tall.chains.watch import disagreement
from pymc_tall.kernels.density import quietly
from pymc_tall.model.bambi_fit import pymc_model
from pymc_tall.rows.source import Seat
from pymc_tall.steps import arguments
from pymc_tall.steps.handover import Handover
from pymc_tall.steps.plan import Plan
from pymc_tall.steps.preparation import Preparation
from pymc_tall.steps.request import Request, check_target_accept, review

# Draws in a row take half as long as draws between which a worker waits. The batch changes no draw.
_BATCH_SECONDS = 0.005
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


class TallStep(Step, Preparation):
    """A method supplies its ``Recipe`` for chains, and its claims; see ``Preparation``."""

    stats_dtypes_shapes = STATS
    default_tune_steps = 500  # set-up has done most of the tuning
    _delta: float | None = None  # the chance of a wrong decision, if the method bounds it
    _needs_memory = ""  # the method's name, if it cannot take data=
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
        model = pymc_model(model)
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
        self._offered = list(model.value_vars) if vars is None else self._vars
        self._request = Request()  # of the last call of pm.sample
        self._set_up(model)
        # Then no draw depends on what other steps do, or on other chains' passes.
        self._is_alone = self._held is None and data is None and self._temperature == 1
        if disperse:
            self.default_tune_steps = int(min(self.default_tune_steps, self._recipe.tuning_draws))
        self.default_tune_steps = max(self.default_tune_steps, self._recipe.setup.way.warm_up)
        self._new_chain(np.random.default_rng(rng))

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
        self._request = review(asked, self._sizes, is_alone=not others)
        if self._request.draws_latents:
            self._prepare_latents()
        self._let_chains_search(self._request.seeds)
        self._is_current = True

    def _begin_chains(self, asked: dict[str, Any]) -> None:
        """Take the latent values that nothing reads out of the points, which workers copy each draw."""
        if not self._request.draws_latents and asked.get("trace") is None:
            for point, var in product(asked.get("initial_points", ()), self._reader.latent):
                point[var.name] = np.zeros((1,) * var.ndim, var.dtype)

    def _prepare_latents(self) -> None:
        """Compile what draws the latent values, before PyMC forks."""
        can_be_stored = self._snapshot and self._data is None  # a worker has lost both
        if self._recipe.setup.model.integrated and can_be_stored and not self._conditional:
            self._conditional, self._handover = self._reader.conditional(), None
            with quietly():
                self._conditional(self._recipe.setup.draws(1)[-1], np.random.default_rng(0))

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
        """For each term of the plan, which of its rows are direct, counted from 0."""
        proxy = self._recipe.setup.proxy
        found: dict[str, np.ndarray] = {}
        for term, positions in zip(proxy.terms, proxy.direct_positions):
            twins = sum(name.startswith(term.name + " #") or name == term.name for name in found)
            found[f"{term.name} #{twins + 1}" if twins else term.name] = np.array(
                term.numbers(positions)
            )
        return found

    def _end_run(self, of_chains: list[str], result: Any) -> tuple[dict[str, Any], set[str]]:
        """Warn of a run that has failed. Return the result's attributes, and what it must not hold."""
        self._is_current, draws = False, group(result, "posterior")
        # A step that is then run by hand must draw the latent values.
        self._request = self._request._replace(draws_latents=True, skips_tuning=False)
        sampled = self._sizes.free.keys() - self._sizes.latent  # the others are exact, given these
        if failure := disagreement({name: draws[name] for name in draws if name in sampled}):
            of_chains = [
                *of_chains,
                f"{failure}. Do not trust the draws: look at the traces for why.",
            ]
        for message in dict.fromkeys(of_chains):
            warn(message)
        said = [*self._warnings, *self._request.warnings, *of_chains]
        found = attributes(type(self).__name__, self._plan.guarantee, said, repr(self._plan))
        delta = {} if self._delta is None else {"pymc_tall_delta": self._delta}
        if integrated := self._recipe.setup.model.integrated:
            found[LATENT] = "\n".join(f"{name} by {integrated.unit}" for name in integrated.sizes)
        return found | delta, self._sizes.left_out

    def _start_chain(self, rng: np.random.Generator) -> None:
        """Forget the last chain. PyMC reuses one step for chains that run one after another."""
        if not self._is_current:
            self._follow_model()
        self._new_chain(rng)

    def _new_chain(self, rng: np.random.Generator) -> None:
        self.rng, self.tune = rng, True
        # A stream of their own, so that storing them changes no other draw.
        self._latent_rng = np.random.default_rng(deepcopy(rng).integers(2**63))
        self._seen: tuple[np.ndarray, ...] = ()  # the last draw's start and end
        self._driver: ChainDriver | None = None
        self._ahead: deque[tuple[dict, dict]] = deque()  # draws that PyMC has yet to ask for

    def _new_driver(self, point: dict[str, np.ndarray]) -> ChainDriver:
        number, request = self._request.chain_number(self.rng), self._request
        if request.draws_latents:
            self._prepare_latents()
        seat = Seat(number, max(len(request.keys), 1), request.threads)
        for recipe in self._recipes:
            recipe.threads = request.threads
        for term in recipe.setup.proxy.terms:
            term.rows.begin_chain(seat, self.rng)
        parameters = recipe.setup.model.parameters
        given = parameters.marks(
            self._request.initvals[number % len(self._request.initvals)] & set(point)
        ) | (not self._disperse)
        start = np.where(given, parameters.ravel(point), np.nan) if given.any() else None
        first, name = number % len(self._recipes), type(self).__name__
        driver = ChainDriver(
            self._recipes, first, self._modes, name, self.rng, start, self._fixed_steps
        )
        if not self.tune:
            driver.stop_tuning()
        return driver

    def stop_tuning(self) -> None:
        """Freeze all settings. PyMC calls this before the first draw that it keeps."""
        self.tune = False
        if self._driver:
            self._driver.stop_tuning()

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
        if not self._ahead:
            with interruptible(wait=True), quietly():
                until = time.perf_counter() + _BATCH_SECONDS * (self._is_alone and not self.tune)
                self._ahead.append(self._draw(point))
                while time.perf_counter() < until:
                    self._ahead.append(self._draw({}))
        new, stats = self._ahead.popleft()
        return point | new, [stats]

    def _draw(self, point: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], dict]:
        parameters = self._recipe.setup.model.parameters
        driver = self._driver = self._driver or self._new_driver(point)
        if self._held is None:
            theta, stats = driver.draw()
            if point and (self._data is not None or self._temperature != 1):
                self._check_unmoved(parameters.ravel(point), theta)
        else:
            theta, stats = driver.draw_given(given := parameters.ravel(point))
            theta = np.where(self._held, given, theta)
        plan, point = self._plan, parameters.unravel(theta)
        is_skipped = self.tune and self._request.skips_tuning
        if self._conditional and self._request.draws_latents and not is_skipped:
            point |= self._conditional(theta, self._latent_rng)
            reads = {"rows_read": plan.rows, "full_passes": 1}
            stats = stats | {name: stats.get(name, 0) + n for name, n in reads.items()}
        same = {"total_rows": plan.rows, "setup_seconds": plan.seconds, "setup_passes": plan.passes}
        return point, self._no_stats | stats | same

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
        if self._request.draws_latents:
            self._prepare_latents()
        shared = self._recipes, self._modes, self._conditional
        self._handover = self._handover or Handover(shared)
        _PICKLED[key := uuid4().int] = self
        dropped = ["_vars", "_offered", "_others", "_data", "_snapshot", "_handover", "_driver"]
        dropped += ["_comparisons", "_search", "_reader", "_untempered"]
        state = self.__dict__ | dict.fromkeys([*dropped, "_recipes", "_modes", "_conditional"])
        return _unpickle, (key, type(self), state | {"_ahead": deque()}, self._handover)


_PICKLED: WeakValueDictionary[int, TallStep] = WeakValueDictionary()


def _unpickle(key: int, cls: type[TallStep], state: dict[str, Any], shared: tuple) -> TallStep:
    """Where the original lives, copy it, and so keep its model."""
    if key in _PICKLED:
        return copy(_PICKLED[key])
    step = Step.__new__(cls)
    step.__dict__.update(state, _recipes=shared[0], _modes=shared[1], _conditional=shared[2])
    return step
