"""Which parameters are effects, which are their hyperparameters, and what each effect moves.

All is found by evaluating the compiled base. It only shapes proposals, so a structure that is missed
costs time, never correctness.
"""

from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pymc_tall._meter import CALL, spend
from pymc_tall.fit.effects.local import find_local
from pymc_tall.fit.effects.pattern import balanced, colouring, find_pattern, signs
from pymc_tall.fit.job import Job
from pymc_tall.fit.probing import FEW_ENTRIES, FEWEST_EFFECTS, NUDGE, ROUNDING, TINY
from pymc_tall.kernels.density import add_base, coefficients_at
from pymc_tall.kernels.transport import Differences, differenced, summed
from pymc_tall.proxy.likelihood import kink_widths

_MOST_SHARED = 1000  # entries of one variable; each costs a pass, and a row of a dense matrix
_LONG = 16  # effects that their prior ties together; fewer are one group's correlated slopes
_WORTHWHILE = 3  # times fewer coefficients, that an entry must move in other coordinates
_BOTH_ROLES = 0.05  # of the rows: so many read an effect that others read in another role
_STIFF = 10  # times the curvature of other moves: a mean is then constrained


class _Probe(NamedTuple):
    """Entries of one variable that are moved together, and the outputs that each tell of one."""

    variable: slice
    signs: np.ndarray
    balances: bool
    outputs: np.ndarray
    sources: np.ndarray  # for each output: a place in θ


