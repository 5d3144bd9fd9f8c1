"""3x3 convolution by Winograd's minimal filtering, which multiplies up to 4 times less.

The image is cut into patches. One item transforms a block of them, multiplies by the transformed filters at each
position of the patch, and transforms back, all in its own cache.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import equal, where
from ...compiler.ir.dims import ZERO, Dim, Index, Shape, dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.fused import Step
from ...compiler.ir.indexing import point, unflatten
from ...compiler.ir.primitives import Conv, Elements, Window
from ...compiler.ir.quantized import Quantized
from ...compiler.ir.scalars import Expr, const, lift
from ...compiler.ir.substitution import TYPICAL_SIDE, estimate
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import THREADS, Buffer
from ...compiler.lowering.group import Group
from ...compiler.lowering.maps import channels_last, materialise
from ...compiler.lowering.reductions import lower_reductions
from ...compiler.lowering.storage import Strided
from ...compiler.lowering.totals import across
from .gemm.k_axes import KAxes
from .gemm.microkernel import Lookahead
from .gemm.packing import constant_view
from .gemm.panels import Panel
from .gemm.row_tiles import RowTiles, even_parts
from .gemm.schedule import Schedule
from .machines import Machine
from .toom_cook import F2, F4, TAPS, WHOLE_F4, WHOLE_RESULT_LIMIT, ToomCook
from .winograd_filters import PairedFilters, TransformedFilters

_MIN_CHANNELS = 16
# Fetching a weight from memory takes about as long as this many uses of it.
_USES_PER_FETCH = 10
# Where even a small block overflows the cache, a large one at least fetches the filters less often.
_SMALL_BLOCK_TILES, _LARGE_BLOCK_TILES = 2, 5
# Keeps the planes of the positions out of each other's cache sets.
_SKEW = 16


@dataclass(frozen=True)
class _Planes:
    """One patch's place in a block: at each position of the patch, a run of channels."""

    k: KernelBuilder
    buffer: Buffer
    pitch: Dim
    side: int

    def column(self, number: Dim) -> list[Buffer]:
        return [self.k.pointer(self.buffer, (row * self.side + number) * self.pitch) for row in range(self.side)]

    def row(self, number: Dim) -> list[Buffer]:
        return [self.k.pointer(self.buffer, (number * self.side + column) * self.pitch) for column in range(self.side)]


def lower_winograd(group: Group, anchor: Step, machine: Machine) -> bool:
    k, conv, (x, w), dtype = group.k, anchor.primitive, group.factors_of(anchor), anchor.type.dtype
    assert isinstance(conv, Conv)
    window, (features, channels) = conv.window, w.shape[:2]
    is_plain = window.kernel == d.shape_of([TAPS, TAPS]) and {*window.strides, *window.dilations, conv.groups} == {1}
    number = group.constant(anchor, 1) if dtype is DType.f32 else _exact_filters(group, x, w, machine)
    if not is_plain or number is None:
        return False
    if min(int(features), int(channels)) < _MIN_CHANNELS or (scheme := _best_scheme(window.extents)) is None:
        return False
    microkernel = machine.microkernel(DType.i16 if dtype is DType.i32 else dtype)
    assert microkernel
    schedule = machine.schedule(microkernel, features)
    width = schedule.nr

    if dtype is DType.i32:
        if scheme is not F4:  # A smaller saving does not pay for widening the bytes.
            return False
        source = materialise(k, x, innermost=1)
        _convolve(group, window, source, k.packed(number, dtype, PairedFilters(width)), WHOLE_F4, schedule)
        return True

    is_spoilt = k.scratch("spoilt", DType.i32, 1)
    k.store(is_spoilt, 0, 0)
    filters = group.packed(number, TransformedFilters(scheme, width))
    _convolve(group, window, channels_last(k, x), filters, scheme, schedule, is_spoilt)
    # The transforms spread a NaN or an infinity over a whole patch, so then the definition has to decide.
    with k.branch(~equal(is_spoilt[0], 0)):
        lower_reductions(group, vectorised=True)
    return True


