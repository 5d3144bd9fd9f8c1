"""A model keeps no more memory than its recent runs have needed."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorkiln
from support import Graph

pytestmark = pytest.mark.linux
MB = 1 << 20


def resident():
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[1]) * mmap.PAGESIZE


def faults():
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


@pytest.fixture(params=["arena", "heap"])
def run(request):
    """Runs a model that needs `megabytes` for a tensor, whose size is known on entry or only later."""
    g = Graph()
    x = g.input("x", ["n"])
    length = g.Shape(x) if request.param == "arena" else g.Cast(g.ReduceSum(x), to=7)
    count = g.Squeeze(g.Mul(length, MB // 8))
    model = tensorkiln.compile(g.model(g.ReduceMax(g.CumSum(g.Range(0, count, 1), 0))), threads=1)

    def run(megabytes):
        (total,) = model.run({"x": np.ones(megabytes, np.float32)}).values()
        count = megabytes * MB // 8
        assert total == count * (count - 1) // 2

    run(1)
    return run


def test_what_one_large_run_took_is_given_back(run):
    before = resident()
    run(100)
    assert resident() - before > 90 * MB
    for _ in range(8):
        run(1)
    assert resident() - before < 16 * MB


def test_what_a_burst_of_runs_at_once_took_is_given_back(run):
    before = resident()
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(run, [40] * 12))
    assert resident() - before > 70 * MB
    for _ in range(60):
        run(1)
    assert resident() - before < 24 * MB


def test_runs_of_many_sizes_keep_no_more_than_the_largest(run):
    before = resident()
    run(64)
    largest = resident() - before
    for megabytes in range(60, 8, -4):
        run(megabytes)
        assert resident() - before < largest + 16 * MB


def test_a_run_that_comes_often_keeps_its_memory(run):
    run(40)
    before = faults()
    for megabytes in [1, 1, 1, 40] * 4:
        run(megabytes)
    assert faults() - before < 20
