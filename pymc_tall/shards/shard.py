"""The task that samples one shard, with the machinery of ``ExactMH``."""

import threading
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pymc_tall.chains.metropolis_recipe import Method
from pymc_tall.fit.job import Job, Needs
from pymc_tall.fit.search.modes import Search
from pymc_tall.fit.ways import set_up
from pymc_tall.kernels.accept.poisson import poisson_test
from pymc_tall.kernels.density import quietly
from pymc_tall.model.split import Split

_BURN_IN = 50  # set-up has tuned the proposal, and chains start at its draws
# With fewer direct rows a draw is mostly Python. Threads that vie for the interpreter's lock then
# take twice as long as in turn.
_FEW_ROWS, _TURN = 10_000, threading.Lock()


class Subposterior(NamedTuple):
    """base^prior_power × likelihood^likelihood_power × exp(shift·θ − θᵀ precision θ / 2)."""

    prior_power: float
    likelihood_power: float
    precision: np.ndarray
    shift: np.ndarray


class Shard(NamedTuple):
    """What a task returns."""

    thetas: np.ndarray  # (chain, draw, parameter)
    rows_read: np.ndarray  # (chain, draw)
    several_modes: bool


def sample_shard(
    split: Split, target: Subposterior, shape: tuple[int, int], seed: int, *rows: Any
) -> Shard:
    """Sample ``target``, with ``rows`` in place of each term's own."""
    base = split.base.adjusted(target.prior_power, target.precision, target.shift)
    terms = [replace(term, rows=own) for term, own in zip(split.terms, rows)]
    rng, thetas = np.random.default_rng(seed), np.empty((*shape, len(target.shift)))
    rows_read = np.zeros(shape, np.int64)
    with quietly():
        model = replace(split, base=base, terms=terms)
        search = Search(job := Job(model, Needs(hamiltonian=True), 1 / target.likelihood_power))
        search.check()
        setup = set_up(job, search.modes[0])
        recipe = Method(partial(poisson_test, screen=False)).recipe(setup, rng)
        with _TURN if setup.proxy.n_merged < _FEW_ROWS else nullcontext():
            for c in range(shape[0]):
                chain = recipe.dispersed(rng)
                chain.stop_tuning()
                chain.advance(_BURN_IN)
                for k in range(shape[1]):
                    rows_read[c, k] = chain.advance(1)["rows_read"]
                    thetas[c, k] = setup.to_model(chain.theta)
    return Shard(thetas, rows_read, len(search.modes) > 1 or search.relabelled)
