"""Look over what ``pm.sample`` was asked for, before it starts."""

from collections.abc import Collection
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import pymc as pm

from pymc_tall._errors import recording, warn
from pymc_tall.rows.memory import THREADS

_LARGE_RESULT = 5e8  # bytes; beyond this, a laptop may notice
_LARGE_DRAWS = 2e9  # bytes; PyMC holds them twice as it builds the result
_SMALL_VARIABLE = 1000  # entries, or 32 MB of draws


class Sizes(NamedTuple):
    """What a draw may cost to store."""

    rows: int
    free: dict[str, int]  # of the free variables
    over_rows: dict[str, int]  # of the Deterministics that read all rows
    left_out: set[str]  # the names of all that PyMC computes from stand-in rows
    latent: set[str]  # the names of what is integrated out, and of all that is made from it


class Request(NamedTuple):
    """What chains need to know of the call. The defaults are for a step that is run by hand."""

    threads: int = THREADS  # that a chain may use
    initvals: tuple[set[str], ...] = (set(),)  # for each chain, the value variables that have one
    keys: tuple[tuple[int, ...], ...] = ()  # of each chain's generator, within the seed
    warnings: tuple[str, ...] = ()
    seeds: tuple[int, ...] = ()  # one for each chain, from its generator
    draws_latents: bool = True  # whether anything reads them
    skips_tuning: bool = False  # whether nothing does so in the tuning draws

    def chain_number(self, rng: np.random.Generator) -> int:
        """Return the chain whose generator is ``rng``, or its parent. PyMC does not tell a step."""
        own = _key(rng)
        return next((k for k, key in enumerate(self.keys) if own[: len(key)] == key), 0)


def _key(rng: np.random.Generator) -> tuple[int, ...]:
    return tuple(getattr(rng.bit_generator.seed_seq, "spawn_key", ()))


def check_target_accept(asked: dict[str, Any], step_name: str, has_nuts: bool) -> None:
    """Refuse a ``target_accept`` that no step would get."""
    if not has_nuts and (value := asked.get("kwargs", {}).get("nuts", {}).get("target_accept")):
        raise ValueError(
            "pm.sample passes target_accept only to its own NUTS. Give it to the step: "
            f"step={step_name}(target_accept={value})."
        )


def review(asked: dict[str, Any], sizes: Sizes, is_alone: bool) -> Request:
    """Return the request, after warning of what will not do as the user expects.

    ``asked`` holds the local variables of ``pm.sample``. What it lacks is done without.
    """
    with recording() as said, suppress(KeyError):
        _check(asked, sizes)
    at_once = min(asked.get("cores", THREADS), asked.get("chains", THREADS))
    keys = tuple(map(_key, rngs := asked.get("rngs", ())))
    seeds = tuple(int(deepcopy(rng).integers(2**30)) for rng in rngs)
    is_stored = not sizes.latent.isdisjoint(asked.get("var_names") or sizes.latent)
    is_discarded = bool(asked.get("discard_tuned_samples")) and asked.get("trace") is None
    latents = is_stored or not is_alone, is_discarded and is_alone
    return Request(max(THREADS // at_once, 1), _initvals(asked), keys, tuple(said), seeds, *latents)


def _check(asked: dict[str, Any], sizes: Sizes) -> None:
    chains, draws, wanted = asked["chains"], asked["draws"], asked["var_names"]
    size = 8 * chains * draws * sizes.rows
    wants_likelihood = bool((asked["idata_kwargs"] or {}).get("log_likelihood"))
    stored = wanted or [var.name for var in asked["model"].deterministics]
    missing = [n for n in stored if n in sizes.left_out]
    if missing := missing + ["log_likelihood"] * (wants_likelihood and bool(sizes.left_out)):
        warn(
            f"The result will leave out {missing}, which PyMC computes from the stand-in rows and not "
            "from data=. To compare models, use pymc_tall.loo with the same data=."
        )
    elif wants_likelihood and size > _LARGE_RESULT:
        warn(
            f"log_likelihood will take {size / 1e9:.1f} GB, for {chains} x {draws:,} draws of "
            f"{sizes.rows:,} rows, and a pass for each draw. Leave it out, and compare models with "
            "pymc_tall.loo, which does not need it."
        )
    asked_for = wanted or [*sizes.free, *stored]
    kept = {name: n for name, n in sizes.free.items() if name in set(asked_for) - sizes.left_out}
    saving = " No draw then reads all rows." * bool(sizes.latent)
    if (size := 8 * chains * draws * sum(kept.values())) > _LARGE_DRAWS:
        small = [x for x in kept if kept[x] <= _SMALL_VARIABLE and x not in sizes.latent]
        warn(
            f"The draws of {sum(kept.values()):,} parameters will take {size / 1e9:.1f} GB, and "
            f"twice that for a while. To keep only the small variables, pass var_names={small} "
            f"to pm.sample.{saving}"
        )
    warn_of_row_deterministics(asked["model"], sizes.over_rows, wanted, chains, draws, sizes.latent)


def warn_of_row_deterministics(
    model: pm.Model,
    sizes: dict[str, int],
    var_names: Any,
    chains: int,
    draws: int,
    latent: Collection[str] = (),
) -> None:
    """Warn if storing a draw would read all rows. So would drawing the ``latent`` variables."""
    stored = var_names or [var.name for var in model.free_RVs + model.deterministics]
    if tall := [name for name in sizes if name in stored]:
        gigabytes = 8 * chains * draws * sum(sizes[name] for name in tall) / 1e9
        rest = [name for name in stored if name not in [*tall, *latent]]
        then = "and use pm.compute_deterministics on a few draws afterwards"
        warn(
            f"The Deterministics {tall} read all rows for every draw, and take {gigabytes:.1f} GB "
            f"for {chains} x {draws:,} draws. Pass var_names={rest}, "
            f"{'and no draw will read all rows' if latent else then}."
        )


def _initvals(asked: dict[str, Any]) -> tuple[set[str], ...]:
    given, model = asked.get("initvals"), asked.get("model")
    each = given if isinstance(given, (list, tuple)) else [given]
    values = {rv.name: model.rvs_to_values[rv].name for rv in model.free_RVs} if model else {}
    names = ([getattr(key, "name", key) for key in initvals or ()] for initvals in each)
    return tuple({values.get(name, name) for name in chain} for chain in names)
