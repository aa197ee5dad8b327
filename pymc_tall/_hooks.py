"""Let a step act as ``pm.sample`` starts, and on its result. PyMC offers no hook for either.

So two of its private functions are wrapped, for as long as any thread has a run with our steps. Other
runs pass through untouched. If a later PyMC renames them, steps check their data as each chain starts.
"""

import inspect
import threading
import weakref
from collections.abc import Callable, Hashable, Set
from functools import wraps
from typing import Any

import numpy as np
from pymc.sampling import mcmc
from pymc.step_methods.compound import CompoundStep, flatten_steps

# The runs that need the wrappers, with their steps. A run is known by its thread until it has traces,
# and then by its first trace.
_RUNS: dict[Hashable, list] = {}
_WRAPPERS: dict[str, Any] = {}
_LOCK = threading.RLock()  # the garbage collector may end a run at any moment


def sample_locals() -> dict[str, Any] | None:
    """Return the local variables of the ``pm.sample`` that is running, if any."""
    frame = _running("sample")
    return frame and dict(frame.f_locals)


def _running(function: str) -> Any:
    frame = inspect.currentframe()
    while frame and not (frame.f_globals is vars(mcmc) and frame.f_code.co_name == function):
        frame = frame.f_back
    return frame


def watch_run() -> None:
    """If ``pm.sample`` is looking over its steps, have it call our ``_begin_run`` and ``_end_run``."""
    if _running("assign_step_methods"):
        _watch(threading.current_thread(), [])


def _watch(run: Hashable, steps: list) -> None:
    with _LOCK:
        _RUNS[run] = steps
        for name, around in [("init_traces", _begin), ("_sample_return", _end)]:
            if name not in _WRAPPERS and hasattr(mcmc, name):
                _WRAPPERS[name] = _wrapped(getattr(mcmc, name), around)
                setattr(mcmc, name, _WRAPPERS[name])


def _wrapped(original: Callable, around: Callable) -> Callable:
    @wraps(original)
    def wrapper(*args: Any, **given: Any) -> Any:
        return original(*args, **given) if args else around(original, **given)

    return wrapper


def _forget(run: Hashable) -> None:
    with _LOCK:
        _RUNS.pop(run, None)
        for name, wrapper in [] if _RUNS else list(_WRAPPERS.items()):
            if getattr(mcmc, name) is wrapper:  # or else other code has put its own around it
                setattr(mcmc, name, wrapper.__wrapped__)
                _WRAPPERS.pop(name, None)


def _begin(init_traces: Callable, /, **given: Any) -> Any:
    try:
        steps = flatten_steps(given["step"]) if "step" in given else []
        if not (ours := [step for step in steps if hasattr(step, "_begin_run")]):
            return init_traces(**given)
        asked = sample_locals() or {}
        for step in ours:
            step._begin_run(asked, [other for other in steps if other is not step])
        if isinstance(whole := given["step"], CompoundStep):
            # Ours is a share and some of PyMC's are flags, but a name may have only one type.
            share = {"accepted": np.float64}
            whole.stats_dtypes = [s | share if "accepted" in s else s for s in whole.stats_dtypes]
        run, traces = init_traces(**given)
        for step in ours:
            step._begin_chains(asked)
        _watch(id(traces[0]), steps)
        weakref.finalize(traces[0], _forget, id(traces[0]))  # in case the run fails
        return run, traces
    finally:
        _forget(threading.current_thread())


def _end(sample_return: Callable, /, **given: Any) -> Any:
    traces = getattr(given.get("traces"), "straces", given.get("traces"))
    if not traces or (steps := _RUNS.get(id(traces[0]))) is None:
        return sample_return(**given)
    _forget(id(traces[0]))
    store = None if isinstance(given["traces"], list) else given["traces"]  # a ZarrTrace
    result, attrs, left_out = sample_return(**given), {}, set()  # type: ignore[var-annotated]
    groups = result if given.get("return_inferencedata") else {}
    for k, step in enumerate(steps):
        if hasattr(step, "_end_run"):
            each = () if store else (trace.get_sampler_stats("warning", k) for trace in traces)
            found, names = step._end_run([w.message for chain in each for w in chain if w], groups)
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
