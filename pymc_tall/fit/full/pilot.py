"""The pilot of split HMC, which fits the metric again to its own draws."""

from contextlib import suppress

import numpy as np

from pymc_tall._meter import OverBudget
from pymc_tall.fit.cost import ROUNDS, UNUSUAL
from pymc_tall.fit.effects.structure import Structure
from pymc_tall.fit.effects.target import Target
from pymc_tall.fit.full.start import Start, refitted
from pymc_tall.fit.pilot import FIRST_WINDOW, SLOW, Pilot, rerun, run, slowest, watched_places
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.propose.proposal import Effort
from pymc_tall.kernels.propose.split_hmc import SplitHamiltonian
from pymc_tall.kernels.transport import Transport
from pymc_tall.rows.memory import THREADS

_STEP_SIZE, _TARGET = 0.7, 0.8  # two or three steps to a trajectory, at first; and Stan's target
_WINDOW = 25  # draws. With their gradients, so few are enough to fit a near-Gaussian


def run_split(
    target: Target, structure: Structure, start: Start, places: np.ndarray
) -> tuple[Transport, Pilot]:
    """Return the chains' coordinates and a pilot in them, with draws of φ[places] if there are any."""
    job = target.job
    job.report("running a pilot on all rows")
    for _ in range(ROUNDS // 2):
        assert start.metric
        transport, metric, density = start.transport, start.metric, target.density(start.transport)
        theta, effort = transport.from_model(start.draw)[None], Effort(target=_TARGET)
        settings = metric, _STEP_SIZE, SplitHamiltonian, effort
        watched = np.union1d(metric.shared, watched_places(job.model.parameters))
        pilot = Pilot(theta, np.empty(0), *settings, watched=watched)
        pilot = _window(target, density, pilot, FIRST_WINDOW, fits=False)
        pilot = _window(target, density, pilot, _WINDOW)
        moves = np.linalg.solve(metric.dense, (pilot.centre - metric.centre)[metric.shared])
        if not np.any(abs(moves) > UNUSUAL):
            break
        # The start was biased, as under a prior that ties effects to their neighbours.
        draw = transport.to_model(pilot.thetas[-1])
        start = start._replace(centre=transport.to_model(pilot.centre), draw=draw)
        start = refitted(target, structure, start)
    with suppress(OverBudget):  # then the pilot stands as it is, and a trial shows what it is worth
        for doublings in range(1, ROUNDS // 2):  # a skewed hyperparameter shows its spread in time
            pilot = _window(target, density, pilot, _WINDOW << doublings)
            if slowest(pilot.traces) < SLOW / 2 * doublings:
                break
    if len(places):
        pilot = rerun(density, pilot, job.draws, job.rng, places=places)
    return transport, pilot


def _window(target: Target, density: Density, last: Pilot, draws: int, fits: bool = True) -> Pilot:
    """Tune for some draws."""
    proposal = last.proposal(density, draws * fits)
    with proposal.threads(THREADS):
        return run(proposal, last, draws, target.job.rng, tuning=True)
