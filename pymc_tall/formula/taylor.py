"""A row formula, and the programs that expand it and bound it.

Programs take their arguments in groups of one number for each predictor.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from itertools import combinations_with_replacement
from threading import RLock
from typing import Any

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.assemble import assemble
from pymc_tall.formula.convexity import AFFINE, Shape, shape_of
from pymc_tall.formula.derivatives import Derivative, degree, gradient, rounding
from pymc_tall.formula.expressions import Expr, chain
from pymc_tall.formula.operations import STEPS, Op
from pymc_tall.formula.program import FOREIGN_FUNCTIONS, Program

_MOST_PARTIALS = 170  # beyond this, bounds use directional derivatives: cheaper, but looser
_MOST_FORWARD = 3  # predictors: a sweep back costs about as much as three sweeps forward
_BUILDING = RLock()  # the threads of a pass share a formula, and all expressions


def argument(position: int) -> Expr:
    """Return a program's argument. The first ones are the predictors."""
    return ex.make(Op.ARGUMENT, payload=position)


def _built_once(build: Callable[..., Sequence[Expr]]) -> Callable[..., Program]:
    """Turn a method that returns expressions into one that returns their program."""

    @wraps(build)
    def program(self: "Formula", *settings: Any) -> Program:
        key = (build.__name__, *settings)
        if key not in self._programs:
            with _BUILDING:
                if key not in self._programs:
                    self._programs[key] = assemble(build(self, *settings))
        return self._programs[key]

    return program


