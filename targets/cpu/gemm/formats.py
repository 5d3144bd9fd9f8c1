"""Chooses a micro-kernel for a product, and stores the operands as it reads them."""

from __future__ import annotations

from ....compiler.ir.dims import Dim
from ....compiler.ir.dtypes import DType
from ....compiler.lowering.group import Bindings
from .bfloats import as_bfloats
from .blockwise import as_blockwise
from .bytes import as_bytes
from .operands import Factors, Operands, in_words, store_words
from .panels import panels_of
from .scaled import as_scaled
from .schedule import Core, Schedule
from .weight_only import as_weight_only


def prepare(bindings: Bindings, core: Core, factors: Factors) -> Operands:
    """A format that declines has written nothing."""
    for as_format in (as_bytes, as_blockwise, as_weight_only, _as_shorts, as_bfloats, as_scaled):
        if operands := as_format(bindings, core, factors):
            return operands
    schedule = plain_schedule(core, factors.accumulator, factors.columns)
    right = factors.right.widened(factors.accumulator)
    return Operands(schedule, factors.floats(), panels_of(bindings, right, schedule.nr, factors.tap_rank + 1))


def plain_schedule(core: Core, dtype: DType, columns: Dim | None = None) -> Schedule:
    """For operands of the accumulator's own type."""
    microkernel = core.microkernel(dtype)
    assert microkernel
    return core.schedule(microkernel, columns)


def _as_shorts(bindings: Bindings, core: Core, factors: Factors) -> Operands | None:
    """Integers of 16 bits, two to a word. Their sums are exact."""
    microkernel = core.microkernel(DType.i16)
    if microkernel is None or {factors.left.type.dtype, factors.right.type.dtype} != {DType.i16}:
        return None
    schedule = core.schedule(microkernel, factors.columns)
    left = store_words(bindings.k, factors.padded_with_zeros(), microkernel.kr)
    right = in_words(factors.right, len(factors.right.shape) - 2)
    return Operands(schedule, left, panels_of(bindings, right, schedule.nr, factors.tap_rank + 1))
