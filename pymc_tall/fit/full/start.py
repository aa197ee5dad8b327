"""Get to the posterior's mass. The joint mode is far from it: there a scale is 0, or far too large.

Each round fits coordinates and a metric, and then climbs the density averaged over two mirrored
draws of the effects' noise. That is variational inference with one fixed pair of draws.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_tall.fit.full.coordinates import coordinates_at
from pymc_tall.fit.full.curvature import precision_at, rows_curvature
from pymc_tall.fit.full.structure import Structure
from pymc_tall.fit.full.whitening import products_at, sparse_metric, with_directions, with_shared
from pymc_tall.fit.job import Job
from pymc_tall.kernels.density import Density, Polynomial
from pymc_tall.kernels.exact_rows import ExactRows
from pymc_tall.kernels.optimise import guess_scale, maximise
from pymc_tall.kernels.propose.sparse_metric import SparseMetric
from pymc_tall.kernels.recentring import UNCHANGED, Recentring, on_floor
from pymc_tall.kernels.threaded import Threaded
from pymc_tall.rows.memory import THREADS

_MOST_ROUNDS, _CLIMB_STEPS = 20, 15  # a better metric soon does more than further steps
_NO_GAIN = 0.05  # in the log-density, which is a third of an sd
_SETTLED = 2.0  # in sds: a round that moves no shared parameter further is the last
_FAMILY = 2.0  # a family of effects must move this many times less, on average
_SCALE = 4.0  # and the logarithm of a scale, in its own units
_REACH = 1.0  # of a log scale in one round: further away, its coordinates mislead
_DEAREST_NOISE = 5  # in the log-density, for each parameter
_FIRST_SD = 0.1  # of an effect, before anything is known
# Directions may take about as long as the rows, and on small models a fifth of a millisecond.
_ENTRIES_A_ROW, _FREE_ENTRIES, _FEWEST_DIRECTIONS, _MOST_DIRECTIONS = 2, 200_000, 4, 150


class Target:
    """The density to fit: base + exact rows + polynomial."""

    def __init__(self, job: Job, exact: list[ExactRows], polynomial: Polynomial) -> None:
        self.job, self.model, self.polynomial = job, job.model, polynomial
        self.exact = list(zip(job.model.terms, exact))

    @property
    def n_rows(self) -> int:
        """The rows that one evaluation reads."""
        return sum(len(rows.counts) for _, rows in self.exact)

    def density(self, recentring: Recentring) -> Density:
        """Return it in the given coordinates."""
        return self.model.base.density(self.polynomial, [x for _, x in self.exact], 1.0, recentring)

    @contextmanager
    def threaded(self, recentring: Recentring) -> Iterator[Threaded]:
        """Yield it with all threads, and then count the rows that it has read."""
        with Threaded(self.density(recentring)).threads(THREADS) as density:
            yield density
        self.job.count_sweeps(density.evaluations * self.n_rows)

    def curvature(self, theta: np.ndarray) -> sparse.csr_array:
        """Return minus the Hessian in φ, for the indexed coefficients at least."""
        p, phi = self.polynomial, self.model.coefficients(theta[None])[0]
        of_proxy = sparse.csr_array((p.curvatures, p.neighbours, p.starts), (len(phi), len(phi)))
        return sum((rows_curvature(term, rows, phi) for term, rows in self.exact), -of_proxy)


class Start(NamedTuple):
    """Where the posterior lies. The centre and the draw are in the model's own coordinates."""

    centre: np.ndarray
    draw: np.ndarray
    sds: np.ndarray  # of each effect given all else, and of each shared parameter
    dense: np.ndarray  # a root of the shared parameters' covariance
    recentring: Recentring = UNCHANGED
    metric: SparseMetric | None = None

    @classmethod
    def cold(
        cls, target: Target, structure: Structure, theta: np.ndarray, rng: np.random.Generator
    ) -> "Start":
        """Begin at a point where the density is finite."""
        shared, sds = structure.shared, np.full(len(theta), _FIRST_SD)
        with target.threaded(UNCHANGED) as density:

            def of_shared(values: np.ndarray) -> tuple[float, np.ndarray]:
                point = theta.copy()
                point[shared] = values
                value, gradient = density(point)
                return value, gradient[shared]

            sds[shared] = guess_scale(of_shared, theta[shared], rng)
        return cls(theta, theta, sds, np.diag(sds[shared]))


