"""Rewrites kernels for one core with short vectors or none.

Generic kernels have 16 lanes, which fixes the order of their sums. Unrolled, those would fill the flash. So each vector
becomes an array on the stack, and each statement a loop over the lanes, and the bits stay the same.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import fields, replace

from ...compiler.ir import dims as d
from ...compiler.ir.dims import ZERO, Dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import Expr, find, lift, when
from ...compiler.ir.substitution import Substitution
from ...compiler.ir.terms import Term
from ...compiler.kernel import ir
from ...compiler.kernel.ir import Block, Buffer, Kernel, Statement, Variable
from ..cpu.machines import Machine
from .requantizing import requantized

_ALL = d.dim(1)


def for_one_core(entry: Kernel, machine: Machine) -> Kernel:
    @functools.cache
    def rewritten(kernel: Kernel) -> Kernel:
        body = _each(kernel.body, serial)
        if not _vectors_fit(body, machine):
            body = _each(body, _Lanewise().rewrite)
        body = _each(body, lambda statement: [_substituted(statement, Substitution(rule=requantized))])
        return Kernel(kernel.name, kernel.buffers, body, kernel.scratch, kernel.packed)

    def serial(s: Statement) -> Block:
        match s:
            case ir.Parallel():
                return [ir.Let(s.worker, lift(0)), ir.For(s.counter, ZERO, s.count, 1, body=s.body)]
            case ir.Prefetch():
                return []
            case ir.Launch():
                arguments = dict(zip(s.kernel.symbols, s.arguments, strict=True))
                callee = rewritten(s.kernel)
                return [ir.Launch(callee, s.addresses, tuple(arguments[symbol] for symbol in callee.symbols))]
        return [s]

    return rewritten(entry)


def _each(block: Block, rewrite: Callable[[Statement], Block]) -> Block:
    """Inner statements are rewritten before the one that holds them."""

    def inner_first(s: Statement) -> Statement:
        return replace(s, **{name: _each(x, rewrite) for name, x in vars(s).items() if isinstance(x, list)})

    return [new for statement in block for new in rewrite(inner_first(statement))]


def _substituted(s: Statement, substitution: Substitution) -> Statement:
    def changed(part: object) -> object:
        match part:
            case Expr():
                return substitution.expr(part)
            case Dim():
                return substitution.dim(part)
            case tuple():
                return tuple(map(changed, part))
        return part

    return replace(s, **{field.name: changed(getattr(s, field.name)) for field in fields(s)})


def _vectors_fit(body: Block, machine: Machine) -> bool:
    """Only templates use an instruction, and they choose their vectors themselves."""
    parts = [part for statement in ir.statements(body) for part in statement.parts()]
    if find("instruction", *(part for part in parts if isinstance(part, Term))):
        return True
    vectors = [part for part in parts if isinstance(part, Expr | Variable | Dim) and part.width > 1]
    widths = {machine.lanes(DType.f32)} | {x.width for x in vectors if _is_copied(x, machine)}
    return all(x.width in widths for x in vectors)


def _is_copied(x: Expr | Variable | Dim, machine: Machine) -> bool:
    return isinstance(x, Expr) and x.op == "load" and x.dtype is DType.u8 and x.width == machine.vector_bytes > 4


class _Lanewise:
    def __init__(self) -> None:
        self._arrays: dict[Variable, Buffer] = {}
        self._serial = itertools.count()
        self._before: Block = []

    def rewrite(self, original: Statement) -> Block:
        self._before = []
        s = _substituted(original, Substitution(rule=self._without_vector_registers))
        match s:
            case ir.Declare(variable, value) if variable.width > 1:
                own = [
                    ir.Local(self._array(variable), variable.width),
                    _fill(self._array(variable), value, variable.width),
                ]
            case ir.Assign(variable, value) if variable.width > 1:
                own = [_fill(self._array(variable), value, variable.width)]
            case ir.Store() if (width := max(s.offset.width, s.value.width, s.mask.width)) > 1:
                own = [_for_each_lane(replace(s, value=self._before_any_store(s)), width)]
            case ir.Evaluate(value) if value.width > 1:
                own = [_for_each_lane(s, value.width)]
            case _:
                own = [s]
        return [*self._before, *own]

    def _array(self, variable: Variable) -> Buffer:
        return self._arrays.setdefault(variable, Buffer(f"{variable.name}_lanes", variable.dtype))

    def _held(self, *vectors: Expr) -> Buffer:
        """A new array with their lanes, end to end."""
        array = Buffer(f"lanes_{next(self._serial)}", vectors[0].dtype)
        width = max(vector.width for vector in vectors)
        self._before.append(ir.Local(array, width * len(vectors)))
        self._before += [_fill(array, vector, width, number * width) for number, vector in enumerate(vectors)]
        return array

    def _without_vector_registers(self, x: Expr) -> Expr | None:
        if x.op == "variable" and x.width > 1:
            return self._array(x.attr)[d.lane(x.width)]
        if x.op == "across":
            array = self._held(*x.args)
            for half in _halves(x.args[0].width):
                low, high = array[d.lane(half)], array[half + d.lane(half)]
                self._before.append(_fill(array, low.apply(x.attr, low, high), half))
            return array[0]
        if x.op == "pick":
            array = self._held(*x.args)
            return self._held(*(array[lane] for lane in x.attr))[d.lane(x.width)]
        return None

    def _before_any_store(self, s: ir.Store) -> Expr:
        """Its value, such that no lane sees what an earlier one has stored."""
        if all(load.attr is not s.buffer for load in find("load", s.value)):
            return s.value
        value = s.value if s.mask == 1 else when(s.mask, s.value, 0)
        return self._held(value)[d.lane(value.width)]


def _halves(width: int) -> Iterator[int]:
    while width := width // 2:
        yield width


def _fill(array: Buffer, value: Expr, width: int, start: int = 0) -> Statement:
    return _for_each_lane(ir.Store(array, start + d.lane(width), value, _ALL), width)


def _for_each_lane(s: Statement, width: int) -> Statement:
    if width == 1:
        return s
    lane = d.counter("each_lane", width)
    return ir.For(lane.symbol, ZERO, d.dim(width), 1, body=[_substituted(s, Substitution({d.lane(width): lane}))])
