"""Results that once were wrong. A sweep prints each new one as a test for this file."""

import numpy as np
import pytest
import tensorkiln
from differential.cases import Build
from differential.comparing import assert_right
from differential.data import sample
from one_node import ints
from onnx import helper
from support import Graph, assert_agrees, normal, run

HUGE = 2**62
QUICKLY = {"builds": [Build()]}


def choice(g, condition):
    then, otherwise = Graph(), Graph()
    return g.If(condition, then_branch=then.graph(then.Identity(1)), else_branch=otherwise.graph(otherwise.Identity(2)))


@pytest.mark.parametrize(("dtype", "base"), [(np.int64, HUGE), (np.int64, -HUGE), (np.uint64, 2**63)])
def test_a_branch_tells_huge_integers_apart(dtype, base):
    g = Graph()
    a, b = g.input("a", [], dtype), g.input("b", [], dtype)
    tests = g.Equal(a, b), g.Less(a, b), g.Less(a, np.array(base + 1, dtype))
    feeds = ({"a": np.array(base + x, dtype), "b": np.array(base + y, dtype)} for x, y in [(0, 1), (1, 1), (2, 1)])
    assert_right(g.model(*(choice(g, test) for test in tests), opset=23), *feeds, **QUICKLY)


def test_a_branch_on_arithmetic_that_wraps_around_or_cancels():
    g = Graph()
    narrow, wide = g.input("narrow", [], np.int32), g.input("wide", [], np.int64)
    tests = [
        g.Less(g.Add(narrow, np.int32(5)), np.int32(0)),
        g.Less(g.Mul(wide, 2), 0),
        g.Less(g.Sub(g.Sub(wide, 2**59), 2**59), 5),
        g.Less(wide, g.Mul(g.Cast(narrow, to=7), 10**9)),
    ]
    feeds = ({"narrow": np.array(a, np.int32), "wide": np.array(b)} for a, b in [(2**31 - 1, HUGE), (1, 1)])
    assert_right(g.model(*(choice(g, test) for test in tests), opset=23), *feeds, **QUICKLY)


