"""On a real chain's moves, the confidence test differs from all rows at most δ of the time.

A chain's own thresholds are seldom near the sum of the residuals, so even δ = 0.5 leaves its draws
looking right. Here each threshold is put as near as it can be while a subsample still decides.
"""

from functools import cache, partial

import numpy as np
import pytest
from scipy import stats

import pymc_tall as tall
from pymc_tall.kernels.accept.confidence import confidence_test
from tests import helpers

DELTA, MOVES, FALSE_ALARM = 0.01, 400, 1e-3
# The rule, the proxy, and the threshold's distance from the sum, over the bounds' total.
CASES = [
    ("betting", "taylor", 0.01),
    ("betting", None, 0.04),
    ("bernstein", "taylor", 0.03),
    ("bernstein", None, 0.1),
    ("serfling", None, 0.1),  # with a proxy, its range is so wide that it decides only clear cases
]
# The Bernstein bounds are too cautious to err here at 0.5. At 6 and at 10, their first
# intervals have no width.
LOOSE = {"betting": 0.5, "bernstein": 5.9, "serfling": 9.9}


def new_chain(rule, proxy, delta):
    """Return a chain that has stopped tuning."""
    step = helpers.quietly(
        tall.ConfidenceMH, helpers.logistic(), bound=rule, proxy=proxy, delta=delta
    )
    chain = step._recipe.chain(step._recipe.setup.pilot.thetas[-1], np.random.default_rng(0))
    chain.stop_tuning()
    return chain


@cache
def chain_and_moves(rule, proxy, delta):
    """Return a chain, and moves that it proposed, each with its bounds' total and its true sum."""
    chain, moves = new_chain(rule, proxy, delta), []
    while len(moves) < MOVES:
        chain.advance(1)
        if (
            (move := chain.propose())
            and (bound := chain.residuals.move_bound(move))
            and bound.total
        ):
            before, after = chain.residuals.totals(move.current, move.proposed)
            moves.append((move, bound.total, after - before))
    return chain, moves


def decide(chain, moves, gap, test=None):
    """Return the number of wrong decisions, and the number that a subsample made."""
    residuals, rng, wrong, subsampled = chain.residuals, np.random.default_rng(1), 0, 0
    for k, (move, total, truth) in enumerate(moves):
        d, passes, residuals.rows_read = tall.Decision(move, residuals, rng), [], 0
        d.threshold = truth + (-1) ** k * gap * total
        d.total = lambda passes=passes, total=d.total: passes.append(1) or total()
        wrong += (test or chain.test)(d) != (truth > d.threshold)
        subsampled += not passes and 0 < residuals.rows_read < residuals.n
    return int(wrong), int(subsampled)


def at_most(delta, wrong, decisions):
    """Say whether so many errors are likely enough at a rate of δ."""
    return stats.binomtest(wrong, decisions, delta, alternative="greater").pvalue > FALSE_ALARM


@pytest.mark.parametrize(("rule", "proxy", "gap"), CASES)
def test_decisions_are_those_of_all_rows(rule, proxy, gap):
    chain, moves = chain_and_moves(rule, proxy, DELTA)
    wrong, subsampled = decide(chain, moves, gap)
    assert subsampled > 0.7 * MOVES
    assert at_most(DELTA, wrong, MOVES)


@pytest.mark.parametrize(("rule", "proxy", "gap"), CASES)
def test_a_rule_that_is_looser_than_it_claims_is_caught(rule, proxy, gap):
    chain, moves = chain_and_moves(rule, proxy, DELTA)
    loose = partial(confidence_test, delta=LOOSE[rule], rule=rule)
    assert not at_most(DELTA, decide(chain, moves, gap, loose)[0], MOVES)


def test_betting_errs_nearly_as_often_as_it_may():
    """Next to the sum, the bet is nearly fair, so Ville's inequality is nearly an equality."""
    delta = 0.25
    chain, moves = chain_and_moves("betting", "taylor", delta)
    wrong, _ = decide(chain, moves, 1e-6)
    assert at_most(delta, wrong, MOVES)
    assert not at_most(delta / 4, wrong, MOVES)


def test_a_pass_decides_what_the_subsample_cannot():
    chain, moves = chain_and_moves("bernstein", "taylor", DELTA)
    assert decide(chain, moves[:40], 1e-6) == (0, 0)
