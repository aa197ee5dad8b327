"""Steps whose rows live in Dask give the posterior of the same rows in memory."""

import os
import signal
import threading
import time

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import zarr
from distributed import Client, LocalCluster
from scipy import special

import pymc_tall as tall
from examples.flights import load_flights
from pymc_tall.rows.pool import Pool
from pymc_tall.rows.source import Seat
from tests import helpers, uncompiled
from tests.helpers import Z_LIMIT, quietly, sample

N, FEW = 20_000, 7
_rng = np.random.default_rng(0)
X, G = _rng.normal(2, 3, size=(N, 2)), np.sort(_rng.integers(5, size=N))
REAL = {"X": X, "g": G, "y": (_rng.random(N) < special.expit(X @ [0.3, -0.2] + G / 4)).astype(int)}
UNEVEN = (0, 3, 9000, 0, 10_000, 997)


def lazy(**changes):
    columns = {name: a for name, a in (REAL | changes).items() if a is not None}
    chunks = {"X": (UNEVEN, 1)} if "X" not in changes else {}
    return {name: da.from_array(a, chunks.get(name, 6000)) for name, a in columns.items()}


def groups(x, g, y):
    eta = (x - X.mean(axis=0)) / X.std(axis=0) @ pm.Normal("b", shape=2)
    pm.Bernoulli("obs", logit_p=eta + pm.Normal("a", shape=5)[g], observed=y, dims="row")


def build(way=groups, n=FEW):
    with pm.Model(coords={"row": range(n)}) as model:
        x = pm.Data("X", X[:n], dims=("row", "column"))
        way(x, pm.Data("g", G[:n], dims="row"), pm.Data("y", REAL["y"][:n], dims="row"))
    return model


