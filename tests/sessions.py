"""What the tests of the sessions share. One that is marked `either` holds ONNX Runtime to the same assertions."""

import onnx
import onnxruntime
import pytest
import tensorkiln.onnxruntime
from support import normal

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
X = normal(3, 2)
either = pytest.mark.parametrize("ort", [onnxruntime, tensorkiln.onnxruntime], ids=["real", "ours"])
# For a run that throws, which crashes the real one under Wine.
either_failing = pytest.mark.parametrize(
    "ort", [pytest.param(onnxruntime, marks=pytest.mark.native), tensorkiln.onnxruntime], ids=["real", "ours"]
)


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]> {text}')


def encoded(text):
    return parsed(text).SerializeToString()


TWO_OUTPUTS = encoded("g (float[n, 2] x) => (float[n, 2] y, float[n, 2] z) { y = Relu(x)  z = Neg(x) }")
WITH_DEFAULT = encoded("g (float[n, 2] x, float[2] w = {1, 2}) => (float[n, 2] y) { y = Mul(x, w) }")


def errors(ort):
    return ort.capi.onnxruntime_pybind11_state
