"""Record one decision of a sequential test, look by look."""

from typing import NamedTuple

import numpy as np

from pymc_tall.chains.metropolis import MetropolisChain
from pymc_tall.kernels.accept.acceptance import Bound, Move
from pymc_tall.kernels.accept.sequential import SequentialTest

_MOST_MOVES, _ENOUGH_LOOKS = 100, 10  # a second's search, and enough looks for a picture


class Decision(NamedTuple):
    """What a test knew of Σ r_i at each look."""

    rows: np.ndarray
    estimates: np.ndarray
    intervals: np.ndarray  # (looks, 2): the thresholds that it could not yet have decided on
    threshold: float
    truth: float
    accepted: bool | None  # None: left to a full pass


def record(chain: MetropolisChain, test: SequentialTest, rng: np.random.Generator) -> Decision:
    """Run a chain until a decision takes several looks, and return the longest one."""
    longest: tuple | None = None
    for _ in range(_MOST_MOVES):
        chain.advance(1)
        move = chain.propose()[0]
        if move is None:
            continue
        bound, threshold = chain.residuals.move_bound(move), test.log_uniform() - move.known
        if chain.residuals.proxy.weighted is not None:
            if bound is None or not bound.total:
                continue
            if abs(threshold) >= bound.total:  # no row would be read, so take a u that needs some
                threshold = bound.total * rng.uniform(-1, 1)
        looks = list(test.looks(move, bound, threshold))
        if looks and (longest is None or len(looks) > len(longest[0])):
            longest = looks, move, bound, threshold
        if len(looks) >= _ENOUGH_LOOKS:
            break
    if longest is None:
        raise ValueError(
            "This step decides without a subsample: its proxy is exact, or it has no bound."
        )
    return _decision(test, *longest)


def _decision(
    test: SequentialTest, looks: list, move: Move, bound: Bound | None, threshold: float
) -> Decision:
    batches = [values for values, _ in looks]
    rows = np.cumsum([len(values) for values in batches])
    estimates = np.cumsum([values.sum() for values in batches]) / rows

    def verdict(candidate: float, count: int) -> bool | None:
        """Replay the first looks against another threshold."""
        rule = test.rule(bound, candidate)
        answers = (rule.look(values) for values in batches[:count])
        return next((answer for answer in answers if answer is not None), None)

    def edge(count: int, above: bool) -> float:
        """Bisect for the threshold beyond which the sum is known to be above it, or below."""
        reach = 100 * (np.abs(batches[0]).max() + abs(threshold))
        sure, unsure = (-reach, reach) if above else (reach, -reach)
        for _ in range(50):
            middle = (sure + unsure) / 2
            sure, unsure = (middle, unsure) if verdict(middle, count) is above else (sure, middle)
        return sure

    intervals = [(edge(k, True), edge(k, False)) for k in range(1, len(batches) + 1)]
    truth = test.full_pass(move)
    return Decision(rows, estimates, np.array(intervals), threshold, truth, looks[-1][1])
