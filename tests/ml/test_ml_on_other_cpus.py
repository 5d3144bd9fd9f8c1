"""Trees, recurrences and quantized layers under qemu-user, against this CPU, where other tests hold them exact."""

import numpy as np
import pytest
import tensorkiln
from devices import Device, require_host
from support import Graph, assert_close, normal
from tensorkiln.targets.cpu.machines import MACHINES

pytestmark = pytest.mark.long


def codes(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def quantized_layers():
    g, zero = Graph(), np.uint8(77)
    x = g.input("x", [None, 18, 7, 9], np.uint8)
    outputs = [g.MatMulInteger(x, codes(np.int8, 9, 37), zero)]
    for group in 1, 18:
        w, bias = codes(np.int8, 18, 18 // group, 3, 3), np.arange(18, dtype=np.int32) * 99
        outputs.append(g.QLinearConv(x, 0.3, zero, w, 0.002, np.int8(0), 0.7, zero, bias, group=group, pads=[1] * 4))
    return g.model(*outputs), {"x": codes(np.uint8, 2, 18, 7, 9)}


def imperative_kernels():
    g = Graph()
    x = g.input("x", [None, 32])
    steps = g.Reshape(x, [-1, 5, 32])
    trees = g.TreeEnsembleRegressor(
        g.Round(x), nodes_treeids=[0] * 5, nodes_nodeids=range(5), nodes_featureids=[3, 7, 0, 0, 0],
        nodes_modes=["BRANCH_LT", "BRANCH_EQ", "LEAF", "LEAF", "LEAF"], nodes_values=[0.5, -1, 0, 0, 0],
        nodes_truenodeids=[1, 3, 0, 0, 0], nodes_falsenodeids=[2, 4, 0, 0, 0], n_targets=1,
        target_treeids=[0] * 3, target_nodeids=[2, 3, 4], target_ids=[0] * 3, target_weights=[1.0, 2.0, 3.0],
        domain="ai.onnx.ml",
    )  # fmt: skip
    outputs = [
        g.LSTM(steps, normal(1, 76, 32) / 6, normal(1, 76, 19) / 4, hidden_size=19),
        g.MatMulNBits(x, codes(np.uint8, 70, 1, 16), normal(70), K=32, N=70, block_size=32, domain="com.microsoft"),
    ]
    return g.model(trees, *outputs), {"x": normal(15, 32)}


@pytest.mark.parametrize("case", [quantized_layers, imperative_kernels])
@pytest.mark.parametrize(
    ("target", "architecture", "cpu", "tolerance"),
    [
        ("aarch64", "aarch64", "cortex-a53", 0),
        ("neoverse-v1", "aarch64", "max", 0),
        ("armv7", "arm", "cortex-a7", 1e-5),
    ],
)
def test_same_results(case, target, architecture, cpu, tolerance):
    require_host(MACHINES["x86-64-v3"])
    model, feeds = case()
    expected = list(tensorkiln.compile(model, target="x86-64-v3").run(feeds).values())
    with Device(architecture, cpu) as device:
        assert_close(device.run(tensorkiln.compile(model, target=target), feeds), expected, tolerance)
