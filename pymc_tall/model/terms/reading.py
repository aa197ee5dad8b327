"""Read one array of log-likelihoods as terms: choose its rows, and group them into blocks."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_tall._errors import NotTallError
from pymc_tall.formula import expressions as ex
from pymc_tall.formula.operations import Op
from pymc_tall.model.checks.causes import Causes
from pymc_tall.model.checks.refusals import FEWEST_ROWS, TOLERATED, PastLimit, culprit
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.traversal import ancestors
from pymc_tall.model.rules import arrays, indexing  # noqa: F401 (they register their rules)
from pymc_tall.model.rules.blocks import LONGEST_BLOCK, Shared, Uneven, by_size
from pymc_tall.model.rules.rearranging import flattened, on_rows
from pymc_tall.model.rules.scalarize import Scalarizer, check_fixed_shape
from pymc_tall.model.rules.sources import Pick
from pymc_tall.model.rules.summands import longest_axis
from pymc_tall.model.terms.layout import MOST_PREDICTORS, Coefficients, cut_term, lay_out
from pymc_tall.model.terms.term import Term

_LONG_ROWS = 10_000  # in long blocks are always allowed: the base reads them in a fraction of 1 ms


@dataclass
class Reading:
    """What became of an array. Its entries add up to the terms, the rest and the long blocks."""

    rest: list[Variable]  # for the base
    terms: list[tuple[Term, Variable]] = field(default_factory=list)  # each with its entries
    long_numbers: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    long_blocks: list[Variable] = field(default_factory=list)  # a vector of them, for the base too
    long_rows: int = 0  # in those blocks


class _Formula(NamedTuple):
    """What each of some rows adds, with its predictors."""

    rows: Pick
    scalarizer: Scalarizer
    root: ex.Expr
    cut: list[ex.Expr]


def read_terms(
    graph: Graph, name: str, array: Variable, phi: Coefficients, latent: bool
) -> Reading:
    """Return the terms for the entries of ``array``, and what they leave to the base.

    With ``latent``, a row may read a variable that has an entry for each row.
    """
    shape, longest = graph.shape(array), longest_axis(graph, array)
    short = max(shape, default=1) < FEWEST_ROWS and not graph.is_remote(array)
    if (short or not graph.data_behind(array)) and longest <= graph.n_parameters:
        return Reading([array])  # a prior on many parameters, written as a Potential
    if not graph.by_parameter(array):
        return Reading([array.sum(dtype="float64")])
    check_fixed_shape(graph, array)
    if graph.size(array) == 1:
        raise NotTallError(f"the operation {_last_to_combine_rows(graph, array)} ties them")
    first, *others = map(int, np.argsort(np.negative(shape), kind="stable"))
    is_wide = graph.size(array) > max(shape)

    def along(axis: int, most: int = MOST_PREDICTORS) -> Reading:
        return _Reader(graph, name, array, axis, latent, most).reading(phi)

    try:
        return along(first, MOST_PREDICTORS // 2 if is_wide else MOST_PREDICTORS)
    except NotTallError as error:
        if not is_wide:
            raise
        for axis in others if not isinstance(error, PastLimit) else ():
            with suppress(NotTallError):  # the longest axis may be time
                if shape[axis] >= FEWEST_ROWS:
                    return along(axis)
    with suppress(NotTallError):  # perhaps each entry can be a row
        entries = flattened(graph, array)
        return _Reader(graph, name, entries, 0, latent, MOST_PREDICTORS).reading(phi, array)
    return along(first)


class _Reader:
    """Reads an array whose rows run along ``axis``, with at ``most`` so many predictors each."""

    def __init__(
        self, graph: Graph, name: str, array: Variable, axis: int, latent: bool, most: int
    ) -> None:
        self._graph, self._name, self._latent, self._most = graph, name, latent, most
        self._array, self._axis, self._may_regroup = array, axis, True
        self._long: list[np.ndarray] = []  # the blocks that the base computes
        self._long_rows = 0

    def reading(self, phi: Coefficients, written: Variable | None = None) -> Reading:
        """Lay out the terms. ``written`` is the array that the model has, if this is another."""
        graph, written = self._graph, self._array if written is None else written
        causes = Causes(graph, self._name, written)
        try:
            formulas = list(self._formulas(range(graph.shape(self._array)[self._axis])))
        except Shared as shared:  # add up the rows of each block, and read those totals
            blocks, codes = np.unique(shared.blocks, return_inverse=True)
            rows = pt.moveaxis(self._array, self._axis, 0)
            zeros = pt.zeros((len(blocks), *graph.shape(rows)[1:]), "float64")
            totals = zeros[pt.constant(codes)].inc(rows)
            self._array, self._axis, self._may_regroup = totals, 0, False
            self._long, self._long_rows, written = [], 0, totals
            formulas = list(self._formulas(range(len(blocks))))
        if not formulas or not all(formula.cut for formula in formulas):
            return Reading([written], long_rows=self._long_rows)
        result = Reading(checks(graph, [x.scalarizer for x in formulas]), long_rows=self._long_rows)
        for rows, scalarizer, root, cut in formulas:
            phi.origins.update(scalarizer.origins)
            term, entries = lay_out(self._name, len(rows.positions), root, cut, phi), written
            term = replace(term, causes=causes, unit="block" if scalarizer.members else "row")
            if len(formulas) + len(self._long) > 1:
                term = replace(term, row_numbers=np.asarray(rows.positions))
                entries = self._array.take(term.row_numbers, self._axis)
            result.terms.append((term, entries))
        if self._long:
            result.long_numbers = np.concatenate(self._long)
            entries = on_rows(graph, self._array, self._axis, result.long_numbers)
            result.long_blocks = [entries.sum(tuple(range(1, entries.ndim)))]
        return result

    def _formulas(self, rows: range | np.ndarray) -> Iterator[_Formula]:
        """Yield one formula for these rows, or one for each set of blocks of about equal size."""
        try:
            yield self._formula(Pick.of(rows))
            return
        except Uneven as uneven:
            sizes, rows = uneven.sizes, np.asarray(rows)
        is_long = sizes > LONGEST_BLOCK
        limit = max(_LONG_ROWS, longest_axis(self._graph, self._array) // TOLERATED)
        if (count := sizes[is_long].sum()) > limit:
            raise PastLimit(
                f"{count:,} of its rows are in blocks of over {LONGEST_BLOCK} (block "
                f"{rows[sizes.argmax()]} has {sizes.max():,}), and the limit for those is {limit:,}"
            )
        parts = by_size(sizes, np.flatnonzero(~is_long))
        for part in parts:
            is_long[part] = len(part) < FEWEST_ROWS  # too few to be worth a formula
        self._long += [rows[is_long]] if is_long.any() else []
        self._long_rows += int(sizes[is_long].sum())
        for part in parts:
            yield from () if is_long[part[0]] else self._formulas(rows[part])

    def _formula(self, rows: Pick) -> _Formula:
        def read(log_tables: bool) -> _Formula:
            s = Scalarizer(self._graph, self._latent, log_tables, self._may_regroup)
            root = ex.total(list(s.rows(self._array, self._axis, rows).flat))
            valid = reduce(ex.multiply, dict.fromkeys(s.row_checks), ex.ONE)
            root = ex.switch(valid, root, ex.MINUS_INFINITY)
            return _Formula(rows, s, root, cut_term(root, self._most))

        def logarithms(formula: _Formula) -> int:
            return sum(e.op == Op.LOG and e.by_parameter for e in ex.walk([formula.root]))

        plain = read(log_tables=False)
        if plain.scalarizer.has_log_tables:
            # A formula that takes the log of a rate is far nearer to a quadratic in that log.
            with suppress(NotTallError):
                logs = read(log_tables=True)
                if len(logs.cut) <= len(plain.cut) and logarithms(logs) < logarithms(plain):
                    return logs
        return plain


def checks(graph: Graph, scalarizers: list[Scalarizer]) -> list[Variable]:
    """Return the checks that the base must make: those of no row, and of rows that no formula reads."""
    tests = list(dict.fromkeys(graph.canonical(c) for s in scalarizers for c in s.row_free_checks))
    picks: dict[tuple[Variable, int], set[Pick]] = {}
    for condition, axis, pick in (x for s in scalarizers for x in s.tested):
        picks.setdefault((condition, axis), set()).add(pick)
    for (condition, axis), some in picks.items():
        if Pick.of(range(length := graph.shape(condition)[axis])) in some:
            continue
        if graph.is_remote(condition):
            tests.append(condition)
        elif len(rows := np.setdiff1d(np.arange(length), np.hstack([p.positions for p in some]))):
            tests.append(on_rows(graph, condition, axis, rows))
    return [pt.switch(reduce(pt.and_, map(pt.all, tests)), 0.0, -np.inf)] if tests else []


def _last_to_combine_rows(graph: Graph, array: Variable) -> str:
    """Name the operation that makes one number out of the rows, or the solve that precedes it."""
    varying = [v for v in ancestors([array]) if v.owner and graph.by_parameter(v)]
    longest = longest_axis(graph, array)
    square = [v for v in varying if any(graph.shape(i).count(longest) > 1 for i in v.owner.inputs)]
    matrix_ops = [v for v in square if hasattr(v.owner.op, "core_op")]
    reading_rows = [v for v in varying if any(longest in graph.shape(i) for i in v.owner.inputs)]
    return culprit(matrix_ops[:1] or reading_rows)