WAYS = {
    "groups": groups,
    "columns": lambda x, g, y: pm.Normal(
        "obs", pm.Normal("b") * pt.log1p(abs(x[:, 0])) / X.max(), observed=x[:, 1]
    ),
    "lag": lambda x, g, y: pm.Potential("ar", -((x[1:, 0] - pm.Normal("b") * x[:-1, 0]) ** 2)),
    "stack": lambda x, g, y: pm.Poisson(
        "obs", pt.exp(pt.stack([x[:, 0] / 9, y], axis=1) @ pm.Normal("b", shape=2)), observed=g
    ),
    "table": lambda x, g, y: pm.Bernoulli(
        "obs", logit_p=pm.Normal("b") * pt.constant(np.arange(5.0) ** 0.5)[g], observed=y
    ),
    "categories": lambda x, g, y: pm.Categorical(
        "obs", logit_p=x @ pm.Normal("b", shape=(2, 5)), observed=g
    ),
    "fixed shape": lambda x, g, y: pm.Bernoulli(
        "obs", logit_p=pm.Normal("b"), observed=y, shape=len(y.get_value())
    ),
    "prior from data": lambda x, g, y: pm.Normal(
        "obs", pm.Normal("b", 0, x.std()), observed=x[:, 0]
    ),
    "mean of rows": lambda x, g, y: pm.Potential(
        "loss", -pt.mean((x[:, 0] - pm.Normal("b")) ** 2) - x.sum()
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_split_is_that_of_the_real_rows(way, monkeypatch):
    monkeypatch.setattr("pymc_tall.model.graph.lazy._LONG", 10_000)
    parts = uncompiled.split(build(WAYS[way]), lazy())
    assert parts.n_rows >= N - 1
    uncompiled.assert_equals_logp(build(WAYS[way], N), parts)
    uncompiled.assert_every_row(build(WAYS[way]), lazy())


def largest_gap(a, b):
    pairs = (
        zip(*(np.moveaxis(np.atleast_3d(run.posterior[name].values), -1, 0) for run in (a, b)))
        for name in a.posterior.data_vars
    )
    return max(helpers.two_sample_z(*pair) for some in pairs for pair in some)


@pytest.fixture(scope="module")
def in_memory():
    model = build(n=N)
    return sample(model, tall.ExactMH(model=model), draws=1000, random_seed=7)


@pytest.mark.parametrize(
    "method", [tall.ConfidenceMH, tall.FireflyMC, *helpers.slow(tall.SGHMC, tall.ZigZag)]
)
def test_the_posterior_is_the_same(method, in_memory):
    model = build()
    step = quietly(method, model, data=lazy())
    idata = sample(model, step)
    assert step.plan.rows == N
    assert largest_gap(idata, in_memory) < Z_LIMIT
    assert not {"observed_data", "constant_data"} & set(idata)
    assert tall.audit(idata, model, data=lazy()).passed


def test_the_stand_ins_alone_would_be_caught(in_memory):
    model = build()
    assert largest_gap(sample(model, quietly(tall.ExactMH, model)), in_memory) > Z_LIMIT


def test_workers_give_the_same_draws_and_refills_are_counted(monkeypatch):
    monkeypatch.setattr("pymc_tall.rows.remote._POOL_BYTES", 26_000)
    model = build()
    step = tall.ExactMH(model=model, data=lazy(), steps_per_draw=10)
    first = sample(model, step, draws=250, tune=0)
    passes = first.sample_stats["full_passes"]
    assert not passes[:, 0].any()  # set-up has left them rows
    assert passes.any("draw").all()
    for context in ("fork", "spawn"):
        other = sample(model, step, draws=250, tune=0, cores=2, mp_ctx=context)
        np.testing.assert_array_equal(first.posterior["b"], other.posterior["b"])


def test_chains_divide_the_rows_that_set_up_left():
    def fetch(counts, rng):
        return [np.arange(counts.sum()), np.arange(2).repeat(counts)]

    pool, strata = Pool(np.array([1.0, 3.0]), 400), np.array([0, 1, 1] * 10)
    drawn = [pool.draw(strata, fetch, None)[0]]
    pool.keep()
    for number, seed in [(0, 0), (1, 0), (2, 0), (0, 1)]:
        pool.begin(Seat(number, 3, 1), np.random.default_rng(seed))
        names, found = pool.draw(strata, None, None)
        assert (found == strata).all()
        drawn.append(names)
    assert len(np.unique(drawn[:4])) == 4 * len(strata)
    assert (drawn[1] != drawn[4]).any()


def test_pooled_rows_are_independent_draws_by_weight():
    residuals = uncompiled.residuals(tall.ExactMH(model=build(), data=lazy()))
    proxy, rng = residuals.proxy, np.random.default_rng(0)
    bound = residuals.region_bound()
    drawn = [residuals.draw(bound, 500, rng) for _ in range(80)]
    assert proxy.terms[0].rows.refills > 8
    positions, bounds = (
        np.concatenate([getattr(s, f) for s in drawn]) for f in ("positions", "bounds")
    )
    # Weighted by 1 / chance, the draws count the rows of any part of the table.
    for part in (np.arange(N) < 9003, np.arange(N) % 2 == 0):
        part[proxy.direct_positions[0]] = False
        terms = part[positions] * bound.total / bounds
        assert abs(terms.mean() - part.sum()) < Z_LIMIT * terms.std() / len(terms) ** 0.5
    assert len({sample.positions[:20].tobytes() for sample in drawn}) == len(drawn)


def stored(kind, folder):
    if kind == "zarr":
        return {
            k: zarr.create_array(folder / k, data=a, chunks=(3000, *a.shape[1:]))
            for k, a in REAL.items()
        }
    table = np.column_stack(list(REAL.values()))
    if kind == "memmap":  # views into one file
        np.save(folder / "table.npy", np.vstack([table[:3] * 0, table]))
        table = np.load(folder / "table.npy", mmap_mode="r")[3:]
        return {"X": table[:, :2], "g": table[:, 2], "y": table[:, 3]}
    frame = pd.DataFrame(table, columns=["u", "v", "g", "y"])
    for k, rows in enumerate(np.split(np.arange(N), [10, 10, 15_000])):
        frame.iloc[rows].to_parquet(folder / f"{k}.parquet")
    frame = dd.read_parquet(folder)
    return {"X": frame[["u", "v"]], "g": frame["g"], "y": frame["y"]}


@pytest.mark.parametrize("kind", ["zarr", "memmap", "parquet"])
def test_sources(kind, tmp_path):
    uncompiled.assert_equals_logp(build(n=N), uncompiled.split(build(), stored(kind, tmp_path)))


def changed(name, value):
    array = REAL[name].astype(float)
    array[19_500] = value
    return {name: array}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": REAL["y"][:-1]}, "differ in length.*19999"),
        ({"y": None}, r"lacks \['y'\]"),
        ({"z": G}, r"names \['z'\]"),
        ({"X": X[:, :1]}, r"'X'.*\(20000, 1\).*\(7, 2\)"),
        (changed("g", 5), "Row 19500 .* beyond the model's groups .*g = 5"),
        (changed("g", 1.5), r"Row 19500 of data\['g'\] is 1.5"),
        (changed("X", np.nan), r"Row 19500 of column 0 of data\['X'\] is NaN"),
        (changed("y", np.nan), r"Row 19500 of data\['y'\] is NaN"),
        (changed("y", 2), "Row 19500 .* support"),
    ],
)
def test_bad_data_is_named(changes, message):
    with pytest.raises(tall.BadDataError, match=message):
        tall.ConfidenceMH(model=build(), data=lazy(**changes))


