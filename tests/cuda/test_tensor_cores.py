"""Products and attention on the tensor cores, and attention's other kernels."""

import ml_dtypes
import numpy as np
import pytest
from stand_in.models import ARCHITECTURE, TARGET, assert_agrees_with_cpu, package_of
from support import Graph, normal

pytestmark = pytest.mark.usefixtures("gpu")
long = pytest.mark.long
TURING, BFLOAT16 = "cuda:sm_75", ml_dtypes.bfloat16
needs_ampere = pytest.mark.skipif(ARCHITECTURE < 80, reason="no hardware has these tensor cores here")


@pytest.fixture(autouse=True)
def no_bank_conflicts(gpu):
    before = gpu and gpu.bank_conflicts
    yield
    assert not gpu or gpu.bank_conflicts == before


@needs_ampere
@pytest.mark.parametrize(
    ("dtype", "target", "precision", "instruction", "rows", "tolerance"),
    [
        (np.float16, TURING, "highest", "m16n8k8.row.col.f32.f16", 19, 2**-10),
        (BFLOAT16, TARGET, "highest", "m16n8k16.row.col.f32.bf16", 390, 2**-7),
        (np.float32, TARGET, "high", "m16n8k8.row.col.f32.tf32", 19, 2**-10),
        (np.float32, TARGET, "medium", "m16n8k16.row.col.f32.bf16", 19, 2**-7),
        pytest.param(np.float32, f"{TARGET},tf32", "highest", "m16n8k8.row.col.f32.tf32", 390, 2**-10, marks=long),
        pytest.param(np.float32, TURING, "medium", "m16n8k8.row.col.f32.f16", 390, 2**-7, marks=long),
    ],
)
def test_matmul(few_multiprocessors, dtype, target, precision, instruction, rows, tolerance):
    g = Graph()
    model = g.model(g.MatMul(g.input("x", [rows, 136], dtype), normal(136, 70, dtype=dtype)))
    ptx = package_of(model, target, precision).ptx()
    assert instruction in ptx and "ldmatrix" in ptx and ("cp.async" in ptx) == (target != TURING)
    feeds = {"x": normal(rows, 136, dtype=dtype)}
    assert_agrees_with_cpu(model, feeds, target=target, precision=precision, tolerance=tolerance)


@pytest.mark.parametrize(
    ("size", "dtype", "precision"),
    [
        ((24, 40, 72), np.float16, "highest"),
        pytest.param((67, 19, 9), np.float16, "highest", marks=long),
        pytest.param((24, 40, 72), np.float32, "high", marks=long),
        pytest.param((24, 40, 72), np.float32, "medium", marks=long),
    ],
)
def test_operands_whose_lines_are_contiguous(size, dtype, precision):
    g, (m, k, n) = Graph(), size
    feeds = {"a": normal(2, k, m, dtype=dtype), "b": normal(2, k, n, dtype=dtype)}
    a, b = (g.input(name, x.shape, dtype) for name, x in feeds.items())
    model = g.model(g.MatMul(g.Transpose(a, perm=[0, 2, 1]), b))
    assert ("x4.trans" in package_of(model).ptx()) == (dtype is np.float16)
    assert_agrees_with_cpu(model, feeds, precision=precision, tolerance=2**-7 if precision == "medium" else 2**-10)


@pytest.mark.parametrize("precision", ["highest", pytest.param("high", marks=long), pytest.param("medium", marks=long)])
def test_padded_convolutions(precision):
    g, dtype = Graph(), np.float16 if precision == "highest" else np.float32
    x = g.Conv(g.input("x", [2, 3, 7, 6], dtype), normal(16, 3, 3, 3, dtype=dtype), pads=[1] * 4)
    model = g.model(g.Conv(g.Relu(x), normal(10, 16, 3, 3, dtype=dtype), pads=[1] * 4, strides=[2, 1]))
    feeds = {"x": normal(2, 3, 7, 6, dtype=dtype)}
    assert_agrees_with_cpu(model, feeds, precision=precision, tolerance=2**-6 if precision == "medium" else 2**-9)


