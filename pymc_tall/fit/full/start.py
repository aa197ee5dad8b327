"""Get to the posterior's mass. The joint mode is far from it: there a scale is 0, or far too large.

Each round fits coordinates and a metric, and then climbs the density averaged over two mirrored
draws of the effects' noise. That is variational inference with one fixed pair of draws.
"""

from typing import NamedTuple

import numpy as np

from pymc_tall.fit.cost import ROUNDS, UNUSUAL
from pymc_tall.fit.effects.coordinates import REACH, fit_transport
from pymc_tall.fit.effects.gaussian import Conditional
from pymc_tall.fit.effects.structure import Structure
from pymc_tall.fit.effects.target import Target
from pymc_tall.fit.full.whitening import Gradient, products_at, with_directions, with_shared
from pymc_tall.fit.search.landscape import NO_GAIN
from pymc_tall.kernels.optimise import SHORTENINGS, climb, guess_scale, maximise, restricted
from pymc_tall.kernels.propose.sparse_metric import SparseMetric
from pymc_tall.kernels.threaded import Threaded
from pymc_tall.kernels.transport import UNCHANGED, Transport, on_floor

_CLIMB_STEPS = 15  # a better metric soon does more than further steps
_SETTLED = 2.0  # in sds: a round that moves no shared parameter further is the last
_RETURNED = 0.5  # in sds, from where the last round but one ended
_VARIABLE = 2.0  # a variable of effects must move this many times less, on average
_SCALE = 4.0  # and the logarithm of a scale, in its own units
_DEAREST_NOISE = 5  # in the log-density, for each parameter
_FIRST_SD, _FIRST_HYPER_SD = 0.1, 0.5  # of an effect and of a log scale, before anything is known
# Directions may take about as long as the rows, and on small models a fifth of a millisecond.
_ENTRIES_A_ROW, _FREE_ENTRIES, _FEWEST_DIRECTIONS, _MOST_DIRECTIONS = 2, 200_000, 4, 150


class Start(NamedTuple):
    """Where the posterior lies. The centre and the draw are in the model's own coordinates."""

    centre: np.ndarray
    draw: np.ndarray
    sds: np.ndarray  # of each parameter in the factor given all else; of the others, marginal
    dense: np.ndarray  # a root of the shared parameters' covariance
    transport: Transport = UNCHANGED
    metric: SparseMetric | None = None

    @classmethod
    def cold(cls, target: Target, structure: Structure, theta: np.ndarray) -> "Start":
        """From a point where the density is finite, fit the model with its effects held still.

        A Gaussian for the effects means nothing while the intercept or the noise is far off.
        """
        shared, sds, rng = structure.shared, np.full(len(theta), _FIRST_SD), target.job.rng
        with target.threaded(UNCHANGED) as density:
            places = np.flatnonzero(~structure.is_hyper & ~structure.is_inside)
            if structure.variables and len(places):
                theta = climb(density, theta, places, rng, _CLIMB_STEPS, NO_GAIN / 2)[0]
            sds[shared] = guess_scale(restricted(density, theta, shared), theta[shared], rng)
        return cls(theta, theta, sds, np.diag(np.where(structure.is_inside, 1, sds)[shared]))

    @classmethod
    def among(cls, draws: np.ndarray, structure: Structure) -> "Start":
        """Begin from draws of the posterior."""
        sds = np.std([structure.summed(theta) for theta in draws], axis=0)
        sds = np.where(sds > 0, sds, np.where(structure.is_hyper, _FIRST_HYPER_SD, _FIRST_SD))
        dense = np.diag(np.where(structure.is_inside, 1, sds)[structure.shared])
        return cls(np.median(draws, axis=0), draws[-1], sds, dense)


def find_start(target: Target, structure: Structure, start: Start) -> Start:
    """Go on from ``start`` until the shared parameters settle."""
    signs = target.job.rng.choice([-1.0, 1.0], len(start.centre)) * structure.is_effect
    shared, visited = structure.shared, []
    for number in range(2 * ROUNDS):  # a scale may have to fall by many times its reach
        target.job.report(f"fitting the groups, round {number + 1}")
        start, moved = _round(target, structure, start, signs, _CLIMB_STEPS, start.metric is None)
        visited.append(start.centre[shared])
        # Rounds can also swing to and fro across a skewed posterior. Either end is then in it.
        away = [np.max(abs(x - visited[-1]) / start.sds[shared], initial=0) for x in visited[-3:-1]]
        swings = number > 1 and away[0] < _RETURNED < away[1] < UNUSUAL
        if number and (moved < _SETTLED or swings):
            break
    return start


def refitted(target: Target, structure: Structure, start: Start) -> Start:
    """Fit the coordinates and the metric again, at a centre and a draw that are known to be right."""
    signs = target.job.rng.choice([-1.0, 1.0], len(start.centre)) * structure.is_effect
    return _round(target, structure, start, signs, 0, False)[0]._replace(draw=start.draw)


