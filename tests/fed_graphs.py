"""Models that carry their own feeds."""

import functools

import numpy as np
import onnx
import tensorkiln
from onnx import helper, numpy_helper
from support import Graph, oracle

ML, MS = "ai.onnx.ml", "com.microsoft"


class FedGraph(Graph):
    def __init__(self, outer=None):
        super().__init__()
        self.rng = outer.rng if outer else np.random.default_rng(0)
        self.feeds = {}

    def random(self, *shape):
        return self.rng.uniform(-1, 1, shape).astype(np.float32)

    def parameter(self, dtype, dims, name=""):
        """An input that nothing feeds, as a subgraph's are."""
        return self.input(name or f"input{next(self._serial)}", dims, dtype)

    def fed(self, value, dims=None, name=""):
        """`dims` is the declared shape, where that is not the value's own. A Python float is a float32."""
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 and not hasattr(value, "dtype") else array
        name = self.parameter(array.dtype, array.shape if dims is None else dims, name)
        self.feeds[name] = array
        return name

    def named(self, name, value):
        self.initializers.append(numpy_helper.from_array(value, name))
        return name

    def returning(self, *outputs):
        declared = [onnx.ValueInfoProto(name=x) if isinstance(x, str) else x for x in outputs]
        return helper.make_graph(self.nodes, "test", self.inputs, declared, self.initializers)

    def finish(self, *outputs, opset=17, ir_version=10, functions=()):
        versions = {"": opset, ML: 3, MS: 1, "local": 1}
        domains = sorted({"", *(node.domain for node in self.nodes)})
        imports = [helper.make_opsetid(domain, versions[domain]) for domain in domains]
        graph = self.returning(*outputs)
        return helper.make_model(graph, opset_imports=imports, ir_version=ir_version, functions=functions), self.feeds


def typed(name, dtype, dims):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims)


def agrees(build):
    """Makes a test of a function that returns a model and its feeds."""

    @functools.wraps(build)
    def test(**parameters):
        assert_each_element_agrees(*build(**parameters))

    return test


def assert_each_element_agrees(model, feeds):
    """Each is judged by its own size, so that a large one hides no error in the others."""
    expected = dict(zip((output.name for output in model.graph.output), oracle(model, feeds), strict=True))
    actual = tensorkiln.compile(model).run(feeds)
    assert list(actual) == list(expected)
    _assert_same(actual, expected)


def _assert_same(actual, expected):
    if isinstance(expected, dict | list):
        assert isinstance(actual, type(expected)) and len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            _assert_same(actual[key], expected[key])
    elif isinstance(expected, float) or expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)
