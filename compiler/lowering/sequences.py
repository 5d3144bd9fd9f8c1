"""Sequences in the host program. The address of one is that of its `kiln_value`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...runtime.abi import Service, ValueField
from ..ir import dims as d
from ..ir.arithmetic import equal
from ..ir.control import EmptySequence, Item, Join, Length, Splice
from ..ir.dims import Dim
from ..ir.dtypes import DType
from ..ir.graph import Node, Value
from ..ir.scalars import Expr, as_dim, lift
from ..ir.types import TensorType
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Kernel
from .maps import write
from .memory import Place
from .records import Record
from .storage import Strided

if TYPE_CHECKING:
    from .host import Host

_ROWS, _COLUMNS, _PITCH = (d.symbol(f"joined_{name}") for name in ("rows", "columns", "pitch"))


def lower_sequence_operation(host: Host, node: Node) -> None:
    sequence = Record(host.k, host.place(node.inputs[0]).address if node.inputs else lift(0))
    match node.primitive:
        case EmptySequence():
            _splice(host, node.output, 0, 0, 0, 0, 0)
        case Splice(position, erase):
            item = lift(0)
            for tensor in node.inputs[1:]:
                item = host.draft.describe(tensor.tensor, host.place(tensor).address, host.place(tensor).owner)
            _splice(host, node.output, sequence.address, host.take(node.inputs[0]), position, erase, item)
        case Length([symbol]):
            host.let(symbol, sequence[ValueField.RANK])
        case Item() as primitive:
            _item(host, primitive, sequence.item(primitive.position), node.output)
        case Join() as primitive:
            _join(host, primitive, sequence, node.output)
        case other:
            raise AssertionError(f"{type(other).__name__} was left for the host")


def _splice(host: Host, result: Value, *arguments: Expr | Dim | int) -> None:
    block = host.memory.obtain(Service.SPLICE, *arguments)
    host.places[result] = Place(block, owner=block)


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

    extents = {which: k.variable(0, hint="extent") for which, x in enumerate(result.shape) if x.value is None}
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
        host.let(_ROWS.symbol, lift(d.product(result.shape[:axis])))
        host.let(_COLUMNS.symbol, lift(as_dim(extent_of(item, axis)) * inner))
        host.let(_PITCH.symbol, lift(result.shape[axis] * inner))
        host.launch(_block_copy(result.dtype, host.target.is_vectorised), [], [item[ValueField.DATA], cursor.value])
        k.assign(cursor, cursor.value + _COLUMNS * result.dtype.bytes)


def _block_copy(dtype: DType, vectorised: bool) -> Kernel:
    k, block = KernelBuilder("join"), TensorType(dtype, (_ROWS, _COLUMNS))
    source = Strided(k.parameter("in", dtype), block, (_COLUMNS, d.dim(1)))
    write(k, Strided(k.parameter("out", dtype), block, (_PITCH, d.dim(1))), source.elements, vectorised)
    return k.finish()
