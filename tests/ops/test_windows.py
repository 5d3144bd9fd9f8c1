"""Transposed and deformable convolutions, and pools."""

import numpy as np
import pytest
from one_node import FIXED, OPEN, Node, ints
from support import normal

TRANSPOSED = {
    "phases": ((6, 20, 16), {"strides": [8], "pads": [4, 4]}),
    "phases in 2D": ((6, 3, 4, 2), {"strides": [2, 2], "pads": [1, 0, 2, 1], "output_padding": [1, 0], "group": 2}),
    "pads beyond the kernel": ((6, 5, 2), {"strides": [2], "pads": [5, 0]}),
    "no stride": ((6, 5, 3, 2), {"dilations": [2, 3], "pads": [1, 4, 0, 0]}),
    "odd kernel": ((6, 17, 3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]}),
    "gaps": ((6, 2, 2), {"strides": [3], "group": 3}),
    "dilated": ((6, 4, 3), {"strides": [2], "dilations": [3], "group": 2}),
    "depthwise": ((6, 1, 4, 4), {"strides": [2, 2], "pads": [1, 1, 1, 1], "group": 6}),
    "depthwise, two each": ((6, 2, 5), {"strides": [2], "group": 6}),
    "same upper": ((6, 3, 3), {"strides": [2], "auto_pad": "SAME_UPPER"}),
    "same lower": ((6, 3, 6), {"strides": [3], "auto_pad": "SAME_LOWER"}),
    "3D": ((6, 2, 2, 1, 4), {"strides": [2, 1, 2]}),
}


@pytest.mark.parametrize("case", TRANSPOSED)
def test_conv_transpose(case):
    shape, attributes = TRANSPOSED[case]
    node = Node("ConvTranspose", OPEN, normal(*shape), normal(shape[1] * attributes.get("group", 1)), **attributes)
    for batch, size in [(2, 7), (1, 3), (0, 4)] + [(1, 1)] * (max(attributes.get("pads", [0])) < 2):
        node.agrees(normal(batch, 6, *[size] * (len(shape) - 2)))


@pytest.mark.parametrize(("taps", "extent"), [(4, 9), (4, 13), (3, 10)])
def test_conv_transpose_to_a_given_shape(taps, extent):
    Node("ConvTranspose", FIXED, FIXED, strides=[2], output_shape=[extent]).agrees(normal(1, 3, 5), normal(3, 2, taps))


@pytest.mark.parametrize("taps", [3, 4])
def test_an_infinity_reaches_only_its_own_window(taps):
    x = np.ones((1, 2, 6), np.float32)
    x[0, 0, 2] = np.inf
    result = Node("ConvTranspose", FIXED, np.ones((2, 1, taps), np.float32), strides=[2])(x)
    assert np.flatnonzero(~np.isfinite(result)).tolist() == list(range(4, 4 + taps))


def test_conv_transpose_refusals():
    Node("ConvTranspose", OPEN, normal(4, 2, 3)).refuses(normal(1, 3, 5), match="channels")
    Node("ConvTranspose", OPEN, normal(4, 2, 3), group=3).refuses(normal(1, 4, 5), match="3 groups")
    Node("ConvTranspose", OPEN, normal(4, 2, 3), pads=[9, 9]).refuses(normal(1, 4, 5), match="extent of -11")
    Node("ConvTranspose", OPEN, normal(4, 2, 3), strides=[0]).refuses(normal(1, 4, 5), match="must be positive")


def test_columns_to_image():
    node = Node("Col2Im", OPEN, FIXED, FIXED, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1])
    node.agrees(normal(2, 18, 24), ints(8, 7), ints(3, 2))
    node.refuses(normal(2, 18, 25), ints(8, 7), ints(3, 2), match="number of blocks")
    node.refuses(normal(2, 17, 24), ints(8, 7), ints(3, 2), match="17 rows")


@pytest.mark.parametrize(("group", "offset_group"), [(1, 1), (2, 3)])
def test_deformable_conv(group, offset_group):
    attributes = {"group": group, "offset_group": offset_group, "pads": [1, 0, 1, 0], "strides": [1, 2]}
    node = Node("DeformConv", OPEN, normal(4, 18 // group, 3, 2), OPEN, normal(4), OPEN, **attributes)
    for batch, height, width in [(2, 5, 4), (1, 1, 1)]:
        offsets, mask = (normal(batch, offset_group * each, height, width) for each in (12, 6))
        node.agrees(normal(batch, 18, height, 2 * width), offsets * 2, mask)


POOLS = [
    {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [3, 3], "strides": [3, 3], "pads": [1, 1, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 2], "dilations": [2, 1], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
]


@pytest.mark.parametrize("attributes", POOLS)
@pytest.mark.parametrize(
    ("op", "options"), [("AveragePool", {"count_include_pad": 1}), ("AveragePool", {}), ("LpPool", {"p": 3})]
)
def test_pools(op, options, attributes):
    node = Node(op, OPEN, **options, **attributes)
    for shape in [(2, 3, 7, 20), (1, 1, 2, 2), (1, 5, 4, 3)]:
        node.agrees(normal(*shape))


def test_global_lp_pool():
    Node("GlobalLpPool", OPEN, p=1, opset=21).agrees(normal(2, 3, 5, 7))