def test_what_would_read_the_stand_ins_is_refused():
    def two_terms(x, g, y):
        pm.Normal("first", pm.Normal("mu"), observed=x[:, 0])
        pm.Bernoulli("second", pm.Beta("p", 1, 1), observed=y)

    def bounded(x, g, y):
        pm.Normal("obs", pm.Uniform("mu", x.min(), x.max()), observed=x[:, 0])

    def ranked(x, g, y):
        pm.Normal("obs", pm.Normal("b") * pt.sort(x[:, 0]), observed=x[:, 1])

    def centred(x, g, y):
        pm.Normal("obs", pm.Normal("b") * (x[:, 0] - x[:, 0].sum() / N), observed=x[:, 1])

    def shares(x, g, y):
        pm.Normal("obs", pm.Normal("b") * pt.arange(x.shape[0]) / x.shape[0], observed=x[:, 1])

    def sliced(x, g, y):
        pm.Normal("obs", pm.Normal("mu"), observed=x[:FEW, 0])

    for way, error, message in [
        (sliced, tall.BadDataError, "only 7 rows"),
        (two_terms, tall.BadDataError, r"lacks \['y'\]"),
        (bounded, tall.NotTallError, "bounds of 'mu'"),
        (ranked, tall.NotTallError, "Sort.* needs all the rows"),
        (centred, tall.NotTallError, "'obs' reads the result of Sum.* every prediction"),
        (shares, tall.NotTallError, "'obs' reads the count"),
    ]:
        with pytest.raises(error, match=message):
            tall.ConfidenceMH(model=build(way), data=lazy(y=None))


@pytest.mark.parametrize("zarr_trace", [False, True])
def test_nothing_from_the_stand_ins_is_in_the_result(zarr_trace):
    def way(x, g, y):
        b = pm.Normal("b", 0, g.std())
        pm.Normal("obs", pm.Deterministic("mu", b * x[:, 0]), observed=x[:, 1], dims="row")
        pm.Deterministic("scaled", b / x.std())
        pm.Deterministic("expected", b * x.shape[0])
        pm.Deterministic("doubled", 2 * b)

    model = build(way)
    step, trace = (
        tall.ExactMH(model=model, data=lazy(y=None)),
        helpers.zarr_trace() if zarr_trace else None,
    )
    with pytest.warns(tall.TallWarning, match=r"leave out \['mu', 'scaled', 'expected', 'log_lik"):
        idata = sample(model, step, draws=5, trace=trace, idata_kwargs={"log_likelihood": True})
    assert set(idata.posterior.data_vars) == {"b", "doubled"}
    assert not any("obs" in idata[group] or "X" in idata[group] for group in idata)
    assert "g" in idata.constant_data  # without it, predictions would draw b from its prior


@pytest.mark.parametrize("hooks", [True, False])
@pytest.mark.parametrize("options", [{"data": lazy()}, {"temperature": 2}])
def test_no_other_step_may_move_our_variables(options, hooks, monkeypatch):
    if not hooks:
        monkeypatch.setattr("pymc_tall.steps.base.watch_run", lambda: None)
    with build(n=FEW if "data" in options else N) as model:
        steps = [quietly(tall.ExactMH, model, **options), pm.Slice([model["b"]])]
    with pytest.raises(ValueError, match="Another step also moves"):
        sample(model, steps)


@pytest.mark.parametrize("kind", ["numpy", "pandas", "file", "dict"])
def test_a_column_that_is_edited_is_read_again(kind, tmp_path):
    column = X[:, 0].copy()
    if kind == "file":
        np.save(tmp_path / "v.npy", column)
        column = np.load(tmp_path / "v.npy", mmap_mode="r+")
    data = pd.DataFrame({"v": column}) if kind == "pandas" else {"v": column}
    with pm.Model() as model:
        pm.Normal("obs", pm.Flat("mu"), observed=pm.Data("v", X[:FEW, 0]))
    step = tall.ExactMH(model=model, data=data)
    if kind == "pandas":
        data.iloc[77, 0] += N
    elif kind == "dict":
        data["v"] = da.from_array(column) + 1
    else:
        column[77] += N
    assert helpers.worst_z(sample(model, step), {"mu": (X[:, 0].mean() + 1, N**-0.5)}) < Z_LIMIT


