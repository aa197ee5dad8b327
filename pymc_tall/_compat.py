"""Every difference between the supported versions of PyMC and ArviZ, and every private name."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, Self

import arviz as az
import numpy as np
import pytensor
import xarray as xr
from pymc.step_methods.compound import BlockedStep
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable, clone
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor import special, subtensor
from rich.progress import TextColumn
from rich.table import Column

from pymc_tall._linking import Pointer

_PYTENSOR_3 = int(pytensor.__version__.split(".")[0]) >= 3
_ARVIZ_1 = int(az.__version__.split(".")[0]) >= 1

_LINALG = import_module(f"pytensor.tensor.{'linalg' if _PYTENSOR_3 else 'slinalg'}")
SOLVE, SOLVE_TRIANGULAR, CHOLESKY = _LINALG.SolveBase, _LINALG.SolveTriangular, _LINALG.Cholesky


def _classes(module: Any, *names: str) -> tuple[type, ...]:
    """The op classes among ``names`` that this version has."""
    return tuple(getattr(module, name) for name in names if hasattr(module, name))


LOG_SUM_EXP = _classes(special, "LogSumExp")
LOG_ADD_EXP = _classes(special, "LogAddExp")
GET_ITEM = _classes(subtensor, "Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1")
SET_ITEM = _classes(subtensor, "IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1")


def infer_shape(node: Apply, input_shapes: list) -> list:
    """Return the symbolic shapes of a node's outputs."""
    if _PYTENSOR_3:
        return node.op.infer_shape(node, input_shapes)
    return node.op.infer_shape(None, node, input_shapes)


def index_of(node: Apply) -> tuple:
    """Return the index of a get or set operation: a tuple of slices and variables."""
    inputs = node.inputs[2 if isinstance(node.op, SET_ITEM) else 1 :]
    idx_list = getattr(node.op, "idx_list", None)
    return tuple(inputs if idx_list is None else subtensor.indices_from_subtensor(inputs, idx_list))


def join_parts(node: Apply, value: Callable[[Variable], Any]) -> tuple[int, Sequence[Variable]]:
    """Return the axis and the arrays of a concatenation."""
    if hasattr(node.op, "axis"):
        return node.op.axis, node.inputs
    return int(value(node.inputs[0])) % node.outputs[0].ndim, node.inputs[1:]


def inner_graph(op: OpFromGraph) -> tuple[list[Variable], list[Variable]]:
    """Return the inputs and outputs of a graph that is wrapped as one op, as an ordinary graph."""
    fgraph = op.fgraph.unfreeze() if hasattr(op.fgraph, "unfreeze") else op.fgraph
    return list(fgraph.inputs), list(fgraph.outputs)


def without_named_dims(outputs: list[Variable]) -> list[Variable]:
    """Return a copy of a graph from ``pymc.dims`` in plain tensor operations."""
    if not any(hasattr(var.type, "dims") for var in ancestors(outputs)):
        return outputs
    plain = [var.values if hasattr(var.type, "dims") else var for var in outputs]
    return rewritten(plain, ("lower_xtensor",))


def rewritten(
    outputs: list[Variable], stages: tuple[str, ...] = ("canonicalize", "stabilize", "specialize")
) -> list[Variable]:
    """Return a copy of a graph after PyTensor's rewrites: by default, those that change values."""
    copies = clone(list(graph_inputs(outputs)), outputs, copy_inputs=False, copy_orphans=False)[1]
    return list(rewrite_graph(copies, include=stages))


class FunctionPointer(Pointer):
    """To a function that PyTensor compiled with numba."""

    def __init__(self, function: Any, signature: Any) -> None:
        super().__init__(function.vm.jit_fn, signature, (function, signature))


class _LastColumn(TextColumn):
    """It also mends PyMC's next one, which shows a speed of 0 for a chain that ends in 0.25 s."""

    def render(self, task: Any) -> Any:
        if task.elapsed and not task.fields.get("sampling_speed"):
            task.fields["sampling_speed"] = task.completed / task.elapsed
        return super().render(task)


