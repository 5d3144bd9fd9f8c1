"""Branches and loops in the host program. What flows through them lives in counted blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..ir.control import If, Loop, Yield
from ..ir.dims import Symbol
from ..ir.dtypes import DType
from ..ir.graph import Node, Value
from ..ir.scalars import lift
from ..ir.types import TensorType
from .memory import Place

if TYPE_CHECKING:
    from .host import Host


class _Junction:
    """Variables through which values reach a node's results, with the extents that the node binds."""

    def __init__(self, host: Host, node: Node, symbols: Sequence[Symbol]) -> None:
        self._host, k = host, host.k
        self._places = [(k.variable(0, hint="address"), k.variable(0, hint="owner")) for _ in node.outputs]
        self._extents = {
            extent.symbol: (number, axis, k.variable(0, hint="extent"))
            for number, value in enumerate(node.outputs)
            if isinstance(value.type, TensorType)
            for axis, extent in enumerate(value.shape)
            if extent.atom in symbols
        }

    def send(self, values: Sequence[Value], places: Sequence[Place]) -> None:
        k = self._host.k
        for (address, owner), place in zip(self._places, places, strict=True):
            assert place.owner is not None
            k.assign(address, place.address)
            k.assign(owner, place.owner)
        for number, axis, variable in self._extents.values():
            k.assign(variable, values[number].shape[axis])

    def receive(self, values: Sequence[Value]) -> None:
        """Takes copies, so that one value can be sent in another's place."""
        host = self._host
        for value, (address, owner) in zip(values, self._places, strict=True):
            host.places[value] = Place(host.k.let(address.value), host.k.let(owner.value))
        for symbol, (_, _, variable) in self._extents.items():
            host.let(symbol, variable.value)


def lower_if(host: Host, primitive: If, node: Node) -> None:
    junction = _Junction(host, node, primitive.symbols)
    for holds in host.k.either(primitive.condition):
        region = node.regions[0 if holds else 1]
        with host.memory.only_if(primitive.condition if holds else 1 - primitive.condition):
            junction.send(region.results, host.region(region))
    junction.receive(node.outputs)


def lower_loop(host: Host, primitive: Loop, node: Node) -> None:
    k, (body,), (trip, *extents) = host.k, node.regions, primitive.symbols
    end = body.nodes[-1].primitive
    assert isinstance(end, Yield) and end.again is not None
    junction = _Junction(host, node, extents)
    junction.send(node.inputs, [Place(host.place(x).address, host.memory.retain(host.place(x))) for x in node.inputs])
    going = k.variable(lift(primitive.enter, DType.bool), hint="going")
    with k.repeat(primitive.trips) as count:
        k.break_if(~going.value)
        host.stop_if_cancelled()
        host.let(trip, lift(count))
        junction.receive(body.arguments)
        junction.send(body.results, host.region(body))
        k.assign(going, end.again)
    junction.receive(node.outputs)