class Formula:
    """A row's log-likelihood f, as a function of its predictors and its columns."""

    def __init__(self, f: Expr, n_predictors: int) -> None:
        self._f = f = with_comparisons(f)
        self.n_predictors = n_predictors
        self.pairs = list(combinations_with_replacement(range(n_predictors), 2))
        self._eta = self._group(0)
        self._along = [Derivative({eta: ex.ONE}) for eta in self._eta]
        self._slopes: list[Expr] = []
        self._programs: dict[tuple, Program] = {}
        varying = [e for e in ex.walk([f]) if e.by_parameter]
        self._steps = [e for e in varying if e.op in STEPS]
        self._foreign = {
            e.payload: FOREIGN_FUNCTIONS[e.payload] for e in varying if e.op == Op.FOREIGN
        }

    def __getstate__(self) -> dict[str, Any]:
        # Derivatives are many, and quickly taken again. Pickle recurses, unless it has met the
        # arguments of each expression before it.
        along = [Derivative({eta: ex.ONE}) for eta in self._eta]
        return (
            {"_parts": list(ex.walk([self._f]))} | self.__dict__ | {"_along": along, "_slopes": []}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        FOREIGN_FUNCTIONS.update(self._foreign)

    @property
    def unbounded_ops(self) -> list[str]:
        """The operations that have no interval rule."""
        return sorted({name for _, _, name in self._foreign.values()})

    def is_concave(self, values: Any) -> bool:
        """Say whether f is proved concave in η, wherever its ``columns`` lie between ``values``."""
        data = {
            ex.make(Op.COLUMN, payload=k): Shape.of_data(x) for k, x in zip(self.columns, values)
        }
        return shape_of(self._f, dict.fromkeys(self._eta, AFFINE) | data).concave

    @cached_property
    def is_quadratic(self) -> bool:
        """Whether f is proved to be its own expansion."""
        return degree(self._f, set(self._eta)) <= 2

    @cached_property
    def columns(self) -> list[int]:
        """Those that f reads itself, and not through a predictor."""
        return [e.payload for e in ex.walk([self._f]) if e.op == Op.COLUMN]

    def _group(self, number: int) -> list[Expr]:
        return [argument(number * self.n_predictors + j) for j in range(self.n_predictors)]

    def _partial(self, *predictors: int) -> Expr:
        result, order = self._f, sorted(predictors)
        if order and self.n_predictors > _MOST_FORWARD:
            self._slopes = self._slopes or gradient(self._f, self._eta)
            result = self._slopes[order.pop(0)]
        for j in order:
            result = self._along[j](result)
        return result

    def _moved(self, outputs: Sequence[Expr], shift: Sequence[Expr]) -> list[Expr]:
        return ex.substitute(outputs, {a: a + h for a, h in zip(self._eta, shift)})

    @_built_once
    def value(self) -> list[Expr]:
        """η → f."""
        return [self._f]

    @_built_once
    def gradient(self) -> list[Expr]:
        """η → f, then its derivative in each predictor."""
        return [self._f, *map(self._partial, range(self.n_predictors))]

    @_built_once
    def rounding(self) -> list[Expr]:
        """η, its rounding errors → that of f. Errors are in units of the machine's precision."""
        return [rounding(self._f, dict(zip(self._eta, self._group(1))))]

    def sweeps(self, same: tuple[int, ...]) -> tuple[Program, Program]:
        """Return ``gradient``, with f and with 0 for it, where some predictors are the ``same``."""
        with _BUILDING:
            if (key := ("sweep", same, True)) not in self._programs:
                slopes = [*map(self._partial, range(self.n_predictors))]
                fixed = set(map(argument, same))
                self._programs["sweep", same, False] = assemble([ex.ZERO, *slopes], fixed)
                self._programs[key] = assemble([self._f, *slopes], fixed)
        return self._programs[key], self._programs["sweep", same, False]

    def repeating(self, same: tuple[int, ...]) -> list[int]:
        """Return the columns on which alone a slow operation depends, given the ``same`` predictors."""
        found: set[int] = set()
        for e in ex.walk([self._f]):
            if Op(e.op).rules.slow:
                leaves = [x for x in ex.walk([e]) if x.op in (Op.COLUMN, Op.ARGUMENT)]
                if all(x.op == Op.COLUMN or x.payload in same for x in leaves):
                    found |= {x.payload for x in leaves if x.op == Op.COLUMN}
        return sorted(found)

    @_built_once
    def comparisons(self) -> list[Expr]:
        """η → each comparison that depends on the parameters. Where one flips, f may have a kink."""
        return self._steps

    @_built_once
    def expansion(self, thirds: bool = False) -> list[Expr]:
        """η → f, its gradient, its Hessian in the order of ``pairs``; with ``thirds``, each f_jjj."""
        each = range(self.n_predictors)
        partials = [(), *zip(each), *self.pairs, *(zip(each, each, each) if thirds else ())]
        return [self._partial(*p) for p in partials]

    @_built_once
    def residual(self, order: int, count: int) -> list[Expr]:
        """η̂, each η − η̂, the cubes of each → each f(η), less its Taylor polynomial at η̂.

        The polynomial has the terms below ``order``; of the third, only Σ_j f_jjj cubes_j / 6.
        """
        residuals = []
        for number in range(1, count + 1):
            h, cubes, parts = self._group(number), self._group(count + number), []
            if order > 2:
                parts += [self._partial(j) * h_j for j, h_j in enumerate(h)]
                parts += [self._partial(j, k) / (1 + (j == k)) * h[j] * h[k] for j, k in self.pairs]
            if order > 3:
                parts += [self._partial(j, j, j) / 6 * cube for j, cube in enumerate(cubes)]
            residuals.append(self._moved([self._f], h)[0] - self._f - ex.total(parts))
        return residuals

    @_built_once
    def residual_gradient(self, quadratic: bool) -> list[Expr]:
        """η̂, η − η̂ → the gradient in η of f, less that of its ``quadratic``."""
        h, each = self._group(1), range(self.n_predictors)
        slopes = self._moved([self._partial(j) for j in each], h)
        if not quadratic:
            return slopes
        return [
            slopes[j] - self._partial(j) - ex.total([self._partial(j, k) * h[k] for k in each])
            for j in each
        ]

    @_built_once
    def remainder(self, order: int) -> list[Expr]:
        """η, s → f, then the part W_j of Taylor's remainder for each predictor.

        If each |η_j − η̂_j| ≤ s_j, the remainder is at most P(s) = Σ_α |∂^α f| s^α / α!, summed over
        the partial derivatives of the given order. With W_j = (∂P/∂s_j) / order, P = Σ_j W_j s_j.
        """
        s, each = self._group(1), range(self.n_predictors)
        if not self.bounds_by_direction(order):
            return [self._f, *(self._part(j, order, s) for j in each)]
        # The caller passes the interval [−s, s], which stands for every direction at once.
        along_s, higher = Derivative(dict(zip(self._eta, s))), self._f
        for _ in range(order - 1):
            higher = along_s(higher)
        return [self._f, *(_size(self._along[j](higher)) / math.factorial(order) for j in each)]

    def bounds_by_direction(self, order: int) -> bool:
        """Say whether there are too many partial derivatives of this order to take one by one."""
        return math.comb(self.n_predictors + order - 1, order) > _MOST_PARTIALS

    def _part(self, j: int, order: int, s: Sequence[Expr]) -> Expr:
        parts = []
        for others in combinations_with_replacement(range(self.n_predictors), order - 1):
            repeats = math.prod(map(math.factorial, Counter(others).values()))
            part = _size(self._partial(j, *others)) / (order * repeats)
            for k in others:
                part = chain(part, _size(s[k]))
            parts.append(part)
        return ex.total(parts)

    @_built_once
    def branches(self, order: int) -> list[Expr]:
        """Box, η̂, v → f and its derivatives below ``order`` along v, at η̂.

        Comparisons are made on the box, so each output takes in every branch that the box reaches.
        If the outputs are points, the branches join smoothly. Otherwise there is a kink or a jump.
        """
        along_v, outputs = Derivative(dict(zip(self._eta, self._group(2)))), [self._f]
        for _ in range(order - 1):
            outputs.append(along_v(outputs[-1]))
        at_anchor = dict(zip(self._eta, self._group(1))) | {e: e for e in self._steps}
        return ex.substitute(outputs, at_anchor)


def with_comparisons(f: Expr) -> Expr:
    """Write each switch on a bare predictor as one on a comparison, which is how jumps are found."""
    new: dict[Expr, Expr] = {}
    for expr in ex.walk([f], stop=lambda e: not e.by_parameter):
        args = [new.get(arg, arg) for arg in expr.args]
        parts = ex.walk(args[:1], stop=lambda e: e.op in STEPS) if expr.op == Op.SWITCH else ()
        if any(part.op == Op.ARGUMENT for part in parts):
            new[expr] = ex.switch(ex.compare(Op.EQUAL, args[0], ex.ZERO), args[2], args[1])
        elif any(arg in new for arg in expr.args):
            new[expr] = ex.make(expr.op, *args, payload=expr.payload)
    return new.get(f, f)


def _size(expr: Expr) -> Expr:
    return ex.make(Op.ABS, expr)
