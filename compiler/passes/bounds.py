"""Holds named dims of the inputs to ranges, so that the memory of a run can be bounded."""

from __future__ import annotations

from collections.abc import Mapping

from ...runtime.abi import NUMBER_MARK
from ...runtime.errors import Error
from ..ir import dims as d
from ..ir.control import Check, Inputs
from ..ir.dims import Dim
from ..ir.graph import Node, Region
from ..ir.scalars import Message
from ..ir.types import TensorType


def bound_inputs(graph: Region, bounds: Mapping[str, range]) -> dict[Dim, range]:
    """Checks them at the start of every run, and returns the range of each extent that has one."""
    entry = graph.nodes[0]
    assert isinstance(entry.primitive, Inputs)
    named = [
        (port.name, axis, name, extent)
        for port, value in zip(entry.primitive.ports, entry.outputs, strict=True)
        if isinstance(value.type, TensorType)
        for axis, (name, extent) in enumerate(zip(port.dims or (), value.shape, strict=False))
        if isinstance(name, str)
    ]
    names = sorted({name for _, _, name, _ in named})
    if unknown := [name for name in bounds if name not in names]:
        raise Error(f"no input has an open dim named {unknown[0]!r}; the open dims are {names}")
    checks, ranges = [], {}
    for port, axis, name, extent in named:
        if sizes := bounds.get(name):
            text = f"input {port!r} has an extent of {NUMBER_MARK} on axis {axis}, "
            text += f"but the model was compiled for {name}={sizes[0]}..{sizes[-1]}"
            checks.append(Check(d.within(extent - sizes.start, len(sizes)), Message(text, (extent,))))
            ranges[extent] = sizes
    graph.nodes[1:1] = [Node(check, (), (), ()) for check in checks]
    return ranges
