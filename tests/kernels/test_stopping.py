"""Each stopping rule errs at most δ of the time, on values built to fool it."""

import numpy as np
import pytest
from scipy import stats

from pymc_tall.kernels.accept.stopping import Bernstein, Betting, Serfling

N, DELTA, RUNS = 4000, 0.1, 400
RULES = {
    "betting": Betting,
    "bernstein": Bernstein,
    "serfling": lambda *args: Serfling(*args, N),
}


def one_huge_row():
    values = np.random.default_rng(0).normal(-0.1, 0.01, N)
    values[0] = 0.2 * N
    return values, 0.0


def mean_at_the_threshold():
    values = np.where(np.arange(N) < N // 10, 1.0, -1 / 9)
    return values, values.mean() - 1e-9


def error_rate_pvalue(rule_name, values, threshold, limit):
    """The mean is above the threshold, so an error is a decision that it is below."""
    rng, errors = np.random.default_rng(1), 0
    for _ in range(RUNS):
        stream = rng.permutation(values) if rule_name == "serfling" else rng.choice(values, 3 * N)
        rule, seen, decision = RULES[rule_name](threshold, limit, DELTA), 0, None
        while decision is None and (size := rule.next_size()) <= len(stream):
            decision, seen = rule.look(stream[seen:size]), size
        errors += decision is False
    return stats.binomtest(errors, RUNS, DELTA, alternative="greater").pvalue


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("population", [one_huge_row, mean_at_the_threshold])
def test_error_rate(rule, population):
    values, threshold = population()
    assert error_rate_pvalue(rule, values, threshold, np.abs(values).max()) > 0.001


@pytest.mark.parametrize("rule", RULES)
def test_a_limit_that_ignores_the_huge_row_is_caught(rule):
    values, threshold = one_huge_row()
    assert error_rate_pvalue(rule, values, threshold, np.abs(values[1:]).max()) < 1e-9


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_clear_case_is_decided_early(rule, sign):
    test, seen, decision = RULES[rule](0.0, 1.0, 0.01), 0, None
    values = sign * np.random.default_rng(0).uniform(0, 1, N)
    while decision is None:
        size = test.next_size()
        decision, seen = test.look(values[seen:size]), size
    assert decision == (sign > 0)
    assert seen <= 256


def test_betting_needs_few_looks_and_reads_few_spare_values():
    values = np.random.default_rng(0).normal(0.002, 0.001, 100_000)
    rule, needed = Betting(0.0, 1.0, 0.01), 0
    while rule.look(values[needed : needed + 1]) is None:
        needed += 1
    rule, sizes = Betting(0.0, 1.0, 0.01), [0]
    while True:
        sizes.append(rule.next_size())
        if rule.look(values[sizes[-2] : sizes[-1]]) is not None:
            break
    assert len(sizes) <= 5  # growth by a quarter would take 16 looks
    assert 2000 < needed < sizes[-1] < 1.25 * needed
