"""The rows, or blocks, of one observed variable, with their log-likelihoods under some draws.

Let a row's predictors have posterior covariance V, and its formula f the gradient g and Hessian H
at their mean. To second order, its log-likelihood then has the mean f + tr(HV)/2 and the variance
gᵀVg. One pass gives both for every row.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from pymc_tall.diagnostics.draws import Draws
from pymc_tall.formula.program import run
from pymc_tall.kernels.predictors import along, predictors
from pymc_tall.model.graph.inputs import row_factor
from pymc_tall.model.split import Split
from pymc_tall.model.terms.term import Term
from pymc_tall.rows.source import Chunk

_MOST_FACTORS = 100  # each costs every row a product, and a subsample corrects a rough covariance
_HELD = 2**22  # coefficients of all draws that are held at a time: 32 MB


class Units:
    """What is left out, or scored, one at a time. ``in_turn`` is for adding them up in groups."""

    def __init__(self, fit: Draws, split: Split, name: str | None, in_turn: bool = False) -> None:
        observed = [rv.name for rv in fit.model.observed_RVs]
        summed = [term.name for term in split.terms] + fit.reader.with_latents()
        names = [x.name for x in fit.model.observed_RVs + fit.model.potentials if x.name in summed]
        names = names or observed
        if name not in names + observed and not (name is None and len(names) == 1):
            raise ValueError(f"var_name must name one of the model's likelihoods: {names}.")
        self.name, self._fit = name or names[0], fit
        self.split = split = fit.reader.scored(split, self.name, in_turn)
        self.terms = [term for term in split.terms if term.name == self.name]
        # Those that the base computes, with their values at each draw.
        self.in_base = list(fit.reader.long_blocks(self.name, fit.flat))
        if not self.terms:
            values = fit.reader.short_variable(self.name, fit.flat)
            self.in_base = [(np.arange(values.shape[1]), values)]
        numbers = [term.numbers(np.arange(term.rows.n)) for term in self.terms]
        numbers += [own for own, _ in self.in_base]
        self.n = 1 + int(max(map(np.max, numbers)))
        counts = [np.count_nonzero(x >= 0) for x in numbers]
        # Several sums over rows pair up by position. Nothing says that sums over blocks do.
        has_blocks = any(term.unit == "block" for term in self.terms)
        if sum(counts) != self.n and (has_blocks or set(counts) != {self.n}):
            raise ValueError(
                f"{self.name!r} adds up several sums, whose entries may not belong together. Give its "
                "Potential one entry for each row or block, without summing them."
            )
        self.scale = row_factor(fit.model, self.name, None if fit.data is None else self.n)
        # What reads no row, such as n log σ, is shared equally.
        self.share = np.zeros(len(fit.flat))
        if self.terms:
            self.share = fit.reader.row_free_part(self.name, fit.flat) / self.n

    def moments(self) -> np.ndarray:
        """Return the mean and the variance of each one's log-likelihood, to second order.

        The third row is the size of the second-order part of the mean.
        """
        fit, size = self._fit, self.split.base.n_coefficients
        some = fit.spaced(max(_MOST_FACTORS, _HELD // size))
        phis = np.column_stack([self.split.coefficients(fit.flat[some]), self.share[some]])
        centre, factors = phis.mean(axis=0), _factors(phis - phis.mean(axis=0))
        moments = np.zeros((3, self.n + 1))  # a block's padding goes to the last place
        moments[0] = centre[-1]
        factors[:, -1] /= len(self.terms) or 1
        for term in self.terms:
            parts = term.rows.sum(partial(_moments, centre, factors, term))
            moments[:, term.numbers(slice(term.rows.n))] += np.hstack(parts)
        for numbers, values in self.in_base:
            moments[:2, numbers] += values.mean(axis=0), values.var(axis=0)
        return moments[:, :-1] / [[self.scale], [self.scale**2], [self.scale]]

    def log_likelihoods(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield those of some of them, whose numbers are sorted, for one draw after another."""
        batches = []
        for term in self.terms:
            at: Any = slice(None)
            positions = rows
            if term.row_numbers is not None:
                _, at, positions = np.intersect1d(rows, term.row_numbers, return_indices=True)
            if len(positions):
                batches.append((term, at, term.batch(term.rows.take(positions))))
        in_base = [(*np.intersect1d(rows, k, return_indices=True)[1:], x) for k, x in self.in_base]
        for k, theta in enumerate(self._fit.flat):
            (phi,) = self.split.coefficients(theta[None])
            values = np.full(len(rows), self.share[k])
            for term, at, batch in batches:
                values[at] += term.log_likelihood(batch, phi)
            for at, positions, x in in_base:
                values[at] += x[k, positions]
            yield values / self.scale


def _factors(centred: np.ndarray) -> np.ndarray:
    """Return F, of few rows, such that FᵀF is about the covariance of the draws."""
    if centred.shape[1] <= _MOST_FACTORS:
        return np.linalg.qr(centred, mode="r") / np.sqrt(len(centred))
    some = centred[:: -(-len(centred) // _MOST_FACTORS)]
    return some / np.sqrt(len(some))


def _moments(centre: np.ndarray, factors: np.ndarray, term: Term, chunk: Chunk) -> list:
    """The last of the coefficients here is the row's share of what reads no row."""
    batch, k = term.batch(chunk), term.design.n_predictors
    etas = predictors(term.design, batch, centre)
    f, *rest = run(term.formula.expansion(), batch.columns, etas)
    if not np.isfinite(f).all() and not all(np.isfinite(a).all() for a in chunk.arrays):
        raise term.bad_row(chunk, int(np.isfinite(f).argmin()))
    moves, curvature = along(term.design, batch, factors), 0.0
    for (i, j), second in zip(term.formula.pairs, rest[k:]):
        curvature = curvature + (2 - (i == j)) * second * np.einsum("fr,fr->r", moves[i], moves[j])
    changes = np.einsum("jr,jfr->fr", rest[:k], moves) + factors[:, -1:]
    variance = np.einsum("fr,fr->r", changes, changes)
    return [np.array([f + curvature / 2, variance, abs(curvature) / 2 + 0 * f])]  # lists join
