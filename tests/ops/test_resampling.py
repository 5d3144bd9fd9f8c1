"""Resize, GridSample and the pools over regions."""

import itertools

import numpy as np
import pytest
from one_node import FIXED, OPEN, Node, between, floats, ints
from support import Graph, assert_agrees, normal

TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
METHODS = [
    *({"mode": "nearest", "nearest_mode": rounding} for rounding in ROUNDINGS),
    {"mode": "linear"},
    {"mode": "linear", "antialias": 1},
    {"mode": "cubic"},
    {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
    {"mode": "cubic", "antialias": 1},
]


def some_of(*choices):
    """Every combination, of which the quick tests take enough to meet each choice."""
    combinations, longest = itertools.product(*map(enumerate, choices)), max(map(len, choices))
    quick = {tuple(n % len(options) for options in choices) for n in range(longest)}
    for combination in combinations:
        numbers, values = zip(*combination, strict=True)
        yield pytest.param(*values, marks=() if numbers in quick else pytest.mark.long)


@pytest.mark.parametrize(("method", "transformation"), list(some_of(METHODS, TRANSFORMATIONS)))
def test_resize_by_scales(method, transformation):
    node = Node("Resize", OPEN, None, FIXED, axes=[2, 3], coordinate_transformation_mode=transformation, **method)
    for shape, scales in itertools.product([(2, 3, 10, 19), (1, 1, 4, 4)], [(2, 3), (0.7, 0.3), (1.5, 0.5), (1, 2.6)]):
        node.agrees(normal(*shape), floats(*scales), tolerance=2e-5)


@pytest.mark.parametrize(("method", "transformation"), list(some_of(METHODS[:5], TRANSFORMATIONS[::-1])))
def test_resize_to_sizes(method, transformation):
    node = Node("Resize", OPEN, None, None, FIXED, coordinate_transformation_mode=transformation, **method)
    for shape, size in itertools.product([(2, 3, 14, 20), (2, 3, 1, 1)], [(21, 6), (1, 1), (4, 50)]):
        node.agrees(normal(*shape), ints(2, 3, *size))


@pytest.mark.parametrize(("rounding", "transformation"), list(some_of(ROUNDINGS, TRANSFORMATIONS)))
def test_whole_scales(rounding, transformation):
    attributes = {"nearest_mode": rounding, "coordinate_transformation_mode": transformation}
    Node("Resize", OPEN, None, floats(1, 1, 2, 3), **attributes).agrees(normal(2, 3, 5, 7))


@pytest.mark.parametrize("rounding", ROUNDINGS[:2])
def test_ties_that_rounding_has_blurred(rounding):
    node = Node("Resize", OPEN, None, FIXED, nearest_mode=rounding)
    for numerator, denominator in itertools.product(range(1, 14), repeat=2):
        node.agrees(np.arange(99, dtype=np.float32), floats(numerator / denominator))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_between_convolutions(mode):
    g = Graph()
    features = g.Conv(g.input("x", [1, 3, "height", "width"]), normal(19, 3, 1, 1))
    model = g.model(g.Conv(g.Resize(features, None, floats(1, 1, 2, 1.5), mode=mode), normal(4, 19, 1, 1)))
    assert_agrees(model, {"x": normal(1, 3, 5, 7)}, {"x": normal(1, 3, 1, 1)})


@pytest.mark.parametrize("method", [{"mode": "linear"}, {"nearest_mode": "round_prefer_ceil"}])
def test_a_run_time_scale_of_one_does_not_shift_its_axis(method):
    attributes = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", **method}
    Node("Resize", OPEN, floats(), FIXED, opset=11, **attributes).agrees(normal(2, 3, 4, 5), floats(1, 1, 1, 2))


def test_a_run_time_scale_of_one_does_not_round_a_long_axis():
    node = Node("Resize", OPEN, None, FIXED, coordinate_transformation_mode="align_corners", nearest_mode="floor")
    node.agrees(normal(12_000, 1), floats(1, 2))


@pytest.mark.parametrize(("kind", "mode"), [(OPEN, "linear"), (OPEN, "nearest"), (FIXED, "cubic")])
def test_scales_that_keep_the_shape_copy(kind, mode):
    node, x = Node("Resize", kind, None, floats(1.1, 1.1), mode=mode), normal(7, 9)
    assert node(x).tolist() == x.tolist()
    if kind is OPEN:
        node.agrees(normal(7, 12))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_flat_bytes_keep_their_level(dtype):
    levels = np.arange(256).astype(dtype)[:, None, None]
    result = Node("Resize", OPEN, None, None, ints(256, 23, 31), mode="linear")(np.tile(levels, (1, 5, 7)))
    assert (result == levels).all()


def test_crop_and_resize():
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0, "mode": "linear"}
    node = Node("Resize", OPEN, FIXED, None, FIXED, **attributes)
    node.agrees(normal(1, 2, 6, 7), floats(0, 0, -0.2, 0.9, 1, 1, 0.7, 0.1), ints(1, 2, 5, 4))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(mode):
    Node("Upsample", OPEN, scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7).agrees(normal(1, 2, 3, 5))
    Node("Resize", OPEN, floats(1, 1, 0.6, 2.5), mode=mode, opset=10).agrees(normal(1, 2, 9, 5))


