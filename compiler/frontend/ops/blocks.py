"""Operators that move or mask elements by their position."""

from __future__ import annotations

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal, where
from ...ir.builder import check, refusal
from ...ir.dims import Dim, Index, Shape
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.indexing import replaced
from ...ir.integers import as_dim
from ...ir.primitives import Elements
from ...ir.scalars import Expr, lift
from ..registry import operator
from ..weights import element_type
from .axes import regroup
from .operands import axis_in, from_end, if_within, require_one_of, require_rank, require_shape


def _block_axes(x: Value, blocksize: int, mode: str) -> list[int]:
    """Where the channel, the row in a block and the column in it lie among the deep axes."""
    require_rank(x, 4, 4)
    require_one_of("mode", mode, ("DCR", "CRD"))
    if blocksize < 1:
        raise refusal(f"its blocksize must be positive, not {blocksize}")
    return [3, 1, 2] if mode == "DCR" else [1, 2, 3]


def _share(extent: Dim, parts: int, what: str) -> Dim:
    check(d.equal(extent % parts, 0), f"its {what} of {{}} is no multiple of {parts}", extent)
    return extent // parts


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    channel, row, column = _block_axes(x, blocksize, mode)
    batch, depth, height, width = x.shape
    channels = _share(depth, blocksize**2, "depth")
    deep = regroup(x, (batch, *(channels if axis == channel else blocksize for axis in (1, 2, 3)), height, width))
    blocks = t.transpose(deep, [0, channel, 4, row, 5, column])
    return regroup(blocks, (batch, channels, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    channel, row, column = _block_axes(x, blocksize, mode)
    height, width = _share(x.shape[2], blocksize, "height"), _share(x.shape[3], blocksize, "width")
    blocks = regroup(x, (*x.shape[:2], height, blocksize, width, blocksize))
    deep = t.transpose(blocks, map([0, channel, 4, row, 5, column].index, range(6)))
    return regroup(deep, (x.shape[0], x.shape[1] * blocksize**2, height, width))


def _above_diagonal(shape: Shape) -> Value:
    """How far each element of a matrix lies above the diagonal."""
    return t.generate(DType.i64, shape[-2:], lambda index: lift(index[1] - index[0]))


@operator("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int) -> Value:
    require_rank(x, 2)
    places, diagonal = _above_diagonal(x.shape), 0 if k is None else t.reshape(k, ())
    return where(places >= diagonal if upper else places <= diagonal, x, 0)


@operator("EyeLike")
def eye_like(x: Value, *, k: int, dtype: int = 0) -> Value:
    require_rank(x, 2, 2)
    return t.cast(equal(_above_diagonal(x.shape), k), element_type(dtype or x.dtype, "its result"))


@operator("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    axis, classes = axis_in(axis, indices.rank + 1), t.dim_of(t.cast(depth, DType.i64))
    check(d.less(0, classes), "its depth must be positive, not {}", classes)
    classes = d.maximum(classes, 1)

    def element(index: Index, chosen: Elements, pair: Elements) -> Expr:
        is_hot = d.equal(from_end(as_dim(chosen[replaced(index, axis)]), classes), index[axis])
        return where(lift(is_hot, DType.bool), pair[1,], pair[0,])

    shape = (*indices.shape[:axis], classes, *indices.shape[axis:])
    return t.generate(values.dtype, shape, element, t.cast(indices, DType.i64), t.reshape(values, [2]))


@operator("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    require_rank(x, 2)
    require_one_of("(batch_axis, time_axis)", (batch_axis, time_axis), ((0, 1), (1, 0)))

    def element(index: Index, data: Elements, length: Elements) -> Expr:
        time, count = index[time_axis], length[index[batch_axis],]
        source = d.choose(d.less(time, as_dim(count)), as_dim(count) - 1 - time, time)
        return if_within(count, x.shape[time_axis] + 1, data[replaced(index, time_axis, source)], "a length")

    return t.generate(x.dtype, x.shape, element, x, require_shape(lengths, [x.shape[batch_axis]], "its lengths"))
