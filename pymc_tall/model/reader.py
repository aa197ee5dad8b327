"""Split a model's logp into a base and terms that are sums over rows."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors as all_ancestors
from pytensor.scan.op import Scan

from pymc_tall._compat import inner_graph, without_named_dims
from pymc_tall._errors import BadDataError, NotTallError
from pymc_tall._jit import check_enabled
from pymc_tall.formula.program import Program
from pymc_tall.model.base import Base, Parameters, by_entry
from pymc_tall.model.checks import refusals, slips
from pymc_tall.model.checks.causes import Causes
from pymc_tall.model.checks.verify import Verifier
from pymc_tall.model.graph.angles import unwrapped, wrapped_angles
from pymc_tall.model.graph.data_arithmetic import as_compiled, comparisons
from pymc_tall.model.graph.factors import with_known_factors
from pymc_tall.model.graph.facts import SMALL, Graph
from pymc_tall.model.graph.spelling import spelled_out
from pymc_tall.model.graph.stand_ins import StandIns
from pymc_tall.model.graph.traversal import ancestors
from pymc_tall.model.latent.choice import chosen
from pymc_tall.model.opening import Opener, slopes_program
from pymc_tall.model.rules.rearranging import with_fewer_rows
from pymc_tall.model.rules.summands import longest_axis, summands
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
    """Reads a model once, and later checks the split against it.

    Of the ``offered`` value variables, those that can be are integrated out; with ``must``, all.
    """

    @_deep_recursion()
    def __init__(
        self,
        model: pm.Model,
        data: Any = None,
        allow_discrete: bool = False,
        offered: Collection[Variable] = (),
        must: bool = False,
    ) -> None:
        check_enabled()
        refusals.check_variables(model, allow_discrete=True)
        self._model = model
        self._named = model.observed_RVs + model.potentials
        self.as_built = model.logp(model.free_RVs + self._named, sum=False)  # never changed
        self._logps = without_named_dims(list(self.as_built))
        point = _initial_point(model)
        values = {var: point[var.name] for var in model.value_vars}
        self._stand_ins = None if data is None else StandIns(model, data, self._logps)
        remote = self._stand_ins.values() if self._stand_ins else None
        by_row = self._stand_ins.lengthened(values) if self._stand_ins else {}
        self._graph = Graph(values | by_row, remote)
        self._logps = as_compiled(self._graph, self._graph.varies.exposed(self._logps))
        self._logps = with_known_factors(self._graph, self._logps)
        if self._stand_ins:
            self._stand_ins.check(self._graph)
        angles, n_free = wrapped_angles(self._graph, self._logps), len(model.free_RVs)
        self._logps[n_free:] = [unwrapped(self._graph, x, angles) for x in self._logps[n_free:]]
        self._logps[n_free:] = spelled_out(self._graph, self._logps[n_free:])
        priors = dict(zip((model.rvs_to_values[rv] for rv in model.free_RVs), self._logps))
        named = {var.name: logp for var, logp in zip(self._named, self._logps[n_free:])}
        for name, logp in named.items():
            refusals.check_not_random(self._graph, name, logp)
            slips.check_shapes(self._graph, name, logp)
        indices: set = set()
        for var, logp in zip(model.free_RVs + self._named, self._logps):
            slips.check_indices(self._graph, var.name, logp, indices)
        self.latents, self._obstacles = chosen(self._graph, priors, named, offered, must)
        self._graph = self.latents.graph if self.latents else self._graph
        self.latent = list(self._graph.latent)  # the value variables that are integrated out
        for var in by_row.keys() - self.latent:
            why = self._obstacles.get(var, "this method does not do that")
            raise NotTallError(
                f"{var.name!r} has an entry for each row of data=, and cannot be integrated out: "
                f"{why}. Put the rows in the model, in memory."
            )
        self._priors = {var: logp for var, logp in priors.items() if var not in self.latent}
        self._n_rows = max((longest_axis(self._graph, x) for x in named.values()), default=0)
        refusals.check_discrete_are_row_free(model, self._graph, self._n_rows, self._obstacles)
        refusals.check_variables(model, allow_discrete, self.latent)
        point = {var.name: x for var, x in self._graph.point.items()}
        self.parameters = Parameters(point, [var.name for var in angles.values()])

    @_deep_recursion()
    def split(self, adjustable: bool = False) -> Split:
        """Return the split, or raise ``NotTallError`` with the cause. See ``Base.adjusted``."""
        graph, n_rows, n_free = self._graph, self._n_rows, len(self._model.free_RVs)
        for var, logp in self._priors.items():
            cause = Causes(graph, self._model.values_to_rvs[var].name, logp).spread()
            if cause and not np.isfinite(graph.value(logp)).all():
                raise BadDataError(cause)
        named = zip(self._named, self._logps[n_free:])
        sums = [(var.name, array) for var, logp in named for array in summands(graph, logp)]
        sums = [(name, array) for name, array in sums if not graph.by_latent(array)]
        lengths = [longest_axis(graph, array) for _, array in sums]
        refusals.check_parameter_count(graph)
        # The prior of a missing value picks its own rows out of the likelihood's arguments.
        base = [
            pt.zeros(()) if graph.by_latent(logp) else with_fewer_rows(graph, logp)
            for logp in self._priors.values()
        ]
        priors = [logp for var, logp in zip(self._priors, base) if not refusals.is_imputed(var)]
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
        if self.latents:
            reading = self.latents.reading(phi)
            base, terms = base + reading.rest, terms + [term for term, _ in reading.terms]
            refusals.check_reads_no_rows(graph, phi.pieces(), n_rows, "the likelihood")
        self._row_free, self._phi = (base, phi.pieces()), phi
        compiled = Base(graph, self.parameters, *self._row_free, adjustable)
        integrated = self.latents.summary if self.latents else None
        return Split(self.parameters, compiled, terms, list(self._in_base(phi)), integrated)

    def with_latents(self) -> list[str]:
        """Return the names of the observed variables and Potentials that read latent values."""
        named = zip(self._named, self._logps[len(self._model.free_RVs) :])
        return [var.name for var, logp in named if self._graph.by_latent(logp)]

    @_deep_recursion()
    def scored(self, split: Split, name: str, in_turn: bool) -> Split:
        """Return the split with ``Latents.scores`` in place of the marginal."""
        if not (self.latents and name in self.with_latents()):
            return split
        if name in self._readings and any(x.terms for x in self._readings[name]):
            raise ValueError(f"{name!r} adds up sums with and without latent values. Join them.")
        terms = [*split.terms[: len(self._arrays)], *self.latents.scores(name, self._phi, in_turn)]
        base = Base(self._graph, self.parameters, self._row_free[0], self._phi.pieces())
        return replace(split, terms=terms, base=base)

    @_deep_recursion()
    def conditional(self) -> Callable[[np.ndarray, np.random.Generator], dict[str, np.ndarray]]:
        """Compile (θ, generator) → a draw of the latent value variables. It can be pickled."""
        assert self.latents
        conditional, read = self.latents.conditional()
        values = by_entry(self._graph, self.parameters, read)
        return lambda theta, rng: conditional(values(theta), rng)[0]

    def latent_draws(
        self, rvs: list[Variable]
    ) -> Callable[[np.ndarray, np.random.Generator], list]:
        """Return the same for some latent variables, on their own scales."""
        conditional, model = self.conditional(), self._model
        outputs = without_named_dims(model.replace_rvs_by_values(rvs))

        def draw(theta: np.ndarray, rng: np.random.Generator) -> list:
            point = self.parameters.unravel(theta) | conditional(theta, rng)
            return self._graph.values(outputs, {var: point[var.name] for var in model.value_vars})

        return draw

    @_deep_recursion()
    def reading_latents(self) -> set[str]:
        """Return the names of the latent variables, and of all in a result that is made from them."""
        model, rvs = self._model, {self._model.values_to_rvs[var] for var in self.latent}
        made = [x for x in model.unobserved_RVs if rvs & set(all_ancestors([x], model.free_RVs))]
        return {x.name for x in made + self.latent}

    @_deep_recursion()
    def tempered(self, split: Split, temperature: float) -> Split:
        """Divide what the base has of the log-likelihood: all but the free variables' own priors."""
        (parts, pieces), n_free = self._row_free, len(self._priors)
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
        if not self._stand_ins:
            return set()
        return self._stand_ins.left_out(self._graph) | self.reading_latents()

    def size(self, var: Variable) -> int:
        """Return the number of a value variable's entries."""
        return self._graph.size(var)

    def _values(self, variables: list[Variable], theta: np.ndarray) -> list[np.ndarray]:
        point = self.parameters.unravel(theta)
        return self._graph.values(variables, {var: point[var.name] for var in self._graph.point})

    @_deep_recursion()
    def row_free_part(self, name: str, thetas: np.ndarray) -> np.ndarray:
        """Return, at each θ, the part of a variable's logp that is in the base and in no term."""
        parts = [part for reading in self._readings.get(name, []) for part in reading.rest]
        values = (self._values(parts, theta) for theta in thetas)
        return np.array([sum(np.sum(x, dtype=float) for x in each) for each in values], float)

    @_deep_recursion()
    def long_blocks(self, name: str, thetas: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the numbers of a variable's blocks that are in the base, and their logp at each θ."""
        for reading in self._readings.get(name, []):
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
        return [var.name for var, logp in self._priors.items() if logp.ndim < var.ndim]

    @cached_property
    def _prior(self) -> tuple[Callable, np.ndarray]:
        """PyMC's function for draws from the prior, and the entries that it cannot draw."""
        model, drawn = self._model, []
        free = [model.values_to_rvs[var] for var in self._priors]
        # PyMC draws a recursion step by step, in Python. For a long one, that takes seconds.
        series = [x for x in free if self.size(model.rvs_to_values[x]) > SMALL and _has_scan(x)]
        for rv in (x for x in free if x not in series):
            with suppress(Exception):  # a prior may be flat, or given by its density alone
                Graph({}).value(without_named_dims([rv])[0])
                drawn.append(rv)
        overrides: dict[Variable, Any] = dict.fromkeys(drawn, "prior")
        rest = [model.rvs_to_values[rv].name for rv in free if rv not in overrides]
        overrides |= {rv: pt.ones(Graph({}).shape(rv), rv.dtype) for rv in series}
        for rv, x in ((model.values_to_rvs[var], x) for var, x in self._graph.latent.items()):
            # It is not wanted, and its usual initial value may take a pass.
            overrides[rv] = pt.ones(Graph({}).shape(without_named_dims([rv])[0]), x.dtype)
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
        for (var, logp), block in zip(self._priors.items(), parameters.slices):
            thetas = np.tile(parameters.initial, (3, 1))
            thetas[1:, block] = [[1e30], [-1e30]]
            here, *far = (np.sum(self._values([logp], theta)[0]) for theta in thetas)
            found += [self._model.values_to_rvs[var].name] * (
                any(x > here - 1 for x in far) and not parameters.is_angle[block].any()
            )
        return found

    @_deep_recursion()
    def slopes(self) -> tuple[Program, np.ndarray]:
        """Return ``slopes_program`` for the split, or raise ``NotTallError`` with the cause."""
        opener = Opener(self._graph, self.parameters.starts, checks=False)
        return slopes_program(opener, len(self.parameters.initial), *self._row_free)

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
    def verify(self, split: Split, thetas: np.ndarray, edge: np.ndarray | None = None) -> float:
        """Raise unless base + rows is the model's logp at each θ. Return PyMC's passes.

        ``edge`` has two points on either side of an edge of our support, which PyMC's must have too.
        """
        verifier = Verifier(self._model, self.as_built, self._graph, self._arrays, self.latents)
        if edge is not None:
            verifier.verify_edge(split, edge)
        return verifier.verify(split, thetas)


def _has_scan(rv: Variable) -> bool:
    inner = inner_graph(rv.owner.op)[1] if isinstance(rv.owner.op, OpFromGraph) else []
    return any(var.owner and isinstance(var.owner.op, Scan) for var in ancestors(inner))


def _initial_point(model: pm.Model) -> dict[str, np.ndarray]:
    """PyMC's initial point, with a fixed seed for any variable that starts from its prior."""
    point = pm.initial_point.make_initial_point_fn(model=model, return_transformed=True)(0)
    return {var.name: np.asarray(point[var.name], var.dtype) for var in model.value_vars}
