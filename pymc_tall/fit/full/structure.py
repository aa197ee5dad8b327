"""Which parameters are effects, and what each one moves, found by probing the compiled base.

It only shapes proposals. A structure that it misses costs time, never correctness.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_tall.fit.job import Job
from pymc_tall.fit.scales import find_scales
from pymc_tall.kernels.density import coefficients_at
from pymc_tall.kernels.propose.proposal import State

_FEWEST_EFFECTS = 3  # fewer say nothing of their scale
_FEW = 64  # entries, that can be probed one by one, or be the scales of others
_MOST_SHARED = 1000  # entries of one variable; each costs a pass, and a row of a dense matrix
_MOST_COLUMNS = 16  # of a table of effects, that are families of their own
_NUDGE = 0.01  # small on the unconstrained scale, yet far above rounding in float32
# A decoded entry must predict this many fresh probes this well. By chance, 1 in 2,000 would.
_CHECKS, _TOLERANCE = 4, 0.3
_AVERAGED = 8  # probes for a diagonal whose neighbours are unknown; their noise averages out


class _Probe(NamedTuple):
    """Entries of θ that are moved together, and the outputs that each tell of one of them."""

    entries: np.ndarray
    signs: np.ndarray  # (repeats, entries)
    outputs: np.ndarray
    sources: np.ndarray  # for each output: which of the entries


class Structure:
    """A family is one column of a variable of effects. All other parameters are shared.

    The outputs are φ and, after it, the gradient of the base.
    """

    def __init__(self, job: Job) -> None:
        job.report("finding the groups")
        model, is_dense, rng = job.model, job.is_dense, job.rng
        self._prior, self._size, initial = model.base.prior, len(is_dense), model.parameters.initial
        self._theta = initial + rng.normal(0, 10 * _NUDGE, len(initial))
        self._at_theta, is_scale = self.outputs(self._theta), find_scales(model, rng)
        self.blocks: list[slice] = []  # of the variables of effects
        self.families: list[np.ndarray] = []
        for block, shape, _ in model.parameters.blocks.values():
            entries = np.arange(block.start, block.stop)
            moved = self._response(entries, rng.normal(size=len(entries)))[: self._size]
            most = _FEW if is_scale[block].any() else _FEWEST_EFFECTS - 1
            if len(entries) > (
                _MOST_SHARED if 2 * np.count_nonzero(moved[is_dense]) >= len(entries) else most
            ):
                table = np.moveaxis(entries.reshape(shape), int(np.argmax(shape)), -1).reshape(
                    -1, max(shape)
                )
                self.families += list(table) if len(table) <= _MOST_COLUMNS else [entries]
                self.blocks.append(block)
        self.families.sort(key=len, reverse=True)
        self.is_effect = np.zeros(len(initial), bool)
        self.is_effect[np.concatenate([np.empty(0, int), *self.families])] = True
        self.shared = np.flatnonzero(~self.is_effect)
        self._probes = [self._find_probes(family, rng) for family in self.families]

    def outputs(self, theta: np.ndarray) -> np.ndarray:
        """Return φ, and then the gradient of the base."""
        return np.concatenate(
            [coefficients_at(self._prior, theta), State.at(self._prior, theta).gradient]
        )

    def _response(self, entries: np.ndarray, signs: np.ndarray) -> np.ndarray:
        theta = self._theta.copy()
        theta[entries] += _NUDGE * signs
        return np.nan_to_num(self.outputs(theta) - self._at_theta)

    def _find_probes(self, family: np.ndarray, rng: np.random.Generator) -> list[_Probe]:
        """An output that reads one entry spells out that entry's number, a bit for each probe."""
        count, wanted = len(family), np.concatenate([np.ones(self._size, bool), self.is_effect])
        signs = rng.choice([-1.0, 1.0], (1 + max(_CHECKS, _AVERAGED), count))
        first = self._response(family, signs[0])
        moved = np.flatnonzero(wanted & (self._response(family, rng.normal(size=count)) != 0))
        sources = np.zeros(len(moved), int)
        for bit in range((count - 1).bit_length()):
            flipped = signs[0] * (1 - 2 * (np.arange(count) >> bit & 1))
            sources |= (self._response(family, flipped)[moved] * first[moved] < 0) << bit
        sources %= count
        slopes, is_right = first[moved] * signs[0, sources], first[moved] != 0
        for fresh in signs[1 : 1 + _CHECKS]:
            found = self._response(family, fresh)[moved] * fresh[sources]
            is_right &= np.abs(found - slopes) < _TOLERANCE * np.abs(slopes)
        is_diagonal = np.isin(moved, self._size + family)
        tangled = ~is_right & (is_diagonal | (moved < self._size))
        if tangled.any() and count <= _FEW:
            moved = np.union1d(moved, self._size + family)
            return [_Probe(family[[k]], np.ones((1, 1)), moved, 0 * moved) for k in range(count)]
        kept = is_right & ~is_diagonal  # the diagonal is taken whatever the probes say
        outputs = np.concatenate([moved[kept], self._size + family])
        repeats = _AVERAGED if tangled[is_diagonal].sum() > _TOLERANCE * count else 1
        return [
            _Probe(
                family, signs[:repeats].copy(), outputs, np.append(sources[kept], np.arange(count))
            )
        ]

    def moved_families(self, changed: np.ndarray) -> list[int]:
        """Return the families that have an output among those marked as ``changed``."""
        return [f for f, probes in enumerate(self._probes) if changed[probes[0].outputs].any()]

    def slopes(
        self, theta: np.ndarray, steps: np.ndarray, families: list[int] | None = None
    ) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return ∂φ/∂θ and the base's curvature, in the columns of the effects.

        They are differences over ± ``steps``, which gives a kinked prior a curvature too.
        """
        entries = [(np.empty(0), np.empty(0, int), np.empty(0, int))]
        for f in range(len(self.families)) if families is None else families:
            for probe in self._probes[f]:
                values, step = np.zeros(len(probe.outputs)), np.zeros(len(theta))
                for signs in probe.signs:
                    step[probe.entries] = signs * steps[probe.entries]
                    change = (self.outputs(theta + step) - self.outputs(theta - step))[
                        probe.outputs
                    ]
                    values += change / (2 * len(probe.signs) * step[probe.entries[probe.sources]])
                some = np.isfinite(values) & (values != 0)
                entries.append(
                    (values[some], probe.outputs[some], probe.entries[probe.sources[some]])
                )
        values, rows, columns = map(np.concatenate, zip(*entries))
        both = sparse.csr_array((values, (rows, columns)), (self._size + len(theta), len(theta)))
        return both[: self._size], -both[self._size :]

    def averaged_slopes(
        self,
        centre: np.ndarray,
        draw: np.ndarray,
        sds: np.ndarray,
        families: list[int] | None = None,
    ) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return typical ``slopes``. A product of effects has none at a centre of 0, so those of φ
        are taken at a draw. The base's curvature is averaged across the centre.
        """
        return self.slopes(draw, sds, families)[0], self.slopes(centre, sds, families)[1]
