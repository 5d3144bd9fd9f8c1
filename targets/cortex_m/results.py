"""How sums become results. They wait on the stack, so that one loop holds the only copy of an epilogue."""

from __future__ import annotations

from collections.abc import Callable

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim, Index
from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import Computed, Expr, walk
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import Buffer
from ...compiler.lowering.group import Group
from ..cpu.machines import Machine

# How many wait, for each row.
STAGED = 32
# A short epilogue would spend a quarter of its instructions on its loop.
_UNROLL = 4
_MOST_TERMS_TO_UNROLL = 24
# Helium lacks these, or they take 64-bit lanes.
_SCALAR_OPERATIONS = {"pow", "sin", "cos", "tan", "rem", "fault"}


def lanes_for(machine: Machine, value: Expr) -> int:
    """One, where vectors would only be taken apart again."""

    def needs_scalars(term: object) -> bool:
        if isinstance(term, Expr):
            return term.op in _SCALAR_OPERATIONS or term.dtype.bytes > 4 or term.dtype is DType.f16
        return isinstance(term, Computed)

    return 1 if any(map(needs_scalars, walk(value))) else machine.lanes(DType.f32)


def part_of(whole: Dim, size: int, number: Dim) -> Dim:
    """The length of one of the parts that it is cut into."""
    return d.dim(size) if whole % size == 0 else d.minimum(size, whole - number * size)


def stage(k: KernelBuilder, staged: Buffer, start: Dim, sums: list[Expr]) -> None:
    for number, total in enumerate(sums):
        k.store(staged, start + number * total.width + d.lane(total.width), total)


def store_results(
    group: Group, machine: Machine, staged: Buffer, first: Dim, count: Dim, index: Callable[[Dim], Index]
) -> None:
    """Of the `count` sums from the `first`. `index` places one in the group's domain, from its number among them."""
    width = lanes_for(machine, group.value)
    is_short = sum(isinstance(term, Expr) for term in walk(group.value)) <= _MOST_TERMS_TO_UNROLL
    if width == 1 and is_short and count % _UNROLL == 0:
        with group.k.loop(0, count // _UNROLL) as trip:
            for number in (trip * _UNROLL + offset for offset in range(_UNROLL)):
                group.store(index(number), staged[first + number], d.dim(1))
        return
    for lanes in group.k.vectors(count, width):
        group.store(index(lanes.index), staged[first + lanes.index], lanes.mask)
