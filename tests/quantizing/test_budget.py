"""Quantizing by samples, within a budget of error."""

import numpy as np
import pytest
import tensorkiln
from float_models import error_of, finished, images, operators, perceptron, residual_cnn, rows, weights
from support import Graph, normal
from tensorkiln.tools.quantizing.samples import input_ports, prepare


def test_a_perceptron_becomes_int8_and_always_the_same_bytes():
    source = perceptron()
    quantized = tensorkiln.quantize(source, iter(rows()))
    assert operators(quantized).count("QuantizeLinear") == 3
    assert error_of(quantized, source, rows(4, seed=100)) < 0.05
    assert tensorkiln.quantize(source, rows()).SerializeToString() == quantized.SerializeToString()


def test_a_cnn_becomes_int8():
    source = residual_cnn()
    quantized = tensorkiln.quantize(source, images(), target="x86-64-v4-vnni")
    assert operators(quantized).count("QuantizeLinear") == 4
    assert error_of(quantized, source, images(2, seed=100)) < 0.05


def test_a_microcontroller_gets_grouped_convolutions_in_int8_too():
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", ["batch", 32, 16, 16]), weights(64, 1, 3, 3), normal(64), group=32, pads=[1] * 4))
    source = finished(g, g.Conv(x, weights(12, 16, 1, 1), group=4), ["batch", 12, 16, 16])
    sizes = np.geomspace(1, 4, 32, dtype=np.float32)[:, None, None]
    given, unseen = ([{"x": sample["x"] * sizes} for sample in images(seed=seed)] for seed in (0, 100))
    quantized = tensorkiln.quantize(source, given, target="cortex-m4")
    assert operators(quantized).count("QuantizeLinear") == 2
    assert error_of(quantized, source, unseen[:2]) < 0.05


def lopsided():
    """The last layer's outputs all but cancel, which magnifies its error and no other's."""
    g = Graph()
    x = g.Tanh(g.MatMul(g.input("x", ["batch", 256]), weights(256, 256), name="harmless"))
    common = 30 * weights(256, 256, seed=1)
    first, second = g.Split(
        g.MatMul(x, np.hstack([common + weights(256, 256), common]), name="touchy"), axis=1, outputs=2
    )
    return finished(g, g.Sub(first, second), ["batch", 256])


def test_the_layer_that_would_break_the_budget_stays_float():
    source = lopsided()
    quantized = tensorkiln.quantize(source, rows())
    floats = {tensor.name for tensor in quantized.graph.initializer}
    assert [node.name for node in quantized.graph.node if node.name and node.input[1] in floats] == ["touchy"]
    assert error_of(quantized, source, rows(4, seed=100)) < 0.05


def test_an_outlying_channel_costs_the_others_nothing():
    g, sizes = Graph(), np.where(np.arange(256) == 7, 1000, 1).astype(np.float32)
    source = finished(g, g.MatMul(g.input("x", ["batch", 256]), weights(256, 256) / sizes[:, None]), ["batch", 256])
    given, unseen = ([{"x": sample["x"] * sizes} for sample in rows(seed=seed)] for seed in (0, 100))
    quantized = tensorkiln.quantize(source, given, max_error=0.03)
    assert "QuantizeLinear" in operators(quantized) and "ReduceMax" not in operators(quantized)
    assert error_of(quantized, source, unseen[:4]) < 0.03


def test_rows_of_very_different_sizes_are_quantized_one_by_one():
    g = Graph()
    product = g.MatMul(g.input("x", ["batch", 256]), weights(256, 512))
    source = finished(g, g.LpNormalization(product), ["batch", 512])
    sizes = np.geomspace(1, 1000, 64, dtype=np.float32)[:, None]
    given, unseen = ([{"x": sample["x"] * sizes} for sample in rows(seed=seed)] for seed in (0, 100))
    quantized = tensorkiln.quantize(source, given)
    assert "ReduceMax" in operators(quantized)
    assert error_of(quantized, source, unseen[:4]) < 0.05


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "opset"), [(np.float16, 17), (np.float32, 11), (np.float32, 23)])
def test_other_types_and_opsets(dtype, opset):
    source = perceptron(dtype=dtype, opset=opset)
    quantized = tensorkiln.quantize(source, rows(dtype=dtype))
    assert "QuantizeLinear" in operators(quantized)
    assert error_of(quantized, source, rows(4, seed=100, dtype=dtype)) < 0.05


def test_a_budget_that_nothing_meets():
    with pytest.raises(tensorkiln.Error, match=r"no quantization meets max_error=1e-06: .* may be 0\.\d+"):
        tensorkiln.quantize(lopsided(), rows(8), max_error=1e-6)


def with_nan():
    samples = rows(8)
    samples[5]["x"][2, 3] = np.nan
    return samples


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "needs samples: give at least 8"),
        ({"samples": []}, "0 samples cannot calibrate a model; give at least 8"),
        ({"samples": {"x": rows(1)[0]["x"][:3]}}, "3 samples cannot calibrate"),
        ({"samples": with_nan()}, r"sample 5 has NaN in input 'x' at \[2, 3\]"),
        ({"samples": rows(8, 100)}, r"sample 0 does not fit.*\[64, 100\]"),
        ({"samples": [{"z": rows(1)[0]["x"]}]}, "sample 0 does not fit the model: unknown input 'z'"),
        ({"samples": "samples.npz"}, "must be a list of dicts"),
        ({"samples": rows(8), "max_error": 0}, "must be a positive number"),
        ({"weights": "int3"}, "'int8' or 'int4', not 'int3'"),
        ({"weights": "int8", "target": "z80"}, "unknown target"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(tensorkiln.Error, match=cause):
        tensorkiln.quantize(perceptron(), **arguments)


def test_models_that_cannot_be_quantized():
    with pytest.raises(tensorkiln.Error, match=r"already quantized.*start from its float version"):
        tensorkiln.quantize(tensorkiln.quantize(perceptron(), weights="int8"), rows(8))
    g = Graph()
    with pytest.raises(tensorkiln.Error, match="no MatMul, Gemm, Conv or embedding table"):
        tensorkiln.quantize(g.model(g.Relu(g.input("x", ["batch", 256]))), rows(8))


def test_near_copies_are_kept_back_together():
    """Eight scenes of four frames each. A frame would flatter the error if its scene had been calibrated on."""
    given = [{"x": np.full((1, 256), scene, np.float32)} for scene in range(8) for _ in range(4)]
    samples = prepare(given, input_ports(perceptron().graph), enough=8)
    calibration, kept = ({sample["x"][0, 0] for sample in part} for part in (samples.calibration, samples.kept))
    assert (len(samples.kept), len(kept)) == (8, 2) and kept.isdisjoint(calibration)
