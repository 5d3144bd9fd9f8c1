"""What goes wrong in a run gives a defined result, or an error that names the node. The model works afterwards."""

import mmap
import sys

import numpy as np
import pytest
import tensorkiln
from devices import call
from support import Graph, assert_close, normal, oracle

X = normal(4, 3)
LOWEST = np.iinfo(np.int64).min


def named(g, output, **options):
    g.nodes[-1].name = "culprit"
    return g.model(output, **options)


def data(g):
    return g.input("x", ["n", 3])


def in_a_sequence(g, at):
    return g.SequenceAt(g.SplitToSequence(data(g)), at)


# How the model uses the integers `at`; values of them that it takes; and values that it must refuse.
FAULTS = {
    "Gather": (lambda g, at: g.Gather(data(g), at), [3, -4], [[0, 4], [-5, 0], [LOWEST, 0], [2**32, 0]]),
    "GatherElements": (lambda g, at: g.GatherElements(data(g), at), [[3, 0, -1]], [[[0, 4, 0]], [[0, 0, LOWEST]]]),
    "GatherND": (lambda g, at: g.GatherND(data(g), at), [[3, 2]], [[[3, 3]], [[-5, 0]]]),
    "ScatterElements": (lambda g, at: g.ScatterElements(data(g), at, normal(1, 3)), [[3, 0, 1]], [[[4, 0, 0]]]),
    "ScatterND": (lambda g, at: g.ScatterND(data(g), at, normal(1)), [[3, 2]], [[[0, 3]], [[2**40, 0]]]),
    "SequenceAt": (in_a_sequence, -4, [4, -5, LOWEST]),
    "Reshape": (lambda g, at: g.Reshape(data(g), at), [2, -1], [[5, -1], [-1, -1], [2, 7], [-2, -6], [2**62, 4]]),
    "Expand": (lambda g, at: g.Expand(data(g), at), [2, 4, 3], [[2, 5, 3], [-2, 4, 3], [2**46, 4, 3]]),
    "Tile": (lambda g, at: g.Tile(data(g), at), [2, 1], [[-1, 1], [2**61, 2**61]]),
    "TopK": (lambda g, at: g.TopK(data(g), at, outputs=2)[0], [2], [[4], [-1]]),
    "Slice": (lambda g, at: g.Slice(data(g), [0], [4], [0], at), [2], [[0]]),
    "Split": (lambda g, at: g.Split(data(g), at, outputs=2)[1], [1, 3], [[2, 3], [-1, 5]]),
    "Range": (lambda g, at: g.Range(0, 10, at), 3, [0]),
    "ConstantOfShape": (lambda g, at: g.ConstantOfShape(at), [2, 3], [[-1, 3], [2**32, 2**32], [2**23, 2**23]]),
}


@pytest.mark.parametrize("operator", FAULTS)
def test_bad_data_is_refused_by_the_name_of_the_node(operator):
    build, good, bad = FAULTS[operator]
    g = Graph()
    source = named(g, build(g, g.input("at", np.shape(good), np.int64)))
    model, feeds = tensorkiln.compile(source), {"x": X} if len(g.inputs) > 1 else {}
    for at in bad:
        with pytest.raises(tensorkiln.Error, match="culprit"):
            model.run(feeds | {"at": np.array(at)})
    feeds["at"] = np.array(good)
    assert_close(list(model.run(feeds).values()), oracle(source, feeds), 0)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint32])
def test_integer_division_never_traps(dtype):
    g = Graph()
    a, b = g.input("a", ["n"], dtype), g.input("b", ["n"], dtype)
    model = tensorkiln.compile(g.model(g.Div(a, b), g.Mod(a, b), g.Mod(a, b, fmod=1)))
    lowest, minus_one = np.iinfo(dtype).min, np.array(-1).astype(dtype)
    feeds = {"a": np.array([7, 0, lowest, 7] * 9, dtype), "b": np.array([0, 0, minus_one, 2] * 9, dtype)}
    expected = [0, 0, lowest, 3], [0, 0, 0, 1], [0, 0, 0, 1]
    assert [y.tolist() for y in model.run(feeds).values()] == [row * 9 for row in expected]


def square(g, x):
    """From x[n, 3], a matrix [n, n] that has to be stored."""
    product = g.MatMul(x, g.Transpose(x))
    g.nodes[-1].name = "culprit"
    return product


def in_the_arena():
    g = Graph()
    return g.model(g.TopK(square(g, g.Neg(data(g))), [1], outputs=2)[0])


def on_the_heap():
    g = Graph()
    return g.model(g.TopK(square(g, g.Unique(data(g), axis=0)), [1], outputs=2)[0])


def as_an_output():
    g = Graph()
    return g.model(square(g, data(g)))


@pytest.mark.parametrize("build", [in_the_arena, on_the_heap, as_an_output])
def test_a_memory_limit_holds_whatever_ran_before(build):
    model, small, large = tensorkiln.compile(source := build()), {"x": normal(250, 3)}, {"x": normal(1000, 3)}
    assert model.memory_limit is None
    model.run(large)
    model.memory_limit = 900_000
    for _ in range(2):
        with pytest.raises(tensorkiln.Error, match=r"culprit.*out of memory.*limit is 900000"):
            model.run(large)
        assert_close(list(model.run(small).values()), oracle(source, small))
    model.memory_limit = None
    assert_close(list(model.run(large).values()), oracle(source, large))


def test_the_callers_arrays_do_not_count_against_the_limit():
    model, x = tensorkiln.compile(as_an_output()), normal(1000, 3)
    out = model.run({"x": x})
    model.memory_limit = 900_000
    assert model.run({"x": 2 * x}, out=out).keys() == out.keys()
    assert_close(list(out.values()), [4 * x @ x.T])


@pytest.mark.parametrize("limit", [0, -1, 1e9, "1 GB", True])
def test_a_limit_is_a_number_of_bytes(limit):
    with pytest.raises(tensorkiln.Error, match="positive number of bytes"):
        tensorkiln.compile(as_an_output()).memory_limit = limit


@pytest.mark.linux
def test_memory_that_the_system_refuses(tmp_path):
    for build in (in_the_arena, on_the_heap, as_an_output):
        tensorkiln.compile(build()).save(tmp_path / f"{build.__name__}.kiln")
    script = f"""if True:
        import pathlib, resource, sys
        import numpy as np, tensorkiln
        models = [tensorkiln.load(path) for path in pathlib.Path(sys.argv[1]).iterdir()]
        x = np.arange(90_000, dtype=np.float32).reshape(-1, 3)
        pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * {mmap.PAGESIZE} + 2**30, resource.RLIM_INFINITY))
        for model in models:
            for feed in (x, np.broadcast_to(x[0], (2**30, 3))):
                try:
                    model.run({{"x": feed}})
                except tensorkiln.Error as error:
                    print(error)
            print(*(y.max() for y in model.run({{"x": x[:2]}}).values()))
    """
    lines = call(sys.executable, "-c", script, tmp_path).splitlines()
    assert all("culprit" in line and "out of memory" in line for line in lines[0::3])
    assert all("out of memory while copying" in line for line in lines[1::3])
    assert lines[2::3] == ["50.0"] * 3


def test_an_empty_output_that_numpy_cannot_describe():
    g = Graph()
    model = tensorkiln.compile(g.model(g.ConstantOfShape(g.input("shape", [3], np.int64))))
    with pytest.raises(tensorkiln.Error, match=r"NumPy cannot hold|2\*\*48"):
        model.run({"shape": [0, 2**40, 2**40]})
