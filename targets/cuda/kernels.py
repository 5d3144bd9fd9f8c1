"""From fused groups to the GPU's kernels."""

from __future__ import annotations

from collections.abc import Sequence

from ...compiler.ir.attention import Attention
from ...compiler.ir.primitives import Conv, MatMul, Product
from ...compiler.lowering.group import Group
from .attention import lower_attention
from .depthwise import lower_depthwise
from .gpus import Gpu
from .linear import conv_contraction, matmul_contraction
from .products import lower_contraction
from .reductions import lower_rows
from .statements import GpuBuilder

TEMPLATES = frozenset({MatMul, Conv, Attention})


def lower_group(group: Group, gpus: Sequence[Gpu]) -> None:
    """Of one with reductions. `gpus` has one of each generation."""
    assert isinstance(group.k, GpuBuilder)
    if not _lower_anchor(group.k, group, gpus):
        lower_rows(group.k, group)


def _lower_anchor(k: GpuBuilder, group: Group, gpus: Sequence[Gpu]) -> bool:
    if (anchor := group.fused.anchor) is None:
        return False
    match anchor.primitive:
        case Attention() as attention:
            for gpu in k.for_each(gpus):
                lower_attention(k, gpu, attention.precision, group, anchor)
            return True
        case Conv() if lower_depthwise(k, group, anchor):
            return True
        case Conv():
            contraction = conv_contraction(k, group, anchor)
        case MatMul():
            contraction = matmul_contraction(k, group, anchor)
        case _:
            return False
    if contraction is None:
        return False
    assert isinstance(anchor.primitive, Product)
    lower_contraction(k, gpus, anchor.primitive.precision, contraction)
    return True