class Step(BlockedStep):
    """PyMC's step class, with one hook for the start of a chain and our progress columns."""

    stats_dtypes_shapes: dict[str, tuple] = {}

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # PyMC's own __new__ keeps the model, and so all its data, to be pickled for each worker.
        step = object.__new__(cls)
        step._declare_stats(cls.stats_dtypes_shapes)
        return step

    def _declare_stats(self, stats: dict[str, tuple]) -> None:
        self.stats_dtypes_shapes = stats
        # A ZarrTrace needs every stat in every draw.
        self._no_stats = {name: None if s is None else t(0) for name, (t, s) in stats.items()}
        self.stats_dtypes = [{name: dtype for name, (dtype, _) in stats.items()}]

    def _start_chain(self, rng: np.random.Generator) -> None:
        raise NotImplementedError

    def setup_chain(self, rng: np.random.Generator, tune: int, draws: int) -> None:
        """Start a chain. PyMC 6 calls this."""
        self._start_chain(rng)

    def set_rng(self, rng: np.random.Generator) -> None:
        """Start a chain. PyMC 5 calls this."""
        self._start_chain(np.random.default_rng(rng))

    @staticmethod
    def _progressbar_config(n_chains: int = 1) -> tuple[list, dict]:
        columns = [
            TextColumn("{task.fields[rows_read]:,.0f}", table_column=Column("Rows read", ratio=1)),
            _LastColumn("{task.fields[accepted]:.2f}", table_column=Column("Accepted", ratio=1)),
        ]
        return columns, {"rows_read": [0] * n_chains, "accepted": [0.0] * n_chains}

    @staticmethod
    def _make_progressbar_update_functions() -> tuple[Callable[[dict], dict]]:
        recent: dict[str, float] = {}

        def update(stats: dict) -> dict:
            # Single draws jump between no rows and a pass, so show a moving average.
            for name in ("rows_read", "accepted"):
                recent[name] = 0.99 * recent.get(name, stats[name]) + 0.01 * stats[name]
            return recent | {"failing": bool(stats.get("diverging") or stats.get("warning"))}

        return (update,)


def as_groups(result: Any) -> Any:
    """Return a result as ArviZ holds it. It may be a ``ZarrTrace``."""
    return result.to_inferencedata() if hasattr(result, "straces") else result


def group(idata: Any, name: str) -> dict[str, Any]:
    """Return the variables of one of a result's groups, or none if it is absent.

    A ``ZarrTrace`` has "sampler_0__x" where others have "x", with a dimension for several steps.
    """
    try:
        variables = dict(idata[name].data_vars)
    except KeyError:
        return {}
    by_step: dict[str, list] = {}
    for key in list(variables):
        if match := re.fullmatch(r"sampler_\d+__(.+)", key):
            by_step.setdefault(match[1], []).append(variables.pop(key))
    for key, parts in by_step.items():
        joined = xr.concat(parts, "step").transpose(..., "step") if parts[1:] else parts[0]
        variables[{"tree_size": "n_steps"}.get(key, key)] = joined
    return variables


def recorded_logp(idata: Any) -> np.ndarray | None:
    """Return the logp that the sampler recorded for each draw of the posterior, if it did."""
    stats, posterior = group(idata, "sample_stats"), idata["posterior"]
    logp = stats.get("lp", stats.get("logp"))  # the second is nutpie's
    # Beside Metropolis or Slice, or another NUTS, it is the logp part of the way through a draw.
    if logp is None or logp.dims != ("chain", "draw") or {"accept", "nstep_in"} & set(stats):
        return None
    if any(stats[name].ndim > 2 for name in {"energy"} & set(stats)):
        return None
    if not np.ptp(logp.values):  # PyMC keeps only the last step's, and a Gibbs step has none
        return None
    try:
        return logp.sel(chain=posterior["chain"].values, draw=posterior["draw"].values).values
    except (KeyError, ValueError):  # the draws have been numbered anew
        return None


def result_of(groups: dict[str, xr.Dataset]) -> Any:
    """Return ArviZ's container for some groups."""
    return xr.DataTree.from_dict(groups) if _ARVIZ_1 else az.InferenceData(**groups)


def total_sizes(rv: Variable) -> list[Variable | None]:
    """Return what ``total_size=`` gave for each axis of an observed variable, if it was used."""
    if not isinstance(rv.owner.op, MinibatchRandomVariable):
        return []
    return [size if hasattr(size, "dtype") else None for size in rv.owner.inputs[1:]]


def psis_loo(thetas: np.ndarray, log_likelihood: np.ndarray) -> tuple[np.ndarray, Any]:
    """Return ArviZ's score and Pareto k for each row of a (chain, draw, row) array."""
    groups = {"posterior": {"theta": thetas[..., :100]}, "log_likelihood": {"y": log_likelihood}}
    dims = {"y": ["row"]}
    idata = az.from_dict(groups, dims=dims) if _ARVIZ_1 else az.from_dict(**groups, dims=dims)
    result = az.loo(idata, pointwise=True, **({} if _ARVIZ_1 else {"scale": "log"}))
    return (result.elpd_i if _ARVIZ_1 else result.loo_i).values, result.pareto_k


