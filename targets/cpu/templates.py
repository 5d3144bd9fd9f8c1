"""Which templates may write the kernel of which primitive."""

from __future__ import annotations

from collections.abc import Callable

from ...compiler.ir.attention import Attention
from ...compiler.ir.fused import Chain, Step
from ...compiler.ir.graph import Primitive
from ...compiler.ir.halves import Demote
from ...compiler.ir.primitives import Conv, MatMul, Pool
from ...compiler.ir.siblings import Share
from ...compiler.ir.tied import Tied
from ...compiler.lowering.group import Group
from ...compiler.routines.tracing import Routine
from .attention import lower_attention
from .chains import lower_chain
from .conv import lower_conv
from .machines import Machine
from .matmul import lower_matmul
from .thin_products import lower_thin_product
from .windows import lower_window
from .winograd.template import lower_winograd

# The first that does not decline writes the kernel.
TEMPLATES: dict[type[Primitive], list[Callable[[Group, Step, Machine], bool]]] = {
    MatMul: [lower_thin_product, lower_matmul],
    Conv: [lower_window, lower_winograd, lower_conv],
    Pool: [lower_window],
    Attention: [lower_attention],
    # These need no choosing, and are listed so that the passes make them.
    Chain: [],
    Demote: [],
    Routine: [],
    Share: [],
    Tied: [],
}


def lower_anchor(group: Group, machine: Machine, compact: bool) -> bool:
    """`compact` rules out what buys speed with larger weights."""
    if isinstance(group.fused, Chain):
        lower_chain(group, group.fused, machine)
        return True
    anchor = group.fused.anchor
    if anchor is None:
        return False
    allowed = [
        template for template in TEMPLATES[type(anchor.primitive)] if not (compact and template is lower_winograd)
    ]
    return any(template(group, anchor, machine) for template in allowed)
