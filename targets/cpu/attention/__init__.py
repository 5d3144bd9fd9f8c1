"""Attention in one kernel. The score matrix never exists whole, so memory grows linearly with the length."""

from __future__ import annotations

from ....compiler.ir.attention import Attention
from ....compiler.ir.fused import Step
from ....compiler.lowering.group import Group
from ..machines import Machine
from .decoding import Decoding, has_few_queries
from .prompts import Prompt
from .scaled import ScaledPrompt, is_worth_scaling


def lower_attention(group: Group, anchor: Step, machine: Machine) -> bool:
    attention, operands = anchor.primitive, group.operands_of(anchor)
    assert isinstance(attention, Attention)
    prompt = ScaledPrompt if is_worth_scaling(attention, operands[0], operands[1], machine) else Prompt
    for is_decoding in group.k.either(has_few_queries(*operands[:2])):
        (Decoding if is_decoding else prompt)(group, attention, operands, machine).write()
    return True
