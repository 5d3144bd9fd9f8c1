"""Which windows slide best over one plane at a time, with vectors along its rows rather than along the channels."""

from __future__ import annotations

from . import dims as d
from .dims import Dim, Shape
from .dtypes import FLOATS, DType
from .fused import Step
from .primitives import Conv, Pool

# A group with more channels or features than this is a matrix product.
MAX_GROUP = 4
_VECTOR = 16
# The lines of so many channels fit the cache, and so many taps pay for copying them.
_MAX_CHANNELS_OF_PICTURE, _MANY_TAPS = 64, 7
# The rows that a window reads are copied first, which must not be much more work than reading its taps.
_MAX_STRIDE, _MAX_ROW_SPAN, _MAX_COLUMN_SPAN = 16, 128, 4096


def slides_on_planes(anchor: Step, image: Shape, contiguous: int | None) -> bool:
    """`contiguous` is the axis along which the image lies in memory."""
    primitive, (_, features, *extents) = anchor.primitive, anchor.type.shape
    if not isinstance(primitive, Conv | Pool) or 0 in (*image, *anchor.type.shape):
        return False
    if isinstance(primitive, Conv) and not _has_small_groups(primitive, image[1], features, anchor.type.dtype):
        return False
    window = primitive.window
    *_, rows, columns = (
        1,
        *((taps.high - 1) * gap + 1 for taps, gap in zip(window.kernel, window.dilations, strict=True)),
    )
    if max(window.strides) > _MAX_STRIDE or rows > _MAX_ROW_SPAN or columns > _MAX_COLUMN_SPAN:
        return False
    if features.high < MAX_GROUP:
        return extents[-1].high >= _VECTOR // 2
    return contiguous == len(image) - 1 and extents[-1].high >= min(features.high, _VECTOR)


def _has_small_groups(conv: Conv, channels: Dim, features: Dim, dtype: DType) -> bool:
    """Or makes a picture, as a decoder's last layer does: so few features would leave a product's vectors empty."""
    if channels.value is None or features.value is None:
        return False
    makes_picture = features.value < MAX_GROUP and dtype in FLOATS and d.product(conv.window.kernel).low >= _MANY_TAPS
    most_channels = _MAX_CHANNELS_OF_PICTURE if makes_picture else MAX_GROUP * conv.groups
    return channels.value <= most_channels and features.value <= MAX_GROUP * conv.groups
