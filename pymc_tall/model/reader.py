"""Split a model's logp into a base and terms that are sums over rows."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from pymc_tall._compat import without_named_dims
from pymc_tall._errors import BadDataError, NotTallError
from pymc_tall._jit import check_enabled
from pymc_tall.formula.program import Program
from pymc_tall.model.base import Base, Parameters, by_entry
from pymc_tall.model.checks import refusals, slips
from pymc_tall.model.checks.causes import Causes
from pymc_tall.model.checks.verify import Verifier
from pymc_tall.model.graph.angles import unwrapped, wrapped_angles
from pymc_tall.model.graph.data_arithmetic import as_compiled, comparisons
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.spelling import spelled_out
from pymc_tall.model.graph.stand_ins import StandIns
from pymc_tall.model.graph.traversal import ancestors
from pymc_tall.model.rules.rearranging import with_fewer_rows
from pymc_tall.model.rules.summands import longest_axis, summands
from pymc_tall.model.slopes import slopes_program
from pymc_tall.model.split import Split
from pymc_tall.model.terms.layout import Coefficients
from pymc_tall.model.terms.reading import Reading, read_terms

_FEW_ROWS = 200  # a term of fewer rows is part of the base, if it is minor or does not split
_MINOR = 10  # a term with under 1/10 of the longest one's rows adds little to a pass
_FLAT_SD = 10  # on the unconstrained scale, of a prior that cannot be drawn from
_DEEPEST = 20_000  # frames: several for each of the 1,000 dense coefficients that a term may have


@contextmanager
def _deep_recursion() -> Iterator[None]:
    """A predictor summed in a Python loop makes a graph as deep as it has columns."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _DEEPEST))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


