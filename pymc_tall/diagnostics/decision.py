"""Pick one of a chain's decisions, and replay it on the same rows against other thresholds."""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pymc_tall.chains.metropolis import MetropolisChain
from pymc_tall.chains.metropolis_recipe import MetropolisRecipe
from pymc_tall.fit.job import Job
from pymc_tall.fit.search.modes import Search
from pymc_tall.fit.ways import set_up
from pymc_tall.kernels.accept.acceptance import Move
from pymc_tall.kernels.accept.decision import Decision, Test
from pymc_tall.kernels.density import quietly

_MOVES, _MOVES_FOR_AN_ERROR = 100, 1000  # a second's search; ten errors at the default δ
_FURTHER = 8  # times the rows that the test read, to show what more of them would have settled
_THRESHOLDS = 120  # enough for a smooth funnel


class _TooManyRows(BaseException):  # which a test's own `except Exception` lets through
    """A replay has gone beyond the picture."""


class _Tape(Decision):
    """The rows of one move, in an order that a seed fixes, kept as they are read."""

    def __init__(self, chain: MetropolisChain, move: Move, seed: int) -> None:
        super().__init__(move, chain.residuals, np.random.default_rng([seed, 0]))
        self.seed = seed
        self.kept: dict[str, np.ndarray] = {}

    @cached_property
    def _order(self) -> np.ndarray:
        return self.rng.permutation(self.n)

    def _unread(self, start: int, stop: int) -> np.ndarray:
        return self._order[start:stop]  # the chain's shuffle has moved on by the time of a replay


class _Playing(Decision):
    """A decision that reads its rows from a tape."""

    def __init__(self, tape: _Tape, threshold: float, limit: float = math.inf) -> None:
        super().__init__(tape._move, tape._residuals, np.random.default_rng([tape.seed, 1]))
        self.threshold, self._bound, self.tape, self._limit = threshold, tape._bound, tape, limit
        self._read: dict[str, int] = {}
        self.took_a_pass = False

    def _next(self, name: str, size: int, fetch: Callable) -> np.ndarray:
        start, kept = self._read.get(name, 0), self.tape.kept.get(name)
        if kept is None:
            kept = np.atleast_2d(fetch(size))
        elif (missing := start + size - kept.shape[1]) > 0:
            kept = np.hstack([kept, np.atleast_2d(fetch(missing))])
        self.tape.kept[name], self._read[name] = kept, min(start + size, kept.shape[1])
        if self.rows > self._limit:
            raise _TooManyRows
        return kept[:, start : start + size].copy()

    def uniform(self, size: int, replace: bool = False) -> np.ndarray:
        name = "with replacement" if replace else "without"
        return self._next(name, size, lambda size: self.tape.uniform(size, replace))[0]

    def weighted(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        if self.rows + size > self._limit:  # a bet on a tiny gap asks for billions at once
            raise _TooManyRows
        r, bounds = self._next("weighted", size, self.tape.weighted)
        return r, bounds

    def total(self) -> float:
        self.took_a_pass = True
        return super().total()

    @property
    def rows(self) -> int:
        """The rows that it read one by one."""
        return sum(self._read.values())

    def values(self) -> np.ndarray:
        """Return the Z of the rows that it read most of. Each has the mean Σ r_i."""
        name = max(self._read, key=self._read.__getitem__)
        r, *bounds = self.tape.kept[name][:, : self._read[name]]
        return r * (self.bound / bounds[0] if bounds else self.n)


class _Case(NamedTuple):
    """All that it takes to make a decision again."""

    cost: int
    move: Move
    seed: int
    threshold: float


class Record(NamedTuple):
    """One decision of a test."""

    estimates: np.ndarray  # of Σ r_i, after each row
    threshold: float
    truth: float
    accepted: bool
    took_a_pass: bool
    share: float  # of the chain's decisions that read any row
    others: np.ndarray  # thresholds
    needed: np.ndarray  # the rows that each would have taken; inf beyond ``limit``, or for a pass
    limit: int


def recipe_with_test(step: Any) -> MetropolisRecipe:
    """Return the chains that a step would run if it had to use its own test."""
    setup, method, job = step._recipe.setup, step._chosen, step._search.job
    if setup.way.test(method.test) is not method.test:
        job = Job(job.model, job.needs._replace(way="proxy"), job.temperature)
        with quietly():
            setup = set_up(job, Search(job).modes[0])
    return method.recipe(setup, np.random.default_rng(0))


def record(chain: MetropolisChain, which: str, rng: np.random.Generator) -> Record:
    """Run a chain, and return a "typical", a "hard" or a "wrong" decision among those that read."""
    assert chain.test
    test, reading, cases = deepcopy(chain.test), [], []
    moves = _MOVES_FOR_AN_ERROR if which == "wrong" else _MOVES
    for move in _moves(chain, moves):
        seed = int(rng.integers(2**63))
        d = _Playing(_Tape(chain, move, seed), -rng.standard_exponential() - move.known)
        answer = deepcopy(test)(d)
        reading.append(d.rows > 0 or d.took_a_pass)
        if not reading[-1] and 0 < d.bound < math.inf:  # take a u that needs rows
            d = _Playing(_Tape(chain, move, seed), d.bound * rng.uniform(-1, 1))
            answer = deepcopy(test)(d)
        if d.rows and np.isfinite(d.values()).all():
            cases.append(_Case(d.rows + d.n * d.took_a_pass, move, seed, d.threshold))
            if which == "wrong" and answer != (d.tape.total() > d.threshold):
                return _replayed(chain, test, cases[-1], float(np.mean(reading)))
    if not cases:
        raise ValueError(
            "This step decides without a subsample: its proxy is exact, or it has no bound."
        )
    if which == "wrong":
        raise ValueError(f"None of {moves:,} decisions was wrong. Loosen the test to see one.")
    cases.sort(key=lambda case: case.cost)
    chosen = cases[-1 if which == "hard" else len(cases) // 2]
    return _replayed(chain, test, chosen, float(np.mean(reading)))


def _moves(chain: MetropolisChain, count: int) -> Iterator[Move]:
    for _ in range(count):
        chain.advance(1)
        if move := chain.propose():
            yield move


def _replayed(chain: MetropolisChain, test: Test, case: _Case, share: float) -> Record:
    d = _Playing(tape := _Tape(chain, case.move, case.seed), case.threshold)
    answer, values, truth = bool(deepcopy(test)(d)), d.values(), tape.total()
    estimates = values.cumsum() / np.arange(1, len(values) + 1)
    limit = max(min(_FURTHER * d.rows, d.n), d.rows)
    reach = 3 * max(abs(d.threshold - truth), abs(estimates[-1] - truth))
    others = np.sort([*(truth + reach * np.linspace(-1, 1, _THRESHOLDS)), d.threshold])

    def needed(threshold: float) -> float:
        try:
            deepcopy(test)(again := _Playing(tape, threshold, limit))
        except _TooManyRows:
            return math.inf
        return math.inf if again.took_a_pass else again.rows

    counts = np.array([needed(threshold) for threshold in others])
    return Record(
        estimates, d.threshold, truth, answer, d.took_a_pass, share, others, counts, limit
    )
