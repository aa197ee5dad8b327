"""Check a split against PyMC's own logp: every row at one point, and the total at many."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable

from pymc_tall._errors import BadDataError, NotTallError
from pymc_tall.model.checks.every_row import first_mismatch
from pymc_tall.model.checks.probes import logps, probes
from pymc_tall.model.checks.reference import Reference
from pymc_tall.model.graph.facts import SMALL, Graph
from pymc_tall.model.graph.traversal import ancestors, inputs_read
from pymc_tall.model.latent.latents import Latents
from pymc_tall.model.split import Split

_ENOUGH_ROWS = 50_000  # for the totals: an error that depends on θ shows on a part of the rows
_NEGLIGIBLE = 0.01  # in a difference of logp: it changes a ratio of densities by 1%
_NO_MASS = 1  # PyMC's logp must be so much lower at a point that we call impossible
_SINGLE_ERROR = 1e-6  # PyTensor keeps some constants in single precision, which is good to 1e-7
_DOUBLE_ERROR = 1e-9  # of a sum in double precision: 1e-16 for each of 1e7 rows
_MARGIN = 4  # on PyMC's rounding: the base rounds as PyMC does, but not always to the same side
# Doubles near 1 are e^-36 apart. So a log-probability may be off by e^-35 over the probability,
# which above e^-20 is nothing; and below e^-38 a probability is no such difference.
_LOG_SPACING, _LOG_SAFE, _LOG_SMALLEST = -35.0, -20, -38


class _Values(NamedTuple):
    """PyMC's logp at each point."""

    total: np.ndarray
    size: np.ndarray  # the sum of the absolute values
    lost: np.ndarray  # the most that log(1 − p) can have lost, where p is nearly 1
    overflow: np.ndarray  # whether the terms alone are not finite