class Structure:
    """The outputs are φ and, after it, the gradient of the base.

    Where the model takes a variable's cumulative sums, θ holds those sums here. Each then moves few
    outputs, where an increment moves all that come after it.
    """

    def __init__(self, job: Job) -> None:
        job.report("finding the random effects")
        parameters, self._rng, self._size = job.model.parameters, job.rng, len(job.is_dense)
        self._job, self._prior, self.differences = job, job.model.base.prior, Differences()
        self._initial = parameters.initial
        self._theta = parameters.initial + job.rng.normal(0, NUDGE, job.d)
        self._sizes, self._at_theta = np.zeros(job.d, int), self.outputs(self._theta)
        self.is_effect, self.is_hyper = np.zeros((2, job.d), bool)
        self.variables: list[slice] = []  # of effects
        self.constrained: list[slice] = []  # those whose mean the prior holds nearly still
        # Whether some effects are neighbours, or the weights of a basis. A Potential over pairs of
        # neighbours is a term whose rows read the same effects in two roles.
        pairs = (x for batch in job.likelihood.batches for x in combinations(batch.indices, 2))
        self.is_tied = any(np.isin(*pair).mean() > _BOTH_ROLES for pair in pairs)
        self._probes: list[_Probe] = []
        self.local = find_local(job)  # those have coordinates of their own
        is_apart = parameters.is_discrete | np.any(self.local, axis=0)
        for where in parameters.slices:
            self._sizes[where] = (where.stop - where.start) * ~is_apart[where]
        real = [(x, shape) for x, shape, _ in parameters.blocks.values() if self._sizes[x].any()]
        real.sort(key=lambda block: -self._sizes[block[0]].max())
        for where, shape in real:
            self._classify(where, shape, [other for other, _ in real])
        self.is_small = (self._sizes > 0) & (self._sizes <= FEW_ENTRIES)
        self.is_inside = np.zeros(job.d, bool)  # whether the factor has it
        self._owners = np.zeros(job.d, int)  # for each such entry: where its variable starts
        for where in self.variables:
            self._add_probes(where)
        for where, _ in real if self.variables else []:
            if not self.is_inside[where].any() and self._joins(where):
                self._add_probes(where)
        self.shared = np.flatnonzero(~self.is_effect)

    def summed(self, theta: np.ndarray) -> np.ndarray:
        """Return the model's θ in the terms of this class."""
        return summed(self.differences, theta.copy(), False) if len(self.differences.a) else theta

    def in_model(self, theta: np.ndarray) -> np.ndarray:
        """Undo ``summed``."""
        return differenced(self.differences, theta.copy()) if len(self.differences.a) else theta

    def outputs(self, theta: np.ndarray, v: np.ndarray | None = None) -> np.ndarray:
        """Return φ, and then the gradient of base + v·φ."""
        spend(2 * (CALL + self._prior.cost))
        has_sums, gradient = len(self.differences.a) > 0, np.full(len(theta), np.nan)
        theta, v = self.in_model(theta), np.zeros(self._size) if v is None else v
        add_base(self._prior, theta, v, gradient)
        gradient = summed(self.differences, gradient, True) if has_sums else gradient
        return np.concatenate([coefficients_at(self._prior, theta), gradient])

    def _move(self, where: slice, values: np.ndarray | None = None) -> np.ndarray:
        move = np.zeros(len(self._theta))
        move[where] = self._rng.uniform(-1, 1, len(move[where])) if values is None else values
        return NUDGE * move

    def _response(self, move: np.ndarray) -> np.ndarray:
        return np.nan_to_num(self.outputs(self._theta + move) - self._at_theta)

    def _interact(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Mark the outputs whose response to one move is changed by another."""
        both, *each = map(self._response, (a + b, a, b))
        return abs(both - sum(each)) > ROUNDING * (abs(both) + abs(self._at_theta) + abs(each[0]))

    def _classify(self, where: slice, shape: tuple, others: list[slice]) -> None:
        """A hyperparameter changes the slopes of a larger variable's effects."""
        job, size, move = self._job, where.stop - where.start, self._move(where)
        if size < 2 or self.is_hyper[where].any():
            return
        own = np.concatenate([~job.is_mixed, move != 0])
        smaller = [x for x in others if x.stop - x.start < min(size, FEW_ENTRIES + 1)]
        hypers = [x for x in smaller if (self._interact(move, self._move(x)) & own).any()]
        hypers += [x for x in smaller if x not in hypers and self._pulls_alone(x, where, hypers)]
        hypers = [x for x in hypers if job.model.terms or not self._is_location(x, where)]
        n_dense = np.count_nonzero(self._response(move)[: self._size][job.is_dense])
        is_read_by_all = 2 * n_dense >= size
        # A pair says little of its scale, but makes the same funnel with it.
        if hypers or (size >= FEWEST_EFFECTS and not is_read_by_all) or size > _MOST_SHARED:
            self.variables.append(where)
            self.is_effect[where], self.is_tied = True, self.is_tied or is_read_by_all
            for other in hypers:
                self.is_hyper[other] = True
            self._find_sums(np.arange(where.start, where.stop).reshape(shape))

    def _is_location(self, variable: slice, effects: slice) -> bool:
        """Data hold a location firmly wherever the effects are, but a scale only once they spread.

        That tells them apart where the base holds the likelihood, through which all interact.
        """
        level, move = np.zeros(len(self._theta)), self._move(variable)
        level[effects] = (self._initial - self._theta)[effects]
        spread = level + signs(np.isin(np.arange(len(level)), np.r_[effects]), self._rng)
        at_level, at_spread = (
            abs((self._response(x + move) - self._response(x - move))[self._size :] @ move) / 2
            for x in (level, spread)
        )
        return at_level > _STIFF * (move @ move) and at_spread < _STIFF * at_level

    def _pulls_alone(self, variable: slice, effects: slice, hypers: list[slice]) -> bool:
        """A prior mean pulls effects by the precision that ``hypers`` set. A gamma's shape does not.

        Instead it moves them to where their prior is more curved, and so sets their precision too.
        """
        if not hypers:
            return False
        move = self._move(variable)
        own = slice(self._size + effects.start, self._size + effects.stop)
        is_scaled = (self._interact(move, self._move(x))[own].any() for x in hypers)
        return bool(self._response(move)[own].any()) and not any(is_scaled)

    def _joins(self, where: slice) -> bool:
        """The factor needs the effects' prior mean; and beside a field, the intercept.

        Across kinks too, since differences of the gradient cannot tell how effects follow it.
        """
        if self.is_hyper[where].any() or not self.is_small[where].all():
            return False
        move = self._move(where)
        if self._response(move)[np.r_[~self._job.is_dense, self.is_effect]].any():
            return True
        is_linear = not self._interact(move, move)[: self._size].any()
        return is_linear and not self.constrained and (self.is_tied or self._has_kinks)

    @cached_property
    def _has_kinks(self) -> bool:
        rows, phi = (
            zip(self._job.model.terms, self._job.likelihood.batches),
            self._at_theta[: self._size],
        )
        return any(kink_widths(term, batch, phi) is not None for term, batch in rows)

    def _find_sums(self, places: np.ndarray) -> None:
        """Look along each axis for first or second differences that move few coefficients."""

        def spread(steps: Differences, place: int) -> float:
            """Return about how many coefficients one entry moves."""
            move = NUDGE * (np.arange(len(self._theta)) == place)
            moved = self._response(differenced(steps, move) if len(steps.a) else move)[: self._size]
            return abs(moved).sum() ** 2 / (moved @ moved + TINY)

        for axis in np.flatnonzero(np.array(places.shape) >= _LONG / 2):
            lines = np.moveaxis(places, axis, 0).reshape(places.shape[axis], -1)
            # Late entries come first, since each step needs the sum before it.
            targets = lines[::-1].ravel().astype(np.uint32)
            sources = np.roll(lines, 1, 0)[::-1].ravel().astype(np.uint32)
            place = lines[1, lines.shape[1] // 2]
            if (before := spread(Differences(), place)) <= _WORTHWHILE:
                continue
            # The sum at a line's end has the weight of each increment, such as the root of a time step.
            ends = self._response(NUDGE * np.isin(np.arange(len(self._theta)), lines[-1]))
            weights = self.outputs(self._theta, 1.0 * (ends[: self._size] != 0)) - self._at_theta
            inverses = np.nan_to_num(1 / weights[self._size + targets], posinf=1)
            plain, weighted = (
                Differences(targets, sources, a, -a * (sources < targets))
                for a in (np.ones(len(targets)), inverses)
            )
            options = plain, _joined(plain, plain), weighted
            best = min(options, key=lambda x: round(spread(x, place), 2))
            if spread(best, place) < before / _WORTHWHILE:
                self._theta = summed(best, self._theta, False)
                self.differences, self.is_tied = _joined(best, self.differences), True
                self._at_theta = self.outputs(self._theta)

    def _add_probes(self, where: slice) -> None:
        """Put a variable in the factor, and find what it moves. By symmetry, later ones can wait."""
        count = where.stop - where.start
        own = slice(self._size + where.start, self._size + where.stop)
        self.is_inside[where], self._owners[where] = True, where.start
        is_wanted = np.r_[np.ones(self._size, bool), self.is_inside]

        def response(values: np.ndarray) -> np.ndarray:
            return self._response(self._move(where, values)) * is_wanted

        level = response(np.ones(count))[own]
        other = response(signs(np.ones(count, bool), self._rng))[own]
        is_constrained = count > _LONG and abs(level).min() > _STIFF * np.median(abs(other)) > 0
        self.constrained += [where] * bool(is_constrained)
        pattern, balances = find_pattern(response, count, bool(is_constrained), self._rng)
        diagonal = sparse.eye_array(len(is_wanted), count, k=-own.start)  # a kinked prior hides it
        pattern = sparse.csr_array(pattern + diagonal)
        self.is_tied |= bool(np.bincount(connected_components(pattern[own])[1]).max() > _LONG)
        outputs, inputs = pattern.tocoo().coords
        colours = colouring(outputs, inputs, count)
        for colour in range(colours.max() + 1):
            some, chosen = colours[inputs] == colour, signs(colours == colour, self._rng)
            sources = where.start + inputs[some]
            self._probes.append(_Probe(where, chosen, balances, outputs[some], sources))

    def slopes(
        self, theta: np.ndarray, steps: np.ndarray
    ) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return ∂φ/∂θ and minus the base's Hessian, for the parameters that are inside the factor.

        They are differences over ± ``steps``, which gives a kinked prior a curvature too.
        """
        found, size = [], self._size
        for where, chosen, balances, outputs, sources in self._probes:
            move, own = np.zeros(len(theta)), chosen * steps[where]
            move[where] = balanced(own) if balances else own
            change = (self.outputs(theta + move) - self.outputs(theta - move))[outputs]
            found.append((change / (2 * move[sources]), outputs, sources))
        values, outputs, sources = map(np.concatenate, zip(*found))
        numbers, n, of_phi = np.cumsum(self.is_inside) - 1, self.is_inside.sum(), outputs < size
        rows, columns = outputs[~of_phi] - size, sources[~of_phi]
        half = -values[~of_phi] / (1 + (self._owners[rows] == self._owners[columns]))
        rows, columns = numbers[rows], numbers[columns]
        jacobian = values[of_phi], (outputs[of_phi], numbers[sources[of_phi]])
        precision = np.r_[half, half], (np.r_[rows, columns], np.r_[columns, rows])
        return sparse.csr_array(jacobian, (size, n)), sparse.csr_array(precision, (n, n))


def _joined(first: Differences, second: Differences) -> Differences:
    return Differences(*map(np.concatenate, zip(first, second)))
