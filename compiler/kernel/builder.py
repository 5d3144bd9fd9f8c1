"""Writes kernels in a way that reads like the loops it makes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

from ...runtime.abi import Service
from ..ir import dims as d
from ..ir.arithmetic import Number
from ..ir.dims import Dim, DimLike, Index, dim
from ..ir.dtypes import DType
from ..ir.indexing import unflatten
from ..ir.integers import as_dim
from ..ir.scalars import Expr, Message, fault, lift, when
from ..ir.substitution import Substitution
from . import ir
from .ir import THREADS, Block, Buffer, Kernel, Packing, Statement, Variable, buffer_named, variable_named


@dataclass(frozen=True)
class Lanes:
    """One vector of a loop: `index` is the position of each lane, and `mask` says which lanes count."""

    index: Dim
    mask: Dim

    def guard(self, value: Expr, otherwise: Expr | Number) -> Expr:
        return when(self.mask, value, otherwise)


class KernelBuilder:
    def __init__(self, name: str) -> None:
        self._name = name
        self._buffers: list[Buffer] = []
        self._scratch: dict[Buffer, Dim] = {}
        self._packed: dict[Buffer, tuple[int, Packing]] = {}
        self._bound: dict[Dim, Dim] = {}
        self._block: Block = []
        self._emitted: list[Statement] = []
        self._serial = itertools.count()
        self._worker: Dim | None = None
        self._items: Dim = dim(1)

    def finish(self) -> Kernel:
        return Kernel(self._name, self._buffers, self._block, self._scratch, self._packed)

    def emit(self, statement: Statement) -> None:
        self._block.append(statement)
        self._emitted.append(statement)

    def _fresh(self, hint: str) -> str:
        return f"{hint}{next(self._serial)}"

    # Memory

    def parameter(self, hint: str, dtype: DType) -> Buffer:
        self._buffers.append(buffer_named(self._fresh(hint), dtype))
        return self._buffers[-1]

    def scratch(self, hint: str, dtype: DType, size: DimLike) -> Buffer:
        """Memory that lasts for one launch, with no defined contents."""
        buffer = self.parameter(hint, dtype)
        self._scratch[buffer] = self._spelt_out(dim(size))
        return buffer

    def _spelt_out(self, x: Dim) -> Dim:
        """Without the symbols of `bind`, which the caller does not have."""
        meanings = {new: self._spelt_out(old) for new, old in self._bound.items() if new.symbol in x.leaves}
        return Substitution(meanings).dim(x)

    @property
    def is_in_parallel(self) -> bool:
        return self._worker is not None

    @property
    def worker(self) -> Dim:
        """Inside a parallel loop: which thread this is."""
        assert self._worker is not None
        return self._worker

    def private(self, hint: str, dtype: DType, size: DimLike) -> Buffer:
        """Inside a parallel loop: scratch that no other thread uses. `size` does not depend on the item."""
        padded = d.round_up(size, 64)
        return self.pointer(self.scratch(hint, dtype, padded * self._most_workers()), padded * self.worker)

    def _most_workers(self) -> Dim:
        """No more than the loop has items, if the caller can count those."""
        items = self._spelt_out(self._items)
        local = {leaf for statement in self._emitted for leaf in (*statement.defines, *statement.scopes)}
        is_known = all(isinstance(leaf, d.Symbol) and leaf not in local for leaf in items.leaves)
        return d.clamp(items, 1, THREADS) if is_known else THREADS

    def packed(self, operand: int, dtype: DType, packing: Packing) -> Buffer:
        buffer = self.parameter("packed", dtype)
        self._packed[buffer] = operand, packing
        return buffer

    def local(self, hint: str, dtype: DType, size: int) -> Buffer:
        buffer = buffer_named(self._fresh(hint), dtype)
        self.emit(ir.Local(buffer, size))
        return buffer

    def buffer_at(self, address: Expr, dtype: DType) -> Buffer:
        buffer = buffer_named(self._fresh("p"), dtype)
        self.emit(ir.Point(buffer, address))
        return buffer

    def pointer(self, buffer: Buffer, offset: DimLike) -> Buffer:
        return self.buffer_at(buffer.address(offset), buffer.dtype)

    def store(self, buffer: Buffer, offset: DimLike, value: Expr | Number, mask: DimLike = 1) -> None:
        if mask != 0:
            self.emit(ir.Store(buffer, dim(offset), lift(value, buffer.dtype).cast(buffer.dtype), dim(mask)))

    def prefetch(self, buffer: Buffer, offset: DimLike) -> None:
        self.emit(ir.Prefetch(buffer.address(offset)))

    # Values

    def variable(self, initial: Expr | Number, width: int = 1, hint: str = "v") -> Variable:
        value = lift(initial)
        variable = variable_named(self._fresh(hint), value.dtype, max(width, value.width))
        self.emit(ir.Declare(variable, value))
        return variable

    def assign(self, variable: Variable, value: Expr | Number) -> None:
        self.emit(ir.Assign(variable, lift(value, variable.dtype)))

    def let(self, value: Expr) -> Expr:
        """The value that the expression has now, computed once."""
        return value if value.op == "const" else self.variable(value).value

    def bind(self, value: Expr | Dim, hint: str = "n") -> Dim:
        """The integer's present value as a symbol, which keeps the dims that use it small."""
        bounded = value if isinstance(value, Dim) else as_dim(value)
        if bounded.value is not None or isinstance(bounded.atom, d.Symbol):
            return bounded
        symbol = d.symbol(self._fresh(hint), bounded.low, bounded.high)
        self.emit(ir.Let(symbol.symbol, lift(bounded)))
        self._bound[symbol] = bounded
        return symbol

    def position(self, value: Expr, extent: Dim) -> Dim:
        """Like `bind`, for an integer that is known to lie below `extent`."""
        counter = d.counter(self._fresh("at"), extent)
        self.emit(ir.Let(counter.symbol, value))
        return counter

    def locate(self, item: Dim, grid: Sequence[DimLike]) -> Index:
        """The index of an item in a row-major grid, as symbols whose bounds let later guards fold."""

        def bound(i: Dim, extent: Dim) -> Dim:
            if extent == 1 or i.value is not None:
                return d.ZERO if extent == 1 else i
            return self.position(lift(i), extent)

        return tuple(map(bound, unflatten(item, d.shape_of(grid)), d.shape_of(grid)))

    def request(self, service: Service, *arguments: Expr | Number) -> Expr:
        result = variable_named(self._fresh(service.name.lower()), DType.i64, 1)
        self.emit(ir.Request(result, service, tuple(map(lift, arguments))))
        return result.value

    # Control

    @contextmanager
    def _inside(self, block: Block) -> Iterator[None]:
        outer, self._block = self._block, block
        try:
            yield
        finally:
            self._block = outer

    @contextmanager
    def loop(self, start: DimLike, stop: DimLike, step: int = 1, hint: str = "j") -> Iterator[Dim]:
        first, end = dim(start), dim(stop)
        if d.less(first, end) == 1 and d.at_most(end, first + step) == 1:
            yield first
            return
        name = self._fresh(hint)
        counter = d.counter(name, end) if first.low >= 0 else d.symbol(name, first.low, end.high)
        statement = ir.For(counter.symbol, first, end, step)
        if d.less(first, end) != 0:
            self.emit(statement)
        with self._inside(statement.body):
            yield counter

    @contextmanager
    def repeat(self, count: DimLike) -> Iterator[Dim]:
        """A loop that `break_if` may leave."""
        statement = ir.For(d.counter(self._fresh("trip"), count).symbol, dim(0), dim(count), 1)
        self.emit(statement)
        with self._inside(statement.body):
            yield statement.counter.dim

    def bookmark(self) -> Callable[[], AbstractContextManager[None]]:
        """Returns a way to insert statements here later."""
        block, position = self._block, len(self._block)

        @contextmanager
        def insert() -> Iterator[None]:
            inserted: Block = []
            with self._inside(inserted):
                yield
            block[position:position] = inserted

        return insert

    @contextmanager
    def nest(self, shape: Sequence[DimLike]) -> Iterator[Index]:
        with ExitStack() as loops:
            yield tuple(loops.enter_context(self.loop(0, extent)) for extent in shape)

    @contextmanager
    def parallel(self, count: DimLike, cost: DimLike) -> Iterator[Dim]:
        """`cost` estimates one item in cycles. Inside another, it is a plain loop."""
        if self._worker is not None:
            with self.loop(0, count) as position:
                yield position
            return
        self._items = dim(count)
        if count == 1:
            self._worker = dim(0)
            yield dim(0)
        else:
            counter, self._worker = d.counter(self._fresh("item"), count), d.counter(self._fresh("worker"), THREADS)
            statement = ir.Parallel(counter.symbol, self._worker.symbol, dim(count), dim(cost))
            self.emit(statement)
            with self._inside(statement.body):
                yield counter
        self._worker = None

    def vectors(self, extent: DimLike, width: int, first: DimLike = 0, count: DimLike | None = None) -> Iterator[Lanes]:
        """Covers [0, extent), or just `count` vectors of it from the `first`, which exists.

        The loop's body is written twice: for the whole vectors, and for a last one with a mask.
        """
        width = 1 if extent == 1 else width  # Indices leave such an axis out, so nothing would vary with the lane.
        whole, lane = dim(extent) // width, d.lane(width)
        end = whole + 1 if count is None else dim(first) + count
        if count == 1 and whole != 0:
            with self.branch(d.less(first, whole) if dim(extent) % width != 0 else dim(1)):
                yield Lanes(first * width + lane, dim(1))
        elif whole != 0:
            with self.loop(first, d.minimum(whole, end)) as vector:
                yield Lanes(vector * width + lane, dim(1))
        if (rest := dim(extent) - whole * width) != 0:
            with self.branch(d.less(0, rest) * d.less(whole, end)):
                yield Lanes(whole * width + lane, d.less(lane, rest))

    @contextmanager
    def branch(self, condition: Expr | Dim) -> Iterator[None]:
        test = lift(condition, DType.bool)
        statement = ir.Branch(test)
        if test.op != "const":
            self.emit(statement)
        with self._inside(self._block if test.op == "const" and test.attr else statement.body):
            yield

    def either(self, condition: Expr | Dim) -> Iterator[bool]:
        """Runs the loop's body for each outcome that is possible, inside that side of a branch."""
        test = lift(condition, DType.bool)
        if test.op == "const":
            yield bool(test.attr)
            return
        statement = ir.Branch(test)
        self.emit(statement)
        for outcome, block in zip((True, False), statement.blocks, strict=True):
            with self._inside(block):
                yield outcome

    def alternatives(self, condition: Dim) -> Iterator[bool]:
        """Like `either`, for a condition on sizes. The side that is not taken gets no scratch."""
        for outcome in self.either(condition):
            earlier = set(self._scratch)
            yield outcome
            is_taken = self._spelt_out(condition if outcome else 1 - condition)
            self._scratch |= {x: size * is_taken for x, size in self._scratch.items() if x not in earlier}

    def break_if(self, condition: Expr | Dim) -> None:
        with self.branch(condition):
            self.emit(ir.Break())

    def require(self, condition: Expr | Dim, message: Message) -> None:
        """Fail the run and leave the kernel, unless `condition` holds. Not for parallel loops."""
        with self.branch(~lift(condition, DType.bool)):
            self.emit(ir.Evaluate(fault(DType.i64, message)))
            self.emit(ir.Return())
