"""Write the terms that are left when some variables are integrated out."""

import math
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_tall._errors import NotTallError
from pymc_tall.formula import expressions as ex
from pymc_tall.formula.derivatives import degree
from pymc_tall.formula.expressions import ONE, ZERO, Expr
from pymc_tall.formula.operations import Op
from pymc_tall.model.checks.causes import Causes
from pymc_tall.model.checks.refusals import PastLimit
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.latent.algebra import simplified, summands, tidied
from pymc_tall.model.latent.blocks import Blocks, blocks_of, is_real
from pymc_tall.model.latent.conditional import Conditional, Draw, Layout, of_data
from pymc_tall.model.latent.integral import LOG_ROOT_TWO_PI, integral
from pymc_tall.model.latent.reading import Reading, length, row_axis
from pymc_tall.model.latent.slots import with_few_slots
from pymc_tall.model.latent.squares import compressed
from pymc_tall.model.rules.blocks import LONGEST_BLOCK
from pymc_tall.model.rules.sources import Pick, Source
from pymc_tall.model.split import Integrated
from pymc_tall.model.terms import reading as plain
from pymc_tall.model.terms.layout import Coefficients, lay_out
from pymc_tall.model.terms.term import Term

# In a block. The formula grows with the cube of the first, and in proportion to the others.
MOST_REALS, MOST_STATES, MOST_ROWS = 6, 32, 32


