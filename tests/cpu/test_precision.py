"""Products at high and medium precision, in the checked build, against the bounds of docs/accuracy.md."""

import ml_dtypes
import numpy as np
import pytest
import tensorkiln
from checked import MODES
from devices import require_host
from differential.cases import Build
from support import Graph, normal, oracle
from tensorkiln.targets.cpu.machines import MACHINES

# Of the product of the norms of a row and a column.
HIGH_BOUND = 1.04e-3
X86 = "x86-64-v3"


def checked(model, precision, tiles=X86, **options):
    """A function from the one input to the one output, which no poison or guard may change."""
    require_host(MACHINES[X86])
    compiled = Build(tiles=tiles, precision=precision, **options).compile(model)

    def run(x):
        first, second = (next(iter(compiled.run({"x": x}, mode).values())) for mode in MODES[:2])
        np.testing.assert_array_equal(first, second)
        return first

    return run


def linear(weights):
    g = Graph()
    return g.model(g.MatMul(g.input("x", ["n", len(weights)], weights.dtype), weights))


def norms(x, axis):
    return np.linalg.norm(x.astype(np.float64), axis=axis, keepdims=True)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("depth", "tiles", "cache_bytes"), [(77, X86, None), (1025, "x86-64-v4-vnni", 4096)])
def test_rows_and_columns_of_any_size_stay_within_the_bound(depth, tiles, cache_bytes):
    weights = normal(depth, 70)
    weights[:, :4] *= np.float32([0, 1e-6, 1e4, 1e-3])
    x = normal(11, depth) * np.float32([0, 1e-30, 1e30, 1e-12, 1e12, 1, 1, 1, 1, 1, 1])[:, None]
    x[5, 9] = 1e3
    # The largest sums that there are.
    x[6], x[7], weights[:, 4], x[8] = 1, -1, 1, weights[:, 5]
    run = checked(linear(weights), "high", tiles, cache_bytes=cache_bytes)
    result, exact = run(x), x.astype(np.float64) @ weights
    assert (np.abs(result - exact) <= HIGH_BOUND * norms(x, 1) * norms(weights, 0)).all()
    for row in (1, 2, 3, 4, 9):
        assert 1e-6 < relative_error(result[row, 6:], exact[row, 6:]) < 5e-4
    np.testing.assert_array_equal(run(x[9:10]), result[9:10])
    assert run(x[:0]).shape == (0, 70)


@pytest.mark.parametrize("cache_bytes", [None, 4096])
def test_what_is_not_finite_reaches_what_it_does_in_float32(cache_bytes):
    weights, x = normal(600, 40), normal(6, 600)
    weights[3, :3], weights[7, 8], weights[500, 9] = [0, 1e-9, -1e-9], np.nan, -np.inf
    x[0, 3], x[1, 599], x[2, 5], x[3, [4, 400]], x[4, [1, 2]] = np.inf, -np.inf, np.nan, np.inf, [np.inf, -np.inf]
    with np.errstate(invalid="ignore"):
        exact = (x[..., None].astype(np.float64) * weights).sum(1)
    result = checked(linear(weights), "high", cache_bytes=cache_bytes)(x)
    np.testing.assert_array_equal(np.isfinite(result), np.isfinite(exact))
    rows = [0, 1, 2, 3, 5]  # Two infinities in one block give NaN.
    np.testing.assert_array_equal(*(np.where(np.isfinite(y), 0, y)[rows] for y in (result, exact)))


