"""The density to which coordinates are fitted: base + direct rows + polynomial."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property

import numpy as np
from scipy import sparse

from pymc_tall._meter import spend
from pymc_tall.fit.job import Job
from pymc_tall.kernels.density import Density, Polynomial, add_direct_part, write_proxy
from pymc_tall.kernels.direct_rows import DirectRows
from pymc_tall.kernels.predictors import predictors
from pymc_tall.kernels.threaded import Threaded
from pymc_tall.kernels.transport import UNCHANGED, Transport
from pymc_tall.model.terms.term import Term
from pymc_tall.proxy.expansion import hessian
from pymc_tall.proxy.likelihood import SUBSAMPLE, kink_widths, smooth_derivatives
from pymc_tall.rows.memory import THREADS

_CHUNK = 2**17  # rows at a time, to keep temporaries small


class Target:
    """The rows are some direct ones, and a polynomial for the rest."""

    def __init__(self, job: Job, direct: list[DirectRows], polynomial: Polynomial) -> None:
        self.job, self.model, self.polynomial = job, job.model, polynomial
        self.direct = list(zip(job.model.terms, direct))

    @property
    def n_rows(self) -> int:
        """The rows that one evaluation reads."""
        return sum(len(rows.counts) for _, rows in self.direct)

    def density(self, transport: Transport) -> Density:
        """Return it in the given coordinates."""
        return self.model.base.density(self.polynomial, [x for _, x in self.direct], 1.0, transport)

    def threaded(self, transport: Transport) -> AbstractContextManager[Threaded]:
        """Return a context in which it uses all threads."""
        return Threaded(self.density(transport)).threads(THREADS)

    def gradient(self, phis: Iterable[np.ndarray]) -> np.ndarray:
        """Return the rows' gradient in φ, averaged over some values of φ."""
        gradients = []
        for phi in phis:
            spend(self._plain.cost, self.n_rows)
            write_proxy(self._plain, phi, gradient := np.zeros(len(phi)))
            add_direct_part(self._plain, phi, gradient, 0, 1, False)
            gradients.append(gradient)
        return np.nan_to_num(np.mean(gradients, axis=0))

    def curvature(self, phis: np.ndarray) -> sparse.csr_array:
        """Return minus the rows' Hessian in φ, averaged over some values of φ."""
        p, shape = self.polynomial, (phis.shape[1],) * 2
        of_proxy = sparse.csr_array((p.curvatures, p.neighbours, p.starts), shape)
        direct = [(term, rows) for term, rows in self.direct if len(rows.counts)]
        spend(sum(len(rows.counts) * term.expansion_cost for term, rows in direct), self.n_rows)
        parts = (x for term, rows in direct for x in _curvatures(term, rows, phis))
        return sum(parts, sparse.diags_array(p.damping, format="csr") - of_proxy)

    @cached_property
    def _plain(self) -> Density:
        return self.density(UNCHANGED)


def _curvatures(term: Term, rows: DirectRows, phis: np.ndarray) -> Iterator[sparse.csr_array]:
    """Yield minus the Hessian of each chunk of rows, clipped so that each row bends down."""
    n, pairs = len(rows.counts), term.formula.pairs
    widths = kink_widths(term, rows.batch.select(np.arange(0, n, 1 + n // SUBSAMPLE)), phis[0])
    for start in range(0, n, _CHUNK):
        batch = rows.batch.select(np.arange(start, min(start + _CHUNK, n)))
        etas = (predictors(term.design, batch, phi) for phi in phis)
        total = sum(smooth_derivatives(term, batch, eta, widths)[-len(pairs) :] for eta in etas)
        seconds = dict(zip(pairs, -total / len(phis) * rows.counts[start : start + _CHUNK]))
        roots = {j: np.sqrt(np.maximum(values, 0)) for (j, k), values in seconds.items() if j == k}
        for (j, k), values in seconds.items():
            values.clip(-roots[j] * roots[k] * (j != k), roots[j] * roots[k], out=values)
        yield sparse.csr_array(hessian(term.design, batch, seconds, phis.shape[1]))
