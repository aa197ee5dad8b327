"""Split a model's logp into a base and terms that are sums over rows."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial, reduce
from itertools import chain
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_tall._compat import without_named_dims
from pymc_tall._errors import BadDataError, NotTallError
from pymc_tall.formula import expressions as ex
from pymc_tall.formula.operations import Op
from pymc_tall.formula.program import Program
from pymc_tall.model.base import Base, Parameters
from pymc_tall.model.checks import refusals, slips
from pymc_tall.model.checks.causes import Causes
from pymc_tall.model.checks.verify import Verifier
from pymc_tall.model.graph.angles import unwrapped, wrapped_angles
from pymc_tall.model.graph.data_arithmetic import as_compiled, comparisons
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.stand_ins import StandIns
from pymc_tall.model.graph.traversal import ancestors
from pymc_tall.model.rules import arrays, indexing  # noqa: F401 (they register their rules)
from pymc_tall.model.rules.rearranging import flattened, with_fewer_rows
from pymc_tall.model.rules.scalarize import Scalarizer, check_fixed_shape
from pymc_tall.model.rules.sources import Pick
from pymc_tall.model.rules.summands import longest_axis, summands
from pymc_tall.model.slopes import slopes_program
from pymc_tall.model.split import Split
from pymc_tall.model.terms.layout import Coefficients, cut_term, lay_out
from pymc_tall.model.terms.term import Term

FEWEST_ROWS = 50  # a shorter term is part of the base: reading it whole costs less than sampling it
_FEW_ROWS = 200  # so is one of fewer rows than this, if it is minor or does not split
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
        self._parameters = Parameters(point, [var.name for var in angles.values()])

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

        self._arrays: list[Variable] = []  # behind the terms
        self._rests: dict[str, list[Variable]] = {}  # what each variable leaves to the base
        phi, terms, small = Coefficients(graph), [], []
        for (name, array), length in zip(sums, lengths):
            term, rest = None, [array]
            remote = graph.is_remote(array)  # then it is never small, however few its rows
            if remote or length >= max(FEWEST_ROWS, min(_FEW_ROWS, n_rows // _MINOR)):
                must_split = remote or length >= max(_FEW_ROWS, n_rows // refusals.TOLERATED)
                try:
                    term, rest = self._term(name, array, phi, must_split)
                except NotTallError as error:
                    if must_split:
                        raise self._not_a_sum(name, error) from None
            base += rest
            self._rests.setdefault(name, []).extend(rest)
            refusals.check_reads_no_rows(graph, rest + phi.pieces(), n_rows, repr(name))
            if term and remote and self._stand_ins:
                self._stand_ins.check_term(name, term.rows.n)
            if term:
                terms.append(term)
                self._arrays.append(array)
            else:
                small.append(name)
        self._row_free = base, phi.pieces()
        compiled = Base(graph, self._parameters, *self._row_free, adjustable)
        small = [name for name in dict.fromkeys(small) if all(name != t.name for t in terms)]
        return Split(self._parameters, compiled, terms, small)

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
        point = self._parameters.unravel(theta)
        return self._graph.values(variables, {var: point[var.name] for var in self._graph.point})

    @_deep_recursion()
    def row_free_part(self, name: str, thetas: np.ndarray) -> np.ndarray:
        """Return, at each θ, the part of a variable's logp that is in the base and in no term."""
        parts = self._rests[name]
        return np.array([sum(map(np.sum, self._values(parts, x)), 0.0) for x in thetas])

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
        return draw, self._parameters.marks(rest)

    @_deep_recursion()
    def prior_draws(self, count: int, seed: int) -> np.ndarray:
        """Return draws of θ from the prior. What has none is spread widely instead."""
        rng, parameters = np.random.default_rng(seed), self._parameters
        wide = rng.normal(parameters.initial, _FLAT_SD, (count, len(parameters.initial)))
        with suppress(Exception):  # a draw may be an invalid parameter of the next
            draw, is_wide = self._prior
            draws = [parameters.ravel(draw(own)) for own in rng.integers(2**30, size=count)]
            return np.where(is_wide, wide, draws)
        return wide

    def improper(self) -> list[str]:
        """Return the variables whose prior does not fall, however far they go."""
        parameters, found = self._parameters, []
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
        return slopes_program(self._graph, self._parameters, *self._row_free)

    def _term(
        self, name: str, array: Variable, phi: Coefficients, latent: bool
    ) -> tuple[Term | None, list[Variable]]:
        """Return the term for the entries of ``array``, and what it leaves to the base.

        With ``latent``, a row may read a variable that has an entry for each row.
        """
        graph, shape = self._graph, self._graph.shape(array)
        short = max(shape, default=1) < FEWEST_ROWS and not graph.is_remote(array)
        is_prior = short or not graph.data_behind(array)
        if is_prior and longest_axis(graph, array) <= graph.n_parameters:
            return None, [array]  # a prior on many parameters, written as a Potential
        if not graph.by_parameter(array):
            return None, [array.sum(dtype="float64")]
        check_fixed_shape(graph, array)
        if graph.size(array) == 1:
            raise NotTallError(f"the operation {_last_to_combine_rows(graph, array)} ties them")
        try:
            n, scalarizer, root, cut = self._one_row(array, latent)
        except NotTallError as error:
            if graph.size(array) == max(shape):
                raise
            try:  # a wide table: perhaps each entry can be a row
                n, scalarizer, root, cut = self._one_row(flattened(graph, array), latent)
            except NotTallError:
                raise error from None
        if not cut:
            return None, [array]
        phi.origins.update(scalarizer.origins)
        tests = [pt.all(c) for c in dict.fromkeys(map(graph.canonical, scalarizer.row_free_checks))]
        valid = [pt.switch(reduce(pt.and_, tests), 0.0, -np.inf)] if tests else []
        return replace(lay_out(name, n, root, cut, phi), causes=Causes(graph, name, array)), valid

    def _one_row(
        self, array: Variable, latent: bool
    ) -> tuple[int, Scalarizer, ex.Expr, list[ex.Expr]]:
        """Take the longest axis for the rows, and return what one of them adds, with its cut."""
        shape = self._graph.shape(array)
        n = max(shape)

        def read(s: Scalarizer) -> tuple[int, Scalarizer, ex.Expr, list[ex.Expr]]:
            root = ex.total(list(s.rows(array, shape.index(n), Pick.of(range(n))).flat))
            valid = reduce(ex.multiply, dict.fromkeys(s.row_checks), ex.ONE)
            root = ex.switch(valid, root, ex.MINUS_INFINITY)
            return n, s, root, cut_term(root)

        def logarithms(root: ex.Expr) -> int:
            return sum(e.op == Op.LOG and e.by_parameter for e in ex.walk([root]))

        plain = read(Scalarizer(self._graph, latent))
        if plain[1].has_log_tables:
            # A formula that takes the log of a rate is far nearer to a quadratic in that log.
            with suppress(NotTallError):
                logs = read(Scalarizer(self._graph, latent, log_tables=True))
                if len(logs[3]) <= len(plain[3]) and logarithms(logs[2]) < logarithms(plain[2]):
                    return logs
        return plain

    @staticmethod
    def _not_a_sum(name: str, cause: NotTallError) -> NotTallError:
        if isinstance(cause, refusals.PastLimit):
            return NotTallError(
                f"The log-likelihood of {name!r} is past a size limit: {cause}. Make a row "
                "smaller, or use NUTS for this model."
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


def _last_to_combine_rows(graph: Graph, array: Variable) -> str:
    """Name the operation that makes one number out of the rows, or the solve that precedes it."""
    varying = [v for v in ancestors([array]) if v.owner and graph.by_parameter(v)]
    longest = longest_axis(graph, array)
    square = [v for v in varying if any(graph.shape(i).count(longest) > 1 for i in v.owner.inputs)]
    matrix_ops = [v for v in square if hasattr(v.owner.op, "core_op")]
    reading_rows = [v for v in varying if any(longest in graph.shape(i) for i in v.owner.inputs)]
    return str((matrix_ops[:1] or reading_rows)[-1].owner.op)
