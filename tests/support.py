"""Building small models, and comparing them with ONNX Runtime."""

import itertools
import os
import shutil
import sys

import numpy as np
import onnx
import pytest
import tensorkiln
from onnx import helper, numpy_helper
from tensorkiln.api.compilation import Compilation
from tensorkiln.targets.registry import host_target

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Graph:
    """`g.Relu(g.MatMul(x, weights))` adds nodes. An operand is a name, None, or a value for an initializer."""

    _serial = itertools.count()

    def __init__(self):
        self.nodes, self.inputs, self.initializers = [], [], []

    def input(self, name, shape, dtype=np.float32):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def constant(self, value):
        """A Python float is a float32."""
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 and not hasattr(value, "dtype") else array
        self.initializers.append(numpy_helper.from_array(array, f"constant{next(self._serial)}"))
        return self.initializers[-1].name

    def __getattr__(self, op):
        def add(*operands, outputs=1, **attributes):
            inputs = [x if isinstance(x, str) else "" if x is None else self.constant(x) for x in operands]
            names = [f"{op.lower()}{next(self._serial)}" for _ in range(outputs)]
            self.nodes.append(helper.make_node(op, inputs, names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def graph(self, *outputs):
        declared = [onnx.ValueInfoProto(name=name) for name in outputs]
        return helper.make_graph(self.nodes, "test", self.inputs, declared, self.initializers)

    def model(self, *outputs, opset=21):
        opsets = {"": opset, "ai.onnx.ml": 5, "com.microsoft": 1}
        imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        return helper.make_model(self.graph(*outputs), ir_version=10, opset_imports=imports)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def oracle(model, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_close(actual, expected, tolerance=1e-5):
    """Floats to within `tolerance` of the largest finite one expected, and anything else exactly."""
    if isinstance(expected, list | tuple):
        for a, b in zip(actual, expected, strict=True):
            assert_close(a, b, tolerance)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(actual, expected)


def run(model, feeds, **options):
    return list(tensorkiln.compile(model, **options).run(feeds).values())


def assert_agrees(model, *feeds, tolerance=1e-5):
    """One compilation gives ONNX Runtime's outputs for each of the feeds."""
    compiled = tensorkiln.compile(model)
    for feed in feeds:
        assert_close(list(compiled.run(feed).values()), oracle(model, feed), tolerance)


def kernels_of(model):
    """The kind of each kernel that a run launches."""
    return [kernel.name for kernel in Compilation(model, host_target()).program.launches]


def require_linux():
    if sys.platform != "linux":
        pytest.skip("needs Linux")


def require_tool(name):
    """The tests know the tools as Linux has them."""
    require_linux()
    return shutil.which(name) or pytest.skip(f"needs {name}, which is not installed")
