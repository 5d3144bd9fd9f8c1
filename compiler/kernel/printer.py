"""Kernels as text."""

from __future__ import annotations

from collections.abc import Iterator

from ..ir.scalars import Expr, make, walk
from . import ir


def print_kernel(kernel: ir.Kernel) -> str:
    def describe(buffer: ir.Buffer) -> str:
        size = f"[{kernel.scratch[buffer]}]" if buffer in kernel.scratch else "*"
        return f"{buffer.name}: {buffer.dtype}{size}"

    parameters = [*map(describe, kernel.buffers), *(symbol.name for symbol in kernel.symbols)]
    return "\n".join([f"kernel {kernel.name}({', '.join(parameters)}):", *_block(kernel.body), ""])


def _block(block: ir.Block) -> Iterator[str]:
    for statement in block:
        yield from ("    " + line for line in _statement(statement))


def _statement(s: ir.Statement) -> Iterator[str]:
    match s:
        case ir.Declare():
            yield from _with_value(f"var {s.target.name}{f'<{s.target.width}>' * (s.target.width > 1)} = ", s.value)
        case ir.Let():
            yield from _with_value(f"let {s.target.name} = ", s.value)
        case ir.Point():
            yield f"{s.target.name}: {s.target.dtype}* = {s.address}"
        case ir.Local():
            yield f"{s.target.name}: {s.target.dtype}[{s.size}]"
        case ir.Request():
            yield f"var {s.target.name} = runtime.{s.service.name.lower()}({', '.join(map(str, s.arguments))})"
        case ir.Assign():
            yield from _with_value(f"{s.variable.name} = ", s.value)
        case ir.Store():
            yield from _with_value(f"{s.buffer.name}[{s.offset}]{f' if {s.mask}' * (s.mask != 1)} = ", s.value)
        case ir.Prefetch():
            yield f"prefetch {s.address}"
        case ir.Evaluate():
            yield str(s.value)
        case ir.For():
            yield f"for {s.counter} in {s.start}..{s.stop}{f' by {s.step}' * (s.step != 1)}:"
        case ir.Parallel():
            yield f"parallel {s.counter} in 0..{s.count} on {s.worker}:"
        case ir.Branch():
            yield f"if {s.condition}:"
        case ir.Launch():
            yield f"{s.kernel.name}({', '.join(map(str, s.addresses + s.arguments))})"
        case _:
            yield type(s).__name__.lower()
    for number, block in enumerate(s.blocks):
        if number and block:
            yield "else:"
        yield from _block(block)


def _with_value(head: str, value: Expr) -> Iterator[str]:
    """Shared parts get names, since printing a DAG as a tree can take exponential space."""
    uses = [arg for term in walk(value) if isinstance(term, Expr) for arg in term.args if arg.args]
    named: dict[Expr, Expr] = {}
    lines: list[str] = []

    def shorten(x: Expr) -> Expr:
        if x in named or not x.args:
            return named.get(x, x)
        short = make(x.op, x.dtype, tuple(map(shorten, x.args)), x.dims, x.attr)
        if uses.count(x) > 1:
            named[x] = ir.Variable(f"t{len(named)}", x.dtype, x.width).value
            lines.append(f"    where {named[x]} = {short}")
        return named.get(x, short)

    yield head + str(shorten(value))
    yield from lines