def find_start(
    target: Target,
    structure: Structure,
    start: Start,
    rng: np.random.Generator,
    report: Callable[[str], None],
) -> Start:
    """Go on from ``start`` until the shared parameters settle."""
    signs = rng.choice([-1.0, 1.0], len(start.centre)) * structure.is_effect
    for number in range(_MOST_ROUNDS):
        report(f"fitting the groups, round {number + 1}")
        start, moved = _round(target, structure, start, signs, rng)
        if moved < _SETTLED and number:
            break
    return start


def refitted(target: Target, structure: Structure, start: Start, rng: np.random.Generator) -> Start:
    """Fit the coordinates and the metric again at a centre that is known to be right."""
    signs = rng.choice([-1.0, 1.0], len(start.centre)) * structure.is_effect
    return _round(target, structure, start, signs, rng, 0)[0]


def _round(
    target: Target,
    structure: Structure,
    start: Start,
    signs: np.ndarray,
    rng: np.random.Generator,
    steps: int = _CLIMB_STEPS,
) -> tuple[Start, float]:
    """Return a better start, and how many sds the parameters moved."""
    centre, shared = start.centre, structure.shared
    of_rows = target.curvature(start.draw)
    precision = precision_at(structure, centre, start.draw, start.sds, of_rows)
    metric = sparse_metric(structure, precision, centre, start.dense)
    diagonals = np.abs(of_rows.diagonal()), precision.diagonal()
    recentring = coordinates_at(structure, centre, start.draw, start.sds, *diagonals, metric)
    room = max(_ENTRIES_A_ROW * target.n_rows, _FREE_ENTRIES) // len(centre)
    with target.threaded(recentring) as density:

        def gradient(theta: np.ndarray) -> np.ndarray:
            return density(theta, with_value=False)[1]

        noise = _possible(density, centre, metric.colour(signs))
        most = int(np.clip(room, _FEWEST_DIRECTIONS, _MOST_DIRECTIONS))
        product, mirrored = products_at(metric, gradient, noise, precision, rng)
        metric = with_directions(metric, product, mirrored, most, rng)

        def averaged(theta: np.ndarray, with_value: bool = False) -> tuple[float, np.ndarray]:
            up, down = (density(theta + sign * noise, with_value) for sign in (1, -1))
            return (up[0] + down[0]) / 2, (up[1] + down[1]) / 2

        def objective(white: np.ndarray) -> tuple[float, np.ndarray]:
            value, slope = averaged(w := centre + metric.colour(white), True)
            value += _restrain(recentring, w, slope)
            return value, metric.whiten_gradient(slope)

        metric = with_shared(metric, product, lambda theta: averaged(theta)[1])
        white = maximise(objective, 0 * centre, np.ones(len(centre)), steps, _NO_GAIN)[0]
    metric = metric._replace(centre=centre + metric.colour(white))
    sds = precision.diagonal() ** -0.5
    sds[shared] = np.linalg.norm(metric.dense, axis=1)
    centre, draw = (recentring.to_model(w) for w in (metric.centre, metric.centre + noise))
    # Among so many, a few effects may move far by chance; a whole family must not.
    moves = [
        *np.abs(white[shared]),
        *(
            _SCALE * abs(power * (centre[int(p)] - origin))
            for p, origin, power, _ in recentring.floors
        ),
        *(_FAMILY * np.mean(white[f] ** 2) ** 0.5 for f in structure.families),
    ]
    return Start(centre, draw, sds, metric.dense, recentring, metric), max(moves)


def _restrain(recentring: Recentring, w: np.ndarray, gradient: np.ndarray) -> float:
    """Return what makes a climb seek the mode in log τ, and only near the origin; add its gradient.

    In w the density of a tiny τ is flat, so a climb would never leave it.
    """
    value = 0.0
    for floor in recentring.floors:
        parent, origin, power = int(floor[0]), floor[1], floor[2]
        theta, slope, bend = on_floor(floor, w[parent])
        beyond = power * (theta - origin) - np.clip(power * (theta - origin), -_REACH, _REACH)
        value -= np.log(slope) + len(w) * beyond**2 / 2  # no force on a scale is much above d
        gradient[parent] -= bend + len(w) * beyond * power * slope
    return value


def _possible(density: Threaded, centre: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Shrink the noise until it costs the density no more than a few times the d/2 of a Gaussian."""
    least = density(centre)[0] - _DEAREST_NOISE * len(centre)
    while noise.any() and sum(density(centre + sign * noise)[0] for sign in (1, -1)) / 2 <= least:
        noise = np.nan_to_num(noise) / 2 * (np.abs(noise).max() > 1e-9)
    return noise
