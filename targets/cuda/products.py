"""Matrix products: tiles that pass through shared memory, or a warp for each result where one side is thin."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import equal, fma, where
from ...compiler.ir.dims import Dim, Index, Shape, dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.indexing import flatten
from ...compiler.ir.scalars import Expr, const
from ...compiler.ir.substitution import estimate
from ...compiler.kernel.ir import Buffer
from ...runtime.precision import Precision
from .cores import BlockTile, Cores, ScalarCores, TensorCores
from .gpus import Gpu
from .operands import Side
from .runs import Run, run_length
from .staging import Stager
from .statements import WARP, AwaitCopies, CommitCopies, GpuBuilder

# A side with no more lines than this would leave a tile mostly padding.
THIN = 4
_FEWEST_STEPS_IN_A_SPLIT = 4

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
        return self.left.dtype.compute

    def tiles(self, tile: BlockTile) -> list[Dim]:
        return [*self.batch, d.ceildiv(self.left.extent, tile.rows), d.ceildiv(self.right.extent, tile.columns)]


@dataclass(frozen=True)
class _Plan:
    """The cores that a GPU has for a contraction, and the types of the tiles that they multiply."""

    gpu: Gpu
    cores: type[Cores]
    dtypes: tuple[DType, DType]


def lower_contraction(k: GpuBuilder, gpu: Gpu, precision: Precision, contraction: Contraction) -> None:
    """The extents choose among the kernels, at run time if need be."""
    if narrow := gpu.tensor_core_type(contraction.left.dtype, precision):
        plan = _Plan(gpu, TensorCores, (narrow, narrow))
    else:
        plan = _Plan(gpu, ScalarCores, (contraction.total, contraction.total))
    large, small = plan.cores.large, plan.cores.small
    rows, columns = contraction.left.extent, contraction.right.extent
    has_few_rows = _settled(d.at_most(rows, THIN), 0) * contraction.right.runs_along_depth(contraction.batch)
    fills_gpu = d.at_most(gpu.multiprocessors, d.product(contraction.tiles(large))) * (contraction.total.bytes < 8)
    for is_thin in k.either(dim(1) if columns.high <= THIN else has_few_rows):
        if is_thin:
            _by_warps(k, contraction)
            continue
        for is_large in k.either(_settled(fills_gpu * d.less(small.rows, rows) * d.less(small.columns, columns), 1)):
            if is_large:
                _by_tiles(k, plan, contraction, large, dim(1), lambda _: contraction.store)
            else:
                _by_split_tiles(k, plan, contraction, small)


def _settled(choice: Dim, when_large: int) -> Dim:
    """If open extents of 1 already choose as large ones do, the other kernels are not worth compiling."""
    return dim(when_large) if estimate(choice, typical=1) == when_large else choice


def _by_warps(k: GpuBuilder, contraction: Contraction) -> None:
    """The warps of a block are neighbours on the thin side, so they read the other's line together."""
    left, right = contraction.left, contraction.right
    order = 1 if right.extent.high <= THIN else -1
    grid = [*contraction.batch, *[left.extent, right.extent][::order]]
    length = max(run_length(left.dtype), run_length(right.dtype))
    with k.warps(d.product(grid)) as (item, lane):
        position = k.locate(item, grid)
        batch, (row, column) = position[:-2], position[-2:][::order]
        total = k.variable(const(0, contraction.total), hint="total")
        with k.loop(lane, d.ceildiv(left.depth, length), WARP) as number:
            a = Run(k, partial(left.element, batch, row), number * length, length, left.depth, dim(1))
            b = Run(k, partial(right.element, batch, column), number * length, length, right.depth, dim(1))
            a.fetch(contraction.total)
            b.fetch(contraction.total)
            with k.loop(0, length) as i:
                k.assign(total, fma(a.at(i).cast(total.dtype), b.at(i).cast(total.dtype), total.value))
        result = k.across_warp("add", total.value)
        with k.branch(d.equal(lane, 0)):
            contraction.store(batch, row, column, result)


def _by_split_tiles(k: GpuBuilder, plan: _Plan, contraction: Contraction, tile: BlockTile) -> None:
    """Split-K, until there are blocks enough. A second launch adds the parts, in a fixed order."""
    wanted = 2 * plan.gpu.multiprocessors
    steps = d.ceildiv(contraction.left.depth, tile.depth_bytes // plan.dtypes[0].bytes)
    shape = (*contraction.batch, contraction.left.extent, contraction.right.extent)
    room = _settled(d.maximum(wanted // d.product(contraction.tiles(tile)), 1), 1)
    most = d.maximum(d.minimum(room, steps // _FEWEST_STEPS_IN_A_SPLIT), 1)
    if most == 1:
        _by_tiles(k, plan, contraction, tile, most, lambda _: contraction.store)
        return
    size, splits = d.product(shape), k.bind(most, "splits")
    parts = k.scratch("parts", contraction.total, d.minimum(size * most, wanted * tile.rows * tile.columns))

    def store(split: Dim, batch: Index, row: Dim, column: Dim, value: Expr) -> None:
        for is_whole in k.either(d.equal(splits, 1)):
            if is_whole:
                contraction.store(batch, row, column, value)
            else:
                k.store(parts, split * size + flatten((*batch, row, column), shape), value)

    _by_tiles(k, plan, contraction, tile, splits, lambda split: partial(store, split))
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
