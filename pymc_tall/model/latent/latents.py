"""Write the terms that are left when some variables are integrated out."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_tall._errors import NotTallError
from pymc_tall.formula import expressions as ex
from pymc_tall.formula.derivatives import degree
from pymc_tall.formula.expressions import ONE, Expr
from pymc_tall.formula.operations import Op
from pymc_tall.model.checks.causes import Causes
from pymc_tall.model.checks.refusals import PastLimit
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.lazy import is_lazy
from pymc_tall.model.latent.algebra import simplified, summands, tidied
from pymc_tall.model.latent.blocks import blocks_of, is_real
from pymc_tall.model.latent.conditional import Conditional, Draw, Layout, of_data
from pymc_tall.model.latent.kind import MOST_STATES, Kind
from pymc_tall.model.latent.reading import Reading, length, row_axis
from pymc_tall.model.latent.slots import with_few_slots
from pymc_tall.model.rules.blocks import LONGEST_BLOCK
from pymc_tall.model.rules.sources import Pick
from pymc_tall.model.split import Integrated
from pymc_tall.model.terms import reading as plain
from pymc_tall.model.terms.layout import Coefficients, lay_out
from pymc_tall.model.terms.term import Term

# Of a group with real values. Set-up writes each row out, and in larger groups effects mix well anyway.
_MOST_ROWS = 32


class Latents:
    """The ``graph.latent`` variables, integrated out. Raises ``NotTallError`` if that cannot be done.

    ``arrays`` has the name of each array that the log-density adds up, with the priors first.
    """

    def __init__(
        self, graph: Graph, arrays: Mapping[Variable, str], priors: Mapping[Variable, Variable]
    ) -> None:
        self.graph, self._priors, readings = graph, priors, {}
        self.arrays = {array: name for array, name in arrays.items() if graph.by_latent(array)}
        for array in self.arrays:
            reading = Reading(graph, array, Pick.of(range(length(graph, array))), {})
            reals = {e for e, leaf in reading.leaves.items() if is_real(leaf.var)}
            if degree(reading.formula, reals) > 2:
                raise NotTallError(f"the logp of {arrays[array]!r} is not quadratic in it")
            readings[array] = reading
        # PyMC gives the whole density of a partly missing vector to its observed half.
        joined = [x.name for x in graph.latent if not graph.by_latent(priors[x])]
        twins = [name.partition("_unobserved")[0] + "_observed" for name in joined]
        own = [priors[x] for x in graph.latent]
        is_prior = {x: x in own or name in twins for x, name in self.arrays.items()}
        self._checks = plain.checks(graph, list(readings.values()))
        if any(map(graph.by_latent, self._checks)):
            raise NotTallError("a check reads it as a whole")
        discrete = [var for var in graph.latent if not is_real(var)]
        if set(joined) & {var.name for var in discrete}:
            raise NotTallError("its entries are tied to those that were observed")
        self.states = {var: self._states(var, readings[priors[var]]) for var in discrete}
        has_reals = len(self.states) < len(graph.latent)
        self.blocks = blocks_of(graph, readings, _MOST_ROWS if has_reals else LONGEST_BLOCK)
        self._kinds = [
            Kind(self.blocks, numbers, is_prior, self.states) for numbers in self.blocks.kinds
        ]
        named = [array for array in self.arrays if array not in priors.values()]
        self._main = max(named or self.arrays, key=lambda array: length(graph, array))
        self._longest = max(
            sum(x.array is self._main for x in kind.members) for kind in self._kinds
        )
        self._formulas = with_few_slots([kind.whole.value for kind in self._kinds])
        self.reading(Coefficients(graph))  # which checks the size limits

    @property
    def unit(self) -> str:
        """What has latent values of its own: a "row", or a "block"."""
        return "row" if self._longest <= 1 else "block"

    @property
    def summary(self) -> Integrated:
        """What was integrated out."""
        sizes = {var.name: self.graph.size(var) for var in self.graph.latent}
        return Integrated(sizes, self.unit, bool(self.states))

    def on(self, graph: Graph) -> "Latents":
        """Return the same on other rows."""
        return Latents(graph, self.arrays, self._priors)

    def _states(self, var: Variable, prior: Reading) -> range:
        """Return the values outside of which the prior is proved to be −inf."""
        leaves = [e for e, leaf in prior.leaves.items() if leaf.var is var]
        start = int(self.graph.latent[var].flat[0])

        data = (e for e in ex.walk([prior.formula]) if e.op == ex.DATA)
        columns = {e: e.payload[0].array[:, e.payload[1]] for e in data}
        limits = {e: _between(x.min(), x.max()) for e, x in columns.items() if not is_lazy(x)}

        def are_impossible(low: float, high: float) -> bool:
            each = (simplified([prior.formula], limits | {e: _between(low, high)}) for e in leaves)
            return bool(leaves) and all(summands(f)[0] is ONE for (f,) in each)

        steps = range(1, MOST_STATES + 1)
        below = next((k for k in steps if are_impossible(-math.inf, start - k)), None)
        above = next((k for k in steps if are_impossible(start + k, math.inf)), None)
        if not (below and above):
            raise PastLimit(f"its prior does not show that it has at most {MOST_STATES} states")
        return range(start - below + 1, start + above)

    def reading(self, phi: Coefficients) -> plain.Reading:
        """Return the terms, and what they leave to the base."""
        found, name = plain.Reading(list(self._checks)), self.arrays[self._main]
        for kind, (root, cut) in zip(self._kinds, self._formulas):
            n = len(kind.numbers)
            found.rest += kind.for_base
            if not cut:
                found.rest.append(pt.constant(of_data([root], range(n)).sum()))
            elif not root.by_row:
                found.rest.append(np.float64(n) * phi.scalar(root))
            else:
                picks = [pick for array, pick, _ in kind.members if array is self._main]
                numbers = _numbers(picks[0]) if picks else None
                found.terms.append((self._term(name, n, root, cut, phi, numbers), self._main))
        return found

    def scores(self, name: str, phi: Coefficients, in_turn: bool) -> Iterator[Term]:
        """Yield terms for log p(a row of ``name`` | the rest of its block). Padding is row −1.

        ``in_turn``, the rest lacks the later rows, so that those of a block add up to its own.
        """
        roots, where = [], []
        for kind in self._kinds:
            rows: dict[Pick, list[int]] = {}  # the sums of one Potential share their rows
            for k, (array, pick, _) in enumerate(kind.members):
                if self.arrays[array] == name:
                    rows.setdefault(pick, []).append(k)
            for j, (pick, left_out) in enumerate(rows.items()):
                later = [k for own in list(rows.values())[j + 1 :] for k in own] * in_turn
                roots.append(tidied(kind.without(later) - kind.without(later + left_out)))
                has_it = kind.members[left_out[0]].has_it
                numbers = _numbers(pick) if has_it.all() else np.where(has_it, pick.positions, -1)
                where.append((len(has_it), numbers))
        for (root, cut), (n, numbers) in zip(with_few_slots(roots), where):
            yield replace(self._term(name, n, root, cut, phi, numbers), unit="row")

    def lie_within(self, name: str, groups: np.ndarray) -> bool:
        """Say whether the rows of ``name`` in each block are all of one group."""
        for kind in self._kinds:
            own = [x for x in kind.members if self.arrays[x.array] == name]
            if any((x.pick.take(groups) != own[0].pick.take(groups))[x.has_it].any() for x in own):
                return False
        return True

    def _term(
        self, name: str, n: int, root: Expr, cut: list, phi: Coefficients, numbers: Any
    ) -> Term:
        term, causes = lay_out(name, n, root, cut, phi), Causes(self.graph, name, self._main)
        return replace(term, causes=causes, unit=self.unit, row_numbers=numbers)

    def conditional(self) -> tuple[Conditional, list[Variable]]:
        """Return what draws the latent values, and the row-free variables that it reads."""
        graph, layouts, end = self.graph, {}, 0
        for var in graph.latent:
            where, lowest = slice(end, end := end + graph.size(var)), self.states.get(var, [0])[0]
            layouts[var] = Layout(where, graph.shape(var), row_axis(graph, var), var.dtype, lowest)
        outputs = [kind.draws() for kind in self._kinds]
        parts = list(ex.walk(e for own in outputs for e in own))
        read = [e.payload for e in parts if e.op == ex.LOOKUP]
        read = list(dict.fromkeys(read + [e.payload[0] for e in parts if e.op == ex.COEFFICIENT]))
        starts, draws = dict(zip(read, np.cumsum([0, *map(graph.size, read)]).tolist())), []
        for kind, own in zip(self._kinds, outputs):
            places = np.full((len(own) - 1, len(kind.numbers)), end)
            for var, layout in layouts.items():
                cells = np.arange(graph.size(var) // length(graph, var))[:, None]
                for pick, has_it in self.blocks.members(var, kind.numbers):
                    rows = pick.take(np.arange(length(graph, var)))[has_it]
                    slots = self.blocks.codes[var][rows] + len(kind.reals) * (not is_real(var))
                    entries = layout.where.start + rows * len(cells)
                    places[slots + cells, np.flatnonzero(has_it)] = entries + cells
            draws.append(Draw(own, len(kind.reals), places, starts))
        return Conditional(draws, {var.name: x for var, x in layouts.items()}), read


def _between(low: float, high: float) -> Expr:
    """Return an unknown with a range, by which comparisons are settled."""
    unknown = Expr(Op.ARGUMENT, (), None)
    unknown.low, unknown.high = float(low), float(high)
    return unknown


def _numbers(pick: Pick) -> np.ndarray | None:
    return None if pick.key == range(len(pick.positions)) else np.asarray(pick.positions)
