"""Find a point at which every row is possible. A row is called bad only if no point helps."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from pymc_tall.fit.cost import ROUNDS
from pymc_tall.fit.probing import FEW_ENTRIES, FEW_ROWS
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.model.split import Split
from pymc_tall.model.terms.term import Term
from pymc_tall.proxy.likelihood import Likelihood
from pymc_tall.rows.source import Chunk

_SHIFTS = 2.0 ** np.arange(-2, 6)  # on the unconstrained scale: for a logarithm, up to e^32
_HAIR = 1e-3  # off the given point, on the unconstrained scale
_MOST_MOVES = 20  # one or two are usual, and so are one or two passes


def feasible(
    split: Split, likelihood: Likelihood, near: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return such a point close to ``near``, or raise ``BadDataError``."""
    is_real, prior = ~split.parameters.is_discrete, split.base.prior
    # Never the point itself: at round numbers, as in 0 ** (a − 1), a row may be possible that is
    # impossible all around.
    theta = near + _HAIR * rng.normal(size=len(near)) * is_real
    batches = list(likelihood.batches)
    terms = list(split.terms)

    def impossible(theta: np.ndarray) -> float:
        """Count the impossible rows among those at hand."""
        if State.at(prior, theta).logp == -np.inf:
            return np.inf
        phi = split.coefficients(theta[None])[0]
        return sum((~np.isfinite(t.log_likelihood(b, phi))).sum() for t, b in zip(terms, batches))

    for number in range(ROUNDS + 1):
        count = impossible(theta)
        for _ in range(_MOST_MOVES if count else 0):
            tries = list(_moves(split, theta, rng))
            counts = list(map(impossible, tries))
            if min(counts) >= count:
                break
            theta, count = tries[np.argmin(counts)], min(counts)  # the shortest of equal moves
            if not count:
                break
        phi = split.coefficients(theta[None])[0]
        found = [(t, c) for t in split.terms for c in t.rows.sum(partial(impossible_rows, t, phi))]
        if not found:
            return theta
        if count or number == ROUNDS:
            break
        for term, chunk in found[:: 1 + len(found) // _MOST_MOVES]:
            terms.append(term)
            batches.append(term.batch(chunk))
    term, chunk = found[0]
    raise term.bad_row(chunk, 0)


def _moves(split: Split, theta: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield points around θ, the nearest first: along variables, entries and random directions."""
    is_real = ~split.parameters.is_discrete
    places = [*split.parameters.slices, *rng.permutation(len(theta))[:FEW_ENTRIES]]
    for shift in _SHIFTS:
        for where in places:
            for sign in (1, -1):
                moved = theta.copy()
                moved[where] += sign * shift * is_real[where]
                yield moved
        yield theta + shift * rng.normal(size=len(theta)) * is_real
        yield np.where(is_real, theta / (1 + shift**4), theta)  # for predictors in large units


def impossible_rows(term: Term, phi: np.ndarray, chunk: Chunk) -> list[Chunk]:
    """Return some of the chunk's rows that are impossible at φ, or an empty list."""
    rows = np.flatnonzero(~np.isfinite(term.log_likelihood(term.batch(chunk), phi)))[:FEW_ROWS]
    some = Chunk(chunk.positions[0] + rows, [array[rows] for array in chunk.arrays])
    return [some] if len(rows) else []