def test_few_real_rows_are_still_read():
    def mean(x, g, y):
        pm.Normal("obs", pm.Flat("mu"), observed=x[:, 0])

    model = build(mean)
    idata = sample(model, quietly(tall.ExactMH, model, data={"X": X[100:120]}))
    assert helpers.worst_z(idata, {"mu": (X[100:120, 0].mean(), 20**-0.5)}) < Z_LIMIT


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (tall.AusterityMH, {}),
        (tall.PseudoMarginalMH, {}),
        (tall.ConfidenceMH, {"bound": "serfling"}),
    ],
)
def test_steps_that_need_memory_say_so(method, options):
    with pytest.raises(ValueError, match="cannot take data="):
        method(model=build(), data=lazy(), **options)


@pytest.mark.slow
@pytest.mark.slowest
def test_the_flights_on_a_cluster_that_loses_a_worker(tmp_path):
    flights = load_flights().dropna(subset="arr_delay")
    table = pd.DataFrame(
        {
            "hour": flights.hour + flights.minute / 60,
            "distance": np.log(flights.distance),
            "carrier": pd.factorize(flights.carrier, sort=True)[0],
            "late": (flights.arr_delay > 15).astype(int),
            "month": flights.month,
        }
    ).sort_values("month", kind="stable")
    table.to_parquet(tmp_path, partition_cols=["month"], index=False)

    def model_of(rows):
        with pm.Model() as model:
            x = pm.Data("X", rows[["hour", "distance"]].to_numpy())
            a = pm.Normal("a", pm.Normal("mu", 0, 2), pm.HalfNormal("tau"), shape=16)
            eta = (x - [13, 6.7]) @ pm.Normal("b", shape=2) + a[pm.Data("g", rows.carrier)]
            pm.Bernoulli("obs", logit_p=eta, observed=pm.Data("y", rows.late))
        return model

    full, model = model_of(table), model_of(table[:10])
    expected = sample(full, tall.ConfidenceMH(model=full), draws=1000, random_seed=7)
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster):
        frame = dd.read_parquet(tmp_path)
        data = {"X": frame[["hour", "distance"]], "g": frame.carrier, "y": frame.late}
        victim, killed = cluster.workers[0].pid, []

        def kill_during_a_pass():
            while not any("_visit" in str(key) for key in list(cluster.scheduler.tasks)):
                time.sleep(0.005)
            os.kill(victim, signal.SIGKILL)
            killed.append(time.perf_counter())

        threading.Thread(target=kill_during_a_pass, daemon=True).start()
        step = tall.ConfidenceMH(model=model, data=data)
        assert killed
        runs = [sample(model, step, draws=1000, cores=cores) for cores in (1, 2)]
        unharmed = sample(model, tall.ConfidenceMH(model=model, data=data), draws=1000)
        shards = tall.sample_shards(model, shards=2, data=data, random_seed=1, combine="wasp")
    assert step.plan.rows == len(table)
    for run in (*runs, unharmed):
        print(largest_gap(run, expected))
        assert largest_gap(run, expected) < Z_LIMIT
        np.testing.assert_array_equal(run.posterior["b"], runs[0].posterior["b"])
    assert tall.compare({"all": expected, "shards": shards}, var_names=["b"]).mean_error.max() < 0.3


def test_the_plan_counts_every_pass():
    reads = []

    def counting(block):
        reads.append(len(block))
        return block

    data = lazy()
    data["g"] = data["g"].map_blocks(counting, meta=G[:0])
    data["X"] = data["X"].rechunk(6000).map_blocks(counting, meta=X[:0])
    plan = quietly(tall.ExactMH, build(), data=data).plan
    # Each read is of one of the two columns, and a pass may read both.
    assert sum(reads) / N / 2 <= plan.passes <= sum(reads) / N


def test_direct_rows_that_would_not_fit_in_memory_are_refused(monkeypatch):
    for module in ("fit.job", "proxy.survey"):
        monkeypatch.setattr(f"pymc_tall.{module}.MOST_FETCHED", 1000)
    model = build(lambda x, g, y: pm.Laplace("obs", pm.Normal("b"), 1, observed=x[:, 0]))
    with pytest.raises(tall.NotTallError, match=r"No proxy fits about \d+% of the rows of 'obs'"):
        tall.ExactMH(model=model, data={"X": lazy()["X"]})
