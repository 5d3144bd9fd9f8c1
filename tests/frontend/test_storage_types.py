"""Types of 8 bits or fewer, and half precision, against ml_dtypes."""

import platform

import ml_dtypes
import numpy as np
import onnx
import pytest
import tensorkiln
from onnx import TensorProto, helper, numpy_helper
from support import Graph, run
from tensorkiln.compiler.ir.dtypes import FLOAT8S, MINIFLOATS, SUB_BYTE_INTEGERS, DType

NARROW_FLOATS = sorted(MINIFLOATS - {DType.f8e8m0} | {DType.f16, DType.bf16})


def every_value(dtype):
    return np.arange(2**dtype.bits, dtype=f"u{dtype.bytes}").view(dtype.numpy)


def around(values):
    """The values, the midpoints between them, and the neighbours of both."""
    exact = np.unique(values[np.isfinite(values)]).astype(np.float64)
    points = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, exact * 1.04, [np.inf, -np.inf, -0.0, 1e-45]])
    with np.errstate(over="ignore"):
        points = points.astype(np.float32)
        return np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def cast(x, to, target="host", **attributes):
    """At run time, having checked that folding gives the same."""
    g = Graph()
    outputs = g.Cast(g.input("x", ["n"], x.dtype), to=to, **attributes), g.Cast(x[::7], to=to, **attributes)
    computed, folded = run(g.model(*outputs, opset=29), {"x": x}, target=target)
    assert_same(folded, computed[::7])
    return computed


@pytest.mark.parametrize("dtype", [*NARROW_FLOATS, DType.f8e8m0, *sorted(SUB_BYTE_INTEGERS)], ids=str)
def test_every_value_widens_exactly(dtype):
    with np.errstate(invalid="ignore"):
        assert_same(cast(every_value(dtype), DType.f32), every_value(dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_narrowing_rounds_to_nearest_even(dtype):
    with np.errstate(all="ignore"):
        x = around(every_value(dtype).astype(np.float32))
        x = np.append(x, np.float32("nan")) if dtype.bits >= 8 else x
        assert_same(cast(x, dtype, saturate=0), x.astype(dtype.numpy))
        if dtype in FLOAT8S:
            assert_same(cast(x, dtype), numpy_helper.saturate_cast(x, dtype.numpy))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="no hardware: x86-64")
def test_half_precision_without_the_instructions():
    values = every_value(DType.f16)
    with np.errstate(all="ignore"):
        x = around(values.astype(np.float32))
        assert_same(cast(x, DType.f16, "x86-64-v2"), x.astype(np.float16))
        assert_same(cast(values, DType.f32, "x86-64-v2"), values.astype(np.float32))


@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_powers_of_two_round_as_asked(mode):
    x = around(every_value(DType.f8e8m0).astype(np.float32))
    x = x[(x >= 0) & np.isfinite(x)]
    assert_same(cast(x, DType.f8e8m0, round_mode=mode), numpy_helper.to_float8e8m0(x, True, mode))


def test_powers_of_two_out_of_range():
    x = np.float32([0, 1e-45, 3e38, np.inf, np.nan])
    assert cast(x, DType.f8e8m0).view(np.uint8).tolist() == [0, 0, 254, 254, 255]
    assert cast(x, DType.f8e8m0, saturate=0, round_mode="nearest").view(np.uint8).tolist() == [255] * 5


@pytest.mark.parametrize("dtype", sorted(SUB_BYTE_INTEGERS), ids=str)
def test_narrow_integers_wrap(dtype):
    x = np.arange(-40, 40, dtype=np.int32)
    assert cast(x, dtype).tobytes() == x.astype(dtype.numpy).tobytes()


@pytest.mark.parametrize("dtype", sorted(SUB_BYTE_INTEGERS), ids=str)
def test_floats_round_to_narrow_integers_and_then_wrap(dtype):
    x = np.arange(-20, 20, 0.25, dtype=np.float32)
    assert cast(x, dtype).tobytes() == np.rint(x).astype(np.int32).astype(dtype.numpy).tobytes()


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.float4_e2m1fn])
@pytest.mark.parametrize("external", [False, True])
def test_large_weights_stay_packed(dtype, external, tmp_path):
    weights = np.random.default_rng(0).integers(0, 4, (1001, 333)).astype(np.float32).astype(dtype)
    g = Graph()
    model = g.model(g.Mul(g.Cast(weights, to=TensorProto.FLOAT), g.input("x", [333])), opset=25)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external)
    compiled = tensorkiln.compile(tmp_path / "m.onnx")
    compiled.save(tmp_path / "m.kiln")
    assert (tmp_path / "m.kiln").stat().st_size < 0.6 * weights.size
    (y,) = compiled.run({"x": np.full(333, 2, np.float32)}).values()
    np.testing.assert_array_equal(y, 2 * weights.astype(np.float32))


def test_a_bit_cast_keeps_the_bits_of_nans():
    g, bits = Graph(), np.arange(2**16, dtype=np.uint16)
    half = g.BitCast(g.input("x", ["n"], np.uint16), to=TensorProto.FLOAT16)
    (y,) = run(g.model(g.BitCast(half, to=TensorProto.INT16), opset=29), {"x": bits})
    assert y.tobytes() == bits.tobytes()


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    g = Graph()
    model = g.model(g.Add(g.input("x", [2, 3]), "w"))
    values, where = numpy_helper.from_array(np.float32([7, 9]), "w"), numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, where, [2, 3]))
    assert run(model, {"x": np.ones((2, 3), np.float32)})[0].tolist() == [[1, 8, 1], [1, 1, 10]]
    model.graph.sparse_initializer[0].dims[0] = 1
    with pytest.raises(tensorkiln.Error, match="indices of the sparse tensor 'w'"):
        tensorkiln.compile(model)
