"""Arrays as users hold them."""

import array
import functools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import tensorkiln
from support import Graph, assert_close, normal

X = normal(3, 4)
f32, i64, bf16 = np.float32, np.int64, ml_dtypes.bfloat16


@functools.cache
def identity(dtype, shape):
    g = Graph()
    return tensorkiln.compile(g.model(g.Identity(g.input("x", shape, dtype)), opset=24))


def fed(value, dtype, shape):
    (y,) = identity(dtype, shape).run({"x": value}).values()
    return y


class Foreign:
    """A tensor that speaks only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


MATRICES = {
    "columns first": np.asfortranarray(X),
    "strided": np.repeat(X, 2, 1)[:, ::2],
    "reversed": X[::-1].copy()[::-1],
    "big-endian": X.astype(">f4"),
    "unaligned": np.frombuffer(b"\0" + X.tobytes(), f32, offset=1).reshape(X.shape),
    "a field of records": np.rec.fromarrays([X.astype("u1"), X])["f1"],
    "masked nowhere": np.ma.array(X),
    "lists": X.tolist(),
    "a tuple of rows": tuple(X.astype(float)),
    "a memoryview": memoryview(X),
    "a data frame": pd.DataFrame(X),
    "DLPack": Foreign(X),
    "strided DLPack": Foreign(X.T.copy().T[::-1].copy("F")[::-1]),
}


@pytest.mark.parametrize("form", MATRICES)
def test_every_form_of_a_matrix(form):
    assert_close(fed(MATRICES[form], f32, ("n", "m")), X, 0)


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (np.broadcast_to(f32(2), 3), f32, [2, 2, 2]),
        (np.array([1, -2], np.int16), f32, [1, -2]),
        (np.array([1, 2], ">u4"), i64, [1, 2]),
        (np.array([1.5], bf16), f32, [1.5]),
        (Foreign(np.array([1, 2], np.uint8)), f32, [1, 2]),
        (Foreign(np.zeros(0, f32)), f32, []),
        (array.array("h", [1, 2]), i64, [1, 2]),
        ([], i64, []),
        ([], object, []),
        (range(3), np.uint8, [0, 1, 2]),
        ([1.0, True, 2**53 + 1], i64, [1, 1, 2**53 + 1]),
        ([2**64 - 1, 1], np.uint64, [2**64 - 1, 1]),
        ([0.1, 2**70, Fraction(1, 2), -np.inf], f32, [f32(0.1), 2**70, 0.5, -np.inf]),
        ([0, 1, True], bool, [False, True, True]),
        ([1.5, -2], bf16, [1.5, -2]),
        ([1.4, -6], ml_dtypes.float4_e2m1fn, [1.5, -6]),
        (np.array([False, True]), ml_dtypes.float8_e4m3fn, [0, 1]),
        ([-8, 7], ml_dtypes.int4, [-8, 7]),
        (["a", "é", b"b"], object, ["a", "é", "b"]),
        (np.array(["a", "bc"]), object, ["a", "bc"]),
        (np.array(["a", "bc"], np.dtypes.StringDType()), object, ["a", "bc"]),
        (pd.Series([1, 2], index=[9, 3]), i64, [1, 2]),
        (pd.Series([1, 2], dtype="Int32"), i64, [1, 2]),
        (pd.Series([1, 2], dtype="category"), i64, [1, 2]),
        (pd.Series(["a", "b"], dtype="string"), object, ["a", "b"]),
        (pd.Series(["a", "b"], dtype="category"), object, ["a", "b"]),
    ],
)
def test_a_vector_keeps_its_values(value, dtype, expected):
    y = fed(value, dtype, ("n",))
    assert y.dtype == dtype and y.tolist() == expected


@pytest.mark.parametrize(
    ("value", "dtype"), [(3, f32), (0.5, f32), (3.0, i64), (True, bool), (np.int8(3), i64), ("text", object)]
)
def test_a_scalar(value, dtype):
    assert fed(value, dtype, ()).tolist() == value


def test_a_pandas_column_fits_a_matrix_of_one_column():
    assert fed(pd.Series([1, 2]), i64, ("n", 1)).tolist() == [[1], [2]]
    assert fed(pd.Series(["a", "b"]), object, ("n", 1)).tolist() == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (np.zeros(2), f32, r"float64.*\.astype\('float32'\)"),
        (np.zeros(2, np.int32), f32, r"int32.*\.astype\('float32'\)"),
        (np.zeros(2, np.uint64), i64, r"\.astype\('int64'\)"),
        (np.zeros(2, np.float16), bf16, r"\.astype\('bfloat16'\)"),
        (np.int8([100]), ml_dtypes.float8_e4m3fn, r"\.astype\('float8_e4m3fn'\)"),
        (np.uint8([5]), ml_dtypes.float4_e2m1fn, r"\.astype\('float4_e2m1fn'\)"),
        (np.zeros(2, bool), ml_dtypes.float8_e8m0fnu, r"\.astype\('float8_e8m0fnu'\)"),
        (pd.Series([0.1]), f32, r"\.astype\('float32'\)"),
        (pd.DataFrame({"a": [0.1]}), f32, r"\.astype\('float32'\)"),
        (pd.Series([1, None], dtype="Int64"), i64, "astype"),
        (pd.Series(["a", None]), object, "not all text"),
        (Foreign(np.zeros(2)), f32, "float64"),
        (Foreign(np.zeros(2, complex)), f32, "a type that no model takes"),
        (array.array("d", [1]), f32, r"numpy\.asarray"),
        (np.ma.array(X[0], mask=[0, 1, 0, 0]), f32, "masked"),
        ([1.5], i64, "not int64"),
        ([np.nan], i64, "not int64"),
        ([2**63], i64, "not int64"),
        ([-1], np.uint8, "not uint8"),
        ([8], ml_dtypes.int4, "not int4"),
        ([2], bool, "not bool"),
        ([1e39], f32, "not float32"),
        ([-100], ml_dtypes.float4_e2m1fn, "not float4_e2m1fn"),
        ([np.inf], ml_dtypes.float8_e4m3fn, "not float8_e4m3fn"),
        ([10**400], f32, "not float32"),
        ([1j], f32, "not float32"),
        (["1"], f32, "not float32"),
        ([1, None], f32, "not float32"),
        ([[1], [1, 2]], f32, "not an array"),
        ("1", f32, "a str"),
        ({1: 2}, f32, "a dict"),
        (iter([1]), f32, "iterator"),
        ([1], object, "not all text"),
    ],
)
def test_what_would_change_a_value_is_refused(value, dtype, message):
    with pytest.raises(tensorkiln.Error, match=f"input 'x' is .*{message}"):
        fed(value, dtype, ("n",))


@pytest.mark.long
def test_tensors_of_pytorch():
    import torch

    x = torch.from_numpy(X)
    for tensor in (x, x.T.contiguous().T, x.clone().requires_grad_(), torch.complex(x, -x).conj().imag):
        assert_close(fed(tensor, f32, ("n", "m")), X, 0)
    for dtype in (bf16, f32):
        assert fed(x.bfloat16(), dtype, ("n", "m")).tolist() == X.astype(bf16).tolist()
    assert fed(x[0, :1].expand(3) > 9, bool, ("n",)).tolist() == [False] * 3
    assert fed(torch.tensor(3), i64, ()) == 3
    refusals = [(x.double(), r"\.to\(torch\.float32\)"), (x.to_sparse(), "cannot be shared"), (x.to("meta"), "meta")]
    for tensor, message in refusals:
        with pytest.raises(tensorkiln.Error, match=message):
            fed(tensor, f32, ("n", "m"))
