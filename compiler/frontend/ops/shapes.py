"""Operators that read a shape, or rearrange elements."""

from __future__ import annotations

import itertools

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.boxes import squeezed
from ...ir.builder import check, refusal
from ...ir.dims import Dim
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.integers import MAX_DATA_DIM
from ..ranks import may_open_a_rank
from ..registry import operator
from .axes import Axes
from .operands import axis_in, extents_of, from_end, steps_between

# In the start of a part. Each would be an argument of every kernel that reads the part.
_MAX_SUMMANDS = 8


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    extents = x.shape[start:end]
    return t.from_scalars(extents, [len(extents)])


@operator("Size")
def size_of(x: Value) -> Value:
    return t.scalar(x.tensor.size, DType.i64)


@operator("Flatten")
def flatten(x: Value, *, axis: int) -> Value:
    split = x.rank if axis == x.rank else axis_in(axis, x.rank)
    return t.reshape(x, [d.product(x.shape[:split]), d.product(x.shape[split:])])


@operator("Squeeze")
def squeeze(x: Value, axes: Value | None = None) -> Value:
    if axes is not None and axes.tensor.size != 0:
        chosen = Axes(axes, x.rank)
        for axis, (flag, extent) in enumerate(zip(chosen.flags, x.shape, strict=True)):
            text = f"axis {axis} cannot be squeezed: its extent is {{}}, not 1"
            check(d.any_of(1 - flag, d.equal(extent, 1)), text, extent)
        return chosen.squeeze(x)
    x = t.squeeze(x, [axis for axis, extent in enumerate(x.shape) if extent == 1])
    if all(d.equal(extent, 1) == 0 for extent in x.shape):
        return x
    if may_open_a_rank():
        return squeezed(x)
    for extent in x.shape:
        check(1 - d.equal(extent, 1), "without axes, its rank here depends on no open dim being 1; give it axes")
    return x


@operator("Unsqueeze")
def unsqueeze(x: Value, axes: Value) -> Value:
    listed = t.dims_of(axes)
    return Axes(listed, x.rank + len(listed)).unsqueeze(x)


@operator("Transpose")
def transpose(x: Value, *, perm: list[int] | None = None) -> Value:
    order = list(reversed(range(x.rank))) if perm is None else perm
    if sorted(order) != list(range(x.rank)):
        raise refusal(f"perm={order} is not a permutation of {x.rank} axes")
    return t.transpose(x, order)


@operator("Expand")
def expand(x: Value, shape: Value) -> Value:
    return t.broadcast_to(x, t.broadcast_shapes(x.shape, extents_of(shape)))


@operator("Tile", since=6)
def tile(x: Value, repeats: Value) -> Value:
    counts = extents_of(repeats)
    if len(counts) != x.rank:
        raise refusal(f"it needs {x.rank} repeats, not {len(counts)}")
    pairs = list(zip(counts, x.shape, strict=True))
    copies = t.broadcast_to(t.unsqueeze(x, range(0, 2 * x.rank, 2)), itertools.chain(*pairs))
    return t.reshape(copies, [count * extent for count, extent in pairs])


@operator("Concat")
def concat(*parts: Value, axis: int = 1) -> Value:
    return t.concat(parts, axis_in(axis, parts[0].rank))


@operator("Split", since=2)
def split(x: Value, split: Value | None = None, *, axis: int, outputs: int, num_outputs: int = 0) -> list[Value]:
    axis = axis_in(axis, x.rank)
    extent = x.shape[axis]
    if split is not None and split.tensor.size != 0:
        sizes = extents_of(split)
    else:
        size = d.ceildiv(extent, outputs) if num_outputs else extent // outputs
        sizes = (*[size] * (outputs - 1), d.clamp(extent - size * (outputs - 1), 0, size))
    if len(sizes) != outputs or num_outputs not in (0, outputs):
        raise refusal(f"it has {outputs} outputs, but splits into {num_outputs or len(sizes)}")
    *starts, total = itertools.accumulate(sizes, _running_total, initial=d.ZERO)
    check(d.equal(total, extent), "cannot split an extent of {} into parts that total {}", extent, total)
    return [t.narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=True)]


def _running_total(before: Dim, size: Dim) -> Dim:
    total = before + size
    return t.as_symbol(total) if len(total.terms) > _MAX_SUMMANDS else total


def _is_endless(end: Dim) -> Dim:
    """As in ONNX Runtime, the largest int32 or int64 means "to the end" in a backward slice too."""
    if end.value is None and end.low > -(2**31):  # It comes from a shape, since data can be any int32.
        return d.ZERO
    return d.any_of(d.equal(end, 2**31 - 1), d.at_most(MAX_DATA_DIM, end))


@operator("Slice")
def slice_(x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None) -> Value:
    firsts, lasts = t.dims_of(starts), t.dims_of(ends)
    chosen = Axes(range(len(firsts)) if axes is None else axes, x.rank)
    strides = d.shape_of([1] * len(firsts)) if steps is None else t.dims_of(steps)
    if len({len(firsts), len(lasts), len(chosen), len(strides)}) > 1:
        raise refusal("its starts, ends, axes and steps must be equally long")
    ranges = []
    firsts, lasts = chosen.spread(firsts, [0] * x.rank), chosen.spread(lasts, x.shape)
    for extent, first, last, step in zip(x.shape, firsts, lasts, chosen.spread(strides, [1] * x.rank), strict=True):
        check(1 - d.equal(step, 0), "a step cannot be 0")
        backward = d.less(step, 0)
        step = d.clamp(step, -d.MAX_EXTENT, d.MAX_EXTENT)
        start = d.clamp(from_end(first, extent), 0, extent - backward)
        end = d.clamp(from_end(last, extent), -backward, extent - backward)
        end = d.choose(backward * _is_endless(last), -1, end)
        # Spelt so, the last few elements are known to broadcast with the whole.
        is_tail = step == 1 and first.high < 0 and end == extent
        ranges.append((start, step, d.minimum(-first, extent) if is_tail else steps_between(start, end, step)))
    return t.strided(x, *zip(*ranges, strict=True)) if ranges else x
