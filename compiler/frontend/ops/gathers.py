"""Operators that pick elements by an index or by their values."""

from __future__ import annotations

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal
from ...ir.builder import check, refusal
from ...ir.dims import Index
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.indexing import replaced, unflatten
from ...ir.primitives import Elements
from ...ir.scalars import Expr, const, make
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.meanings import Compaction
from ...routines.tracing import LANES, routine
from ..registry import operator
from .operands import axis_in, if_in_range, position_of, require_rank

_CHUNK = 2048


@operator("Gather")
def gather(x: Value, indices: Value, *, axis: int) -> Value:
    axis = axis_in(axis, x.rank)
    end, extent = axis + indices.rank, x.shape[axis]

    def element(index: Index, data: Elements, chosen: Elements) -> Expr:
        which = chosen[index[axis:end]]
        return if_in_range(which, extent, data[*index[:axis], position_of(which, extent), *index[end:]])

    return t.generate(x.dtype, replaced(x.shape, axis, *indices.shape), element, x, indices)


def check_element_indices(x: Value, indices: Value, axis: int) -> None:
    """Along the other axes, each index stands at a place that `x` has."""
    require_rank(indices, x.rank, x.rank, "its indices")
    for wanted, extent in zip(replaced(indices.shape, axis), replaced(x.shape, axis), strict=True):
        check(d.at_most(wanted, extent), "its indices have an extent of {} where its data has {}", wanted, extent)


@operator("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int) -> Value:
    axis = axis_in(axis, x.rank)
    check_element_indices(x, indices, axis)

    def element(index: Index, data: Elements, chosen: Elements) -> Expr:
        which, extent = chosen[index], x.shape[axis]
        return if_in_range(which, extent, data[replaced(index, axis, position_of(which, extent))])

    return t.generate(x.dtype, indices.shape, element, x, indices)


@operator("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    require_rank(indices, batch_dims + 1, what="its indices")
    depth, outer = indices.shape[-1].value, indices.rank - 1
    if depth is None or not 0 <= batch_dims <= batch_dims + depth <= x.rank:
        raise refusal(f"the last extent of its indices must be a constant of at most {x.rank - batch_dims}")
    for axis in range(batch_dims):
        t.agree(x.shape[axis], indices.shape[axis], "the batch extents")
    indexed, rest = x.shape[batch_dims:][:depth], x.shape[batch_dims + depth :]

    def element(index: Index, data: Elements, chosen: Elements) -> Expr:
        pairs = [(chosen[*index[:outer], number], extent) for number, extent in enumerate(indexed)]
        result = data[*index[:batch_dims], *(position_of(*pair) for pair in pairs), *index[outer:]]
        for which, extent in pairs:
            result = if_in_range(which, extent, result)
        return result

    return t.generate(x.dtype, indices.shape[:-1] + rest, element, x, indices)


@operator("NonZero")
def non_zero(x: Value) -> Value:
    x = t.reshape(x, x.shape or [1])  # As ONNX Runtime treats a scalar.
    keep = x if x.dtype is DType.bool else ~equal(x, 0)
    count = t.extent_from(t.reduce("add", t.cast(keep, DType.i64), range(x.rank)), "nonzero")
    size = x.tensor.size
    chunks = d.ceildiv(size, _CHUNK)

    def fill(k: KernelBuilder, flags: Buffer, result: Buffer) -> None:
        ends = k.scratch("ends", DType.i64, chunks + 1)
        with k.parallel(chunks, _CHUNK // 8) as chunk:
            total = k.variable(const(0, DType.i32), LANES, "total")
            for lanes in k.vectors(size, LANES, chunk * (_CHUNK // LANES), _CHUNK // LANES):
                k.assign(total, total.value + lanes.guard(flags[lanes.index].cast(DType.i32), 0))
            k.store(ends, chunk + 1, make("across", DType.i32, (total.value,), attr="add"))
        k.store(ends, 0, 0)
        with k.loop(0, chunks) as chunk:
            k.store(ends, chunk + 1, ends[chunk] + ends[chunk + 1])
        with k.parallel(chunks, _CHUNK * 2) as chunk, k.branch(ends[chunk] < ends[chunk + 1]):
            # Every position is written, and only those that count are kept: a branch would often be mispredicted.
            places, found = k.local("places", DType.u16, _CHUNK), k.variable(0)
            with k.loop(0, d.minimum(_CHUNK, size - chunk * _CHUNK)) as place:
                k.store(places, k.position(found.value, d.dim(_CHUNK)), place)
                k.assign(found, found.value + flags[chunk * _CHUNK + place].cast(DType.i64))
            first = k.bind(ends[chunk])
            with k.loop(0, k.bind(found.value)) as number:
                for axis, i in enumerate(unflatten(chunk * _CHUNK + k.bind(places[number]), x.shape)):
                    k.store(result, axis * count + first + number, i)

    return routine(fill, [keep], [TensorType(DType.i64, (d.dim(x.rank), count))], Compaction(x.shape, count))[0]


@operator("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    require_rank(condition, 1, 1, "its condition")
    x, axis = (t.reshape(x, [x.tensor.size]), 0) if axis is None else (x, axis_in(axis, x.rank))
    # ONNX Runtime ignores the part of a condition that is beyond the axis.
    condition = t.narrow(condition, 0, 0, d.minimum(condition.shape[0], x.shape[axis]))
    return gather(x, t.squeeze(non_zero(condition), [0]), axis=axis)
