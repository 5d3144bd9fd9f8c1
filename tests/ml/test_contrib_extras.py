"""ONNX Runtime's operators for classical models, vision and speech, and those that ONNX dropped."""

import numpy as np
import pytest
import tensorkiln
from contrib_nodes import Fixed, build, check, integers
from one_node import between, floats, ints
from support import assert_close, normal, run

IMAGES = normal(2, 3, 5, 6)
TEXTS = np.array(["", "a", "ab", "foo", "four", "größe", "a longer one, with a tail"], object)
BOXES = np.float32([[0, 0, 1, 1], [0.1, 0.3, 0.8, 0.6], [0.9, -0.2, 0.2, 1.3]])
NODES = {
    "distances": ("CDist", [normal(4, 3), Fixed(normal(6, 3))], {"metric": "euclidean"}),
    "squared distances": ("CDist", [normal(n, 5, dtype=np.float64) for n in (3, 7)], {"metric": "sqeuclidean"}),
    "hashes of strings": ("MurmurHash3", [TEXTS], {"positive": 0}),
    "hashes of integers": ("MurmurHash3", [between(-9, 9, 2, 20)], {"seed": 2**32 - 5}),
    "hashes of floats": ("MurmurHash3", [normal(20)], {"seed": 42}),
    "inverses": ("Inverse", [normal(3, 19, 19, dtype=np.float64)], {}),
    "inverses of one element": ("Inverse", [normal(3, 1, 1)], {}),
    "short integers": ("MatMulInteger16", [integers(3, 5, dtype=np.int16), integers(5, 4, dtype=np.int16)], {}),
    "a path": ("DynamicTimeWarping", [normal(7, 23)], {}),
    "a path among ties": ("DynamicTimeWarping", [between(0, 2, 1, 9, 5).astype(np.float32)], {}),
    "windows": ("UnfoldTensor", [IMAGES], {"size": 2, "dim": 2, "step": 2}),
    "crops": ("CropAndResize", [IMAGES, BOXES, np.int32([1, 0, 1]), Fixed(np.int32([4, 3]))], {}),
    "nearest crops": (
        "CropAndResize",
        [IMAGES, BOXES, np.int32([1, 0, 1]), np.int32([1, 4])],
        {"mode": "nearest", "extrapolation_value": 7.0},
    ),
    "samples": ("GridSample", [IMAGES, normal(2, 4, 3, 2)], {"padding_mode": "border"}),
    "triangles": ("Trilu", [IMAGES, np.int64(1)], {"upper": 0}),
    "padding": ("Pad", [normal(2, 3), Fixed(ints(0, 1, 1, 2)[None]), floats(5)], {}),
    "a range": ("Range", [np.int32(2), np.int32([9])], {}),
    "a gather": ("GatherND", [IMAGES, np.int32([[1, 2], [0, 0]])], {}),
    "a new axis": ("ExpandDims", [IMAGES, np.int32(-2)], {}),
    "unique values": ("Unique", [floats(2, 1, 1, 3, 4, 3)], {"outputs": 3}),
    "fed pads": (
        "ConvTransposeWithDynamicPads",
        [IMAGES, Fixed(normal(3, 2, 3, 3)), ints(1, 0, 2, 1)],
        {"strides": [2, 1], "output_padding": [1, 0]},
    ),
}
EXPERIMENTAL = {
    "Affine": {"alpha": 2.0, "beta": -1.0},
    "Scale": {"scale": 3.0},
    "ScaledTanh": {"alpha": 2.0, "beta": 0.5},
    "ParametricSoftplus": {"alpha": 2.0, "beta": 0.5},
    "ImageScaler": {"scale": 2.0, "bias": [0.25, 0.5, -1.0]},
    "Crop": {"border": [1, 2, 3, 1]},
}


@pytest.mark.parametrize(("op", "operands", "attributes"), NODES.values(), ids=NODES)
def test_node(op, operands, attributes):
    check(op, *operands, **attributes)


@pytest.mark.parametrize(("op", "attributes"), [*EXPERIMENTAL.items(), ("Crop", {"border": [1] * 4, "scale": [2, 3]})])
def test_experimental_node(op, attributes):
    check(op, IMAGES, domain="", model_opset=8, **attributes)


def test_a_slice_with_fed_bounds():
    check("DynamicSlice", IMAGES, ints(1, -4), ints(3, 99), Fixed(ints(2, 3)), domain="", model_opset=9)


@pytest.mark.parametrize(("quant_type", "transB"), [(0, 1), (1, 1)])
def test_bitsandbytes_weights(quant_type, transB):
    weights = Fixed(integers(53)), Fixed(normal(7))
    check("MatMulBnb4", normal(2, 3, 21), *weights, K=21, N=5, block_size=16, quant_type=quant_type, transB=transB)


def test_near_points_far_from_the_origin_keep_their_distance():
    points = 1000 + normal(5, 8) / 100
    exact = np.linalg.norm(points[:, None].astype(np.float64) - points, axis=2).astype(np.float32)
    assert_close(run(*build("CDist", points, points, metric="euclidean")), [exact], 2e-3)


def test_a_crop_beyond_the_image_fails():
    with pytest.raises(tensorkiln.Error, match="crops beyond the 5 elements"):
        run(*build("Crop", IMAGES, domain="", border=[0, 3, 0, 3]))
