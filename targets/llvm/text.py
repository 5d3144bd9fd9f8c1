"""LLVM IR as text: typed operands, a module, and the nested scopes of a function."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ...compiler.ir.dtypes import DType
from ...runtime.abi import ALIGNMENT

# Half precision is only moved and converted, so it travels as its bits.
_NAMES = {DType.f32: "float", DType.f64: "double", DType.bool: "i1"}


def type_name(dtype: DType, width: int = 1) -> str:
    return vector_of(_NAMES.get(dtype) or f"i{8 * dtype.bytes}", width)


def vector_of(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def suffix(dtype: DType, width: int) -> str:
    """How an intrinsic's name spells a type."""
    element = dtype.name if dtype in (DType.f32, DType.f64) else type_name(dtype)
    return element if width == 1 else f"v{width}{element}"


@dataclass(frozen=True)
class Operand:
    """Formats as its type and its name, the way that most instructions want it."""

    name: str
    dtype: DType
    width: int = 1

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def literal(value: Any, dtype: DType = DType.i64, width: int = 1) -> Operand:
    if dtype in (DType.f32, DType.f64):
        text = "0x" + struct.pack(">d", float(value)).hex()
    elif dtype is DType.bool:
        text = "true" if value else "false"
    else:
        half = 1 << (8 * dtype.bytes - 1)
        bits = int(value.view(f"u{dtype.bytes}")) if dtype.compute is not dtype else int(value)
        text = str((bits + half) % (2 * half) - half)
    return Operand(text if width == 1 else f"splat ({type_name(dtype)} {text})", dtype, width)


@dataclass(frozen=True)
class Features:
    """What a CPU has instructions for. LLVM would call a library for the rest, and there is none.

    `index_type` is what an index that fits it is computed in. With `few_registers`, pointers that lie a fixed
    distance apart share one.
    """

    fma: bool
    half_conversions: bool
    narrowing_stores: bool = False
    bfloat_rounding: bool = False
    float_vector_comparisons: bool = True
    fixed_point_conversions: bool = True
    few_registers: bool = False
    index_type: DType = DType.i64
    stack_alignment: int = ALIGNMENT


class Module:
    def __init__(self, features: Features) -> None:
        self.features = features
        self.functions: list[str] = []
        self._declarations: dict[str, None] = {}
        self._strings: dict[str, str] = {}

    def declare(self, declaration: str) -> None:
        self._declarations[f"declare {declaration}"] = None

    def string(self, text: str) -> str:
        """Every byte is escaped, so a model's text can only ever be data."""
        if text not in self._strings:
            data = text.encode(errors="backslashreplace") + b"\0"
            self._strings[text] = name = f"@text{len(self._strings)}"
            escaped = "".join(f"\\{byte:02X}" for byte in data)
            self._declarations[f'{name} = private constant [{len(data)} x i8] c"{escaped}"'] = None
        return self._strings[text]

    def __str__(self) -> str:
        # Windows does not keep the bytes below the stack pointer, so there is no red zone.
        attributes = 'nounwind noinline noredzone "no-builtins" "no-jump-tables"="true" "probe-stack"="inline-asm"'
        return "\n".join([*self._declarations, *self.functions, f"attributes #0 = {{ {attributes} }}", ""])


@dataclass
class _Scope:
    is_branch: bool = False
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Any] = field(default_factory=dict)


