"""Sequences and other boxes in the host program. The address of one is that of its `kiln_value`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...runtime.abi import WORD_BYTES, Kind, Service, ValueField
from ..ir import dims as d
from ..ir.arithmetic import equal
from ..ir.control import Box, EmptySequence, Item, Join, Length, Presence, Splice, Squeezed, Zip
from ..ir.dims import Dim, Shape
from ..ir.dtypes import DType
from ..ir.graph import Node, Value
from ..ir.scalars import Expr, lift
from ..ir.types import MapType, TensorType, UnrankedType
from ..kernel.builder import KernelBuilder
from .blocks import write_block
from .memory import Place
from .records import Record, leave_on_failure, tensor_fields

if TYPE_CHECKING:
    from .host import Host


def lower_box_operation(host: Host, node: Node) -> None:
    sequence = Record(host.k, host.place(node.inputs[0]).address if node.inputs else lift(0))
    match node.primitive:
        case EmptySequence():
            _splice(host, node.output, 0, 0, 0, 0, 0)
        case Splice(position, erase):
            item = _describe(host, node.inputs[1]) if node.inputs[1:] else lift(0)
            _splice(host, node.output, sequence.address, host.take(node.inputs[0]), position, erase, item)
        case Squeezed():
            _box(host, node.output, *node.inputs)
            _drop_ones(host.k, Record(host.k, host.places[node.output].address), node.inputs[0].shape)
        case Box():
            _box(host, node.output, *node.inputs)
        case Zip():
            _zip(host, node.output, *node.inputs)
        case Length([symbol]):
            host.let(symbol, sequence[ValueField.RANK])
        case Presence([symbol]):
            host.let(symbol, (~equal(sequence[ValueField.KIND], Kind.ABSENT)).cast(DType.i64))
        case Item(_, position, UnrankedType()) if position is not None:
            host.places[node.output] = Place(host.k.let(sequence.item(position).address), host.take(node.inputs[0]))
        case Item(_, position) as primitive:
            _item(host, primitive, sequence if position is None else sequence.item(position), node.output)
        case Join() as primitive:
            _join(host, primitive, sequence, node.output)
        case other:
            raise AssertionError(f"{type(other).__name__} was left for the host")


def _splice(host: Host, result: Value, *arguments: Expr | Dim | int) -> None:
    block = host.memory.obtain(Service.SPLICE, *arguments)
    host.places[result] = Place(block, owner=block)


def _describe(host: Host, tensor: Value) -> Expr:
    place = host.place(tensor)
    if isinstance(tensor.type, TensorType):
        return host.draft.describe(tensor.type, place.address, place.owner)
    return place.address


def _box(host: Host, result: Value, content: Value | None = None) -> None:
    if content is None:
        _splice(host, result, 0, 0, 0, 0, 0)
        Record(host.k, host.places[result].address)[ValueField.KIND] = lift(Kind.ABSENT)
    elif isinstance(content.type, TensorType):
        # The only item of a sequence, which looks after its dims and its data.
        block = host.memory.obtain(Service.SPLICE, 0, 0, 0, 0, _describe(host, content))
        host.places[result] = Place(host.k.let(Record(host.k, block)[ValueField.DATA]), owner=block)
    else:
        host.places[result] = Place(host.place(content).address, host.take(content))


def _drop_ones(k: KernelBuilder, tensor: Record, shape: Shape) -> None:
    extents = k.buffer_at(tensor[ValueField.DIMS], DType.i64)
    rank = d.ZERO
    for extent in shape:
        k.store(extents, rank, extent)
        rank += 1 - d.equal(extent, 1)
    tensor[ValueField.RANK] = lift(rank)


def _zip(host: Host, result: Value, keys: Value, values: Value) -> None:
    """In one block: the sequence, the keys as callers read them, each map, and the two items of each.

    Only the caller reads it, so the references that it takes last until the run's end.
    """
    k, (rows, columns) = host.k, values.shape
    block = host.memory.obtain(Service.ALLOCATE, (2 + 3 * rows) * len(ValueField) * WORD_BYTES)
    host.places[result] = Place(block, owner=block)
    for operand in (keys, values):
        host.take(operand)
    whole = Record(k, block)
    shared, maps, items = whole.following(1), whole.following(2), whole.following(2 + rows)
    shared.describe({})
    export(host, keys, shared)

    def describe_list(record: Record, kind: Kind, count: Dim | int, first: Record) -> None:
        fields = ValueField.KIND, ValueField.DTYPE, ValueField.RANK, ValueField.DATA
        record.describe(dict(zip(fields, (kind, values.dtype, count, first.address), strict=True)))

    describe_list(whole, Kind.SEQUENCE, rows, maps)
    with k.loop(0, rows) as row:
        pair, dims = items.following(2 * row), k.let(shared[ValueField.DIMS])
        describe_list(maps.following(row), Kind.MAP, 2, pair)
        pair.describe(tensor_fields(keys.dtype, 1, dims, shared[ValueField.DATA]))
        start = host.place(values).address + row * columns * values.dtype.bytes
        pair.following(1).describe(tensor_fields(values.dtype, 1, dims, start))


def export(host: Host, value: Value, output: Record) -> None:
    """Gives `output` a copy of a tensor, or of a box that holds strings, in the form that callers read."""
    k = host.k
    source = Record(k, _describe(host, value))
    if value.dtype is DType.string or (isinstance(value.type, MapType) and value.type.key is DType.string):
        k.request(Service.EXPORT_STRINGS, output.address, source.address)
        leave_on_failure(k)
        return
    count = k.variable(1, hint="count")
    with k.loop(0, k.bind(source[ValueField.RANK])) as axis:
        k.assign(count, count.value * source.extent(axis))
    data = host.memory.obtain(Service.OUTPUT, output.address, source.address, count.value * value.dtype.bytes)
    with k.branch(count.value > 0):
        write_block(host, value.dtype, source[ValueField.DATA], data, lift(1), count.value, count.value)


def _item(host: Host, primitive: Item, item: Record, result: Value) -> None:
    k = host.k
    k.require(equal(item[ValueField.RANK], result.rank), primitive.misfit)
    for axis, extent in enumerate(result.shape):
        if extent.value is None:
            host.let(extent.symbol, item.extent(axis))
    host.places[result] = Place(k.let(item[ValueField.DATA]), k.request(Service.RETAIN, item[ValueField.OWNER]))


def _join(host: Host, primitive: Join, sequence: Record, result: Value) -> None:
    """One pass measures the items, and a second copies them."""
    k, axis = host.k, primitive.axis
    count = k.bind(sequence[ValueField.RANK], "count")

    def extent_of(item: Record, which: int) -> Expr:
        if primitive.stack and which >= axis:
            return lift(1) if which == axis else item.extent(which - 1)
        return item.extent(which)

    unknown = [which for which, extent in enumerate(result.shape) if extent.atom in primitive.symbols]
    extents = {which: k.variable(0, hint="extent") for which in unknown}
    with k.loop(0, count) as position:
        item = sequence.item(position)
        k.require(equal(item[ValueField.RANK], result.rank - primitive.stack), primitive.misfit)
        for which, variable in extents.items():
            extent = k.let(extent_of(item, which))
            if which != axis:
                k.require(equal(extent, variable.value) | d.equal(position, 0), primitive.misfit)
            k.assign(variable, variable.value + extent if which == axis else extent)
    for which, variable in extents.items():
        host.let(result.shape[which].symbol, variable.value)

    host.places[result] = place = host.allocate(result)
    inner, cursor = d.product(result.shape[axis + 1 :]), k.variable(place.address, hint="cursor")
    with k.loop(0, count) as position:
        item = sequence.item(position)
        rows, columns = lift(d.product(result.shape[:axis])), k.let(extent_of(item, axis) * inner)
        pitch = lift(result.shape[axis] * inner)
        write_block(host, result.dtype, item[ValueField.DATA], cursor.value, rows, columns, pitch)
        k.assign(cursor, cursor.value + columns * result.dtype.bytes)