class Verifier:
    """``arrays`` are those from which the terms were made, but for the last, from ``latents``.

    Those are checked at draws u of the latent values: log p(θ, u) = log p(θ) + log p(u | θ).
    """

    def __init__(
        self,
        model: pm.Model,
        logps: list[Variable],
        graph: Graph,
        arrays: Sequence[Variable],
        latents: Latents | None,
    ) -> None:
        self._latents = latents
        self._model, self._graph, self._arrays = model, graph, arrays
        self._reference = Reference(model, logps)
        # Numbers that must follow the rows, when those are thinned: of dims, and as in ``pt.ones(n)``.
        self._lengths = set(model.dim_lengths.values())
        for var in self._reference.variables:
            if var.owner and isinstance(var.owner.op, pt.basic.Alloc):
                filling, *lengths = var.owner.inputs
                if all(filling.type.broadcastable):
                    fixed = (x for x in lengths if isinstance(x, Constant))
                    self._lengths |= {x for x in fixed if x.data > _ENOUGH_ROWS}

    def verify(self, split: Split, thetas: np.ndarray) -> float:
        """Raise unless base + rows is PyMC's logp at and around each θ. Return PyMC's passes."""
        self._draws, self._passes = np.unique(thetas, axis=0), 0.0
        self._complaint = "PyMC's logp is unknown"
        with np.errstate(all="ignore"):
            agree = any(self._agree(split, *way) for way in self._ways(split))
            if agree and self._rows_agree(split, thetas[-1]):
                return self._passes
        raise NotTallError(
            f"{self._complaint}, so the split cannot be trusted. Use NUTS, and please report this "
            "model as a bug."
        )

    def verify_edge(self, split: Split, sides: np.ndarray) -> None:
        """Raise if PyMC's logp goes straight on between two close points, where ours ends.

        PyTensor rewrites some formulas so that they never overflow. We may have read one as written.
        """
        if self._latents or self._graph.in_memory() is not self._graph:  # PyMC has no such logp
            return
        function = self._reference.function("stable", {}, {})
        points = map(split.parameters.unravel, sides)
        try:
            inside, outside = _values(self._reference, function, split, list(points)).total
        except Exception:  # a graph that raises, as at a singular matrix, has an edge there
            return
        if inside - _NO_MASS < outside < np.inf:
            raise NotTallError(
                "A formula overflows within the posterior, where PyMC's own logp does not, so the "
                "draws would be cut off. Look for a row with an extreme predictor, and write "
                "exponentials and probabilities on the log scale, as with logit_p=. Or use NUTS."
            )

    def _rows_agree(self, split: Split, theta: np.ndarray) -> bool:
        values, phi = split.parameters.unravel(theta), split.coefficients(theta[None])[0]
        point = {var: values[var.name] for var in self._graph.point}
        precision = float(np.finfo("float32" if self._reference.is_single else "float64").eps)
        for term, array in zip(split.terms, self._arrays):
            if found := first_mismatch(self._graph, array, term, point, phi, precision):
                self._complaint = (
                    f"Row {found.row} of {term.name!r} has the log-likelihood {found.ours}, but "
                    f"PyTensor gives {found.theirs}"
                )
                return False
        return True

    def _ways(self, split: Split) -> Iterator[tuple[Graph, int, tuple[str, ...]]]:
        """Yield a graph on the first rows, their stride, and the modes to try on them."""
        graph, lengths = self._graph, {term.rows.n for term in split.terms}
        python = ("stable", "plain") if self._reference.has_solves else ("plain", "stable")
        if (head := graph.in_memory()) is not graph:
            yield head, 1, (*python, "compiled")
            return
        if not graph.latent and len(lengths) == 1 and (stride := max(lengths) // _ENOUGH_ROWS) > 1:
            # Thinning goes by length alone, which lags and stacks defeat. Then all rows decide.
            (n,), rows = lengths, {}
            for var in self._data():
                if n in (shape := graph.shape(var)):
                    index = tuple(slice(None, None, stride if m == n else 1) for m in shape)
                    rows[var] = graph.value(var)[index].copy()
                elif var in self._lengths and graph.value(var) == n:
                    rows[var] = np.asarray(len(range(0, n, stride)), var.dtype)
            if rows:
                yield Graph(graph.point, rows), stride, python
        yield graph, 1, (*python, "compiled")

    def _data(self) -> list[Variable]:
        return [
            v for v in self._reference.variables if not (v.owner or self._graph.by_parameter(v))
        ]

    def _agree(self, split: Split, few: Graph, stride: int, modes: Sequence[str]) -> bool:
        graph, rows, statistics, terms = self._graph, {}, {}, list(split.terms)
        latents = self._latents
        try:
            if few is not graph:
                for var in self._data():
                    resized = few.shape(var) != Graph({}).shape(var) or graph.is_remote(var)
                    if resized or var in self._lengths:
                        rows[var] = few.value(var)
                statistics = self._statistics(few, rows)
                for k, (term, array) in enumerate(zip(terms, self._arrays)):
                    if (n := term.rows.n * few.size(array) // graph.size(array)) != term.rows.n:
                        terms[k] = term.on(np.arange(n) * stride)
                if latents := latents and latents.on(few):
                    rest = terms[len(self._arrays) :]
                    terms[len(self._arrays) :] = [x.on(np.arange(latents.blocks.n)) for x in rest]
        except (NotTallError, ValueError, IndexError, AssertionError) as error:
            if stride == 1 and isinstance(error, BadDataError):
                raise
            self._complaint = f"PyMC's logp cannot be computed on a part of the rows ({error})"
            return False
        part = replace(split, terms=terms)
        points = np.vstack([self._draws, probes(part, self._draws)])
        if latents and part.n_rows > _ENOUGH_ROWS:  # these stand for the check of every row
            self._draws, points = points[:1], points[[0, len(self._draws)]]
        ours, fraction = logps(part, points), part.n_rows / max(split.n_rows, 1)
        given = list(map(split.parameters.unravel, points))
        if latents:
            (conditional, read), rng = latents.conditional(), np.random.default_rng(0)
            for k, point in enumerate(given):
                row_free = few.values(read, {var: point[var.name] for var in few.point})
                drawn, log_density = conditional(row_free, rng)
                given[k], ours[k] = point | drawn, ours[k] + log_density

        def evaluate(mode: str, double: bool = False) -> _Values:
            self._passes += fraction * len(points)
            if mode == "compiled" and not rows and not double:  # the last word is PyMC's alone
                function = self._model.compile_logp(self._reference.named, sum=False)
            else:
                function = self._reference.function(mode, rows, statistics, double)
            return _values(self._reference, function, split, given)

        for mode in modes:
            try:
                theirs = evaluate(mode)
                if self._close(ours, theirs):
                    return True
                if self._reference.is_single:  # PyMC's own rounding says how much to allow
                    exact = evaluate(mode, double=True)
                    rounding = np.nan_to_num(abs(exact.total - theirs.total), posinf=0)
                    allowance = _MARGIN * (rounding + np.median(rounding))
                    if self._close(ours, exact, allowance + _SINGLE_ERROR * exact.size):
                        return True
            except Exception as error:  # operations refuse other shapes, or Python, in many ways
                self._complaint = f"PyMC's logp raises {error!r:.200}"
        return False

    def _statistics(self, few: Graph, rows: dict) -> dict[Variable, tuple[Any, Any]]:
        """Return the means, counts and the like that fewer rows change: on those, and on all."""
        graph, found, of_rows = self._graph, {}, {var for var in rows if var.ndim}
        for var in ancestors(self._reference.logps):
            if any(parent in of_rows for parent in inputs_read(var)):
                of_rows.add(var)
            # Other whole numbers are lengths, which must follow the rows.
            dtype = getattr(var, "dtype", "")
            wanted = "float" in dtype or ("int" in dtype and var in of_rows)
            if not var.owner or not wanted or graph.by_parameter(var):
                continue
            if graph.size(var) <= SMALL and graph.shape(var) == few.shape(var):
                with suppress(NotTallError):  # a short column of data=
                    values = few.value(var), graph.value(graph.canonical(var))
                    if not np.array_equal(*values):
                        found[var] = values
        return found

    def _close(self, ours: np.ndarray, theirs: _Values, allowance: Any = 0.0) -> bool:
        """Say whether the values agree, and more closely their differences, which are what counts."""
        is_probe = np.arange(len(ours)) >= len(self._draws)
        error, allowance = ours - theirs.total, allowance + is_probe * theirs.lost
        fits = abs(error) <= _SINGLE_ERROR * (theirs.size + 1) + allowance
        first = np.isfinite(error).argmax()
        change = abs(theirs.total - theirs.total[first])
        rounding = _DOUBLE_ERROR * theirs.size + _SINGLE_ERROR * change + allowance
        fits &= abs(error - error[first]) <= _NEGLIGIBLE + rounding + rounding[first]
        fits &= np.isfinite(error)
        fits |= ~np.isfinite(ours) & ~np.isfinite(theirs.total)
        # Far from the draws, one way to write a formula may overflow before another.
        is_remote = ~(theirs.total > theirs.total[first] - _NO_MASS)
        fits |= is_probe & (theirs.overflow | (is_remote & ~np.isfinite(ours)))
        k = fits.argmin()
        self._complaint = (
            f"Base plus rows is {ours[k]}, but the model's own logp is {theirs.total[k]}"
        )
        return bool(fits.all())


def _values(reference: Reference, function: Callable, split: Split, points: list[dict]) -> _Values:
    terms, found = {term.name for term in split.terms}, []
    for parts in map(function, points):
        sums = np.array([np.sum(part, dtype=float) for part in parts])
        size = sum(np.abs(part).sum(dtype=float) for part in parts)
        small = [x[(x < _LOG_SAFE) & (x > _LOG_SMALLEST)] for x in map(np.asarray, parts)]
        lost = np.exp(_LOG_SPACING - np.concatenate(small)).clip(max=1).sum()
        broken = {var.name for var, x in zip(reference.named, sums) if not np.isfinite(x)}
        found.append((sums.sum(), size, lost, bool(broken) and broken <= terms))
    return _Values(*map(np.array, zip(*found)))
