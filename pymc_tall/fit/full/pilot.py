"""The pilot of split HMC, which fits the metric again to its own draws."""

import numpy as np

from pymc_tall.fit import cost
from pymc_tall.fit.effects.structure import Structure
from pymc_tall.fit.effects.target import Target
from pymc_tall.fit.full.start import Start, refitted
from pymc_tall.fit.pilot import SLOW, Pilot, correlations, rerun, run
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.propose.proposal import Effort
from pymc_tall.kernels.propose.split_hmc import SplitHamiltonian
from pymc_tall.kernels.transport import Transport
from pymc_tall.rows.memory import THREADS

_LONG_RUN = 2e7  # of cost, or a third of a second


def run_split(
    target: Target, structure: Structure, start: Start, places: np.ndarray
) -> tuple[Transport, Pilot]:
    """Return the chains' coordinates and a pilot in them, with draws of φ[places] if there are any."""
    job = target.job
    for left in reversed(range(3)):
        assert start.metric
        transport = start.transport
        metric = start.metric
        density = target.density(start.transport)
        watched = np.union1d(metric.shared, np.arange(0, job.d, 1 + job.d // 200))  # a rough guide
        theta, effort = transport.from_model(start.draw)[None], Effort(target=0.8)  # as in Stan
        # A step of 0.7 makes two or three to a trajectory.
        pilot = Pilot(theta, np.empty(0), metric, 0.7, SplitHamiltonian, effort, watched=watched)
        pilot = _window(target, density, _window(target, density, pilot, 10, fits=False), 25)
        moves = np.linalg.solve(metric.dense, (pilot.centre - metric.centre)[metric.shared])
        if not left or not np.any(abs(moves) > 6):  # in sds
            break
        # The start was biased, as under a prior that ties effects to their neighbours.
        job.count_sweeps(pilot.evaluations * target.n_rows)
        draw = transport.to_model(pilot.thetas[-1])
        start = start._replace(centre=transport.to_model(pilot.centre), draw=draw)
        start = refitted(target, structure, start, job.rng)._replace(draw=draw)
    pilot = _lengthened(target, density, pilot, np.isin(watched, metric.shared))
    if len(places):
        pilot = rerun(density, pilot, job.draws, job.rng, places=places)
    job.count_sweeps(pilot.evaluations * target.n_rows)
    return transport, pilot


def _window(target: Target, density: Density, last: Pilot, draws: int, fits: bool = True) -> Pilot:
    """Tune for some draws. With their gradients, few are enough to fit a near-Gaussian."""
    target.job.report(f"tuning, after {last.evaluations:,} gradients")
    proposal = last.proposal(density, draws * fits)
    with proposal.threads(THREADS):
        return run(proposal, last, draws, target.job.rng, tuning=True)


def _lengthened(target: Target, density: Density, pilot: Pilot, is_shared: np.ndarray) -> Pilot:
    """Double the trajectories while draws mix slowly, and up to 8 times, where most are rejected.

    A slow direction goes twice as far in one twice as long, where two repeats would go √2 times.
    """

    def slowest(pilot: Pilot) -> float:
        """The highest of many effects' estimates is too high by chance; of few others, less so."""
        chance = np.sqrt(2 * np.log(len(is_shared)) * (1 - SLOW**2) / len(pilot.traces))
        return (correlations(pilot) - chance * np.where(is_shared, 1 / 4, 1)).max()

    if slowest(pilot := _window(target, density, pilot, 60)) > SLOW / 2:
        # A skewed hyperparameter shows its spread only in a longer run, if that is cheap.
        draws = int(
            np.clip(
                _LONG_RUN / (pilot.n_steps * cost.of_gradient(target.n_rows, target.job.d)), 60, 300
            )
        )
        for turns in (1, 1, 2, 4, 8):
            pilot = _window(
                target,
                density,
                pilot._replace(effort=pilot.effort._replace(turns=turns)),
                draws // turns + 30,
            )
            if (
                slowest(pilot) < SLOW - 1 / draws**0.5
                or pilot.n_steps >= SplitHamiltonian.fewest_gradients
            ):
                break
    is_slow = slowest(pilot) > SLOW
    return pilot._replace(effort=pilot.effort._replace(repeats=1 + int(is_slow)))