def test_bytes():
    image = between(0, 256, 1, 3, 8, 8).astype(np.uint8)
    Node("Resize", OPEN, None, floats(1, 1, 2, 2), mode="linear").agrees(image)
    cubic = Node("Resize", OPEN, None, floats(1, 1, 2, 2), mode="cubic")
    exact = Node("Resize", OPEN, None, floats(1, 1, 2, 2), mode="cubic")(image.astype(np.float32))
    assert exact.min() < 0 < 255 < exact.max()
    assert abs(cubic(image) - exact.clip(0, 255)).max() <= 0.5


def test_a_nan_stays_in_its_channel():
    x = normal(2, 2, 3, 3)
    x[1, 1] = np.nan
    result = Node("Resize", OPEN, None, FIXED, mode="linear")(x, floats(1, 1, 2, 2))
    assert np.isnan(result).any((2, 3)).tolist() == [[False, False], [False, True]]


def test_an_absurd_size_is_refused_at_once():
    node = Node("Resize", OPEN, None, None, FIXED, mode="linear")
    node.refuses(normal(2, 2), ints(2**32, 2**32), match="no memory holds")
    node.refuses(normal(2, 2), ints(2**29, 2**29), match="no memory holds")
    node.refuses(normal(2, 2), ints(2, 2**32), match="too long to interpolate")


def test_resize_refusals():
    node = Node("Resize", OPEN, None, FIXED)
    for scale in (0, -1, np.nan, np.inf):
        node.refuses(normal(2, 2), floats(1, scale), match="positive and finite")
    Node("Resize", OPEN, None, None, ints(2)).refuses(normal(0), match="empty axis")
    Node("Resize", OPEN, None, floats(2), ints(2)).refuses(normal(1), match="either scales or sizes")
    Node("Resize", OPEN, None, floats(2)).refuses(normal(1, 1), match="its scales must have an extent of 2")
    Node("Resize", OPEN, None, floats(2), mode="area").refuses(normal(1), match="mode='area'")


@pytest.mark.parametrize(
    ("mode", "padding", "aligned"),
    list(some_of(["linear", "nearest", "cubic", "linear"], ["zeros", "border", "reflection"], [0, 1])),
)
def test_grid_sample(mode, padding, aligned):
    node = Node("GridSample", OPEN, OPEN, mode=mode, padding_mode=padding, align_corners=aligned)
    for image, points in [((2, 3, 5, 7), (2, 4, 19)), ((1, 1, 2, 2), (1, 1, 1)), ((1, 2, 3, 3), (1, 0, 2))]:
        node.agrees(normal(*image), normal(*points, 2) * 1.5, tolerance=2e-5)
    wild = floats(np.nan, 0, np.inf, -np.inf, 1e30, -1e30).reshape(1, 1, 3, 2)
    assert np.isfinite(node(normal(1, 1, 3, 3), wild)[..., 1:]).all()


def test_affine_grid():
    Node("AffineGrid", OPEN, FIXED).agrees(normal(2, 3, 4), ints(2, 1, 3, 4, 5))


def regions(count):
    corners = np.sort(normal(count, 2, 2) * 8 + 8, 1)
    return corners.reshape(count, 4)


@pytest.mark.parametrize(
    ("mode", "ratio", "transformation"),
    [("avg", 0, "half_pixel"), ("avg", 2, "output_half_pixel"), ("max", 0, "output_half_pixel")],
)
@pytest.mark.native
def test_roi_align(mode, ratio, transformation):
    attributes = {"mode": mode, "sampling_ratio": ratio, "coordinate_transformation_mode": transformation}
    node = Node(
        "RoiAlign", OPEN, OPEN, OPEN, output_height=3, output_width=2, spatial_scale=0.5, opset=16, **attributes
    )
    for shape, count in [((2, 19, 7, 9), 30), ((1, 1, 1, 1), 4), ((1, 2, 3, 3), 0)]:
        node.agrees(normal(*shape), regions(count), between(0, shape[0], count))
    node.agrees(normal(1, 2, 3, 3), floats(-300, -200, 500, 100)[None], ints(0), tolerance=1e-3)
    assert node(normal(1, 2, 3, 3), floats(-1e30, -1e9, np.inf, 1e9)[None], ints(0)).shape == (1, 2, 3, 2)
    node.refuses(normal(2, 2, 3, 3), regions(1), ints(2), match="batch index must lie between 0 and 1, but is 2")


def test_max_roi_pool():
    node = Node("MaxRoiPool", OPEN, OPEN, pooled_shape=[2, 3], spatial_scale=0.5, opset=21)
    node.agrees(normal(2, 19, 7, 9), np.hstack([between(0, 2, 30, 1), regions(30)], dtype=np.float32))
