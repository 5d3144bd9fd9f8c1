"""LLVM's intrinsics on masks, for a machine that has none.

LLVM would branch for each lane, and aborts on a mask of 32 or more. These are inlined, so a constant mask folds.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import NamedTuple

_DECLARATION = re.compile(r"^declare .* @llvm\.((masked\.\w+|vector\.reduce\.or)\.v(\d+)([fi]\d+)[\w.]*)\(.*\n", re.M)
_MASK_BITS = re.compile(r"bitcast <(\d+) x i1> (%[\w.]+) to i\1$", re.MULTILINE)
_REGISTER_BITS = 128


class _Vector(NamedTuple):
    """`suffix` is the element's type as an intrinsic's name spells it."""

    lanes: int
    suffix: str

    def __str__(self) -> str:
        return self.of(self.element)

    @property
    def element(self) -> str:
        return {"f32": "float", "f64": "double"}.get(self.suffix, self.suffix)

    @property
    def name(self) -> str:
        return f"v{self.lanes}{self.suffix}"

    @property
    def mask(self) -> str:
        return self.of("i1")

    def of(self, element: str) -> str:
        return f"<{self.lanes} x {element}>"

    def part(self, element: str, value: str, start: int, count: int) -> str:
        lanes = ", ".join(f"i32 {lane}" for lane in range(start, start + count))
        return f"shufflevector {self.of(element)} {value}, {self.of(element)} poison, <{count} x i32> <{lanes}>"


def without_mask_intrinsics(source: str) -> str:
    definitions: dict[str, None] = {}
    for declaration, name, kind, lanes, suffix in [(x[0], *x.groups()) for x in _DECLARATION.finditer(source)]:
        source = source.replace(declaration, "").replace(f"@llvm.{name}(", f"@{name}(")
        definitions |= dict.fromkeys(_WRITERS[kind](name, _Vector(int(lanes), suffix)))
    for lanes in dict.fromkeys(x[1] for x in _MASK_BITS.finditer(source)):
        definitions[_bits(_Vector(int(lanes), "i1"))] = None
    return _MASK_BITS.sub(r"call i\1 @bits.v\1i1(<\1 x i1> \2)", source) + "".join(definitions)


def _function(head: str, *lines: str, attributes: str = "alwaysinline") -> str:
    return "\n  ".join([f"define internal {head} {attributes} {{", *lines]) + "\n}\n"


def _load(name: str, v: _Vector) -> list[str]:
    """Reads every lane: nothing in the memory is protected, and its end is kept clear. LLVM must not see that."""
    definition = _function(
        f"{v} @{name}(ptr %place, {v.mask} %mask, {v} %otherwise)",
        '%anywhere = call ptr asm "", "=r,0"(ptr %place) nounwind willreturn memory(none)',
        f"%all = load {v}, ptr %anywhere, align 1",
        f"%result = select {v.mask} %mask, {v} %all, {v} %otherwise",
        f"ret {v} %result",
    )
    return [definition]


def _aimed(v: _Vector) -> list[str]:
    """Lines that point the lanes outside the mask at a spare place."""
    return [
        "%spare = alloca i64",
        f"%first = insertelement {v.of('ptr')} poison, ptr %spare, i32 0",
        f"%spares = shufflevector {v.of('ptr')} %first, {v.of('ptr')} poison, {v.of('i32')} zeroinitializer",
        f"%aimed = select {v.mask} %mask, {v.of('ptr')} %places, {v.of('ptr')} %spares",
    ]


def _gather(name: str, v: _Vector) -> list[str]:
    definition = _function(
        f"{v} @{name}({v.of('ptr')} %places, {v.mask} %mask, {v} %otherwise)",
        *_aimed(v),
        f"%all = call {v} @llvm.{name}({v.of('ptr')} align 1 %aimed, {v.mask} splat (i1 true), {v} poison)",
        f"%result = select {v.mask} %mask, {v} %all, {v} %otherwise",
        f"ret {v} %result",
    )
    return [definition]


def _scatter(name: str, v: _Vector) -> list[str]:
    definition = _function(
        f"void @{name}({v} %values, {v.of('ptr')} %places, {v.mask} %mask)",
        *_aimed(v),
        f"call void @llvm.{name}({v} %values, {v.of('ptr')} align 1 %aimed, {v.mask} splat (i1 true))",
        "ret void",
    )
    return [definition]


def _store(name: str, v: _Vector) -> list[str]:
    """A register at a time. One that is only partly stored goes to a function, which takes less room."""
    register = _Vector(math.gcd(v.lanes, _REGISTER_BITS // int(v.suffix[1:])), v.suffix)
    bits = f"i{register.lanes}"
    lines = []
    for n in range(0, v.lanes, register.lanes):
        lines += [
            f"%values{n} = {v.part(v.element, '%values', n, register.lanes)}",
            f"%mask{n} = {v.part('i1', '%mask', n, register.lanes)}",
            f"%place{n} = getelementptr {v.element}, ptr %place, i32 {n}",
            f"%bits{n} = bitcast {register.mask} %mask{n} to {bits}",
            f"switch {bits} %bits{n}, label %some{n} [{bits} -1, label %all{n} {bits} 0, label %done{n}]",
            f"all{n}: store {register} %values{n}, ptr %place{n}, align 1",
            f"br label %done{n}",
            f"some{n}: call void @some.{register.name}({register} %values{n}, ptr %place{n}, {bits} %bits{n})",
            f"br label %done{n}",
            f"done{n}:",
        ]
    store = f"llvm.masked.store.{register.name}.p0"
    some = _function(
        f"void @some.{register.name}({register} %values, ptr %place, {bits} %bits)",
        f"%mask = bitcast {bits} %bits to {register.mask}",
        f"call void @{store}({register} %values, ptr align 1 %place, {register.mask} %mask)",
        "ret void",
        attributes="#0",
    )
    return [some, _function(f"void @{name}({v} %values, ptr %place, {v.mask} %mask)", *lines, "ret void")]


def _any(name: str, v: _Vector) -> list[str]:
    head = f"i1 @{name}({v} %mask)"
    lines = []
    value = "%mask"
    while v.lanes > 4 and v.lanes % 2 == 0:
        half = _Vector(v.lanes // 2, v.suffix)
        lines += [
            f"%low{half.lanes} = {v.part('i1', value, 0, half.lanes)}",
            f"%high{half.lanes} = {v.part('i1', value, half.lanes, half.lanes)}",
            f"%either{half.lanes} = or {half} %low{half.lanes}, %high{half.lanes}",
        ]
        value = f"%either{half.lanes}"
        v = half
    lines += [f"%result = call i1 @llvm.vector.reduce.or.{v.name}({v} {value})", "ret i1 %result"]
    return [_function(head, *lines)]


def _bits(v: _Vector) -> str:
    """Only a run that fails asks which lanes are set."""
    word = f"i{v.lanes}"
    weights = ", ".join(f"i64 u0x{1 << lane:X}" for lane in range(v.lanes))
    return _function(
        f"{word} @bits.{v.name}({v} %mask)",
        f"%weighted = select {v} %mask, {v.of('i64')} <{weights}>, {v.of('i64')} zeroinitializer",
        f"%sum = call i64 @llvm.vector.reduce.add.v{v.lanes}i64({v.of('i64')} %weighted)",
        f"%result = {'bitcast' if v.lanes == 64 else 'trunc'} i64 %sum to {word}",
        f"ret {word} %result",
        attributes="#0",
    )


_WRITERS: dict[str, Callable[[str, _Vector], list[str]]] = {
    "masked.load": _load,
    "masked.store": _store,
    "masked.gather": _gather,
    "masked.scatter": _scatter,
    "vector.reduce.or": _any,
}
