"""What the kernel IR gains on a GPU: blocks of threads, and the ways in which their threads work together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim, DimLike, Symbol, dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import Expr, make, when
from ...compiler.ir.terms import Leaf
from ...compiler.kernel import ir
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import Buffer, Variable
from .gpus import GPUS, Gpu

WARP = 32
_THREADS_PER_BLOCK = 128
# The widest access. Every operand, packed constant, scratch, shared and local buffer starts at a multiple of it.
RUN_BYTES = 16
MAX_BLOCKS = 2**31 - 1
# That of the code which the runtime has loaded. Only the host's part of a kernel may ask.
ARCHITECTURE = d.symbol("architecture", min(GPUS), max(GPUS))


@dataclass(eq=False)
class Grid(ir.Compound):
    """One launch: each of `threads` threads in each of `count` blocks runs the body."""

    block: Symbol
    thread: Symbol
    count: Dim
    threads: int

    @property
    def scopes(self) -> tuple[Leaf, ...]:
        return (self.block, self.thread)


@dataclass(eq=False)
class Shared(ir.Definition):
    """A buffer that the threads of a block share."""

    target: Buffer
    size: int


@dataclass(eq=False)
class Barrier(ir.Statement):
    """Every thread of the block must reach it."""


@dataclass(eq=False)
class Shuffle(ir.Definition):
    """The u32 `value` of the lane whose number differs by the bits of `distance`. Every lane must reach it."""

    target: Variable
    value: Expr
    distance: int


@dataclass(eq=False)
class Move(ir.Statement):
    """Copies `size` bytes in one access. Both addresses are multiples of `size`."""

    destination: Expr
    source: Expr
    size: int


@dataclass(eq=False)
class AtomicMax(ir.Statement):
    """On an i64 in global memory."""

    address: Expr
    value: Expr


@dataclass(eq=False)
class StartCopy(ir.Statement):
    """cp.async: starts to copy a run from global to shared memory, or to fill it with zeros unless `is_stored`."""

    destination: Expr
    source: Expr
    is_stored: Dim


@dataclass(eq=False)
class CommitCopies(ir.Statement):
    """Makes one group of the copies that the thread has started since the last."""


@dataclass(eq=False)
class AwaitCopies(ir.Statement):
    """Waits for all of the thread's groups but the last `pending`. Other threads need a barrier after that."""

    pending: int


@dataclass(eq=False)
class LoadMatrices(ir.Statement):
    """ldmatrix: a warp loads four 8 by 8 matrices of 16-bit elements, and each lane gets a word of each.

    Lane `8 * m + r` gives the address in shared memory of row `r` of matrix `m`.
    """

    words: Expr
    row: Expr
    transposes: bool


@dataclass(eq=False)
class Mma(ir.Statement):
    """A warp adds a 16 by 8 product, 32 bytes deep, to `sums`. Each address is that of a lane's fragment.

    `left` has four words and `right` two, of their `dtypes`; f32 stands for TF32. Turing takes them `in_halves`.
    """

    sums: Expr
    left: Expr
    right: Expr
    dtypes: tuple[DType, DType]
    in_halves: bool


class GpuBuilder(KernelBuilder):
    def for_each(self, generations: Sequence[Gpu]) -> Iterator[Gpu]:
        """Runs the loop's body for each, oldest first, inside a branch that only such GPUs take."""
        oldest, *later = generations
        for is_later in self.either(d.at_most(later[0].architecture, ARCHITECTURE) if later else dim(0)):
            yield from self.for_each(later) if is_later else [oldest]

    @contextmanager
    def grid(self, blocks: DimLike, threads: int) -> Iterator[tuple[Dim, Dim]]:
        """Yields the numbers of the block and of the thread in it."""
        block = d.counter(self._fresh("block"), d.minimum(blocks, MAX_BLOCKS))
        thread = d.counter(self._fresh("thread"), threads)
        statement = Grid(block.symbol, thread.symbol, dim(blocks), threads)
        self.emit(statement)
        with self._inside(statement.body):
            yield block, thread

    @contextmanager
    def teams(self, count: Dim, size: int) -> Iterator[tuple[Dim, Dim]]:
        """A launch with one thread, or one warp, for each of `count` items. Yields the item and the team's member."""
        teams = _THREADS_PER_BLOCK // size
        with self.grid(d.ceildiv(count, teams), _THREADS_PER_BLOCK) as (block, thread):
            team, member = self.locate(thread, [teams, size])
            item = block * teams + team
            with self.branch(d.less(item, count)):
                yield self.locate(item, [count])[0], member

    def shared(self, hint: str, dtype: DType, size: int) -> Buffer:
        buffer = Buffer(self._fresh(hint), dtype)
        self.emit(Shared(buffer, size))
        return buffer

    def barrier(self) -> None:
        self.emit(Barrier())

    def move(self, destination: Buffer, to: DimLike, source: Buffer, start: DimLike, count: int) -> None:
        """`count` elements, in as few accesses as they fit."""
        size = min(count * source.dtype.bytes, RUN_BYTES)
        for done in range(0, count, size // source.dtype.bytes):
            self.emit(Move(destination.address(to + done), source.address(start + done), size))

    def fill(self, hint: str, value: Expr, size: int) -> Buffer:
        """A local buffer. It stays in registers if every loop that indexes it is short and of a fixed length."""
        buffer = self.local(hint, value.dtype, size)
        with self.loop(0, size) as position:
            self.store(buffer, position, value)
        return buffer

    def shuffle(self, value: Expr, distance: int) -> Expr:
        if value.dtype.bytes == 8:
            bits = self.let(value.bitcast(DType.u64))
            low, high = (self.shuffle(half.cast(DType.u32), distance).cast(DType.u64) for half in (bits, bits >> 32))
            return (high << 32 | low).bitcast(value.dtype)
        result, is_float = Variable(self._fresh("other"), DType.u32), value.dtype is DType.f32
        self.emit(Shuffle(result, value.bitcast(DType.u32) if is_float else value.cast(DType.u32), distance))
        return result.value.bitcast(DType.f32) if is_float else result.value.cast(value.dtype)

    def across_warp(self, combiner: str, value: Expr, width: int = WARP, stride: int = 1) -> Expr:
        """Every lane gets the combination of those among the `width` around it that are whole `stride`s away."""
        for distance in (width >> step for step in range(1, (width // stride).bit_length())):
            value = self.let(value.apply(combiner, value, self.shuffle(value, distance)))
        return value

    def across_block(self, combiner: str, value: Expr, thread: Dim, identity: Expr) -> Expr:
        """The same for a block. Not for a loop, since no barrier follows the reads."""
        warps = (thread.high + 1) // WARP
        totals, lane = self.shared("totals", value.dtype, warps), thread % WARP
        self.store(totals, thread // WARP, self.across_warp(combiner, value), d.equal(lane, 0))
        self.barrier()
        return self.across_warp(combiner, self.let(when(d.less(lane, warps), totals[lane], identity)))


def narrowed_pair(gpu: Gpu, dtype: DType, low: Expr, high: Expr) -> Expr:
    """Two float32 rounded to a 16-bit type, in one word."""
    if gpu.is_ampere_or_later:
        return make(f"pair_of_{dtype}", DType.u32, (low, high))
    low, high = (x.cast(dtype).bitcast(DType.u16).cast(DType.u32) for x in (low, high))
    return high << 16 | low
