"""Expressions as LLVM instructions."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from ...compiler.ir.dims import Dim, dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.expansions.operations import expand
from ...compiler.ir.expansions.quantizing import quantizing
from ...compiler.ir.expansions.shortcuts import shortcut
from ...compiler.ir.scalars import Expr
from ...compiler.kernel.ir import CALL, Variable
from ...runtime.abi import NUMBERS_PER_MESSAGE, CallField, Service, Status
from .accesses import Accesses
from .indices import Indices
from .instructions import across, any_lane, binary, convert, first_lane, lane_of, operate, shuffle, unscaled
from .text import Body, Operand, literal, type_name


class Expressions:
    def __init__(self, body: Body) -> None:
        self._body = body
        self.indices = Indices(body, self.evaluate)
        self.accesses = Accesses(body, self.indices)
        self.slots: dict[Variable, str] = {}
        self.fixed: dict[Variable, Operand] = {}  # Those that are never assigned need no slot.
        self.mask: Operand | None = None
        self._values: dict[Expr, Operand] = {}

    def begin_statement(self) -> None:
        """Memory and variables may have changed, so nothing that was evaluated still holds."""
        self._values = {}

    def evaluate(self, x: Expr) -> Operand:
        if x not in self._values:
            self._values[x] = self._evaluate(x)
        return self._values[x]

    def _evaluate(self, x: Expr) -> Operand:
        body, features = self._body, self._body.module.features
        match x.op:
            case "const":
                return literal(x.attr, x.dtype)
            case "index":
                return self.indices.truth(x.dims[0]) if x.dtype is DType.bool else self.indices.dim(x.dims[0])
            case "variable" if x.attr in self.fixed:
                return self.fixed[x.attr]
            case "variable":
                return body.value(f"load {type_name(x.dtype, x.width)}, ptr {self.slots[x.attr]}", x.dtype, x.width)
            case "load":
                return self.accesses.load(x.attr, x.dims[0], self.mask)
            case "address":
                return self.address(self.indices.pointer(x.attr, x.dims[0]))
            case "text":
                return self.address(body.module.string(x.attr))
            case "when":
                return self._when(x)
            case "fault":
                return self._fault(x)
        if (cheaper := shortcut(x)) is not None or (cheaper := quantizing(x)) is not None:
            return self.evaluate(cheaper)
        args = [self.evaluate(arg) for arg in x.args]
        if x.op == "cast" and (args[0].dtype, x.dtype) == (DType.f32, DType.bf16) and features.bfloat_rounding:
            return convert(body, args[0], x.dtype)
        if (expansion := expand(x, features.half_conversions)) is not None:
            return self.evaluate(expansion)
        match x.op:
            case "cast":
                return convert(body, args[0], x.dtype)
            case "bitcast":
                return body.value(f"bitcast {args[0]} to {type_name(x.dtype, args[0].width)}", x.dtype, args[0].width)
            case "truncate":
                floats = unscaled(body, args[0])
                return body.value(f"fptosi {floats} to {type_name(x.dtype, floats.width)}", x.dtype, floats.width)
            case "across":
                return across(body, x.attr, args[0])
            case "pick" if x.width == 1:
                return lane_of(body, args[0], literal(x.attr[0]))
            case "pick":
                return shuffle(body, args[0], args[-1], list(x.attr))
            case "instruction":
                result: Operand = x.attr.emit(body, *(body.splat(arg, x.width) for arg in args))
                return result
        return operate(body, x.op, *args)

    def address(self, pointer: str) -> Operand:
        return self._body.value(f"ptrtoint ptr {pointer} to i64", DType.i64)

    def pointer(self, address: Expr) -> str:
        if address.op == "address":
            return self.indices.pointer(address.attr, address.dims[0])
        return self._body.name(f"inttoptr {self.evaluate(address)} to ptr")

    def request(self, service: Service, *arguments: Operand) -> Operand:
        body = self._body
        table = self.pointer(CALL[CallField.TABLE])
        function = body.name(f"load ptr, ptr {body.name(f'getelementptr ptr, ptr {table}, i64 {service.value}')}")
        listed = "".join(f", {argument}" for argument in arguments)
        call = f"call i64 {function}(ptr {self.indices.pointer(CALL, dim(0))}{listed})"
        return body.value(f"{call} cold" if service is Service.FAIL else call, DType.i64)

    @contextmanager
    def under(self, condition: Operand) -> Iterator[None]:
        """What is written inside runs only if `condition` holds, for some lane that counts, and only for those."""
        with self._in_branch():
            if condition.width > 1:
                self.mask = condition = binary(self._body, "and", condition, self.mask) if self.mask else condition
            with self._body.only_if(any_lane(self._body, condition)):
                yield

    @contextmanager
    def _in_branch(self) -> Iterator[None]:
        """The code after a branch can use neither its values nor its mask."""
        outer = self.mask, self._values
        self._values = dict(self._values)
        yield
        self.mask, self._values = outer

    def _when(self, x: Expr) -> Operand:
        body, type = self._body, type_name(x.dtype, x.width)
        condition, sides = self.evaluate(x.args[0]), []
        if condition.width == 1 and all(side.op != "const" for side in x.args[1:]):
            return body.either(condition, *(functools.partial(self._aside, side, x.width) for side in x.args[1:]))
        for side, holds in zip(x.args[1:], (condition, operate(body, "not", condition)), strict=True):
            if side.op == "const":
                sides.append(self.evaluate(side))
                continue
            result = body.slot(type)
            body.do(f"store {type} poison, ptr {result}")
            with self.under(holds):
                body.do(f"store {body.splat(self.evaluate(side), x.width)}, ptr {result}")
            sides.append(body.value(f"load {type}, ptr {result}", x.dtype, x.width))
        return operate(body, "select", condition, *sides)

    def _aside(self, x: Expr, width: int) -> Operand:
        with self._in_branch():
            return self._body.splat(self.evaluate(x), width)

    def _fault(self, x: Expr) -> Operand:
        body = self._body
        culprit = first_lane(body, self.mask) if self.mask else literal(0)
        padded: list[Dim] = [*x.dims, *[dim(0)] * (NUMBERS_PER_MESSAGE - len(x.dims))]
        numbers = [lane_of(body, self.indices.dim(number), culprit) for number in padded]
        text = self.address(body.module.string(x.attr)) if isinstance(x.attr, str) else self.indices.dim(x.attr.dim)
        self.request(Service.FAIL, literal(Status.BAD_INPUT), text, *numbers)
        return literal(x.dtype.numpy.type(0), x.dtype)
