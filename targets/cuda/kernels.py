"""From fused groups to the GPU's kernels."""

from __future__ import annotations

from ...compiler.ir.attention import Attention
from ...compiler.ir.dims import Shape
from ...compiler.ir.fused import Fused
from ...compiler.ir.primitives import Conv, MatMul
from ...compiler.kernel.ir import Kernel
from ...compiler.lowering.group import Group, Operand
from ...compiler.lowering.kernels import Kernels
from ...compiler.lowering.maps import write
from ...compiler.lowering.target import Target
from .attention import lower_attention
from .depthwise import lower_depthwise
from .gpus import Gpu
from .linear import conv_product, matmul_product
from .products import multiply
from .reductions import lower_rows
from .statements import GpuBuilder

TEMPLATES = frozenset({MatMul, Conv, Attention})


class GpuKernels(Kernels):
    def __init__(self, target: Target, gpu: Gpu, tf32: bool) -> None:
        super().__init__(target)
        self._gpu, self._tf32 = gpu, tf32

    def _write(self, fused: Fused, operands: tuple[Operand, ...], result_strides: Shape) -> Kernel:
        k = GpuBuilder(fused.kind)
        group = Group(k, fused, operands, result_strides)
        if not fused.reductions:
            write(k, group.destination, group.result, vectorised=False)
        elif not self._lower_anchor(k, group):
            lower_rows(k, group)
        return k.finish()

    def _lower_anchor(self, k: GpuBuilder, group: Group) -> bool:
        if (anchor := group.fused.anchor) is None:
            return False
        match anchor.primitive:
            case Attention():
                lower_attention(k, group, anchor)
                return True
            case Conv() if lower_depthwise(k, group, anchor):
                return True
            case Conv():
                product = conv_product(k, group, anchor)
            case MatMul():
                product = matmul_product(k, group, anchor)
            case _:
                return False
        if product:
            multiply(k, self._gpu, self._tf32, product)
        return product is not None