@pytest.mark.parametrize(
    ("channels", "kernel", "options"),
    [
        (64, 1, {"strides": [2, 2]}),
        (33, 3, {"strides": [2, 1], "pads": [1, 0, 2, 1]}),
        (96, 3, {"group": 2, "dilations": [2, 1]}),
    ],
)
def test_a_convolution_scales_each_pixel(channels, kernel, options):
    g, weights = Graph(), normal(66, channels // options.get("group", 1), kernel, kernel)
    model = g.model(g.Conv(g.Relu(g.input("x", ["n", channels, "h", 9])), weights, **options))
    x = normal(2, channels, 8, 9)
    x[1] *= 1e-20
    x[0, :, 0, 0] = 1e9
    result, (expected,) = checked(model, "high")(x), oracle(model, {"x": x})
    assert 1e-6 < relative_error(result[0, :, 1:], expected[0, :, 1:]) < 5e-4
    assert 1e-6 < relative_error(result[1] * 1e20, expected[1] * 1e20) < 5e-4


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_the_weights_take_half_the_room_in_a_branch_too_and_threads_change_no_bit(precision, tmp_path):
    require_host(MACHINES[X86])
    g, then, otherwise, weights, x = Graph(), Graph(), Graph(), normal(512, 512), normal(70, 512)
    branches = then.graph(then.MatMul("x", g.constant(weights))), otherwise.graph(otherwise.Identity("x"))
    is_positive = g.Greater(g.ReduceMax(g.input("x", ["n", 512]), keepdims=0), 0.0)
    model = g.model(g.If(is_positive, then_branch=branches[0], else_branch=branches[1]))
    tensorkiln.compile(model, precision=precision).save(path := tmp_path / "model.kiln")
    assert path.stat().st_size < 0.55 * weights.nbytes
    one, three = (next(iter(tensorkiln.load(path, threads=n).run({"x": x}).values())) for n in (1, 3))
    np.testing.assert_array_equal(one, three)
    assert relative_error(one, x @ weights) < {"high": 5e-4, "medium": 5e-3}[precision]


def test_a_sum_of_two_million_terms_keeps_its_digits():
    g, x = Graph(), np.random.default_rng(0).random((8, 2_000_000), np.float32)
    model = g.model(g.Gemm(g.input("x", [8, "k"]), "x", transB=1))
    (result,) = tensorkiln.compile(model).run({"x": x}).values()
    np.testing.assert_allclose(result, x.astype(np.float64) @ x.T.astype(np.float64), rtol=5e-6)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_deep_product_has_the_bits_of_one_whose_depth_is_open(threads):
    """A fixed depth orders the blocks of K for the cache."""
    results, x, weights = [], normal(2, 55, 8200), normal(2, 8200, 37)
    for depth in (8200, "k"):
        g = Graph()
        model = g.model(g.Relu(g.MatMul(g.input("x", [2, "m", depth]), g.input("w", [2, depth, 37]))))
        (result,) = Build(threads=threads).compile(model).run({"x": x, "w": weights}).values()
        results.append(result)
    np.testing.assert_array_equal(*results)
    assert relative_error(results[0], np.maximum(x.astype(np.float64) @ weights, 0)) < 1e-6


def quantized(dtype, block, has_zeros, depth=272, columns=70):
    """The model and its real weights. A block of 0 has one scale for each column."""
    rng, limits, blocks = np.random.default_rng(0), ml_dtypes.iinfo(dtype), -(-depth // (block or depth))
    values, zeros = (rng.integers(limits.min, limits.max + 1, (rows, columns)) for rows in (depth, blocks))
    scales = normal(blocks, columns)
    spread = [np.repeat(x, block or depth, 0)[:depth] for x in (zeros * has_zeros, scales)]
    parameters = [x if block else x[0] for x in (scales, zeros.astype(dtype))][: 1 + has_zeros]
    g = Graph()
    weights = g.DequantizeLinear(values.astype(dtype), *parameters, axis=0 if block else 1, block_size=block)
    return g.model(g.MatMul(g.input("x", ["n", depth]), weights), opset=25), (values - spread[0]) * spread[1]


def rounded_in_blocks(x, block, largest):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, -x.shape[1] % block)]).reshape(len(x), -1, block)
    step = np.maximum(np.abs(padded).max(-1, keepdims=True), 1e-40) / largest
    return (np.rint(padded / step) * step).reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize(
    ("dtype", "block", "has_zeros"),
    [(ml_dtypes.int4, 32, False), (ml_dtypes.uint2, 64, True), (np.uint8, 16, True), (np.int8, 0, False)],
)
def test_narrow_weights_meet_bytes_at_medium_with_the_same_bits_on_every_cpu(dtype, block, has_zeros):
    model, weights = quantized(dtype, block, has_zeros)
    x = normal(13, 272) * np.float32([0, 1e-30, 1e30, *[1] * 10])[:, None]
    x[3, 100] = np.inf
    runs = [checked(model, "medium", tiles) for tiles in (X86, "x86-64-v4-vnni", "neoverse-v1")]
    result = runs[0](x)
    for run in runs:
        np.testing.assert_array_equal(run(x), result)
        np.testing.assert_array_equal(run(x[5:6]), result[5:6])
    assert not result[0].any() and np.isnan(result[3]).all()
    for row in (1, 2, 4, 12):
        assert relative_error(result[row], rounded_in_blocks(x[row, None], block or 32, 127) @ weights) < 1e-6


