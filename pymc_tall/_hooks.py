"""Let a step act as ``pm.sample`` starts, and on its result. PyMC offers no hook for either.

So two of its private functions are wrapped, each for one call. A run without our steps passes
through untouched. If a later PyMC renames them, steps check their data as each chain starts instead.
"""

import inspect
import weakref
from collections.abc import Callable, Set
from contextlib import suppress
from functools import wraps
from typing import Any

import numpy as np
from pymc.sampling import mcmc
from pymc.step_methods.compound import CompoundStep, flatten_steps


def sample_locals() -> dict[str, Any] | None:
    """Return the local variables of the ``pm.sample`` that is running, if any."""
    frame = _running("sample")
    return frame and dict(frame.f_locals)


def _running(function: str) -> Any:
    frame = inspect.currentframe()
    while frame and not (frame.f_globals is vars(mcmc) and frame.f_code.co_name == function):
        frame = frame.f_back
    return frame


def _wrap(name: str, around: Callable) -> Callable[[], None]:
    """Call ``around(original, **arguments)`` for a function of PyMC's. Return what undoes that."""
    if (original := getattr(mcmc, name, None)) is None:
        return lambda: None

    @wraps(original)
    def wrapper(*args: Any, **given: Any) -> Any:
        return original(*args, **given) if args else around(original, **given)

    def undo() -> None:
        if getattr(mcmc, name) is wrapper:
            setattr(mcmc, name, original)

    setattr(mcmc, name, wrapper)
    return undo


def watch_run() -> None:
    """If ``pm.sample`` is looking over its steps, have it call our ``_begin_run`` and ``_end_run``."""
    is_watched = hasattr(getattr(mcmc, "init_traces", None), "is_ours")
    if is_watched or not _running("assign_step_methods"):
        return

    def begin(init_traces: Callable, **given: Any) -> Any:
        undo()
        steps = flatten_steps(given["step"]) if "step" in given else []
        if not (ours := [step for step in steps if hasattr(step, "_begin_run")]):
            return init_traces(**given)
        for step in ours:
            step._begin_run(sample_locals() or {}, [other for other in steps if other is not step])
        if isinstance(whole := given["step"], CompoundStep):
            # Ours is a share and some of PyMC's are flags, but a name may have only one type.
            share = {"accepted": np.float64}
            whole.stats_dtypes = [s | share if "accepted" in s else s for s in whole.stats_dtypes]
        run, traces = init_traces(**given)
        _watch_result(steps, traces[0])
        return run, traces

    undo = _wrap("init_traces", begin)
    with suppress(AttributeError):
        mcmc.init_traces.is_ours = True


def _watch_result(steps: list, first_trace: Any) -> None:
    first = weakref.ref(first_trace)

    def end(sample_return: Callable, **given: Any) -> Any:
        traces = getattr(given.get("traces"), "straces", given.get("traces"))
        if not traces or traces[0] is not first():
            return sample_return(**given)
        undo()
        store = None if isinstance(given["traces"], list) else given["traces"]  # a ZarrTrace
        result, attrs, left_out = sample_return(**given), {}, set()  # type: ignore[var-annotated]
        groups = result if given.get("return_inferencedata") else {}
        for k, step in enumerate(steps):
            if hasattr(step, "_end_run"):
                each = () if store else (trace.get_sampler_stats("warning", k) for trace in traces)
                found, names = step._end_run(
                    [w.message for chain in each for w in chain if w], groups
                )
                left_out |= names
                for name, value in found.items():
                    join = max if isinstance(value, float) else lambda *both: "\n".join(both)
                    attrs[name] = join(attrs[name], value) if name in attrs else value
        finish(groups, attrs, left_out)
        if store:
            store.posterior.attrs.update(attrs)
            for _, group in store.root.groups():
                for name in left_out & set(group.array_keys()):
                    del group[name]
            store.to_inferencedata()  # which gathers the store's metadata again
        return result

    undo = weakref.finalize(first_trace, _wrap("_sample_return", end))  # also if the run fails


def finish(result: Any, attrs: dict[str, Any], left_out: Set[str]) -> None:
    """Put our attributes on a result, and take out what was computed from stand-in rows."""
    for name in list(result):
        if name.endswith("posterior"):  # with no kept draws, there is only the warm-up's
            result[name].attrs.update(attrs)
        if not name.endswith("sample_stats") and (gone := left_out & set(result[name].data_vars)):
            group = result[name]
            kept = (group.to_dataset() if hasattr(group, "to_dataset") else group).drop_vars(gone)
            if kept.data_vars:
                used = {dim for var in kept.data_vars.values() for dim in var.dims}
                result[name] = kept.drop_dims(set(kept.dims) - used)
            else:
                del result[name]
