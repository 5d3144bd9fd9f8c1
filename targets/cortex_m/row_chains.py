"""Several layers, a few rows at a time. Each keeps the latest rows of its result, and moves them up to make room."""

from __future__ import annotations

from ...compiler.ir import dims as d
from ...compiler.ir.fused import RowChain, paces_of
from ...compiler.lowering.group import Group, Rows
from ...compiler.lowering.storage import Strided
from ..cpu.chains import rows_from
from ..cpu.machines import Machine
from .layers import lower_layer
from .patches import copy


def lower_row_chain(group: Group, chain: RowChain, machine: Machine) -> None:
    k, paces = group.k, paces_of(chain.links)
    images, _, height, _ = chain.domain
    # The first steps only fill the pipeline.
    warm_up = max(0, *((pace.lead - 1) // pace.gained for pace in paces))
    with k.nest([images, warm_up + height]) as (image, step):
        received: Strided | None = None
        for link, pace in zip(chain.links, paces, strict=True):
            end, passed = (step - warm_up) * pace.gained + pace.lead, None
            if pace.kept:
                type = link.steps[-1].type
                row = type.shape[1] * type.shape[3]
                kept = k.scratch("rows", type.dtype, pace.kept * row)
                if pace.kept > pace.gained:
                    copy(k, machine, kept, k.pointer(kept, pace.gained * row), (pace.kept - pace.gained) * row)
                passed = rows_from(end - pace.kept, kept, type)
            # A stride may skip rows, which are then never computed.
            fresh = min(pace.gained, pace.kept or 1)
            first = k.bind(d.clamp(end - fresh, 0, link.domain[2]), "first")
            count = k.bind(d.clamp(d.minimum(end, link.domain[2]) - first, 0, fresh), "count")
            is_written = lower_layer(group.link(link, received, passed, Rows(image, first, count)), machine)
            assert is_written
            received = passed