def _exact_filters(group: Group, x: Elements, w: Elements, machine: Machine) -> int | None:
    """The number of the operand, if it is signed bytes that are sure to give small enough results."""
    of_bytes = machine.microkernel(DType.i8)
    # With an instruction that adds up four products, the direct way is as fast.
    if not machine.microkernel(DType.i16) or (of_bytes and of_bytes.rate >= 4):
        return None
    if not (isinstance(x, Quantized) and isinstance(w, Quantized) and x.is_bytes_less_one_zero_point()):
        return None
    if (weights := constant_view(group, w.values)) is None:
        return None
    number, view = weights
    operand = group.operands[number]
    is_as_stored = (view.start, d.shape_of(view.strides), w.shape) == (0, operand.strides, operand.type.shape)
    is_symmetric = operand.type.dtype is DType.i8 and w.zero_point[point(w.shape)] is const(0, DType.i8)
    fits = 255 * operand.largest_filter < WHOLE_RESULT_LIMIT
    return number if is_as_stored and is_symmetric and fits and w.shape[1] % 2 == 0 else None


def _convolve(
    group: Group,
    window: Window,
    source: Strided,
    filters: Buffer,
    scheme: ToomCook,
    schedule: Schedule,
    is_spoilt: Buffer | None = None,
) -> None:
    """Sets `is_spoilt` if a result is not finite."""
    k, x, narrow, dtype = group.k, source.type, source.buffer.dtype, filters.dtype
    features, channels, side = group.extents[1], x.shape[1], scheme.inputs
    width, lanes, data_lanes = schedule.nr, schedule.lanes, schedule.lanes * schedule.microkernel.kr
    terms = dtype.bytes // narrow.bytes
    k_axes = KAxes((channels // terms,), (dim(1),))
    patches = [x.shape[0], *(d.ceildiv(extent, scheme.outputs) for extent in window.extents)]
    tiles, panels = RowTiles(k, schedule, (d.product(patches),)), d.ceildiv(features, width)
    fitting = schedule.cache_bytes // (side * side * int(k_axes.size + features) * schedule.mr * 4)
    most_tiles = _SMALL_BLOCK_TILES if fitting >= _SMALL_BLOCK_TILES else _LARGE_BLOCK_TILES
    blocks, block = even_parts(k, tiles.count, most_tiles)
    # With too few blocks to share out, threads take different features and each transforms the same data.
    parts, part = even_parts(k, panels, d.ceildiv(panels, d.choose(d.less(blocks, 4 * THREADS), THREADS, 1)))

    with k.parallel(parts * blocks, block * part * side * side * schedule.cycles(k_axes.size)) as item:
        which_part, which_block = k.locate(item, [parts, blocks])
        first_tile, end_tile = k.bind(which_block * block), k.bind(d.minimum((which_block + 1) * block, tiles.count))
        first_panel, own_panels = k.bind(which_part * part), k.bind(d.minimum(part, panels - which_part * part))
        top, bottom = tiles.first_row(first_tile), tiles.first_row(end_tile)
        data_pitch, sums_pitch = (most_tiles * schedule.mr * n + _SKEW for n in (k_axes.size, panels * width))
        data, sums = (k.private("planes", dtype, side * side * pitch) for pitch in (data_pitch, sums_pitch))
        zeros = k.private("zeros", narrow, channels)
        for vector in k.vectors(channels, data_lanes):
            k.store(zeros, vector.index, 0, vector.mask)

        def corner_of(patch: Dim) -> Index:
            image, *place = unflatten(patch, patches)
            return k.bind(image), *(k.bind(i * scheme.outputs) for i in place)

        with k.loop(top, bottom) as patch:
            image, *corner = corner_of(patch)

            def pixel(row: int, column: Dim) -> Buffer:
                at = window.source(tuple(corner), (dim(row), column))
                address = source.buffer.address(source.offset((image, ZERO, *at)))
                is_inside = lift(Window.is_inside(at, x.shape), DType.bool)
                return k.buffer_at(where(is_inside, address, zeros.address()), narrow)

            planes = _Planes(
                k, k.buffer_at(data.address((patch - top) * k_axes.size), narrow), data_pitch * terms, side
            )
            with k.loop(0, side) as column:
                pixels = [pixel(row, column) for row in range(side)]
                _transform(k, scheme.of_data, pixels, planes.column(column), channels, data_lanes)
            with k.loop(0, side) as row:
                _transform(k, scheme.of_data, line := planes.row(row), line, channels, data_lanes)

        pace = k.bind(d.ceildiv(width * dtype.bytes, d.maximum(end_tile - first_tile, 1)), "pace")
        with k.loop(0, side * side) as position, k.loop(0, own_panels) as panel:
            right = k.pointer(filters, (position * panels + first_panel + panel) * k_axes.size * width)
            step = 1 + d.equal(panel + 1, own_panels) * (panels - own_panels)
            with k.loop(first_tile, end_tile) as which:
                tile = tiles.tile(which, data, lambda row: position * data_pitch + (row[0] - top) * k_axes.size)
                following = right.address(step * k_axes.size * width)
                ahead = Lookahead(following + (which - first_tile) * k_axes.size * pace, pace)
                result = k.pointer(sums, position * sums_pitch + ((tile.first - top) * panels + panel) * width)
                tile.multiply(k_axes, Panel.stored(right, width), result, panels * width, ahead)

        probe = k.variable(const(0, DType.i32), lanes, "probe")  # x - x is 0 unless x is not finite.
        with k.loop(top, bottom) as patch:
            image, y, left = corner_of(patch)
            planes = _Planes(k, k.pointer(sums, (patch - top) * panels * width), sums_pitch, side)
            with k.loop(0, side) as column:
                _transform(k, scheme.of_products, line := planes.column(column), line, own_panels * width, lanes)
            with k.loop(0, d.minimum(scheme.outputs, window.extents[0] - y)) as row:
                line = planes.row(row)
                _transform(k, scheme.of_products, line, line, own_panels * width, lanes)
                with k.loop(0, d.minimum(scheme.outputs, window.extents[1] - left)) as column:
                    results = k.pointer(line[0], column * sums_pitch - first_panel * width)
                    per_panel = width // lanes
                    for vector in k.vectors(features, lanes, first_panel * per_panel, own_panels * per_panel):
                        value = k.let(scheme.finished(results[vector.index]))
                        if is_spoilt:
                            k.assign(probe, probe.value | (value - value).bitcast(DType.i32))
                        group.store((image, vector.index, y + row, left + column), value, vector.mask)
        if is_spoilt:
            with k.branch(~equal(across("or", probe), 0)):
                k.store(is_spoilt, 0, 1)


def _best_scheme(extents: Shape) -> ToomCook | None:
    """From the shape of one image alone, since the choice changes the rounding."""

    def cost(products: int, outputs: int) -> int:
        uses = estimate(d.product(d.ceildiv(extent, outputs) for extent in extents), TYPICAL_SIDE)
        return products * max(uses, _USES_PER_FETCH) + products * _USES_PER_FETCH // 2

    best = min(F2, F4, key=lambda scheme: cost(scheme.inputs**2, scheme.outputs))
    return best if cost(best.inputs**2, best.outputs) < 0.8 * cost(TAPS * TAPS, 1) else None


def _transform(
    k: KernelBuilder,
    function: Callable[[list[Expr]], list[Expr]],
    sources: list[Buffer],
    results: list[Buffer],
    channels: Dim,
    lanes: int,
) -> None:
    """Along one line of a patch, for every channel. It may be in place."""
    for vector in k.vectors(channels, lanes):
        values = [k.let(vector.guard(source[vector.index], 0)) for source in sources]
        for result, value in zip(results, function(values), strict=False):
            k.store(result, vector.index, value, vector.mask)