class ModelReader:
    """Reads a model once, and later checks the split against it."""

    @_deep_recursion()
    def __init__(self, model: pm.Model, data: Any = None, allow_discrete: bool = False) -> None:
        check_enabled()
        refusals.check_variables(model, allow_discrete)
        self._model = model
        self._named = model.observed_RVs + model.potentials
        self._logps = without_named_dims(model.logp(model.free_RVs + self._named, sum=False))
        point = _initial_point(model)
        values = {var: point[var.name] for var in model.value_vars}
        self._stand_ins = None if data is None else StandIns(model, data, self._logps)
        self._graph = Graph(values, self._stand_ins.values() if self._stand_ins else None)
        self._logps = as_compiled(self._graph, self._graph.varies.exposed(self._logps))
        if self._stand_ins:
            self._stand_ins.check(self._graph)
        angles, n_free = wrapped_angles(self._graph, self._logps), len(model.free_RVs)
        self._logps[n_free:] = [unwrapped(self._graph, x, angles) for x in self._logps[n_free:]]
        self._logps[n_free:] = spelled_out(self._graph, self._logps[n_free:])
        self.parameters = Parameters(point, [var.name for var in angles.values()])

    @_deep_recursion()
    def split(self, adjustable: bool = False) -> Split:
        """Return the split, or raise ``NotTallError`` with the cause. See ``Base.adjusted``."""
        graph, n_free = self._graph, len(self._model.free_RVs)
        base, sums = list(self._logps[:n_free]), []
        indices: set = set()
        for var, logp in zip(self._model.free_RVs, base):
            slips.check_indices(graph, var.name, logp, indices)
            cause = Causes(graph, var.name, logp).spread()
            if cause and not np.isfinite(graph.value(logp)).all():
                raise BadDataError(cause)
        for var, logp in zip(self._named, self._logps[n_free:]):
            refusals.check_not_random(graph, var.name, logp)
            slips.check_shapes(graph, var.name, logp)
            slips.check_indices(graph, var.name, logp, indices)
            sums += [(var.name, array) for array in summands(graph, logp)]
        lengths = [longest_axis(graph, array) for _, array in sums]
        n_rows = self._n_rows = max(lengths, default=0)
        refusals.check_discrete_are_row_free(graph, n_rows)
        refusals.check_parameter_count(graph)
        # The prior of a missing value picks its own rows out of the likelihood's arguments.
        base = [with_fewer_rows(graph, logp) for logp in base]
        is_imputed = (rv.name.endswith("_unobserved") for rv in self._model.free_RVs)
        priors = [logp for logp, imputed in zip(base, is_imputed) if not imputed]
        refusals.check_reads_no_rows(graph, priors, n_rows, "a prior")

        self._readings: dict[str, list[Reading]] = {}
        phi, terms, self._arrays = Coefficients(graph), [], []
        for (name, array), length in zip(sums, lengths):
            reading = Reading([array])
            remote = graph.is_remote(array)  # then it is never small, however few its rows
            if not remote and 1 < max(graph.shape(array), default=0) < refusals.FEWEST_ROWS:
                reading.long_rows = length  # few rows join the base, whatever they take
            elif remote or length >= max(refusals.FEWEST_ROWS, min(_FEW_ROWS, n_rows // _MINOR)):
                must_split = remote or length >= max(_FEW_ROWS, n_rows // refusals.TOLERATED)
                try:
                    reading = read_terms(graph, name, array, phi, must_split)
                except NotTallError as error:
                    if must_split:
                        raise self._not_a_sum(name, error) from None
            self._readings.setdefault(name, []).append(reading)
            base += (rest := reading.rest + reading.long_blocks)
            refusals.check_reads_no_rows(graph, phi.pieces(), n_rows, repr(name))
            refusals.check_reads_no_rows(graph, rest, n_rows, repr(name), reading.long_rows)
            for term, entries in reading.terms:
                if remote and self._stand_ins:
                    self._stand_ins.check_term(name, term.rows.n)
                terms.append(term)
                self._arrays.append(entries)
        self._row_free = base, phi.pieces()
        compiled = Base(graph, self.parameters, *self._row_free, adjustable)
        return Split(self.parameters, compiled, terms, list(self._in_base(phi)))

    @_deep_recursion()
    def tempered(self, split: Split, temperature: float) -> Split:
        """Divide what the base has of the log-likelihood: all but the free variables' own priors."""
        (parts, pieces), n_free = self._row_free, len(self._model.free_RVs)
        if temperature == 1 or len(parts) == n_free:
            return split
        parts = parts[:n_free] + [part / np.float64(temperature) for part in parts[n_free:]]
        self._row_free = parts, pieces
        return replace(split, base=Base(self._graph, self.parameters, parts, pieces))

    def _in_base(self, phi: Coefficients) -> Iterator[str]:
        """Say what the base computes beside the priors, and how many values that takes."""
        graph, parts = self._graph, {"the coefficients": phi.pieces()}
        for name, readings in self._readings.items():
            count = sum(len(reading.long_numbers) for reading in readings)
            label = f"{count:,} long block{'s' * (count > 1)} of {name}" if count else name
            parts[label] = [x for reading in readings for x in reading.rest + reading.long_blocks]
        for label, roots in parts.items():
            size = max(
                (graph.size(v) for v in ancestors(roots) if graph.by_parameter(v)), default=0
            )
            if size > max(_FEW_ROWS, 2 * graph.n_parameters):
                yield f"{label} ({size:,} values at each gradient)"
            elif label != "the coefficients" and not any(
                r.terms for r in self._readings.get(label, ())
            ):
                yield label

    @_deep_recursion()
    def row_deterministics(self) -> dict[str, int]:
        """Return the sizes of the Deterministics that read all rows. Stand-ins do not count."""
        if self._stand_ins:
            return {}
        return refusals.row_deterministics(self._model, self._graph, self._n_rows)

    @_deep_recursion()
    def left_out(self) -> set[str]:
        """Return the names of all that PyMC would compute from stand-in rows, and store."""
        return self._stand_ins.left_out(self._graph) if self._stand_ins else set()

    def _values(self, variables: list[Variable], theta: np.ndarray) -> list[np.ndarray]:
        point = self.parameters.unravel(theta)
        return self._graph.values(variables, {var: point[var.name] for var in self._graph.point})

    @_deep_recursion()
    def row_free_part(self, name: str, thetas: np.ndarray) -> np.ndarray:
        """Return, at each θ, the part of a variable's logp that is in the base and in no term."""
        parts = [part for reading in self._readings[name] for part in reading.rest]
        values = (self._values(parts, theta) for theta in thetas)
        return np.array([sum(np.sum(x, dtype=float) for x in each) for each in values], float)

    @_deep_recursion()
    def long_blocks(self, name: str, thetas: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the numbers of a variable's blocks that are in the base, and their logp at each θ."""
        for reading in self._readings[name]:
            for blocks in reading.long_blocks:
                yield reading.long_numbers, np.array([self._values([blocks], x)[0] for x in thetas])

    @_deep_recursion()
    def short_variable(self, name: str, thetas: np.ndarray) -> np.ndarray:
        """Return the logp of each row of a variable that has no term, as (θ, rows)."""
        names = [var.name for var in self._model.free_RVs + self._named]
        logp = self._logps[names.index(name)]
        function = by_entry(self._graph, self.parameters, [logp])
        shape = len(thetas), (*self._graph.shape(logp), 1)[0], -1
        return np.reshape([function(theta) for theta in thetas], shape).sum(axis=2, dtype=float)

    @_deep_recursion()
    def base_entries(self) -> Callable[[np.ndarray], list[np.ndarray]]:
        """Return θ → the entries of each free variable's prior, then those of the base's rest."""
        return by_entry(self._graph, self.parameters, self._row_free[0])

    @_deep_recursion()
    def comparisons(self) -> Callable[[np.ndarray], list[np.ndarray]]:
        """Return θ → the outcome of each comparison in the base and the coefficients."""
        return partial(self._values, comparisons(self._graph, [*chain(*self._row_free)]))

    @property
    def passes(self) -> float:
        """The passes over the rows of ``data=`` that reading the model has made."""
        return self._graph.passes

    def tied(self) -> list[str]:
        """Return the value variables whose prior is not one term for each entry."""
        pairs = zip(self._model.value_vars, self._logps)
        return [var.name for var, logp in pairs if logp.ndim < var.ndim]

    @cached_property
    def _prior(self) -> tuple[Callable, np.ndarray]:
        """PyMC's function for draws from the prior, and the entries that it cannot draw."""
        model, drawn = self._model, []
        for rv in model.free_RVs:
            with suppress(Exception):  # a prior may be flat, or given by its density alone
                Graph({}).value(without_named_dims([rv])[0])
                drawn.append(rv)
        overrides = dict.fromkeys(drawn, "prior")
        rest = [model.rvs_to_values[rv].name for rv in model.free_RVs if rv not in overrides]
        draw = pm.initial_point.make_initial_point_fn(model=model, overrides=overrides)
        return draw, self.parameters.marks(rest)

    @_deep_recursion()
    def prior_draws(self, count: int, seed: int) -> np.ndarray:
        """Return draws of θ from the prior. What has none is spread widely instead."""
        rng, parameters = np.random.default_rng(seed), self.parameters
        wide = rng.normal(parameters.initial, _FLAT_SD, (count, len(parameters.initial)))
        with suppress(Exception):  # a draw may be an invalid parameter of the next
            draw, is_wide = self._prior
            draws = [parameters.ravel(draw(own)) for own in rng.integers(2**30, size=count)]
            return np.where(is_wide, wide, draws)
        return wide

    def improper(self) -> list[str]:
        """Return the variables whose prior does not fall, however far they go."""
        parameters, found = self.parameters, []
        for rv, block, logp in zip(self._model.free_RVs, parameters.slices, self._logps):
            thetas = np.tile(parameters.initial, (3, 1))
            thetas[1:, block] = [[1e30], [-1e30]]
            here, *far = (np.sum(self._values([logp], theta)[0]) for theta in thetas)
            found += [rv.name] * (
                any(x > here - 1 for x in far) and not parameters.is_angle[block].any()
            )
        return found

    @_deep_recursion()
    def slopes(self) -> tuple[Program, np.ndarray]:
        """Return ``slopes_program`` for the split, or raise ``NotTallError`` with the cause."""
        return slopes_program(self._graph, self.parameters, *self._row_free)

    @staticmethod
    def _not_a_sum(name: str, cause: NotTallError) -> NotTallError:
        if isinstance(cause, refusals.PastLimit):
            return NotTallError(
                f"The log-likelihood of {name!r} is past a size limit: {cause}. Make a row "
                "or a block smaller, or use NUTS for this model."
            )
        return NotTallError(
            f"The log-likelihood of {name!r} does not split into independent rows: {cause}. Use "
            "NUTS for this model, or write the likelihood with one independent term for each row."
        )

    @_deep_recursion()
    def verify(self, split: Split, thetas: np.ndarray) -> float:
        """Raise unless base + rows is the model's logp at each θ. Return PyMC's passes."""
        return Verifier(self._model, self._graph, self._arrays).verify(split, thetas)


def _initial_point(model: pm.Model) -> dict[str, np.ndarray]:
    """PyMC's initial point, with a fixed seed for any variable that starts from its prior."""
    point = pm.initial_point.make_initial_point_fn(model=model, return_transformed=True)(0)
    return {var.name: np.asarray(point[var.name], var.dtype) for var in model.value_vars}
