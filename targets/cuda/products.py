"""Matrix products: tiles that pass through shared memory, or a warp for each result where one side is thin."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import fma
from ...compiler.ir.dims import Dim, Index, Shape, dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.indexing import flatten
from ...compiler.ir.scalars import Expr, const
from ...compiler.ir.substitution import estimate
from ...compiler.kernel.ir import Buffer
from .cores import THREADS, Cores, ScalarCores, TensorCores
from .gpus import Gpu, Tile
from .operands import Side, read_run, run_length
from .staging import Stager
from .statements import WARP, GpuBuilder

# A side with no more lines than this would leave a tile mostly padding.
THIN = 4
_FEWEST_STEPS_IN_A_SPLIT = 4
_WARPS_PER_BLOCK = 4

Store = Callable[[Index, Dim, Dim, Expr], None]


@dataclass(frozen=True)
class Product:
    """`store` takes the batch, the row, the column and the sum. `dtype` is the operands', as they are stored."""

    batch: Shape
    left: Side
    right: Side
    dtype: DType
    store: Store
    stores_along_rows: bool

    def tiles(self, tile: Tile) -> list[Dim]:
        return [*self.batch, d.ceildiv(self.left.extent, tile.rows), d.ceildiv(self.right.extent, tile.columns)]


def multiply(k: GpuBuilder, gpu: Gpu, tf32: bool, product: Product) -> None:
    """The extents choose among the kernels, at run time if need be."""
    words = gpu.mma_words(product.dtype) if tf32 or product.dtype is not DType.f32 else 0
    cores: Callable[[Tile, Dim], Cores] = (
        (lambda tile, thread: TensorCores(k, tile, product.dtype, thread, words))
        if words
        else (lambda tile, thread: ScalarCores(k, tile, product.dtype.compute, thread))
    )
    large, small = gpu.tensor_tiles if words else gpu.tiles
    rows, columns = product.left.extent, product.right.extent
    has_few_rows = _settled(d.at_most(rows, THIN), 0) * product.right.runs_along_depth(product.batch)
    fills_gpu = d.at_most(gpu.multiprocessors, d.product(product.tiles(large))) * (product.dtype.bytes < 8)
    for is_thin in k.either(dim(1) if columns.high <= THIN else has_few_rows):
        if is_thin:
            _by_warps(k, product)
            continue
        for is_large in k.either(_settled(fills_gpu * d.less(small.rows, rows) * d.less(small.columns, columns), 1)):
            if is_large:
                _by_tiles(k, product, large, cores, dim(1), lambda _: product.store)
            else:
                depth = small.depth_bytes // (product.dtype if words else product.dtype.compute).bytes
                _by_split_tiles(k, product, small, cores, d.ceildiv(product.left.depth, depth), 2 * gpu.multiprocessors)


def _settled(choice: Dim, when_large: int) -> Dim:
    """If open extents of 1 already choose as large ones do, the other kernels are not worth compiling."""
    return dim(when_large) if estimate(choice, typical=1) == when_large else choice


def _by_warps(k: GpuBuilder, product: Product) -> None:
    """The warps of a block are neighbours on the thin side, so they read the other's line together."""
    left, right, dtype = product.left, product.right, product.dtype
    order = 1 if right.extent.high <= THIN else -1
    grid, length = [*product.batch, *[left.extent, right.extent][::order]], run_length(dtype)
    with k.grid(d.ceildiv(d.product(grid), _WARPS_PER_BLOCK), _WARPS_PER_BLOCK * WARP) as (block, thread):
        warp, lane = k.locate(thread, [_WARPS_PER_BLOCK, WARP])
        with k.branch(d.less(item := block * _WARPS_PER_BLOCK + warp, d.product(grid))):
            position = k.locate(item, grid)
            batch, (row, column) = position[:-2], position[-2:][::order]
            total = k.variable(const(0, dtype.compute), hint="total")
            with k.loop(lane, d.ceildiv(left.depth, length), WARP) as run:
                a, b = k.local("a", dtype, length), k.local("b", dtype, length)
                for into, side, line in ((a, left, row), (b, right, column)):
                    read_run(k, into, partial(side.element, batch, line), run * length, side.depth, dim(1))
                with k.loop(0, length) as i:
                    k.assign(total, fma(a[i].cast(dtype.compute), b[i].cast(dtype.compute), total.value))
            result = k.across_warp("add", total.value)
            with k.branch(d.equal(lane, 0)):
                product.store(batch, row, column, result)