@pytest.mark.parametrize("block", [32, 64])
def test_the_largest_sums_of_nibbles_do_not_overflow(block):
    g, scales = Graph(), np.ones((256 // block, 80), np.float32)
    weights = g.DequantizeLinear(np.full((256, 80), 15, ml_dtypes.uint4), scales, axis=0, block_size=block)
    run = checked(g.model(g.MatMul(g.input("x", ["n", 256]), weights)), "medium")
    x = np.float32([[127], [-127]] * 7).repeat(256, 1)
    for rows in x, x[:1]:
        np.testing.assert_allclose(run(rows), np.repeat(rows[:, :1] * 15 * 256, 80, 1), rtol=1e-6)


@pytest.mark.parametrize(("dtype", "block"), [(ml_dtypes.uint4, 32), (np.uint8, 0)])
def test_narrow_weights_meet_16_bits_at_high(dtype, block):
    model, weights = quantized(dtype, block, True)
    x = normal(13, 272)
    x[0] = 1
    assert 1e-6 < relative_error(checked(model, "high")(x), x @ weights) < 1e-4


def test_accuracy_level_4_rounds_as_onnx_runtime_does():
    g, x, rng = Graph(), normal(5, 128), np.random.default_rng(0)
    operands = g.input("x", x.shape), rng.integers(0, 256, (48, 4, 16), np.uint8), normal(48 * 4)
    model = g.model(g.MatMulNBits(*operands, K=128, N=48, block_size=32, accuracy_level=4, domain="com.microsoft"))
    (result,) = tensorkiln.compile(model).run({"x": x}).values()
    assert relative_error(result, *oracle(model, {"x": x})) < 1e-5


def attending(is_masked):
    """Four heads share two of keys and values."""
    g = Graph()
    q, k, v = g.input("q", [1, 4, "m", 50]), g.input("k", [1, 2, "n", 50]), g.input("v", [1, 2, "n", 50])
    mask = [g.input("mask", ["m", "n"], bool)] if is_masked else []
    return g.model(g.Attention(q, k, v, *mask), opset=23)


@pytest.mark.parametrize(("is_masked", "tiles"), [(False, "x86-64-v4-vnni"), (True, X86)])
def test_both_products_of_attention_are_scaled(is_masked, tiles):
    require_host(MACHINES[X86])
    model = attending(is_masked)
    compiled = Build(tiles=tiles, precision="high").compile(model)
    for queries, keys in (20, 1), (37, 130), (30, 777):
        feeds = {"q": normal(1, 4, queries, 50), "k": normal(1, 2, keys, 50), "v": normal(1, 2, keys, 50, seed=1)}
        feeds["v"][..., :2] *= np.float32([1e-25, 1e25])
        if is_masked:  # A window that slides over the blocks.
            middles = np.linspace(0, keys - 1, queries)[:, None]
            feeds["mask"] = np.abs(np.arange(keys) - middles) < 70
            feeds["mask"][5] = False
        (expected,) = oracle(model, feeds)
        first, second = (next(iter(compiled.run(feeds, mode).values())) for mode in MODES[:2])
        np.testing.assert_array_equal(first, second)
        for column in range(3):
            error = relative_error(*(x[..., column].astype(np.float64) for x in (first, expected)))
            assert error < 1e-3 and (keys == 1 or error > 1e-6)

    if is_masked:
        feeds["mask"][5] = True
    feeds["q"][0, 1, 3, 0], feeds["v"][0, 1, 400, 7] = np.nan, np.inf
    (result,), (expected,) = compiled.run(feeds).values(), oracle(model, feeds)
    np.testing.assert_array_equal(np.isfinite(result), np.isfinite(expected))
