"""A stable radix sort of many rows at once, least significant digit first. The threads share the chunks of each row."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..ir import dims as d
from ..ir.arithmetic import equal, maximum, minimum
from ..ir.dims import Dim
from ..ir.dtypes import DType
from ..ir.integers import as_dim
from ..ir.scalars import Expr, const, identity_of, lift
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Buffer
from .meanings import PartialSort

_DIGIT_BITS = 8
_BUCKETS = 1 << _DIGIT_BITS
_CHUNK = 1 << 14


@dataclass(frozen=True)
class _Chunk:
    """Positions from `first` to `end` of the row that starts at `base`."""

    number: Dim
    row: Dim
    base: Dim
    first: Dim
    end: Dim


@dataclass(frozen=True)
class _Items:
    """Each letter of a key, with the position that the key came from."""

    letters: Buffer
    positions: Buffer


def radix_sort(k: KernelBuilder, sort: PartialSort, keys: Buffer, result: Buffer) -> None:
    size = sort.rows * sort.length
    chunks = d.ceildiv(sort.length, _CHUNK)
    # Each has two halves, which the passes read and write by turns.
    letters, positions = k.scratch("letters", keys.dtype, 2 * size), k.scratch("positions", DType.u32, 2 * size)
    room = sort.rows * chunks
    counts, ends = k.scratch("counts", DType.u32, room * _BUCKETS), k.scratch("ends", keys.dtype, 2 * room)
    passes = k.variable(0, hint="passes")

    def half(number: Dim) -> _Items:
        start = k.bind(number % 2) * size
        return _Items(k.pointer(letters, start), k.pointer(positions, start))

    def each_chunk(cycles: int) -> Iterator[_Chunk]:
        with k.parallel(sort.rows * chunks, d.minimum(sort.length, _CHUNK) * cycles + _BUCKETS) as number:
            row, part = k.locate(number, [sort.rows, chunks])
            end = k.bind(d.minimum((part + 1) * _CHUNK, sort.length))
            yield _Chunk(number, row, k.bind(row * sort.length), part * _CHUNK, end)

    with k.loop(0, sort.width) as step:
        items = half(k.bind(passes.value))
        for chunk in each_chunk(3):
            _load_letters(k, sort, keys, items, chunk, step, ends)
        least, spread = _range_of(k, ends, sort.rows * chunks)
        with k.repeat(8 * keys.dtype.bytes // _DIGIT_BITS) as place:
            # Digits above the spread of the letters are all alike.
            k.break_if(equal(spread >> place * _DIGIT_BITS, 0))
            digit = _Digit(least, k.let(lift(place * _DIGIT_BITS, spread.dtype)))
            done = k.bind(passes.value)
            source, destination = half(done), half(done + 1)
            for chunk in each_chunk(2):
                _count(k, source, chunk, digit, k.pointer(counts, chunk.number * _BUCKETS))
            with k.parallel(sort.rows, chunks * _BUCKETS * 2) as row:
                _accumulate(k, k.pointer(counts, row * chunks * _BUCKETS), chunks)
            for chunk in each_chunk(4):
                _distribute(k, source, destination, chunk, digit, k.pointer(counts, chunk.number * _BUCKETS))
            k.assign(passes, done + 1)
    items = half(k.bind(passes.value))
    for chunk in each_chunk(1):
        with k.loop(chunk.first, d.minimum(chunk.end, sort.count)) as rank:
            k.store(result, chunk.row * sort.count + rank, items.positions[chunk.base + rank])


@dataclass(frozen=True)
class _Digit:
    """Of a letter's distance from the `least`."""

    least: Expr
    shift: Expr

    def of(self, k: KernelBuilder, letter: Expr) -> Dim:
        return k.bind(((letter - self.least).cast(self.shift.dtype) >> self.shift).cast(DType.u8))


def _load_letters(
    k: KernelBuilder, sort: PartialSort, keys: Buffer, items: _Items, chunk: _Chunk, step: Dim, ends: Buffer
) -> None:
    """The letters that come `step` before the last, in the order reached so far. Their extremes go into `ends`."""
    least, most = k.variable(identity_of("min", keys.dtype)), k.variable(identity_of("max", keys.dtype))
    for is_first in k.either(d.equal(step, 0)):
        with k.loop(chunk.first, chunk.end) as rank:
            position = rank if is_first else as_dim(items.positions[chunk.base + rank])
            letter = k.let(keys[(chunk.base + position + 1) * sort.width - 1 - step])
            k.store(items.letters, chunk.base + rank, letter)
            if is_first:
                k.store(items.positions, chunk.base + rank, rank)
            k.assign(least, minimum(least.value, letter))
            k.assign(most, maximum(most.value, letter))
    k.store(ends, 2 * chunk.number, least.value)
    k.store(ends, 2 * chunk.number + 1, most.value)


def _range_of(k: KernelBuilder, ends: Buffer, count: Dim) -> tuple[Expr, Expr]:
    """The least letter, and the unsigned distance to the greatest."""
    least, most = k.variable(identity_of("min", ends.dtype)), k.variable(identity_of("max", ends.dtype))
    with k.loop(0, count) as number:
        k.assign(least, minimum(least.value, ends[2 * number]))
        k.assign(most, maximum(most.value, ends[2 * number + 1]))
    return k.let(least.value), k.let((most.value - least.value).cast(DType[f"u{8 * ends.dtype.bytes}"]))


def _count(k: KernelBuilder, items: _Items, chunk: _Chunk, digit: _Digit, counts: Buffer) -> None:
    with k.loop(0, _BUCKETS) as bucket:
        k.store(counts, bucket, 0)
    with k.loop(chunk.base + chunk.first, chunk.base + chunk.end) as place:
        bucket = digit.of(k, items.letters[place])
        k.store(counts, bucket, counts[bucket] + 1)


def _accumulate(k: KernelBuilder, counts: Buffer, chunks: Dim) -> None:
    """Turns each count into the place in the row where the first of those items belongs."""
    total = k.variable(const(0, counts.dtype))
    with k.nest([_BUCKETS, chunks]) as (bucket, chunk):
        count = k.let(counts[chunk * _BUCKETS + bucket])
        k.store(counts, chunk * _BUCKETS + bucket, total.value)
        k.assign(total, total.value + count)


def _distribute(
    k: KernelBuilder, source: _Items, destination: _Items, chunk: _Chunk, digit: _Digit, places: Buffer
) -> None:
    with k.loop(chunk.base + chunk.first, chunk.base + chunk.end) as old:
        letter = k.let(source.letters[old])
        bucket = digit.of(k, letter)
        new = k.bind(places[bucket])
        k.store(places, bucket, new + 1)
        k.store(destination.letters, chunk.base + new, letter)
        k.store(destination.positions, chunk.base + new, source.positions[old])
