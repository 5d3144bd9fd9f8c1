"""The checked build catches each kind of stray access, and sizes that would overflow are refused."""

from dataclasses import dataclass

import numpy as np
import pytest
import tensorkiln
from checked import CheckedModel
from differential.cases import Case
from differential.sandbox import Sandbox
from one_node import ints
from support import Graph, normal, run
from tensorkiln.api.compilation import Compilation
from tensorkiln.compiler.ir.dtypes import DType
from tensorkiln.compiler.kernel.builder import KernelBuilder
from tensorkiln.compiler.routines.tracing import Routine
from tensorkiln.targets.registry import host_target

_SIZE = 5


@dataclass(frozen=True)
class Copying:
    """Builds Identity as a loop over `count` elements, and then one more access, which leaves the result as it is."""

    count: int = _SIZE
    read: int = 0
    write: tuple = ("out", 0)

    def compile(self, model):
        compilation, k = Compilation(model, host_target()), KernelBuilder("copy")
        buffers = {name: k.parameter(name, DType.f32) for name in ("in", "out")}
        k.store(buffers[self.write[0]], self.write[1], buffers["in"][self.read] + 1)
        with k.loop(1 if self.write[0] == "in" else 0, self.count) as i:
            k.store(buffers["out"], i, buffers["in"][i])
        _, node, _ = compilation.graph.nodes
        node.primitive = Routine(k.finish(), (node.output.type,))
        return CheckedModel(compilation)


@pytest.mark.parametrize(
    ("build", "kind"),
    [
        (Copying(), None),
        (Copying(read=_SIZE, write=("in", 0)), "crash"),
        (Copying(write=("out", _SIZE)), "crash"),
        (Copying(write=("out", -1)), "AssertionError in running, from run"),
        (Copying(write=("in", 0)), "AssertionError in running, from run"),
        (Copying(count=_SIZE - 1), "wrong result"),
    ],
)
def test_a_stray_access_is_caught(build, kind):
    g = Graph()
    case = Case(g.model(g.Identity(g.input("x", [_SIZE]))), [{"x": normal(_SIZE)}], (build,))
    with Sandbox(asks_onnx_runtime=False) as sandbox:
        failure = sandbox.check(case)
    assert (failure and failure.kind) == kind


# Each product is a multiple of 2**64, or comes to the input's 4 elements, if it wraps around.
WRAPPING = [(2**32, 2**32), (2**62, 4), (2**31 * 3, 2**33), (2**60, 2**60), (2**63 - 1, 2**63 - 4)]
SIZED = {
    "Expand": lambda g, x, sizes: g.Expand(g.Reshape(x, [4, 1, 1]), sizes),
    "Tile": lambda g, x, sizes: g.Tile(x, sizes),
    "ConstantOfShape": lambda g, x, sizes: g.ConstantOfShape(sizes),
    "Pad": lambda g, x, sizes: g.Pad(x, g.Concat(sizes, ints(0, 0), axis=0)),
    "Reshape": lambda g, x, sizes: g.Reshape(x, sizes),
    "Reshape with -1": lambda g, x, sizes: g.Reshape(x, g.Concat(sizes, ints(-1), axis=0)),
    "flattened": lambda g, x, sizes: g.Flatten(g.ConstantOfShape(sizes), axis=0),
    "reduced": lambda g, x, sizes: g.ReduceSum(g.Reshape(g.ConstantOfShape(sizes), [-1])),
}


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("name", SIZED)
def test_a_size_that_would_wrap_around_is_refused(name, is_constant):
    def model(sizes):
        g = Graph()
        return g.model(SIZED[name](g, g.input("x", [2, 2]), sizes or g.input("sizes", [2], np.int64)))

    compiled = None if is_constant else tensorkiln.compile(model(None))
    for sizes in WRAPPING:
        feeds = {"x": normal(2, 2)}
        with pytest.raises(tensorkiln.Error):
            run(model(sizes), feeds) if is_constant else compiled.run(feeds | {"sizes": ints(*sizes)})


def test_a_reshape_does_not_take_a_wrapped_size_for_its_own():
    g = Graph()
    y = g.Reshape(g.input("x", ["n"]), g.input("sizes", [3], np.int64))
    model = tensorkiln.compile(g.model(g.Slice(y, [-1, -1, -1], [2**62] * 3)))
    # 274177 * 67280421310721 is 2**64 + 1.
    with pytest.raises(tensorkiln.Error):
        model.run({"x": normal(4), "sizes": ints(4, 274177, 67280421310721)})