if _ARVIZ_1:
    _STATS = import_module("arviz_stats.utils")

    class SubsampledLoo(getattr(_STATS, "ELPDDataLOOSubsample", _STATS.ELPDData)):  # type: ignore[misc]
        """ArviZ's result, with a remedy for ``az.update_subsample``.

        That needs a number for each draw and row. It alone reads ``thin_factor``, and does so first.
        """

        @property
        def thin_factor(self) -> None:
            """Refuse."""
            raise TypeError(
                "az.update_subsample needs the log-likelihood of every row at every draw, which "
                "pymc_tall.loo never holds. For a smaller subsampling_se, call pymc_tall.loo again "
                f"with observations= above {self.subsample_size}."
            )

        @thin_factor.setter
        def thin_factor(self, value: None) -> None:
            pass


class Score(SubsampledLoo if _ARVIZ_1 else az.ELPDData):  # type: ignore[misc]
    """The same kind of result, so that ``az.compare`` takes it. But nothing has been left out."""

    def __str__(self) -> str:
        total = self.elpd if _ARVIZ_1 else self.elpd_loo
        return (
            f"Log predictive density of {self.n_data_points:,} rows, from {self.n_samples:,} draws\n"
            f"elpd  {total:.2f} ± {self.se:.2f}, or {total / self.n_data_points:.4f} a row"
        )

    __repr__ = __str__


def subsampled_loo(
    *,
    pointwise: np.ndarray,
    surrogate: np.ndarray,
    p: float,
    subsampling_se: float,
    sampled: np.ndarray,
    pareto_k: np.ndarray,
    n_samples: int,
    labels: Any,
    is_score: bool = False,
) -> Any:
    """Return ArviZ's kind of result for leave-one-out cross-validation. ``labels`` is named."""
    n, good_k = len(pointwise), min(1 - 1 / np.log10(n_samples), 0.7)
    by_row = partial(xr.DataArray, coords={labels.name: labels}, dims=labels.name)
    # ArviZ 0.x prints the first three by position.
    fields = {
        "elpd" if _ARVIZ_1 else "elpd_loo": float(pointwise.sum()),
        "se": float(np.hypot(np.sqrt(n * pointwise.var()), subsampling_se)),
        "p" if _ARVIZ_1 else "p_loo": float(p),
        "n_samples": n_samples,
        "n_data_points": n,
        "warning": bool((pareto_k > good_k).any()),
        "elpd_i" if _ARVIZ_1 else "loo_i": by_row(pointwise),
        "pareto_k": by_row(pareto_k),
        "scale": "log",
        "good_k": good_k,
        "subsample_size": len(sampled),
        "subsampling_se": float(subsampling_se),
    }
    if not _ARVIZ_1:
        return (Score if is_score else az.ELPDData)(data=list(fields.values()), index=list(fields))
    more = {"loo_subsample_observations": sampled, "elpd_loo_approx": by_row(surrogate)}
    more |= {} if hasattr(_STATS, "ELPDDataLOO") else {"kind": "loo"}
    return (Score if is_score else SubsampledLoo)(**fields, **more)


def is_new_axis(item: Any) -> bool:
    """Say whether an item of ``index_of`` is None, which PyTensor 2 may wrap in a variable."""
    return item is None or type(getattr(item, "type", None)).__name__ == "NoneTypeT"


def dask_table(frame: Any) -> Any:
    """Return the Dask dataframe of which ``frame`` is some plain columns; or else ``frame``."""
    expressions, expr = import_module("dask.dataframe.dask_expr"), frame.expr
    while type(expr) is expressions._expr.Projection:
        expr = expr.frame
    return expressions.new_collection(expr)


def dask_is_stored(table: Any) -> bool:
    """Say whether a Dask dataframe is files, or a pandas table, in their own order."""
    io, expr = import_module("dask.dataframe.dask_expr.io"), table.expr
    if isinstance(expr, io.FromPandas):  # it sorts by the index
        return not expr.sort or expr.operand("frame").index.is_monotonic_increasing
    return isinstance(expr, io.BlockwiseIO) and not expr.dependencies()


def dask_computed_frames(array: Any) -> frozenset[str]:
    """Return the names of the dataframes behind a Dask array, but for plain reads of Parquet."""
    names = (name for name in map(str, array.dask.layers) if re.search(r"\bvalues-", name))
    return frozenset(n for n in names if not re.match("read_parquet-(getitem-)?values-", n))