def test_each_generation_runs_kernels_of_its_own(driver):
    g = Graph()
    model = g.model(g.MatMul(g.input("x", [19, 136], np.float16), normal(136, 70, dtype=np.float16)))
    package = package_of(model, "cuda:sm_75,sm_80")
    assert "cp.async" in package.ptx(80) and "cp.async" not in package.ptx(75) and "m16n8k8" not in package.ptx(80)
    launched = []
    for driver.settings.architecture, driver.ptx_of_cubin in ((75, package.ptx(75)), (130, None)):
        feeds = {"x": normal(19, 136, dtype=np.float16)}
        assert_agrees_with_cpu(model, feeds, target="cuda:sm_75,sm_80", tolerance=2**-10)
        launched.append(driver.grids[-1][0])
    assert launched[0] != launched[1]


def test_weights_that_fit_bfloat16_stay_narrow_and_take_a_warp_for_each_result():
    g = Graph()
    model = g.model(g.MatMul(g.input("x", [1, 256]), normal(256, 256).astype(BFLOAT16).astype(np.float32)))
    (source,) = package_of(model).sources.values()
    assert "shuffle(" in source.text and "shared(" not in source.text and "u16" in source.pointees
    assert_agrees_with_cpu(model, {"x": normal(1, 256)})


def attention(depth, features, dtype, zeroes_nans):
    g = Graph()
    q, k = g.input("q", [2, "m", depth], dtype), g.input("k", [2, "n", depth], dtype)
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), np.array(depth**-0.5, dtype))
    weights = g.Softmax(g.Where(g.input("mask", [1, "m", "n"], bool), scores, np.array(-np.inf, dtype)))
    weights = g.Where(g.IsNaN(weights), np.array(0, dtype), weights) if zeroes_nans else weights
    return g.model(g.MatMul(weights, g.input("v", [2, "n", features], dtype)))


@pytest.mark.parametrize(
    ("depth", "features", "dtype", "target", "precision", "tolerance"),
    [
        (10, 20, np.float32, TARGET, "highest", 1e-5),
        (24, 40, np.float16, TARGET, "highest", 2**-9),
        pytest.param(140, 130, np.float32, TARGET, "highest", 1e-5, marks=long),
        pytest.param(64, 64, np.float16, TURING, "highest", 2**-9, marks=long),
        pytest.param(128, 128, np.float16, TARGET, "highest", 2**-9, marks=long),
        pytest.param(13, 7, np.float16, TARGET, "highest", 2**-9, marks=long),
        pytest.param(80, 96, np.float32, TARGET, "medium", 2**-6, marks=long),
        pytest.param(40, 24, np.float32, TARGET, "high", 2**-9, marks=[long, needs_ampere]),
    ],
)
@pytest.mark.parametrize("zeroes_nans", [True, pytest.param(False, marks=long)])
def test_attention(depth, features, dtype, target, precision, tolerance, zeroes_nans):
    """A few queries share out the keys, and more take tiles of them, in splits if they are many."""
    model = attention(depth, features, dtype, zeroes_nans)
    package = package_of(model, target, precision)
    assert all(name.startswith("attention") for name in package.sources)
    assert ("mma" in package.ptx()) == (dtype is np.float16 or precision != "highest")
    feeds = [
        {
            "q": normal(2, m, depth, dtype=dtype),
            "k": normal(2, n, depth, dtype=dtype, seed=1),
            "v": normal(2, n, features, dtype=dtype),
            "mask": normal(1, m, n) > -1,
        }
        for m, n in ((1, 1), (3, 0), (5, 0), (4, 70), (67, 70), (7, 777))
    ]
    for feed in feeds[-3:]:
        feed["mask"][0, 2] = False
        feed["mask"][0, 3, :-4] = False
        feed["q"][0, 1, 0] = feed["v"][0, 5, 2] = np.nan
    assert_agrees_with_cpu(model, *feeds, target=target, precision=precision, tolerance=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 2**-9), pytest.param(np.float32, 1e-5, marks=long)])
def test_one_tile_of_queries_over_a_long_cache_is_shared_out(gpu, dtype, tolerance):
    g, shapes = Graph(), {"q": (1, 9, 16), "k": (1, 16, 8_300), "v": (1, 8_300, 16)}
    q, k, v = (g.input(name, shape, dtype) for name, shape in shapes.items())
    feeds = {name: normal(*shape, dtype=dtype) for name, shape in shapes.items()}
    assert_agrees_with_cpu(g.model(g.MatMul(g.Softmax(g.MatMul(q, k)), v)), feeds, tolerance=tolerance)
    assert not gpu or gpu.grids[-2][1] >= 4096
