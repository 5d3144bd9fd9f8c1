"""Where the window of a convolution or a pool lies on its input."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import dims as d
from ...ir.builder import check, refusal
from ...ir.dims import Dim, DimLike, Shape
from ...ir.graph import Value
from ...ir.primitives import Window
from .operands import require_one_of

Integers = Sequence[int] | None


def geometry(
    shape: Shape, kernel: Shape, auto_pad: str, pads: Integers, strides: Integers, dilations: Integers
) -> tuple[tuple[int, ...], tuple[int, ...], Sequence[int]]:
    """The strides, the dilations and the explicit pads of a window over `shape`, checked and with their defaults."""
    if (rank := len(shape) - 2) < 1:
        raise refusal(f"its input must have a rank of 3 or more, not {len(shape)}")
    require_one_of("auto_pad", auto_pad, ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"))
    steps, gaps = tuple(strides or [1] * rank), tuple(dilations or [1] * rank)
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
    if {len(kernel), len(steps), len(gaps), len(pads) / 2} != {rank}:
        raise refusal(f"its kernel, strides, dilations and pads must be for {rank} spatial axes")
    if min(steps + gaps) < 1 or min(pads) < 0:
        raise refusal("its strides and dilations must be positive, and its pads not negative")
    for taps in kernel:
        check(d.less(0, taps), "its kernel cannot have an extent of {}", taps)
    return steps, gaps, pads


def slide(
    x: Value | Shape, kernel: Sequence[DimLike],
    auto_pad: str, pads: Integers, strides: Integers, dilations: Integers, ceil_mode: int = 0,
) -> tuple[Window, Shape]:  # fmt: skip
    """The window over `x`, and the padding after each spatial axis."""
    shape, taps = x.shape if isinstance(x, Value) else x, d.shape_of(kernel)
    steps, gaps, pads = geometry(shape, taps, auto_pad, pads, strides, dilations)
    rank = len(taps)

    def along(axis: int) -> tuple[Dim, Dim, Dim]:
        size, step, span = shape[axis + 2], steps[axis], (taps[axis] - 1) * gaps[axis] + 1
        if auto_pad.startswith("SAME"):
            extent = d.ceildiv(size, step)
            padding = d.maximum((extent - 1) * step + span - size, 0)
            before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
            return before, padding - before, extent
        before, after = d.dim(pads[axis]), d.dim(pads[rank + axis])
        room = size + before + after - span
        check(d.at_most(0, room + step), "its window of {} is larger than its padded input of {}", span, room + span)
        # In ceil mode, a last window that would start in the padding is dropped.
        extent = d.minimum(d.ceildiv(room, step) + 1, d.ceildiv(size + before, step)) if ceil_mode else room // step + 1
        return before, after, extent if extent.high >= 0 else d.ZERO  # In a branch, the check waits for the run.

    before, after, extents = zip(*map(along, range(rank)), strict=True)
    return Window(taps, steps, gaps, before, extents), after
