"""Deal the rows once, and sample all shards as Dask tasks, as often as a combiner asks."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from pymc_tall._progress import tracked
from pymc_tall.model.split import Split
from pymc_tall.shards.shard import Shard, Subposterior, sample_shard


class Runs:
    """With ``full_prior``, each shard's rows count S times. Otherwise it has 1/S of the prior."""

    def __init__(
        self,
        split: Split,
        shards: int,
        full_prior: bool,
        shape: tuple[int, int],
        rng: np.random.Generator,
        progressbar: bool,
    ) -> None:
        self._hands = list(zip(*(term.rows.deal(shards, rng) for term in split.terms)))
        self._split = split.without_rows()
        self._shape, self._rng, self._progressbar = shape, rng, progressbar
        self._prior_power = 1.0 if full_prior else 1 / shards
        self.likelihood_power = shards if full_prior else 1
        self.latest: list[Shard] = []
        self.rows_read = np.zeros(shape, np.int64)

    def sample(self, precisions: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        """Sample each shard times a Gaussian factor, and return (shard, draw, parameter)."""
        import dask

        tasks = []
        for hand, *factor in zip(self._hands, precisions, shifts):
            target = Subposterior(self._prior_power, self.likelihood_power, *factor)
            task = partial(
                sample_shard, self._split, target, self._shape, int(self._rng.integers(2**63))
            )
            tasks.append(dask.delayed(task, pure=False)(*hand))
        results, shown = _compute(tasks), self._progressbar
        self.latest = list(tracked(results, "Sampling shards", shown, len(tasks)))
        self.rows_read += sum(shard.rows_read for shard in self.latest)
        return np.array([shard.thetas.reshape(-1, shifts.shape[1]) for shard in self.latest])


def _compute(tasks: list) -> Iterator[Any]:
    import dask

    from pymc_tall.rows.remote import local_workers

    if client := getattr(dask.base.get_scheduler(), "__self__", None):
        yield from (future.result() for future in client.compute(tasks))
        return
    # A cluster spills to disk, but the local scheduler would hold every shard's rows at once.
    at_once = local_workers()
    for start in range(0, len(tasks), at_once):
        yield from dask.compute(*tasks[start : start + at_once])
