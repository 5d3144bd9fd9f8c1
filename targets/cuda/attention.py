"""Chooses among the kernels for attention. Each has an online softmax, so the matrix of scores never exists."""

from __future__ import annotations

from ...compiler.ir import dims as d
from ...compiler.ir.dtypes import DType
from ...compiler.ir.fused import Step
from ...compiler.lowering.group import Group
from ...runtime.precision import Precision
from .attention_parts import AttentionParts
from .decoding import FEW_QUERIES, MOST_FEATURES, attend_in_splits
from .gpus import Gpu
from .scalar_attention import attend_on_scalar_cores
from .statements import GpuBuilder
from .tensor_attention import MOST_COLUMNS, attend_on_tensor_cores


def lower_attention(k: GpuBuilder, gpu: Gpu, precision: Precision, group: Group, anchor: Step) -> None:
    parts = AttentionParts.of(k, group, anchor)
    depth, features = parts.queries.depth.value, parts.features.value
    dtypes = {side.dtype for side in (parts.queries, parts.keys, parts.values)}
    narrow = gpu.tensor_core_type(dtypes.pop() if len(dtypes) == 1 else DType.f32, precision)
    may_split = features is not None and 0 < features <= MOST_FEATURES
    for is_decoding in k.either(d.at_most(parts.rows, FEW_QUERIES) if may_split else d.ZERO):
        if is_decoding:
            attend_in_splits(k, gpu, parts)
        elif narrow and depth and features and max(depth, features) <= MOST_COLUMNS:
            attend_on_tensor_cores(k, gpu, narrow, parts)
        else:
            attend_on_scalar_cores(k, gpu, parts)