def test_an_extent_that_is_computed_from_a_huge_integer():
    g = Graph()
    x, n = g.input("x", [6]), g.input("n", [1], np.int64)
    ends = g.Sub(n, [HUGE]), g.Mod(n, [5]), g.Div(n, [HUGE // 2]), g.Cast(g.Cast(n, to=6), to=7), g.Sub(n, [1])
    model = g.model(*(g.Slice(x, [0], end, [0]) for end in ends), opset=23)
    assert_right(model, {"x": sample("plain", "float32", (6,)), "n": ints(HUGE + 3)}, **QUICKLY)


def test_a_range_of_timestamps():
    g = Graph()
    model = g.model(g.Range(*(g.input(name, [], np.int64) for name in "abc")), opset=23)
    (result,) = run(model, dict(zip("abc", map(np.array, (HUGE + 1, HUGE + 8, 3)), strict=True)))
    assert result.tolist() == [HUGE + 1, HUGE + 4, HUGE + 7]
    with pytest.raises(tensorkiln.Error, match=r"Range.*apart"):
        run(model, dict(zip("abc", map(np.array, (0, HUGE, HUGE // 2)), strict=True)))


def test_shape_arithmetic_wraps_around_as_integers_do():
    g = Graph()
    size = g.Shape(g.input("x", ["n"]))
    end = g.Where(g.Less(size, [3]), [2**63 - 1], [-(2**63)])
    narrow = g.Cast(g.Mul(size, [2**30]), to=6)
    model = g.model(g.Less(end, size), g.Equal(end, g.Neg(end)), g.Cast(narrow, to=7), opset=23)
    assert_right(model, *({"x": np.zeros(n, np.float32)} for n in (2, 3)), **QUICKLY)


def test_an_exponent_that_the_type_of_the_base_cannot_hold():
    g = Graph()
    model = g.model(g.Pow(g.input("x", [4], np.int32), g.input("y", [4], np.int64)))
    (result,) = run(model, {"x": np.int32([-1, 0, 2, 2]), "y": ints(2**32 + 1, 2**32, 3, -(2**32))})
    assert result.tolist() == [-1, 0, 8, 0]


def test_the_partial_sums_of_a_half_precision_image_are_not_rounded():
    g = Graph()
    image = g.Conv(g.input("x", [1, 2, 64, 64], np.float16), np.eye(2, dtype=np.float16).reshape(2, 2, 1, 1))
    model = g.model(g.ReduceSum(image, [2, 3]), g.ReduceSum(g.Reshape(image, [1, 1, -1]), [2]))
    x = np.zeros((1, 2, 64, 64), np.float16)
    x[0, 0, :2], x[0, 1, 0], x[0, 1, 1], x[0, 0, 2, 0] = [[2000], [-2000]], 2000, -2000, 1
    assert [y.ravel().tolist() for y in run(model, {"x": x})] == [[1, 0], [1]]
    x[0, 0, 1], x[0, 1, 0] = 0, 0
    assert run(model, {"x": x})[1].item() == 1


@pytest.mark.parametrize("is_fed", [False, True])
def test_a_long_product_of_codes_whose_zero_point_has_the_other_sign(is_fed):
    g, depth = Graph(), 20_000
    zero = g.Cast(g.input("zero", [], np.int8), to=6) if is_fed else np.int32(-128)
    codes = g.input("a", [1, depth], np.uint8), g.input("b", [depth, 2], np.uint8)
    model = g.model(g.MatMul(*(g.Mul(g.Cast(g.Sub(g.Cast(x, to=6), zero), to=1), 3.0) for x in codes)))
    feeds = {"a": np.full((1, depth), 255, np.uint8), "b": np.full((depth, 2), 255, np.uint8)}
    (result,) = run(model, feeds | ({"zero": np.int8(-128)} if is_fed else {}))
    np.testing.assert_allclose(result, depth * (3 * 383) ** 2, rtol=1e-3)  # A chain of so many float32 sums.


def folded_and_fed(build, *arrays):
    """The result from constants, and from the same arrays as inputs."""
    g, feeds = Graph(), {f"x{number}": array for number, array in enumerate(arrays)}
    inputs = (g.input(name, array.shape, array.dtype) for name, array in feeds.items())
    return [y.tolist() for y in run(g.model(build(g, *arrays), build(g, *inputs)), feeds)]


def test_a_folded_power_of_integers_is_exact():
    results = folded_and_fed(lambda g, x, y: g.Pow(x, y), ints(3, -1, 0, -1, 2, 2), ints(39, HUGE + 1, -1, -3, -1, 64))
    assert results == [[3**39, -1, 0, -1, 0, 0]] * 2


def test_a_folded_cast_to_half_precision_rounds_by_way_of_float32_as_a_run_does():
    just_over_a_tie = np.array([1 + 2**-11 + 2**-40])
    assert folded_and_fed(lambda g, x: g.Cast(x, to=10), just_over_a_tie) == [[1]] * 2


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_an_extent_from_arithmetic_that_wraps_around(dtype):
    g, zero = Graph(), np.zeros(1, dtype)
    x, n = g.input("x", [6]), g.input("n", [1], dtype)
    model = g.model(*(g.Slice(x, zero, end, zero) for end in (g.Add(n, zero + 5), g.Mul(n, n))))
    results = run(model, {"x": normal(6), "n": zero + np.iinfo(dtype).max})
    assert [y.size for y in results] == [0, 1]


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize("scales", [(1e-25, -1e-19), (1e20, 1e20), (1e35, 1e-35)])
def test_a_product_of_codes_with_extreme_scales(scales, is_fed):
    g, (a, b) = Graph(), np.float32(scales)
    left = g.DequantizeLinear(g.input("x", [2, 40], np.int8), g.input("scale", []) if is_fed else a)
    model = g.model(g.MatMul(left, g.DequantizeLinear(np.full((40, 8), 100, np.int8), b)))
    (result,) = run(model, {"x": np.int8([[0] * 40, [100] * 40])} | ({"scale": a} if is_fed else {}))
    with np.errstate(over="ignore"):
        expected = np.float32([0, 400_000 * float(a) * float(b)])
    np.testing.assert_allclose(result[:, 0], expected, rtol=1e-6)


def test_a_product_of_codes_behind_more_views_than_python_can_recurse_through():
    g = Graph()
    a = b = g.DequantizeLinear(g.input("x", [1200, 1], np.int8), 0.5)
    for _ in range(1199):
        b = g.Slice(b, [1], [HUGE])
    assert_agrees(g.model(g.MatMul(a, b)), {"x": np.arange(1200).astype(np.int8)[:, None]})


@pytest.mark.parametrize("rank", [2, 4])
@pytest.mark.parametrize("is_then", [False, True])
def test_a_branch_that_the_extents_rule_out_takes_no_memory(rank, is_then):
    g, small, large = Graph(), Graph(), Graph()
    x = g.input("x", ["n"])
    cube = small.Expand(x, small.Tile(small.Shape(x), [rank]))
    sides = [side.graph(side.ReduceMax(side.CumSum(y, 0), keepdims=0)) for side, y in ((small, cube), (large, x))]
    then, otherwise = sides if is_then else sides[::-1]
    model = g.model(g.If((g.Less if is_then else g.Greater)(g.Size(x), 9), then_branch=then, else_branch=otherwise))
    assert_agrees(model, {"x": normal(3)}, {"x": np.ones(1_000_000, np.float32)})


@pytest.mark.parametrize(
    ("wide", "narrow"), [(np.int32, np.int8), (np.int32, np.int16), (np.int64, np.int32), (np.float32, np.float16)]
)
def test_a_narrowing_store_of_one_lane_stays_in_its_tensor(wide, narrow):
    """LLVM got it wrong for AVX-512, so only such a CPU can tell."""
    g, to = Graph(), helper.np_dtype_to_tensor_dtype(np.dtype(narrow))
    feeds = {f"x{size}": np.arange(size, dtype=wide) for size in (9, 17)}
    model = g.model(*(g.Cast(g.input(name, x.shape, wide), to=to) for name, x in feeds.items()))
    assert_right(model, feeds, builds=[Build(llvm_optimises=True)])
