"""`tensorkiln.dask`, on threads and on a cluster of processes."""

import os
import signal
import sys
import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import tensorkiln
import tensorkiln.dask
from distributed import Client, LocalCluster
from sessions import parsed
from support import assert_close, normal

X = normal(1000, 2)


@pytest.fixture(scope="module")
def classifier():
    return tensorkiln.compile(
        parsed("""g (float[n, 2] x) => (int64[n] label, float[n, 2] scores, seq(map(string, float)) maps) {
            label = ArgMax<axis = 1, keepdims = 0>(x)
            scores = Neg(x)
            maps = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(x)
        }""")
    )


def test_an_array_is_run_by_rows_however_it_is_chunked(classifier):
    outputs = tensorkiln.dask.run(classifier, da.from_array(X, chunks=((300, 0, 700), 1)))
    assert [(x.shape, x.dtype) for x in outputs.values()] == [
        ((1000,), np.int64),
        ((1000, 2), np.float32),
        ((1000,), object),
    ]
    label, scores, maps = dask.compute(*outputs.values())
    assert_close([label, scores], [X.argmax(1), -X])
    assert maps.tolist() == [{"no": no, "yes": yes} for no, yes in X.tolist()]


def test_several_arrays_are_aligned_and_other_feeds_go_whole():
    text = "g (float[n, k] a, float[n, 1] b, float[k] c) => (float[n, k] y) { y = Sum(a, b, c) }"
    model, a = tensorkiln.compile(parsed(text)), da.from_array(X, chunks=300)
    y = tensorkiln.dask.run(model, {"a": a, "b": da.from_array(X[:, :1], chunks=450), "c": X[0]})["y"]
    assert_close(y.compute(), X + X[:, :1] + X[0])
    with pytest.raises(tensorkiln.Error, match="numbers of rows"):
        tensorkiln.dask.run(model, {"a": a, "b": a[:1, :1], "c": X[0]})


def test_a_dataframe_is_matched_by_name_and_keeps_its_index():
    text = """g (float[n, 1] price, string[n] town) => (float[n, 1] cost, string[n] place) {
        cost = Neg(price)
        place = Identity(town)
    }"""
    table = pd.DataFrame(
        {"town": ["Köln", "Oslo"] * 5, "other": range(10), "price": X[:10, 0]}, index=[7, 7, *range(8, 16)]
    )
    frame = dd.from_pandas(table, npartitions=3)
    result = tensorkiln.dask.run(tensorkiln.compile(parsed(text)), frame[frame.other < 5]).compute()
    expected = pd.DataFrame({"cost": -table.price, "place": table.town.astype(object)})
    pd.testing.assert_frame_equal(result, expected[:5])


def test_one_feature_may_have_the_name_of_the_whole_matrix(classifier):
    result = tensorkiln.dask.run(classifier, dd.from_pandas(pd.DataFrame(X, columns=["x", "y"]))).compute()
    assert_close(result[["scores_0", "scores_1"]].to_numpy(), -X)


def test_what_cannot_work_is_refused_before_any_task_runs(classifier):
    frame = dd.from_pandas(pd.DataFrame(X, columns=["a", "b"]))
    summing = tensorkiln.compile(parsed("g (float[n, 2] x) => (float[1, 1] total) { total = ReduceSum(x) }"))
    for model, data, message in (
        (classifier, da.from_array(X).astype(float), r"astype\('float32'\)"),
        (classifier, frame.astype(float), r"astype\('float32'\)"),
        (classifier, frame[["a"]], "takes 2 columns, not 1"),
        (classifier, X, "expected a Dask array"),
        (summing, frame, "'total'.*no open first axis"),
    ):
        with pytest.raises(tensorkiln.Error, match=message):
            tensorkiln.dask.run(model, data)


def test_an_output_with_other_rows_is_refused():
    model = tensorkiln.compile(parsed("g (float[n, 2] x) => (float[m, 2] y) { y = Concat<axis = 0>(x, x) }"))
    with pytest.raises(tensorkiln.Error, match="2000 rows for 1000"):
        tensorkiln.dask.run(model, da.from_array(X))["y"].compute()


@pytest.mark.native
def test_no_row_is_lost_when_a_worker_is_killed_midway(classifier, tmp_path):
    def held_halfway(part):
        """Each worker does a few partitions, and then waits for the killing."""
        (tmp_path / f"{os.getpid()}-{part.index[0]}").touch()
        while len(list(tmp_path.glob(f"{os.getpid()}-*"))) > 3 and not (tmp_path / "killed").exists():
            time.sleep(0.01)
        return part

    def count_arrivals():
        from tensorkiln.integrations.dask.parcel import Parcel

        original, Parcel.arrivals = Parcel.__init__, []
        Parcel.__init__ = lambda *arguments: Parcel.arrivals.append(1) or original(*arguments)

    def arrivals():
        return len(sys.modules["tensorkiln.integrations.dask.parcel"].Parcel.arrivals)

    frame = dd.from_pandas(pd.DataFrame(X, columns=["a", "b"]), npartitions=20)
    scored = tensorkiln.dask.run(classifier, frame)
    scored = scored.map_partitions(held_halfway, meta=scored._meta)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path / "dask"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster,
        Client(cluster) as client,
    ):
        workers = [nanny.pid for nanny in cluster.workers.values()]
        client.run(count_arrivals)
        future, deadline = client.compute(scored), time.monotonic() + 300
        while any(len(list(tmp_path.glob(f"{pid}-*"))) <= 3 for pid in workers):
            assert time.monotonic() < deadline and not future.done()
            time.sleep(0.01)
        assert list(client.run(arrivals).values()) == [1, 1]
        os.kill(workers[0], getattr(signal, "SIGKILL", signal.SIGTERM))
        (tmp_path / "killed").touch()
        result = future.result(timeout=300)

    assert len(list(tmp_path.glob("*-*"))) > frame.npartitions  # The dead worker's were done again.
    assert result.index.tolist() == list(range(len(X)))
    assert_close([result.label.to_numpy(), result[["scores_0", "scores_1"]].to_numpy()], [X.argmax(1), -X])
    assert result.maps[999] == {"no": X[999, 0], "yes": X[999, 1]}
