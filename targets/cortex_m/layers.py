"""Writes the kernel of one fused group."""

from __future__ import annotations

from ...compiler.ir.dims import dim
from ...compiler.ir.indexing import point
from ...compiler.ir.primitives import Conv, Pool
from ...compiler.ir.scalars import lift
from ...compiler.ir.substitution import Substitution
from ...compiler.lowering.group import Group
from ...compiler.lowering.loops import axes_of, merge
from ...compiler.lowering.maps import in_memory_order, offset_in
from ..cpu.machines import Machine
from .products import lower_conv, lower_matmul
from .results import lanes_for
from .windows import is_by_channel, lower_window


def lower_layer(group: Group, machine: Machine) -> bool:
    """Or declines, having written nothing."""
    anchor = group.fused.anchor
    if anchor is None or any(0 in x.shape for x in group.factors_of(anchor)) or 0 in anchor.type.shape:
        return False
    if isinstance(anchor.primitive, Conv | Pool) and is_by_channel(group, anchor):
        lower_window(group, anchor, machine)
        return True
    if not machine.microkernel(anchor.type.dtype.compute) or anchor.type.dtype.compute.bytes < 4:
        return False
    return (lower_conv if isinstance(anchor.primitive, Conv) else lower_matmul)(group, anchor, machine)


def lower_map(group: Group, machine: Machine) -> None:
    k, index = group.k, point(group.result.shape)
    offset = group.destination.offset(index)
    ordered = in_memory_order(axes_of(index, group.result.shape), offset)
    axes, (address, value) = merge(ordered, [lift(offset), group.result[index]])
    *outer, length = [axis.extent for axis in axes] or [dim(1)]
    with k.nest(outer) as position:
        for lanes in k.vectors(length, lanes_for(machine, value)):
            here = Substitution(dict(zip((axis.counter for axis in axes), (*position, lanes.index), strict=False)))
            k.store(group.destination.buffer, here.dim(offset_in(address)), here.expr(value), lanes.mask)
