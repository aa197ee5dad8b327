"""Tests that read more and more rows until a stopping rule decides.

Metropolis–Hastings accepts when Σ r_i > ψ = log u − known. Each row that is read gives a value Z
whose mean is Σ r_i, and the rule says on which side of ψ that mean lies.
"""

import math
from collections.abc import Callable

import numpy as np

from pymc_tall.kernels.accept.decision import Decision
from pymc_tall.kernels.accept.stopping import StoppingRule


def decide(
    d: Decision,
    rule: StoppingRule,
    values: Callable[[int], np.ndarray],
    most_rows: float = math.inf,
) -> bool:
    """Give ``rule`` more values until it answers. Beyond ``most_rows``, a pass decides."""
    count = 0
    while (size := rule.next_size()) <= most_rows:
        if (answer := rule.look(values(size - count))) is not None:
            return answer
        count = size
    return d.total() > d.threshold
