"""The task that samples one shard, with the machinery of ``ExactMH``."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pymc_tall.fit.first_stage import choose_effort, choose_power
from pymc_tall.fit.setup import Needs, set_up
from pymc_tall.kernels.accept.poisson import PoissonTest
from pymc_tall.kernels.propose.proposal import Hamiltonian
from pymc_tall.model.split import Split
from pymc_tall.proxy.residuals import Residuals
from pymc_tall.steps.metropolis import MetropolisChain

_BURN_IN = 50  # set-up has tuned the proposal, and chains start at its draws


class Target(NamedTuple):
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
    split: Split, target: Target, shape: tuple[int, int], seed: int, *rows: Any
) -> Shard:
    """Sample ``target``, with ``rows`` in place of each term's own."""
    base = split.base.adjusted(target.prior_power, target.precision, target.shift)
    terms = [replace(term, rows=own) for term, own in zip(split.terms, rows)]
    rng, thetas = np.random.default_rng(seed), np.empty((*shape, len(target.shift)))
    rows_read = np.zeros(shape, np.int64)
    with np.errstate(all="ignore"):
        proxy = set_up(replace(split, base=base, terms=terms), Needs(), 1 / target.likelihood_power)
        effort, power, pilot = choose_effort(proxy, rng), choose_power(proxy, rng), proxy.pilot
        for c in range(shape[0]):
            residuals = Residuals(proxy, power)
            proposal = Hamiltonian(residuals.density, pilot.metric, pilot.step_size, 1, effort)
            test = PoissonTest(residuals, rng, screen=False)
            chain = MetropolisChain(residuals, proposal, test, rng.choice(pilot.thetas), rng)
            chain.stop_tuning()
            chain.advance(_BURN_IN)
            for k in range(shape[1]):
                rows_read[c, k] = chain.advance(1)["rows_read"]
                thetas[c, k] = proxy.to_model(chain.theta)
    return Shard(thetas, rows_read, proxy.several_modes)
