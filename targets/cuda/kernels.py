"""From fused groups to the GPU's kernels."""

from __future__ import annotations

from ...compiler.ir.attention import Attention
from ...compiler.ir.primitives import Conv, MatMul
from ...compiler.lowering.group import Group
from .attention import lower_attention
from .depthwise import lower_depthwise
from .gpus import Gpu
from .linear import conv_product, matmul_product
from .products import multiply
from .reductions import lower_rows
from .statements import GpuBuilder

TEMPLATES = frozenset({MatMul, Conv, Attention})


def lower_group(group: Group, gpu: Gpu, tf32: bool) -> None:
    """Of one with reductions."""
    assert isinstance(group.k, GpuBuilder)
    if not _lower_anchor(group.k, group, gpu, tf32):
        lower_rows(group.k, group)


def _lower_anchor(k: GpuBuilder, group: Group, gpu: Gpu, tf32: bool) -> bool:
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
        multiply(k, gpu, tf32, product)
    return product is not None