def _by_split_tiles(
    k: GpuBuilder, product: Product, tile: Tile, cores: Callable[[Tile, Dim], Cores], steps: Dim, wanted: int
) -> None:
    """Shares out the depth too, until there are `wanted` blocks. A second launch adds the parts, in a fixed order."""
    shape = (*product.batch, product.left.extent, product.right.extent)
    room = _settled(d.maximum(wanted // d.product(product.tiles(tile)), 1), 1)
    most = d.maximum(d.minimum(room, steps // _FEWEST_STEPS_IN_A_SPLIT), 1)
    if most == 1:
        _by_tiles(k, product, tile, cores, most, lambda _: product.store)
        return
    size, splits = d.product(shape), k.bind(most, "splits")
    parts = k.scratch("parts", product.dtype.compute, d.minimum(size * most, wanted * tile.rows * tile.columns))

    def store(split: Dim, batch: Index, row: Dim, column: Dim, value: Expr) -> None:
        for is_whole in k.either(d.equal(splits, 1)):
            if is_whole:
                product.store(batch, row, column, value)
            else:
                k.store(parts, split * size + flatten((*batch, row, column), shape), value)

    _by_tiles(k, product, tile, cores, splits, lambda split: partial(store, split))
    with k.branch(d.less(1, splits)), k.parallel(size, splits) as item:
        total = k.variable(parts[item], hint="total")
        with k.loop(1, splits) as split:
            k.assign(total, total.value + parts[split * size + item])
        *batch, row, column = k.locate(item, shape)
        product.store(tuple(batch), row, column, total.value)


def _by_tiles(
    k: GpuBuilder,
    product: Product,
    tile: Tile,
    make_cores: Callable[[Tile, Dim], Cores],
    splits: Dim,
    store_of_split: Callable[[Dim], Store],
) -> None:
    """While one step's tiles are multiplied, the next step's are on their way to the other half of shared memory."""
    grid = [splits, *product.tiles(tile)]
    with k.grid(d.product(grid), THREADS) as (block, thread):
        split, *indices, down, across = k.locate(block, grid)
        batch, top, left, cores = tuple(indices), down * tile.rows, across * tile.columns, make_cores(tile, thread)
        half, band_bytes = cores.size(tile.rows) + cores.size(tile.columns), cores.sums.dtype.bytes * cores.band
        shared = k.shared("tiles", cores.dtype, max(2 * half, band_bytes * cores.band_pitch // cores.dtype.bytes))
        stagers = [
            Stager(cores, product.batch, product.left, batch, top, tile.rows),
            Stager(cores, product.batch, product.right, batch, left, tile.columns),
        ]

        def tiles_of(step: Dim) -> tuple[Buffer, Buffer]:
            return k.pointer(shared, step % 2 * half), k.pointer(shared, step % 2 * half + cores.size(tile.rows))

        steps = d.ceildiv(product.left.depth, cores.depth)
        first, end = (k.bind(steps * part // splits, "step") for part in (split, split + 1))
        with k.loop(first, end + 1) as step:
            for stager in stagers:
                stager.fetch(step * cores.depth, d.less(step, end))
            with k.branch(d.less(first, step)):
                cores.multiply(*tiles_of(step + 1))
            for stager, buffer in zip(stagers, tiles_of(step), strict=True):
                stager.stash(buffer)
            k.barrier()
        staged = k.buffer_at(shared.address(), cores.sums.dtype)
        _finish(cores, product, staged, top, left, partial(store_of_split(split), batch))


def _finish(
    cores: Cores, product: Product, staged: Buffer, top: Dim, left: Dim, store: Callable[[Dim, Dim, Expr], None]
) -> None:
    """The epilogue reads the sums from shared memory, so its code is written once and its accesses coalesce."""
    k, order = cores.k, -1 if product.stores_along_rows else 1
    with k.loop(0, cores.tile.rows // cores.band) as band:
        cores.stage(staged, band)
        k.barrier()
        with k.loop(cores.thread, cores.band * cores.tile.columns, THREADS) as position:
            i, j = k.locate(position, [cores.band, cores.tile.columns][::order])[::order]
            row, column = top + band * cores.band + i, left + j
            with k.branch(d.less(row, product.left.extent) * d.less(column, product.right.extent)):
                (row,), (column,) = k.locate(row, [product.left.extent]), k.locate(column, [product.right.extent])
                store(row, column, k.let(staged[i * cores.band_pitch + j]))
        k.barrier()
