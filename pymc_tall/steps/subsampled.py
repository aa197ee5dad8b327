"""Metropolis–Hastings with an acceptance test that the user writes."""

from functools import partial
from typing import Any

import numpy as np

from pymc_tall.chains.metropolis_recipe import Method
from pymc_tall.kernels.accept.decision import Decision, Test
from pymc_tall.kernels.accept.delayed import full_data_test
from pymc_tall.steps.docstrings import with_shared_docs
from pymc_tall.steps.metropolis import MetropolisStep


@with_shared_docs
class SubsampledMH(MetropolisStep):
    """Metropolis–Hastings with your own acceptance test.

    The step supplies the proposal, the proxy, the bounds and the tuning, and counts the rows that
    the test reads. The rows must be in memory.

    Parameters
    ----------
    %(vars)s
    test : callable, optional
        ``test(decision)`` takes a `Decision`, and returns True to accept the move. An object with
        ``__call__`` may keep state, and each chain gets its own copy. By default it is the
        full-data rule, ``decision.total() > decision.threshold``.
    %(metropolis)s
    %(shared)s

    %(errors)s

    Notes
    -----
    **Guarantee.** That of the test. Check the draws with `audit`.

    **Departures** from the papers. By default there is a proxy, which is so good on most models
    that it hides a test's faults. Pass ``proxy=None`` to see them.

    Examples
    --------
    >>> def squeeze(decision):
    ...     if abs(decision.threshold) >= decision.bound:
    ...         return decision.threshold < 0
    ...     return decision.total() > decision.threshold
    >>> with model:  # doctest: +SKIP
    ...     idata = pm.sample(step=SubsampledMH(test=squeeze))
    """

    _needs_memory = "SubsampledMH"

    def __init__(self, vars: Any = None, *, test: Test = full_data_test, **shared: Any) -> None:
        if not callable(test) or isinstance(test, type):
            raise TypeError(f"test must be a function of one Decision, not {test!r}.")
        self._test, name = test, getattr(test, "__name__", type(test).__name__)
        self._claims = f"that of the test {name}: check it with audit", "what it assumes", "unknown"
        super().__init__(vars, **shared)

    def _method(self, proposal: str) -> Method:
        return Method(partial(_checked, self._test))


def _checked(test: Test, decision: Decision) -> bool:
    """A forgotten return, or a returned probability, would count as an answer in silence."""
    if not isinstance(answer := test(decision), bool | np.bool_):
        raise TypeError(f"A test must return True or False, but it returned {answer!r}.")
    return bool(answer)
