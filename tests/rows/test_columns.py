"""``data=`` reads a column as ``pm.Data`` would, and keeps the columns of a frame in line."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import pymc_tall as tall
from pymc_tall.diagnostics.labels import with_labels
from pymc_tall.model.graph.facts import HEAD
from pymc_tall.model.reader import ModelReader
from tests import uncompiled

N, FEW = 6000, 8
rng = np.random.default_rng(0)
X, G = rng.integers(1, 120, N), rng.integers(3, size=N)
Y = 2 * X + rng.normal(size=N)

MEANS = {
    "line": lambda x, g, b: b[0] * x,
    "mean square": lambda x, g, b: b[0] * x / (x * x).mean(),
    "standardised": lambda x, g, b: b[0] * (x - x.mean()) / x.std(),
    "logs": lambda x, g, b: b[0] * x * pt.log1p(x).sum() / N,
    "wrapping": lambda x, g, b: b[0] * (x + x + x) + b[1] * (x * x).max(),
    "group": lambda x, g, b: b[g] * x,
    "nested": lambda x, g, b: b[pt.constant([2, 0, 0])[g]] * x,
    "choice": lambda x, g, b: (x[:, None] * b)[pt.arange(g.shape[0]), g],
}
CONTAINERS = {
    "numpy": lambda a: a,
    "dask": lambda a: da.from_array(a, 2500, asarray=False),
    "pandas": pd.Series,
    "nullable": lambda a: pd.Series(a).convert_dtypes(),
    "frame": lambda a: pd.Series(a).convert_dtypes(),
    "xarray": lambda a: xr.DataArray(a).chunk(2500),
}
FAULTS = [None, None, None, "masked", "high", "low"]


def build(mean, x, g, y):
    with pm.Model() as model:
        mu = mean(pm.Data("x", x), pm.Data("g", g), pm.Normal("b", shape=3))
        pm.Potential("obs", pm.logp(pm.Normal.dist(mu), pm.Data("y", y)))
    return model


def outcome(run):
    try:
        return run()
    except (tall.BadDataError, NotImplementedError) as error:  # the latter is pm.Data's, for a mask
        return error


@settings(
    max_examples=25, derandomize=True, deadline=None, database=None,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
@given(
    st.sampled_from(list(MEANS)),
    st.sampled_from(["int8", "uint8", "int16", "int64", "float32", "float64"]),
    st.sampled_from(list(CONTAINERS)),
    st.sampled_from(FAULTS),
)
@example("mean square", "int8", "numpy", None)
@example("logs", "uint8", "dask", None)
@example("wrapping", "uint8", "frame", None)
@example("nested", "int8", "nullable", None)
@example("line", "float64", "numpy", "masked")
@example("choice", "int8", "dask", "high")
def test_the_same_sum_or_the_same_refusal(mean, dtype, container, fault):
    columns = {"x": X.astype(dtype), "g": G.astype("int8"), "y": Y}
    few = build(MEANS[mean], *(a[:FEW] for a in columns.values()))
    if fault == "masked":
        columns["x"] = np.ma.masked_array(columns["x"], np.arange(N) == 5500)
    elif fault:
        columns["g"][5500] = 3 if fault == "high" else -4
    data = {name: CONTAINERS[container](a) for name, a in columns.items()}
    data = dd.from_pandas(pd.DataFrame(data), 3) if container == "frame" else data
    expected = outcome(lambda: uncompiled.sum_of_rows(build(MEANS[mean], *columns.values())))
    found = outcome(lambda: uncompiled.sum_of_rows(few, data))
    is_bad = fault == "masked" or (fault and mean in ("group", "nested", "choice"))
    assert isinstance(expected, Exception) == bool(is_bad)
    if is_bad:
        assert "Row 5500 " in str(found)
        assert fault == "masked" or str(found) == str(expected)
    else:
        assert found == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "bool"])
def test_a_value_that_the_stand_in_cannot_hold(dtype):
    model = build(MEANS["line"], np.ones(FEW, dtype), G[:FEW], Y[:FEW])
    with pytest.raises(tall.BadDataError, match=rf"Row 70 of data\['x'\] is 300, .*{dtype}"):
        uncompiled.sum_of_rows(model, {"x": np.where(np.arange(N) == 70, 300, 1), "y": Y})


TABLE = pd.DataFrame({"x": X * 1.0, "y": Y, "key": rng.integers(40, size=N)})
KEYS = dd.from_pandas(pd.DataFrame({"key": range(40), "one": 1.0}), 3)
MOVES = {
    "sort": lambda f: f.sort_values("key"),
    "index": lambda f: f.set_index("key"),
    "merge": lambda f: f.merge(KEYS, on="key"),
    "shuffle": lambda f: f.shuffle("key"),
    "filter": lambda f: f[f.key >= 0].repartition(npartitions=2),
    "sample": lambda f: f.sample(frac=1, random_state=0),
}
COLUMNS = {
    "series": lambda f: {"x": f["x"], "y": f["y"]},
    "renumbered": lambda f: f.reset_index(drop=True),
    "assigned": lambda f: f.assign(x=(f.x * 2 + f.y * 0) / 2),
    "whole": lambda f: f,
}


def line(rows):
    return build(MEANS["line"], TABLE.x[:rows], G[:FEW], TABLE.y[:rows])


@pytest.mark.parametrize("columns", COLUMNS)
@pytest.mark.parametrize("move", MOVES)
def test_the_columns_of_a_frame_stay_in_line(move, columns):
    with dask.config.set(num_workers=4):
        data = COLUMNS[columns](MOVES[move](dd.from_pandas(TABLE, 5)))
        found = uncompiled.sum_of_rows(line(FEW), data)
    assert found == pytest.approx(uncompiled.sum_of_rows(line(N)))


APART = {
    "arrays": lambda f: {"x": f.x.values, "y": f.y.to_dask_array(lengths=True)},
    "an array and a series": lambda f: {"x": f.x.values, "y": f.y},
    "persisted": lambda f: {"x": f.x.persist(), "y": f.y.persist()},
    "beside NumPy": lambda f: {"x": f.x, "y": Y},
    "derived": lambda f: {"x": f.x * 2, "y": f.y},
    "moved twice": lambda f: {"x": f.x, "y": f.sort_values("y").y},
}


@pytest.mark.parametrize("columns", APART)
def test_columns_that_are_computed_apart_are_refused(columns):
    data = APART[columns](dd.from_pandas(TABLE, 5).sort_values("key"))
    with pytest.raises(tall.BadDataError, match=r"\['x', 'y'\].*line up.*frame.assign"):
        uncompiled.split(line(FEW), data)


def test_files_that_are_joined_and_renumbered_are_each_read_once(tmp_path):
    for k, rows in enumerate(np.array_split(np.arange(N), 2)):
        TABLE.iloc[rows].to_csv(tmp_path / f"{k}.csv", index=False)
    f = dd.read_csv(tmp_path / "*.csv").repartition(npartitions=1).reset_index(drop=True)
    assert uncompiled.sum_of_rows(line(FEW), f) == pytest.approx(uncompiled.sum_of_rows(line(N)))


@pytest.mark.parametrize("move", MOVES)
def test_labels_and_weights_are_read_with_the_rows(move):
    table = TABLE.assign(kind=np.where(TABLE.x > TABLE.x.median(), "high", "low"), w=TABLE.x**2)
    frame = MOVES[move](dd.from_pandas(table, 5)).reset_index(drop=True)
    data, kinds, weights = with_labels(line(FEW), frame, by="kind", weights=frame.w)
    x = data["x"].compute()
    np.testing.assert_array_equal(kinds == "high", x > TABLE.x.median())
    np.testing.assert_allclose(weights, x**2)
    for apart in (frame.w * 2, frame.w.compute()):
        with pytest.raises(tall.BadDataError, match="weights=.*frame.assign"):
            with_labels(line(FEW), frame, weights=apart)


def test_columns_of_files_are_paired_by_position(tmp_path):
    dd.from_pandas(TABLE, 5).to_parquet(tmp_path)
    f, expected = dd.read_parquet(tmp_path), uncompiled.sum_of_rows(line(N))
    for data in ({"x": f.x.values, "y": f.y}, {"x": f.x, "y": Y}):
        assert uncompiled.sum_of_rows(line(FEW), data) == pytest.approx(expected)


@pytest.mark.parametrize("change", [np.roll, np.add, lambda block, k: block[k:]])
def test_rows_that_change_between_passes_are_noticed(change):
    reads = iter(range(1000))
    x = da.from_array(X * 1.0).map_blocks(lambda b: change(b, next(reads)), meta=np.empty(0))
    with pytest.raises(tall.BadDataError, match=r"data\['x'\].*to_parquet"):
        uncompiled.sum_of_rows(line(FEW), {"x": x, "y": Y})


@pytest.mark.parametrize("shape", [(-1, 4, 3), (-1, 3)])
def test_several_entries_for_each_row(shape):
    offers = rng.normal(size=(N, 4, 3))

    def choices(n):
        with pm.Model() as model:
            utility = pt.dot(pm.Data("X", offers[:n].reshape(shape)), pm.Normal("b", shape=3))
            pm.Categorical("obs", logit_p=utility.reshape((-1, 4)), observed=pm.Data("g", G[:n]))
        return model

    data = {"X": da.from_array(offers.reshape(shape), 2501), "g": G}
    uncompiled.assert_equals_logp(choices(N), uncompiled.split(choices(FEW), data))
    heads = ModelReader(choices(FEW), data)._graph.in_memory()._remote.values()
    assert [head.size for head in heads] == [12 * HEAD, HEAD]  # what the split is checked on
