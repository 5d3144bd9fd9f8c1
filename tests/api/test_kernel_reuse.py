"""A kernel is compiled once: for all layers, by whichever process is free, and for later models too."""

import copy
import os
import sys
import time

import numpy as np
import pytest
import tensorkiln
from support import Graph, assert_agrees, normal
from tensorkiln.api import compiling
from tensorkiln.api.compilation import Compilation
from tensorkiln.targets.cpu import building
from tensorkiln.targets.llvm import workers
from tensorkiln.targets.llvm.workers import Job, Pool
from tensorkiln.targets.registry import host_target


def _network():
    g = Graph()
    x = g.Gather(normal(50, 24), g.input("ids", ["n"], np.int64))
    return g.model(g.CumSum(g.Softmax(g.Add(g.MatMul(x, normal(24, 40)), normal(40))), 1))


PATTERN = _network()


def network(seed=0):
    """The same nodes, with other weights for each seed."""
    model = copy.deepcopy(PATTERN)
    for tensor in model.graph.initializer[:3]:
        tensor.raw_data = normal(*tensor.dims, seed=seed).tobytes()
    return model


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TENSORKILN_CACHE_MB")
    monkeypatch.setattr(compiling, "has_custom_operators", lambda: False)  # Other tests define some.
    return tmp_path


@pytest.fixture
def pool():
    pool = Pool(size=1)
    yield pool
    pool.close()


def wait_until(is_done):
    deadline = time.monotonic() + 300
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def contents(model):
    return model._file.tobytes()


def test_layers_with_other_open_sizes_share_a_kernel_and_keep_their_messages():
    g = Graph()
    tables = [g.input(name, [f"{name}_rows", 24]) for name in "ab"]
    model = g.model(*(g.Gather(x, g.input(f"{x}_ids", [f"{x}_count"], np.int64), name=f"from_{x}") for x in tables))
    assert len(Compilation(model, host_target()).program.kernels) == 1
    feeds = {"a": normal(5, 24), "b": normal(9, 24), "a_ids": np.array([4]), "b_ids": np.array([8, 0, 3])}
    assert_agrees(model, feeds)
    compiled = tensorkiln.compile(model)
    for name in "ab":
        with pytest.raises(tensorkiln.Error, match=f"from_{name}.* index 9 is out of range"):
            compiled.run(feeds | {f"{name}_ids": [9]})


def test_other_weights_need_no_new_code_and_give_the_same_bytes(folder, monkeypatch):
    expected = contents(tensorkiln.compile(network(seed=1), cache=False))
    tensorkiln.compile(network())
    monkeypatch.setattr(building, "compile_object", lambda *_: pytest.fail("something was compiled again"))
    assert contents(tensorkiln.compile(network(seed=1))) == expected


def test_damaged_kernels_are_compiled_again(folder):
    expected = contents(tensorkiln.compile(network(seed=1), cache=False))
    tensorkiln.compile(network())
    for record in folder.glob("*.cached"):
        record.write_bytes(record.read_bytes()[:-40] + bytes(40))
    assert contents(tensorkiln.compile(network(seed=1))) == expected


def test_a_worker_gives_the_same_bytes(monkeypatch):
    expected = contents(tensorkiln.compile(network()))
    defer, jobs = Pool.defer, []

    def leave_to_a_worker(pool, job):
        pool._size = 1
        pool.hire(1)
        jobs.append(defer(pool, job))
        wait_until(lambda: job.reply)
        return job

    monkeypatch.setattr(Pool, "defer", leave_to_a_worker)
    assert contents(tensorkiln.compile(network())) == expected
    assert len(jobs) > 2


def test_the_job_of_a_worker_that_dies_is_not_lost(pool, monkeypatch):
    monkeypatch.setattr(workers, "_START", f"import os; os.write(1, {workers._GREETING}); os.read(0, 1)")
    pool.hire(1)
    job = pool.queue(Job(os.getpid))
    wait_until(lambda: not pool._queued)
    assert pool.result(job) == os.getpid()


@pytest.mark.parametrize("start", ["raise SystemExit", "print('a banner'); input()", "input()"])
def test_a_worker_that_never_starts_is_not_waited_for(pool, monkeypatch, start):
    monkeypatch.setattr(workers, "_START", start)
    pool.hire(1)
    assert pool.result(pool.queue(Job(os.getpid))) == os.getpid()


@pytest.mark.parametrize(("name", "value"), [("frozen", True), ("executable", "/usr/bin/uwsgi"), ("executable", None)])
def test_an_application_is_never_started_again(monkeypatch, name, value):
    monkeypatch.setattr(workers._native, "core_count", lambda: 4)
    monkeypatch.setattr(workers, "_start", lambda: pytest.fail("a process was started"))
    monkeypatch.setattr(sys, name, value, raising=False)
    with workers.pooling() as pool:
        pool.hire(3)


def test_workers_are_as_many_as_the_cores_that_the_quota_leaves(monkeypatch):
    monkeypatch.setattr(workers._native, "core_count", lambda: 3)
    monkeypatch.setattr(workers, "_START", "input()")
    with workers.pooling() as pool:
        pool.hire(8)
        assert len(pool._workers) == 2
