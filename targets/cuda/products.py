"""Matrix products: tiles that pass through shared memory, or a warp for each result where one side is thin."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import equal, where
from ...compiler.ir.dims import Dim, Index, Shape, dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.indexing import flatten, point
from ...compiler.ir.scalars import Expr, const, lift
from ...compiler.ir.substitution import estimate
from ...compiler.kernel.ir import Buffer
from ...runtime.precision import Precision
from .cores import BlockTile, Cores, ScalarCores, TensorCores
from .gpus import Gpu
from .operands import Bytes, Side
from .staging import Stager
from .statements import WARP, AwaitCopies, CommitCopies, GpuBuilder
from .thin_products import line_products, own_item

# A side with no more lines than this would leave a tile mostly padding.
THIN = 4
_FEWEST_STEPS_IN_A_SPLIT = 4
_COLUMNS_PER_WARP, _MANY_COLUMNS = 4, 2048
# Fewer warps than these share out the depth of a large product too.
_FEW_WARPS, _WANTED_WARPS, _GREAT_DEPTH, _MANY_TERMS = 128, 512, 768, 1 << 15

Store = Callable[[Index, Dim, Dim, Expr], None]


@dataclass(frozen=True)
class Contraction:
    """Every line of `left` by every line of `right`. `store` takes the batch, the row, the column and the sum."""

    batch: Shape
    left: Side
    right: Side
    store: Store
    stores_along_rows: bool

    @property
    def total(self) -> DType:
        return self.left.total

    def tiles(self, tile: BlockTile) -> list[Dim]:
        return [*self.batch, d.ceildiv(self.left.extent, tile.rows), d.ceildiv(self.right.extent, tile.columns)]


@dataclass(frozen=True)
class _Plan:
    """The cores that a GPU has for a contraction, and the types of the tiles that they multiply."""

    gpu: Gpu
    cores: type[Cores]
    dtypes: tuple[DType, DType]


def lower_contraction(k: GpuBuilder, gpus: Sequence[Gpu], precision: Precision, contraction: Contraction) -> None:
    """The extents choose among the kernels, at run time if need be."""
    rows, columns = contraction.left.extent, contraction.right.extent
    has_few_rows = _settled(d.at_most(rows, THIN), 0) * contraction.right.runs_along_depth(contraction.batch)
    for is_thin in k.either(dim(1) if columns.high <= THIN else has_few_rows):
        if is_thin:
            _by_warps(k, contraction)
            continue
        tiled = _on_bytes(k, contraction)
        for gpu in k.for_each(gpus):
            _by_suitable_tiles(k, _plan(gpu, precision, tiled), tiled)


def _plan(gpu: Gpu, precision: Precision, contraction: Contraction) -> _Plan:
    left, right = contraction.left.dtype, contraction.right.dtype
    if left.bytes == right.bytes == 1:
        return _Plan(gpu, TensorCores, (left, right))
    if narrow := gpu.tensor_core_type(left if left is right else contraction.total, precision):
        return _Plan(gpu, TensorCores, (narrow, narrow))
    return _Plan(gpu, ScalarCores, (contraction.total, contraction.total))


def _on_bytes(k: GpuBuilder, contraction: Contraction) -> Contraction:
    """Where both sides are bytes less zero points, multiplies the bytes, and takes off what the zero points add."""
    a, b, depth = contraction.left.bytes, contraction.right.bytes, lift(contraction.left.depth, DType.i32)
    if a is None or b is None:
        return contraction

    def sums_of(own: Bytes, other: Bytes) -> Callable[[Index, Dim], Expr] | None:
        *batch, line = point((*contraction.batch, other.values.extent))
        if other.zero_point(tuple(batch), line) is const(0, other.values.dtype):
            return None
        return own.sums or _line_sums(k, contraction.batch, own.values)

    row_sums, column_sums = sums_of(a, b), sums_of(b, a)

    def store(batch: Index, row: Dim, column: Dim, total: Expr) -> None:
        left_zero = a.zero_point(batch, row).cast(DType.i32)
        right_zero = b.zero_point(batch, column).cast(DType.i32)
        if row_sums:
            total -= right_zero * (row_sums(batch, row) - depth * left_zero)
        if column_sums:
            total -= left_zero * column_sums(batch, column)
        contraction.store(batch, row, column, k.let(total))

    return replace(contraction, left=a.values, right=b.values, store=store)


def _line_sums(k: GpuBuilder, batch: Shape, side: Side) -> Callable[[Index, Dim], Expr]:
    grid = (*batch, side.extent)
    sums = k.scratch("sums", DType.i32, d.product(grid))
    ones = Side(dim(1), side.depth, lambda *_: const(1, side.dtype), side.dtype)

    def store(index: Index, line: Dim, _: Dim, total: Expr) -> None:
        k.store(sums, flatten((*index, line), grid), total)

    _by_warps(k, Contraction(batch, side, ones, store, stores_along_rows=True))
    return lambda index, line: sums[flatten((*index, line), grid)]


def _by_suitable_tiles(k: GpuBuilder, plan: _Plan, contraction: Contraction) -> None:
    large, small = plan.cores.large, plan.cores.small
    rows, columns = contraction.left.extent, contraction.right.extent
    fills_gpu = d.at_most(plan.gpu.multiprocessors, d.product(contraction.tiles(large)))
    suits_large = fills_gpu * d.less(small.rows, rows) * d.less(small.columns, columns)
    sides = contraction.left, contraction.right
    # Without `cp.async`, each byte on its way to a tile takes a register.
    holds_bytes = plan.dtypes[0].bytes == 1 and not plan.gpu.is_ampere_or_later
    holds_floats = any(side.is_quantized_on_the_way(contraction.batch) for side in sides)
    would_spill = contraction.total.bytes == 8 or holds_bytes or holds_floats
    for is_large in k.either(d.ZERO if would_spill else _settled(suits_large, 1)):
        if is_large:
            _by_tiles(k, plan, contraction, large, dim(1), lambda _: contraction.store)
        else:
            _by_split_tiles(k, plan, contraction, small)


def _settled(choice: Dim, when_large: int) -> Dim:
    """If open extents of 1 already choose as large ones do, the other kernels are not worth compiling."""
    return dim(when_large) if estimate(choice, typical=1) == when_large else choice


def _by_warps(k: GpuBuilder, contraction: Contraction) -> None:
    """The warps of a block are neighbours on the thin side, so they read the other's lines together."""
    left, right = contraction.left, contraction.right
    order = 1 if right.extent.high <= THIN else -1
    # A row takes more reading than quantized columns do, so several of those share one reading of it.
    width = _COLUMNS_PER_WARP if right.is_quantized and right.extent.low >= _MANY_COLUMNS else 1
    grid = [*contraction.batch, *[left.extent, d.ceildiv(right.extent, width)][::order]]
    warps = d.product(grid)

    def lower(splits: Dim, store_of_split: Callable[[Dim], Store]) -> None:
        with k.teams(splits * warps, WARP) as (item, lane):
            split, *position = k.locate(item, [splits, *grid])
            batch, (row, band) = tuple(position[:-2]), position[-2:][::order]
            columns = [k.bind(d.minimum(band * width + i, right.extent - 1)) for i in range(width)]
            (totals,) = line_products(k, left, right, batch, [row], columns, lane, WARP, (split, splits))
            column = band * width + (lane if width > 1 else 0)
            with k.branch(d.less(lane, width) * d.less(column, right.extent)):
                store_of_split(split)(batch, row, k.locate(column, [right.extent])[0], k.let(own_item(totals, lane)))

    is_large = d.at_most(_GREAT_DEPTH, left.depth) * d.at_most(_MANY_TERMS, warps * left.depth)
    is_split = _settled(d.less(warps, _FEW_WARPS), 0) * is_large
    steps = d.ceildiv(left.depth, WARP * max(left.run_length, right.run_length))
    most = d.maximum(is_split * d.minimum(_WANTED_WARPS // d.maximum(warps, 1), steps), 1)
    _split_along_depth(k, contraction, most, _WANTED_WARPS * width, lower)


def _by_split_tiles(k: GpuBuilder, plan: _Plan, contraction: Contraction, tile: BlockTile) -> None:
    """Until there are blocks enough."""
    wanted = 2 * plan.gpu.multiprocessors
    steps = d.ceildiv(contraction.left.depth, tile.depth_bytes // plan.dtypes[0].bytes)
    room = _settled(d.maximum(wanted // d.product(contraction.tiles(tile)), 1), 1)
    most = d.maximum(d.minimum(room, steps // _FEWEST_STEPS_IN_A_SPLIT), 1)
    lower = partial(_by_tiles, k, plan, contraction, tile)
    _split_along_depth(k, contraction, most, wanted * tile.rows * tile.columns, lower)


def _split_along_depth(
    k: GpuBuilder,
    contraction: Contraction,
    count: Dim,
    most_sums: int,
    lower: Callable[[Dim, Callable[[Dim], Store]], None],
) -> None:
    """Split-K. `lower` sums `count` parts of the depth, and a second launch adds those in a fixed order."""
    if count == 1:
        lower(count, lambda _: contraction.store)
        return
    shape = (*contraction.batch, contraction.left.extent, contraction.right.extent)
    size, splits = d.product(shape), k.bind(count, "splits")
    parts = k.scratch("parts", contraction.total, d.minimum(size * count, most_sums))

    def store(split: Dim, batch: Index, row: Dim, column: Dim, value: Expr) -> None:
        for is_whole in k.either(d.equal(splits, 1)):
            if is_whole:
                contraction.store(batch, row, column, value)
            else:
                k.store(parts, split * size + flatten((*batch, row, column), shape), value)

    lower(splits, lambda split: partial(store, split))
    with k.branch(d.less(1, splits)), k.parallel(size, splits) as item:
        total = k.variable(parts[item], hint="total")
        with k.loop(1, splits) as split:
            k.assign(total, total.value + parts[split * size + item])
        *batch, row, column = k.locate(item, shape)
        contraction.store(tuple(batch), row, column, total.value)


def _by_tiles(
    k: GpuBuilder,
    plan: _Plan,
    contraction: Contraction,
    tile: BlockTile,
    splits: Dim,
    store_of_split: Callable[[Dim], Store],
) -> None:
    grid = [splits, *contraction.tiles(tile)]
    with k.grid(d.product(grid), plan.cores.threads) as (block, thread):
        split, *indices, down, across = k.locate(block, grid)
        batch, corner = tuple(indices), (down * tile.rows, across * tile.columns)
        cores = plan.cores(k, plan.gpu, tile, plan.dtypes, contraction.total, thread)
        steps = d.ceildiv(contraction.left.depth, cores.depth)
        first, end = (k.bind(steps * part // splits, "step") for part in (split, split + 1))
        shared = _pipeline(cores, contraction, batch, corner, first, end)
        staged = k.buffer_at(shared.address(), contraction.total)
        _finish(cores, contraction, staged, corner, partial(store_of_split(split), batch))


def _pipeline(cores: Cores, contraction: Contraction, batch: Index, corner: Index, first: Dim, end: Dim) -> Buffer:
    """While one step's tiles are multiplied, later steps' are on their way to the other stages of shared memory.

    A turn fills the stage that the turn before has read, so one barrier in each is enough. Returns that memory.
    """
    k, gpu, sides = cores.k, cores.gpu, (contraction.left, contraction.right)
    directions = [side.runs_along_depth(contraction.batch) for side in sides]
    cores.lay_out(*directions)
    is_asynchronous = isinstance(cores, TensorCores) and gpu.is_ampere_or_later
    stages = cores.stages if is_asynchronous else 2
    stagers = [
        Stager(k, gpu, cores.thread, layout, side, batch, along_depth, is_asynchronous)
        for layout, side, along_depth in zip((cores.left, cores.right), sides, directions, strict=True)
    ]
    stage_size, dtype = cores.left.size + cores.right.size, cores.left.dtype
    band_size = cores.band * cores.band_pitch * cores.sums.dtype.bytes // dtype.bytes
    shared = k.shared("tiles", dtype, max(stages * stage_size, band_size))

    def tiles_in(stage: Dim) -> list[Buffer]:
        right = shared.address(stage * stage_size + cores.left.size)
        return [k.pointer(shared, stage * stage_size), k.buffer_at(right, cores.right.dtype)]

    stage = k.variable(0, hint="stage")
    with k.loop(first, end + stages - 1) as step:
        filled = k.position(stage.value, dim(stages))
        read = k.position(where(equal(stage.value, stages - 1), 0, stage.value + 1), dim(stages))
        if is_asynchronous:
            k.emit(AwaitCopies(stages - 2))
        k.barrier()
        tiles, depth = tiles_in(filled), step * cores.depth
        fetched = [
            x.start(tile, line, depth, d.less(step, end)) for x, tile, line in zip(stagers, tiles, corner, strict=True)
        ]
        if is_asynchronous:
            k.emit(CommitCopies())
        with k.branch(d.at_most(first + stages - 1, step)):
            cores.accumulate(*tiles_in(read))
        for stager, tile, runs in zip(stagers, tiles, fetched, strict=True):
            stager.finish(tile, runs)
        k.assign(stage, read)
    if is_asynchronous:
        k.emit(AwaitCopies(0))
    k.barrier()
    return shared


def _finish(
    cores: Cores, contraction: Contraction, staged: Buffer, corner: Index, store: Callable[[Dim, Dim, Expr], None]
) -> None:
    """The epilogue reads the sums from shared memory, so its code is written once and its accesses coalesce."""
    k, order = cores.k, -1 if contraction.stores_along_rows else 1
    rows, columns = contraction.left.extent, contraction.right.extent
    with k.loop(0, cores.tile.rows // cores.band) as band:
        cores.stage(staged, band)
        k.barrier()
        with k.loop(cores.thread, cores.band * cores.tile.columns, cores.threads) as position:
            i, j = k.locate(position, [cores.band, cores.tile.columns][::order])[::order]
            row, column = corner[0] + band * cores.band + i, corner[1] + j
            with k.branch(d.less(row, rows) * d.less(column, columns)):
                store(k.locate(row, [rows])[0], k.locate(column, [columns])[0], k.let(staged[i * cores.band_pitch + j]))
        k.barrier()
