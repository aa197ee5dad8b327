"""One formula for many blocks: the sum of their rows, which are padded to the same number."""

import math
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.expressions import ONE, ZERO, Expr
from pymc_tall.formula.operations import Op
from pymc_tall.model.checks.refusals import PastLimit
from pymc_tall.model.latent.algebra import simplified
from pymc_tall.model.latent.blocks import Blocks, is_real
from pymc_tall.model.latent.integral import LOG_ROOT_TWO_PI, integral
from pymc_tall.model.latent.reading import Reading
from pymc_tall.model.latent.slots import linear_forms, total
from pymc_tall.model.latent.squares import compressed
from pymc_tall.model.rules.sources import Pick, Source

# In a block. The formula grows with the cube of the first, and in proportion to the second.
MOST_REALS, MOST_STATES = 6, 32


class Member(NamedTuple):
    """Each block's first row of an array, or its second, and so on."""

    array: Variable
    pick: Pick
    has_it: np.ndarray  # marks the blocks in which it is no padding


class Kind:
    """The blocks with some ``numbers``. Their latent values are the unknowns ``reals`` and ``states``.

    ``is_prior`` says of each array whether it is the latent values' own prior, and ``supports`` has
    the values of each discrete variable.
    """

    def __init__(
        self,
        blocks: Blocks,
        numbers: Any,
        is_prior: Mapping[Variable, bool],
        supports: Mapping[Variable, range],
    ) -> None:
        self._blocks, self.numbers, self._supports = blocks, numbers, supports
        self.members = [Member(x, *row) for x in is_prior for row in blocks.members(x, numbers)]
        self._is_prior = [is_prior[member.array] for member in self.members]
        sources: dict[Hashable, Source] = {}
        self._readings = [Reading(blocks.graph, x, pick, sources) for x, pick, _ in self.members]
        (self.reals, have_reals), (discrete, have_discrete) = map(self._unknowns, (True, False))
        if (count := len(self.reals)) > MOST_REALS:
            raise PastLimit(f"a row has {count} real values, and the limit is {MOST_REALS}")
        self.states = dict.fromkeys(discrete, 1)  # how many each has
        self._parts = list(map(self._formula, self.members, self._readings))
        if (count := math.prod(self.states.values())) > MOST_STATES:
            raise PastLimit(f"a row has {count:,} joint states, and the limit is {MOST_STATES}")
        # A value that a block lacks gets a density of its own, whose integral is 1.
        dummies = {u: -0.5 * Op.SQUARE(u) - LOG_ROOT_TWO_PI for u in self.reals}
        dummies |= {z: ex.constant(-math.log(count)) for z, count in self.states.items()}
        pairs = zip(dummies.items(), have_reals + have_discrete)
        self._padding = {u: ex.switch(has_it, ZERO, dummy) for (u, dummy), has_it in pairs}
        prior, rows = self._sums(range(len(self.members)))
        self.for_base: list[Variable] = []
        if len(self.members) > len(is_prior) and not self.states:
            rows, self.for_base = compressed(blocks.graph, rows, self.reals, len(numbers))
        prior += ex.total(list(self._padding.values()))
        self.whole = integral(prior, rows, self.reals, self.states)

    def _column(self, values: np.ndarray) -> Expr:
        """Return a number for each block, as data or as a constant."""
        all_blocks = Pick.of(range(len(values)))
        return self._readings[0].source(pt.constant(0), values, 0, all_blocks).item()

    def _unknowns(self, real: bool) -> tuple[list[Expr], list[Expr]]:
        """Return the real or the discrete ones, and which blocks have each."""
        counts = self._blocks.counts(real, self.numbers)
        if (same := self._column(counts)).op == Op.CONSTANT:
            have = [ONE] * int(same.payload)
        else:
            have = [self._column(j < counts) for j in range(counts.max())]
        return [ex.make(Op.ARGUMENT, payload=(real, j)) for j in range(len(have))], have

    def _formula(self, member: Member, reading: Reading) -> Expr:
        """Return a member's formula, in which each latent entry is the unknown of its number."""
        has_it, values = self._column(member.has_it), {}
        for leaf, (var, cell, pick) in reading.leaves.items():
            codes = pick.take(self._blocks.codes[var])
            if has_it is not ONE:  # padding may read any, so let it spare a choice
                codes = np.where(member.has_it, codes, codes[member.has_it.argmax()])
            code, value = self._column(codes) + cell, None
            for j, unknown in enumerate(self.reals if is_real(var) else self.states):
                if (is_it := ex.compare(Op.EQUAL, code, ex.constant(j))) is not ZERO:
                    value = unknown if value is None else ex.switch(is_it, unknown, value)
                    if not is_real(var):
                        self.states[unknown] = max(self.states[unknown], len(self._supports[var]))
            values[leaf] = (value or ZERO) + self._supports.get(var, [0])[0]
        return ex.switch(has_it, simplified([reading.formula], values)[0], ZERO)

    def _sums(self, kept: Collection[int]) -> list[Expr]:
        """Add up some members: those of the latent values' priors, and the others."""
        return [
            ex.total([self._parts[k] for k in kept if self._is_prior[k] == is_prior])
            for is_prior in (True, False)
        ]

    def draws(self) -> list[Expr]:
        """Return a draw of each value, and then the log-density of those that are no padding."""
        drawn = dict(zip([*self.reals, *self.states], self.whole.draws))
        padding = ex.total(ex.substitute(list(self._padding.values()), drawn))
        return [*map(total, linear_forms(self.whole.draws)), self.whole.log_density - padding]

    def without(self, left_out: Collection[int]) -> Expr:
        """Integrate all members but some. A value that only those read is left out with them."""
        prior, rows = self._sums([k for k in range(len(self.members)) if k not in left_out])
        read = set(ex.walk([prior, rows]) if left_out else [*self.reals, *self.states])
        prior += ex.total([part for slot, part in self._padding.items() if slot in read])
        states = {slot: n for slot, n in self.states.items() if slot in read}
        return integral(prior, rows, [slot for slot in self.reals if slot in read], states).value
