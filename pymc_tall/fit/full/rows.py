"""Choose the rows that every gradient reads, and gather them."""

from functools import partial

import numpy as np

from pymc_tall._errors import NotTallError
from pymc_tall.fit.cost import LARGE_GROUP
from pymc_tall.fit.job import Job
from pymc_tall.kernels.direct_rows import DirectRows
from pymc_tall.kernels.predictors import Batch, predictors
from pymc_tall.model.terms.term import Term
from pymc_tall.proxy.expansion import Expansion
from pymc_tall.proxy.kinds import NO_PROXY
from pymc_tall.proxy.likelihood import within
from pymc_tall.proxy.proxy import Proxy
from pymc_tall.proxy.region import Region
from pymc_tall.proxy.survey import merge
from pymc_tall.rows.source import Chunk


def in_small_groups(job: Job) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each term's rows that read an effect of few rows, and mark those effects."""
    terms, size = job.model.terms, len(job.is_dense)
    counts = sum((term.rows.sum(partial(_readers, term, size)) for term in terms), np.zeros(size))
    is_small = (counts < LARGE_GROUP) & ~job.is_dense
    return [np.concatenate(t.rows.sum(partial(_reading, t, is_small))) for t in terms], is_small


def _reads(term: Term, batch: Batch) -> np.ndarray:
    """A slot whose multiplier is 0, as in the rows where nothing is missing, reads nothing."""
    return batch.columns[term.design.indexed[:, 1]] != 0


def _readers(term: Term, size: int, chunk: Chunk) -> np.ndarray:
    batch = term.batch(chunk)
    return np.bincount(batch.indices[_reads(term, batch)], minlength=size)


def _reading(term: Term, is_marked: np.ndarray, chunk: Chunk) -> list[np.ndarray]:
    batch = term.batch(chunk)
    reads = (is_marked[batch.indices] & _reads(term, batch)).any(axis=0)
    return [chunk.positions[0] + np.flatnonzero(reads)]


def gathered(job: Job, positions: list[np.ndarray]) -> list[DirectRows]:
    """Return each term's rows at the given sorted positions, merged where they are identical."""
    direct, ones = [], np.ones(len(job.is_dense))
    for term, rows in zip(job.model.terms, positions):
        batch, counts = merge(term.rows.sum(partial(_take, term, rows, ones)))
        direct.append(term.as_direct(batch, job.likelihood.tempering * counts))
    return direct


def all_rows(job: Job) -> Proxy:
    """Return the proxy that stands for no row."""
    if not job.fits_in_memory:
        raise NotTallError("Full passes need rows that fit in memory.")
    terms, size = job.model.terms, len(job.is_dense)
    positions, nothing = [np.arange(term.rows.n) for term in terms], Expansion.zero(size)
    direct, region = gathered(job, positions), Region.point(np.zeros(size))
    return Proxy(terms, job.likelihood.tempering, NO_PROXY, region, nothing, direct, positions)


def _take(term: Term, positions: np.ndarray, phi: np.ndarray, chunk: Chunk) -> list[Batch]:
    batch = term.batch(chunk)
    # An infinite predictor can leave the log-likelihood finite, but never its gradient.
    if not (finite := np.isfinite(predictors(term.design, batch, phi)).all(axis=0)).all():
        raise term.bad_row(chunk, int(finite.argmin()))
    return [batch.select(within(chunk, positions))]