class _Kind:
    """Blocks that share a formula: the sum of their rows, which are padded to the same number."""

    def __init__(self, latents: "Latents", numbers: Any) -> None:
        graph, blocks, self.numbers = latents.graph, latents.blocks, numbers
        sources: dict[Hashable, Source] = {}
        self.rows = [
            (array, pick, has_it, Reading(graph, array, pick, sources))
            for array in latents.arrays
            for pick, has_it in blocks.members(array, numbers)
        ]
        self._reading, self._array = self.rows[0][-1], self.rows[0][0]
        counts = {real: blocks.counts(real, numbers) for real in (True, False)}
        columns = {real: self._column(counts[real]) for real in counts}
        most = {
            r: int(x.payload if x.op == Op.CONSTANT else counts[r].max())
            for r, x in columns.items()
        }
        if most[True] > MOST_REALS:
            raise PastLimit(f"a row has {most[True]} real values, and the limit is {MOST_REALS}")
        slots = {r: [ex.make(Op.ARGUMENT, payload=(r, j)) for j in range(most[r])] for r in most}
        self.reals, self.states, values = slots[True], dict.fromkeys(slots[False], 1), {}
        for leaf, (var, cell, pick) in (x for *_, own in self.rows for x in own.leaves.items()):
            code = self._column(blocks.codes[var], pick) + cell
            options = [
                (is_it, slot)
                for j, slot in enumerate(slots[is_real(var)])
                if (is_it := ex.compare(Op.EQUAL, code, ex.constant(j))) is not ZERO
            ]
            chosen = options[0][1] if options else ZERO  # no option: a mask hides it in all rows
            values[leaf] = reduce(lambda rest, x: ex.switch(x[0], x[1], rest), options[1:], chosen)
            if states := latents.states.get(var):
                values[leaf] += states.start
                self.states |= {slot: max(self.states[slot], len(states)) for _, slot in options}
        if (joint := math.prod(self.states.values())) > MOST_STATES:
            raise PastLimit(f"a row has {joint:,} joint states, and the limit is {MOST_STATES}")
        formulas = simplified([reading.formula for *_, reading in self.rows], values)
        self._parts = [ex.switch(self._column(x[2]), f, ZERO) for x, f in zip(self.rows, formulas)]
        # A value that a block lacks gets a density of its own, whose integral is 1.
        self._padding = {
            slot: ex.switch(self._column(j < counts[real]), ZERO, self._dummy(slot))
            for real in slots
            for j, slot in enumerate(slots[real])
            if columns[real].op != Op.CONSTANT
        }
        self._is_prior = [array in latents.own_priors for array, *_ in self.rows]
        prior, rows = self._sums(range(len(self.rows)))
        self.for_base: list[Variable] = []
        if len(self.rows) > len(latents.arrays) and not self.states:
            rows, self.for_base = compressed(graph, rows, self.reals, len(numbers))
        self.whole = integral(
            ex.total([prior, *self._padding.values()]), rows, self.reals, self.states
        )

    def _sums(self, kept: Collection[int]) -> list[Expr]:
        """Add up some of the rows: those of the latent values' priors, and the others."""
        return [
            ex.total([self._parts[k] for k in kept if self._is_prior[k] == is_prior])
            for is_prior in (True, False)
        ]

    def _column(self, values: np.ndarray, pick: Pick | None = None) -> Expr:
        pick = pick or Pick.of(range(len(self.numbers)))
        found = self._reading.source(self._array, values, 0, pick).item()
        if found.op == ex.DATA:
            found.payload[0].name = ""
        return found

    def _dummy(self, slot: Expr) -> Expr:
        if slot in self.states:
            return ex.constant(-math.log(self.states[slot]))
        return -0.5 * Op.SQUARE(slot) - LOG_ROOT_TWO_PI

    def draws(self) -> list[Expr]:
        """Return a draw of each value, and then the log-density of those that are no padding."""
        drawn = dict(zip([*self.reals, *self.states], self.whole.draws))
        padding = ex.total(ex.substitute(list(self._padding.values()), drawn))
        return [*self.whole.draws, self.whole.log_density - padding]

    def without(self, left_out: Collection[int]) -> Expr:
        """Integrate all rows but some. A value that only those read is left out with them."""
        prior, rows = self._sums([k for k in range(len(self.rows)) if k not in left_out])
        read = set(ex.walk([prior, rows]) if left_out else [*self.reals, *self.states])
        prior += ex.total([part for slot, part in self._padding.items() if slot in read])
        states = {slot: n for slot, n in self.states.items() if slot in read}
        return integral(prior, rows, [slot for slot in self.reals if slot in read], states).value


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
        self.own_priors = {priors[x] for x in graph.latent} | {
            x for x in arrays if arrays[x] in twins
        }
        self._checks = plain.checks(graph, list(readings.values()))
        if any(map(graph.by_latent, self._checks)):
            raise NotTallError("a check reads it as a whole")
        self.states = {
            var: self._states(var, readings.get(priors[var]))
            for var in graph.latent
            if not is_real(var)
        }
        has_reals = len(self.states) < len(graph.latent)
        self.blocks: Blocks = blocks_of(graph, readings, MOST_ROWS if has_reals else LONGEST_BLOCK)
        self._kinds = [_Kind(self, numbers) for numbers in self.blocks.kinds]
        named = [array for array in self.arrays if array not in priors.values()]
        self._main = max(named or self.arrays, key=lambda array: length(graph, array))
        self._longest = max(sum(x[0] is self._main for x in kind.rows) for kind in self._kinds)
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

    def _states(self, var: Variable, prior: Reading | None) -> range:
        """Return the values outside of which the prior is proved to be −inf."""
        leaves = [e for e, leaf in prior.leaves.items() if leaf.var is var] if prior else []
        start = int(self.graph.latent[var].flat[0])

        def are_impossible(low: float, high: float) -> bool:
            beyond = Expr(Op.ARGUMENT, (), None)
            beyond.low, beyond.high = low, high
            each = (simplified([prior.formula], {e: beyond})[0] for e in leaves)  # type: ignore[union-attr]
            return bool(leaves) and all(summands(f)[0] is ONE for f in each)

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
                picks = [pick for array, pick, *_ in kind.rows if array is self._main]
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
            for k, (array, pick, *_) in enumerate(kind.rows):
                if self.arrays[array] == name:
                    rows.setdefault(pick, []).append(k)
            for j, (pick, left_out) in enumerate(rows.items()):
                later = [k for own in list(rows.values())[j + 1 :] for k in own] * in_turn
                roots.append(tidied(kind.without(later) - kind.without(later + left_out)))
                has_it, numbers = kind.rows[left_out[0]][2], _numbers(pick)
                where.append(
                    (len(has_it), numbers if has_it.all() else np.where(has_it, pick.positions, -1))
                )
        for (root, cut), (n, numbers) in zip(with_few_slots(roots), where):
            yield replace(self._term(name, n, root, cut, phi, numbers), unit="row")

    def lie_within(self, name: str, groups: np.ndarray) -> bool:
        """Say whether the rows of ``name`` in each block are all of one group."""
        for kind in self._kinds:
            own = [
                (pick.take(groups), has_it)
                for x, pick, has_it, _ in kind.rows
                if self.arrays[x] == name
            ]
            if any(((codes != own[0][0]) & has_it).any() for codes, has_it in own):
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


def _numbers(pick: Pick) -> np.ndarray | None:
    return None if pick.key == range(len(pick.positions)) else np.asarray(pick.positions)
