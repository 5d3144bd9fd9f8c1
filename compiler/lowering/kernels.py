"""From fused groups to kernels."""

from __future__ import annotations

from ..ir import dims as d
from ..ir.dims import Shape, Symbol
from ..ir.fused import Fused
from ..ir.graph import leaves_in, substituted
from ..ir.scalars import lift
from ..ir.substitution import Substitution
from ..ir.terms import of_kind
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Kernel, Launch, Let
from .group import Group, Operand
from .maps import write
from .reductions import lower_reductions
from .target import Target

_Key = tuple[Fused, tuple[Operand, ...], Shape]


class Kernels:
    """Lowers each distinct group once, so that repeated layers share their code."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._lowered: dict[_Key, Kernel] = {}
        self._by_form: dict[_Key, tuple[Kernel, list[Symbol]]] = {}

    def lower(self, fused: Fused, operands: tuple[Operand, ...], result_strides: Shape) -> Kernel:
        key = fused, operands, result_strides
        if key not in self._lowered:
            form, symbols = _anonymous(key)
            if form in self._by_form and self._target.is_vectorised:
                self._lowered[key] = _renaming(*self._by_form[form], symbols)
            else:
                self._lowered[key] = self._write(*key)
                self._by_form[form] = self._lowered[key], symbols
        return self._lowered[key]

    def _write(self, fused: Fused, operands: tuple[Operand, ...], result_strides: Shape) -> Kernel:
        group = Group(self._target.builder(fused.kind), fused, operands, result_strides)
        self._target.bind(group)
        if not fused.reductions:
            write(group.k, group.destination, group.result, self._target.is_vectorised)
        elif not self._target.lower_anchor(group):
            lower_reductions(group, self._target.is_vectorised)
        return group.k.finish()


def _anonymous(key: _Key) -> tuple[_Key, list[Symbol]]:
    """With its symbols named by their order. Each layer of a decoder has its own symbols for its cache's length."""
    shapes = [extent for operand in key[1] for extent in operand.type.shape]
    found = dict.fromkeys(symbol for part in (*shapes, key) for symbol in of_kind(Symbol, leaves_in(part)))
    symbols = [symbol for symbol in found if symbol.limit is None]
    names = {x: x.name for x in found} | {x: f"symbol{number}" for number, x in enumerate(symbols)}
    return substituted(key, Substitution({x.dim: d.symbol(names[x], x.low, x.high) for x in found})), symbols


def _renaming(kernel: Kernel, its_symbols: list[Symbol], symbols: list[Symbol]) -> Kernel:
    """A kernel that only launches another with its symbols standing for these."""
    k, pairs = KernelBuilder(kernel.name), list(zip(its_symbols, symbols, strict=True))
    for old, value in [(old, k.let(lift(new.dim))) for old, new in pairs if old is not new]:
        k.emit(Let(old, value))
    k.emit(Launch(kernel, tuple(x.address() if x in kernel.free else lift(0) for x in kernel.buffers)))
    renamed = Substitution({old.dim: new.dim for old, new in pairs})
    scratch = {buffer: renamed.dim(size) for buffer, size in kernel.scratch.items()}
    return Kernel(kernel.name, kernel.buffers, k.finish().body, scratch, kernel.packed)
