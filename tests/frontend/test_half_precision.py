"""Only the model's own Casts round, however the work is divided among kernels."""

import ml_dtypes
import numpy as np
import pytest
import tensorkiln
from one_node import ints
from onnx import TensorProto
from support import Graph, assert_close, kernels_of, normal, oracle, run


def layer_norm(g, x, dtype):
    centred = g.Sub(x, g.ReduceMean(x, ints(-1)))
    variance = g.ReduceMean(g.Mul(centred, centred), ints(-1))
    return g.Div(centred, g.Sqrt(g.Add(variance, np.array(1e-3, dtype))))


def two_norms_of_one_square(g, x, dtype):
    square = g.Mul(x, x)
    return g.Div(x, g.Sqrt(g.Add(g.ReduceMean(square, ints(1)), g.ReduceSum(square, ints(2)))))


def cosines(g, x, dtype):
    norms = g.Sqrt(g.ReduceSumSquare(x, ints(-1)))
    return g.Div(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1])), g.Mul(norms, g.Transpose(norms, perm=[0, 2, 1])))


def pooled_energy(g, x, dtype):
    padded = g.Pad(g.Mul(x, x), ints(0, 0, 1, 0, 0, 1))
    return g.Div(x, g.Sqrt(g.AveragePool(padded, kernel_shape=[3])))


def in_a_branch(g, x, dtype):
    square, a, b = g.Mul(x, x), Graph(), Graph()
    norm = a.graph(a.Div(x, a.Sqrt(a.ReduceMean(square, ints(-1)))))
    return g.If(g.Greater(g.Size(x), 0), then_branch=norm, else_branch=b.graph(b.Neg(x)))


def built(spelling, dtype):
    g = Graph()
    return g.model(spelling(g, g.input("x", ["batch", 5, 64], dtype), dtype))


@pytest.mark.parametrize("spelling", [layer_norm, two_norms_of_one_square, cosines, pooled_energy, in_a_branch])
def test_a_large_intermediate_does_not_overflow(spelling):
    x = normal(2, 5, 64, dtype=np.float16)
    x[..., 7] = 10000
    (expected,) = oracle(built(spelling, np.float32), {"x": x.astype(np.float32)})
    assert_close(run(built(spelling, np.float16), {"x": x}), [expected.astype(np.float16)], 1e-3)


@pytest.mark.parametrize(
    ("code", "dtype"), [(TensorProto.FLOAT16, np.float16), (TensorProto.BFLOAT16, ml_dtypes.bfloat16)]
)
def test_the_models_own_cast_rounds(code, dtype):
    g = Graph()
    x = normal(40)
    model = g.model(g.Sub(g.Cast(g.Cast(g.input("x", ["n"]), to=code), to=TensorProto.FLOAT), "x"))
    assert_close(run(model, {"x": x}), [x.astype(dtype).astype(np.float32) - x], 0)


def test_an_attribute_keeps_its_range():
    g = Graph()
    x = g.input("x", [1, 4], np.float16)
    model = g.model(g.Gemm(x, x, transB=1, alpha=1e-8))
    assert run(model, {"x": np.full((1, 4), 1e4, np.float16)})[0].item() == 4


def test_a_value_equals_the_copy_that_a_routine_gives_back():
    g = Graph()
    scores = g.Tanh(g.input("x", ["rows", 50], np.float16))
    least = g.ReduceMin(g.TopK(scores, ints(3), outputs=2)[0], ints(1))
    (kept,) = run(g.model(g.GreaterOrEqual(scores, least)), {"x": normal(30, 50, dtype=np.float16)})
    assert kept.sum(1).min() == 3


def test_half_models_get_the_kernels_of_float32_and_keep_their_weights_narrow(tmp_path):
    def attention(dtype):
        g = Graph()
        x = g.MatMul(g.input("x", [2, "n", 512], dtype), normal(512, 512, dtype=dtype))
        return g.model(g.MatMul(g.Softmax(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1]))), x))

    assert kernels_of(attention(np.float16)) == kernels_of(attention(np.float32))
    tensorkiln.compile(attention(np.float16)).save(tmp_path / "half.kiln")
    assert (tmp_path / "half.kiln").stat().st_size < 512 * 512 * 3
