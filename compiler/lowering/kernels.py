"""From fused groups to kernels."""

from __future__ import annotations

from ..ir.dims import Shape
from ..ir.fused import Fused
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Kernel
from .group import Group, Operand
from .maps import write
from .reductions import lower_reductions
from .target import Target


class Kernels:
    """Lowers each distinct group once, so that repeated layers share their code."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._lowered: dict[tuple[Fused, tuple[Operand, ...], Shape], Kernel] = {}

    def lower(self, fused: Fused, operands: tuple[Operand, ...], result_strides: Shape) -> Kernel:
        key = fused, operands, result_strides
        if key not in self._lowered:
            group = Group(KernelBuilder(fused.kind), *key)
            if not fused.reductions:
                write(group.k, group.destination, group.result, self._target.is_vectorised)
            elif not (fused.anchor and self._target.lower_anchor(group)):
                lower_reductions(group, self._target.is_vectorised)
            self._lowered[key] = group.k.finish()
        return self._lowered[key]