def _round(
    target: Target, structure: Structure, start: Start, signs: np.ndarray, steps: int, is_cold: bool
) -> tuple[Start, float]:
    """Return a better start, and how many sds the parameters moved."""
    rng = target.job.rng
    shared, sds, transport = structure.shared, start.sds.copy(), UNCHANGED
    precision: Gradient = np.copy
    if structure.variables:
        conditional = Conditional(target, structure, start.centre, start.draw, start.sds)
        transport, precision = fit_transport(conditional, start.dense), conditional.product
        sds[conditional.order] = conditional.gaussian.s
    metric = SparseMetric.plain(centre := transport.from_model(start.centre), shared, start.dense)
    # Far from the posterior every direction seems to matter, and none will in the next round.
    room = max(_ENTRIES_A_ROW * target.n_rows, _FREE_ENTRIES) // len(centre) * (not is_cold)
    with target.threaded(transport) as density:

        def gradient(theta: np.ndarray) -> np.ndarray:
            return density(theta, with_value=False)[1]

        noise = _possible(density, centre, metric.colour(signs))
        most = int(np.clip(room, _FEWEST_DIRECTIONS, _MOST_DIRECTIONS))
        product, mirrored = products_at(metric, gradient, noise, precision, rng)
        metric = with_directions(metric, product, mirrored, most, rng)

        def averaged(theta: np.ndarray, with_value: bool = False) -> tuple[float, np.ndarray]:
            up = density(theta + noise, with_value)
            down = density(theta - noise, with_value) if structure.variables else up
            return (up[0] + down[0]) / 2, (up[1] + down[1]) / 2

        def objective(white: np.ndarray) -> tuple[float, np.ndarray]:
            value, slope = averaged(w := centre + metric.colour(white), True)
            value += _restrain(transport, w, slope)
            return value, metric.whiten_gradient(slope)

        metric = with_shared(metric, (product, mirrored), lambda theta: averaged(theta)[1])
        white = maximise(objective, 0 * centre, np.ones(len(centre)), steps, NO_GAIN / 2)[0]
    metric = metric._replace(centre=centre + metric.colour(white))
    marginal = np.linalg.norm(metric.dense, axis=1)
    sds[shared] = np.where(structure.is_inside[shared], sds[shared], marginal)
    centre, draw = (transport.to_model(w) for w in (metric.centre, metric.centre + noise))
    # Among so many, a few effects may move far by chance; a whole variable must not.
    moves = [
        *np.abs(white[shared]),
        *(sds / start.sds)[transport.splines[:, 0]],  # or else the knots do not reach far enough
        *(start.sds / sds / UNUSUAL)[transport.splines[:, 0]],  # or else one has made a false wall
        *(_SCALE * abs(power * (centre[int(k)] - x)) for k, x, power, _ in transport.floors),
        *(_VARIABLE * np.mean(white[f] ** 2) ** 0.5 for f in structure.variables),
    ]
    return Start(centre, draw, sds, metric.dense, transport, metric), max(moves)


def _restrain(transport: Transport, w: np.ndarray, gradient: np.ndarray) -> float:
    """Return what makes a climb seek the mode in log τ, and between the knots; add its gradient.

    In w the density of a tiny τ is flat, so a climb would never leave it. And a scale may not go far
    in one round, even where it has knots: they were fitted while all else was still wrong.
    """
    value, theta, slopes, hypers = 0.0, w.copy(), np.ones(len(w)), transport.hypers
    for floor in transport.floors:
        place = int(floor[0])
        theta[place], slopes[place], bend = on_floor(floor, w[place])
        value -= np.log(slopes[place])
        gradient[place] -= bend
    all_knots = np.split(transport.knots, transport.splines[:, 1].cumsum())
    reach = {int(k): (origin, REACH / abs(power)) for k, origin, power, _ in transport.floors}
    for place, mix, knots in zip(transport.splines[:, 0], transport.mixes, all_knots):
        x, (origin, most) = mix @ theta[hypers], reach.get(place, (0, np.inf))
        width = min(np.diff(knots).max(), most)
        nearest = np.clip(x, max(knots[0], origin - most), min(knots[-1], origin + most))
        beyond = (x - nearest) / width
        value -= len(w) * beyond**2 / 2  # no force on a scale is much above d
        gradient[hypers] -= len(w) * beyond / width * mix * slopes[hypers]
    return value


def _possible(density: Threaded, centre: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Shrink the noise until it costs the density no more than a few times the d/2 of a Gaussian."""
    least = density(centre)[0] - _DEAREST_NOISE * len(centre)
    for share in SHORTENINGS:
        if sum(density(centre + x * noise)[0] for x in (share, -share)) / 2 > least:
            return share * noise
    return np.zeros(len(noise))