class Body:
    """The instructions of a function. What is written into an outer scope runs before the inner ones begin.

    State lives in stack slots, which LLVM turns into registers; so there are no phi nodes to write.
    """

    def __init__(self, module: Module) -> None:
        self.module = module
        self._scopes, self._slots = [_Scope()], list[str]()
        self._current = self._scopes[0]
        self._serial = itertools.count()

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def behind_branches(self, depth: int) -> int:
        """The deepest scope that runs no more often than the one at `depth`."""
        while depth < self.depth and self._scopes[depth + 1].is_branch:
            depth += 1
        return depth

    def text(self) -> str:
        lines = self._slots + self._scopes[0].lines
        return "\n".join(line if line.endswith(":") else "  " + line for line in lines)

    def label(self, hint: str) -> str:
        return f"{hint}.{next(self._serial)}"

    def do(self, *lines: str) -> None:
        self._current.lines.extend(lines)

    def name(self, instruction: str) -> str:
        name = f"%t{next(self._serial)}"
        self.do(f"{name} = {instruction}")
        return name

    def value(self, instruction: str, dtype: DType, width: int = 1) -> Operand:
        return Operand(self.name(instruction), dtype, width)

    def slot(self, type: str, alignment: int | None = None) -> str:
        name = f"%slot{next(self._serial)}"
        self._slots.append(f"{name} = alloca {type}" + (f", align {alignment}" if alignment else ""))
        return name

    def intrinsic(self, name: str, result: str, *arguments: tuple[str, str] | Operand) -> str:
        """Calls llvm.`name`. An argument is an operand, or a type and a name."""
        pairs = [(x.type, x.name) if isinstance(x, Operand) else x for x in arguments]
        self.module.declare(f"{result} @llvm.{name}({', '.join(type for type, _ in pairs)})")
        call = f"call {result} @llvm.{name}({', '.join(map(' '.join, pairs))})"
        if result != "void":
            return self.name(call)
        self.do(call)
        return ""

    def opaque(self, pointer: str) -> str:
        """The same pointer, with its history hidden: strength reduction would compute it anew inside later loops."""
        return self.name(f'call ptr asm "", "=r,0"(ptr {pointer}) nounwind willreturn memory(none)')

    def hidden(self, x: Operand) -> Operand:
        """The same integer, of which LLVM knows nothing."""
        return self.value(f'call {x.type} asm "", "=r,0"({x}) nounwind willreturn memory(none)', x.dtype)

    def splat(self, x: Operand, width: int) -> Operand:
        if x.width == width:
            return x
        assert x.width == 1, f"vectors of {x.width} and {width} lanes meet"
        if not x.name.startswith("%"):
            return Operand(f"splat ({x})", x.dtype, width)
        one = self.value(f"insertelement {type_name(x.dtype, width)} poison, {x}, i32 0", x.dtype, width)
        return self.value(f"shufflevector {one}, {one.type} poison, <{width} x i32> zeroinitializer", x.dtype, width)

    def recall(self, key: Hashable) -> Any:
        return next((scope.known[key] for scope in reversed(self._scopes) if key in scope.known), None)

    def remember(self, key: Hashable, value: Any) -> None:
        """For the rest of the present scope."""
        self._current.known[key] = value

    @contextmanager
    def hoisted(self, depth: int) -> Iterator[None]:
        """Writes straight-line code into an enclosing scope."""
        inner, self._current = self._current, self._scopes[depth]
        yield
        self._current = inner

    @contextmanager
    def nested(self, is_branch: bool = False) -> Iterator[list[str]]:
        """Yields the lines of a new scope. The caller puts them in place once it has ended."""
        self._scopes.append(_Scope(is_branch))
        self._current = self._scopes[-1]
        yield self._current.lines
        self._scopes.pop()
        self._current = self._scopes[-1]

    @contextmanager
    def only_if(self, condition: Operand) -> Iterator[None]:
        with self.nested(is_branch=True) as lines:
            yield
        self.choose(condition, lines, [])

    def either(self, condition: Operand, *sides: Callable[[], Operand]) -> Operand:
        """The value of the first side if the condition holds, and otherwise of the second. Only that one runs."""
        blocks, result = [], ""
        for side in sides:
            with self.nested(is_branch=True) as lines:
                value = side()
                result = result or self.slot(value.type)
                self.do(f"store {value}, ptr {result}")
            blocks.append(lines)
        self.choose(condition, *blocks)
        return self.value(f"load {value.type}, ptr {result}", value.dtype, value.width)

    def choose(self, condition: Operand, then: list[str], otherwise: list[str]) -> None:
        yes, end = self.label("then"), self.label("end")
        no = self.label("else") if otherwise else end
        self.do(f"br {condition}, label %{yes}, label %{no}", f"{yes}:", *_ending(then, end))
        if otherwise:
            self.do(f"{no}:", *_ending(otherwise, end))
        self.do(f"{end}:")


def _ending(lines: list[str], label: str) -> list[str]:
    """With a jump to the label, unless they have left already."""
    return lines[:-1] if lines and lines[-1].startswith("dead.") else [*lines, f"br label %{label}"]
