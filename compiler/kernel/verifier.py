"""Checks a kernel before a target sees it, since LLVM answers some faults by ending the process."""

from __future__ import annotations

from ..ir.dims import Symbol
from ..ir.dtypes import DType
from . import ir


class InvalidKernel(AssertionError):
    """A fault of the compiler, not of the model."""


def verify(kernel: ir.Kernel) -> None:
    if unbound := kernel.free - {*kernel.buffers, *kernel.symbols}:
        raise InvalidKernel(f"{kernel.name} uses {sorted(leaf.name for leaf in unbound)} outside their scope")
    if counters := [x for x in kernel.symbols if x.limit is not None]:
        raise InvalidKernel(f"{kernel.name} uses the counter {counters[0]} outside its loop")
    for statement in ir.statements(kernel.body):
        if fault := _fault(statement):
            raise InvalidKernel(f"{kernel.name}: {fault}")
    _require_single_definitions(kernel.body, set())


def _require_single_definitions(block: ir.Block, visible: set[Symbol]) -> None:
    """Targets remember what they have computed from a symbol, so a second value would be missed."""
    own = []
    for statement in block:
        if isinstance(statement, ir.Let):
            if statement.target in visible:
                raise InvalidKernel(f"{statement.target.name} is defined twice")
            visible.add(statement.target)
            own.append(statement.target)
        for inner in statement.blocks:
            _require_single_definitions(inner, visible)
    visible.difference_update(own)


def _fault(s: ir.Statement) -> str:
    match s:
        case ir.Declare(variable, value) | ir.Assign(variable, value):
            if value.dtype is not variable.dtype or value.width not in (1, variable.width):
                return f"{variable.name} cannot hold {value.width} of {value.dtype}"
        case ir.Store():
            if s.value.dtype is not s.buffer.dtype or len({s.value.width, s.offset.width, s.mask.width} - {1}) > 1:
                return f"a store to {s.buffer.name} mixes types or widths"
        case ir.Branch() if s.condition.width > 1 or s.condition.dtype is not DType.bool:
            return "a branch needs one truth value"
        case ir.For() if max(s.start.width, s.stop.width) > 1 or s.step < 1:
            return "a loop needs scalar bounds and a positive step"
        case ir.Parallel():
            inside, outside = list(ir.statements(s.body)), ir.free_leaves(s.body)
            if any(isinstance(x, ir.Assign) and x.variable in outside for x in inside):
                return "a parallel loop assigns a variable from outside it"
            if any(isinstance(x, ir.Parallel | ir.Return) for x in inside):
                return "a parallel loop holds another, or a return"
        case ir.Launch() if len(s.addresses) != len(s.kernel.buffers):
            return f"{s.kernel.name} is launched with the wrong number of buffers"
    return ""
