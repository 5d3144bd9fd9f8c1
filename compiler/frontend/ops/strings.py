"""Operators that take strings one at a time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal, maximum
from ...ir.builder import check, refusal
from ...ir.dims import dim
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.integers import as_dim
from ...ir.scalars import Expr, lift, when
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.lookups import position_in
from ...routines.strings import NewStrings, Text, put_character, total_length
from ...routines.tracing import routine
from ..registry import moves_strings, operator
from ..text.automata import Automaton
from ..text.characters import CodeTable, case_changes
from .gathers import gather, non_zero
from .operands import require_one_of, require_rank
from .sorting import unique

moves_strings("Concat", "Expand", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze")
moves_strings("ArrayFeatureExtractor", "Compress", "Gather", "GatherElements", "GatherND", "OneHot", "Where")
moves_strings("CenterCropPad", "DepthToSpace", "Pad", "ReverseSequence", "SpaceToDepth", "TensorScatter", "Trilu")
moves_strings("RandomNormalLike", "RandomUniformLike", "Shape", "Size")
moves_strings("Scatter", "ScatterElements", "ScatterND", reduction="none")
moves_strings("Resize", "Upsample", mode="nearest", extrapolation_value=0)


def _broadcast(*xs: Value) -> list[Value]:
    shape = t.broadcast_shapes(*(x.shape for x in xs))
    return [t.broadcast_to(x, shape) for x in xs]


def _test(holds: Callable[..., Expr], texts: list[Value], *tables: np.ndarray) -> Value:
    """`holds` gets a `Text` of each operand, and a buffer for each table."""

    def test_strings(k: KernelBuilder, *buffers: Buffer) -> None:
        with k.parallel(texts[0].tensor.size, 100) as i:
            operands = [Text.behind(k, source[i]) for source in buffers[: len(texts)]]
            k.store(buffers[-1], i, holds(*operands, *buffers[len(texts) : -1]))

    return routine(test_strings, [*texts, *map(t.constant, tables)], [TensorType(DType.bool, texts[0].shape)])[0]


@operator("Equal", for_strings=True)
def equal_strings(a: Value, b: Value) -> Value:
    return _test(Text.equals, _broadcast(a, b))


@operator("NonZero", for_strings=True)
def non_empty(x: Value) -> Value:
    return non_zero(_test(lambda text: lift(text.length) > 0, [x]))


@operator("Unique", for_strings=True)
def unique_strings(x: Value, *, sorted: int, axis: int | None = None) -> list[Value]:
    x, axis = (t.reshape(x, [x.tensor.size]), 0) if axis is None else (x, axis)
    _, firsts, inverse, counts = unique(_ranks(x), sorted=sorted, axis=axis)
    return [gather(x, firsts, axis=axis), firsts, inverse, counts]


def _ranks(x: Value) -> Value:
    """Integers that compare as the strings do."""
    count = x.tensor.size

    def find_longest(k: KernelBuilder, source: Buffer, result: Buffer) -> None:
        k.store(result, 0, 0)
        with k.loop(0, count) as i:
            k.store(result, 0, maximum(result[0], Text.behind(k, source[i]).length))

    width = t.extent_from(routine(find_longest, [x], [TensorType(DType.i64, ())])[0], "longest") + 1

    def spell_out(k: KernelBuilder, source: Buffer, result: Buffer) -> None:
        with k.loop(0, count) as i:
            text = Text.behind(k, source[i])
            with k.loop(0, width) as j:
                k.store(result, i * width + j, when(d.less(j, text.length), text.bytes[j].cast(DType.i16), -1))

    (letters,) = routine(spell_out, [x], [TensorType(DType.i16, (count, width))])
    return t.reshape(unique(letters, sorted=1, axis=0)[2], x.shape)


@operator("RegexFullMatch", for_strings=True)
def regex_full_match(x: Value, *, pattern: str = "") -> Value:
    automaton = Automaton.of(pattern)

    def matches(text: Text, words: Buffer) -> Expr:
        return equal(lift(automaton.longest(words, text, dim(0))), text.length)

    return _test(matches, [x], automaton.words)


@operator("StringConcat", for_strings=True)
def string_concat(x: Value, y: Value) -> Value:
    x, y = _broadcast(x, y)
    count = x.tensor.size

    def join_strings(k: KernelBuilder, left: Buffer, right: Buffer, result: Buffer) -> None:
        new = NewStrings(k, count, total_length(k, left, count) + total_length(k, right, count))
        with k.loop(0, count) as i:
            first, second, target = Text.behind(k, left[i]), Text.behind(k, right[i]), new.begin()
            first.copy_to(target)
            second.copy_to(target, first.length)
            k.store(result, i, new.finish(first.length + second.length))

    return routine(join_strings, [x, y], [x.tensor])[0]


def _change_case(x: Value, changes: dict[int, int]) -> Value:
    shifts = np.zeros(max(changes) + 2, np.int64)
    shifts[list(changes)] = [new - old for old, new in changes.items()]
    table, count = CodeTable.of(shifts), x.tensor.size

    def change_case(k: KernelBuilder, source: Buffer, words: Buffer, result: Buffer) -> None:
        # A byte that is not UTF-8 grows the most, into the three of the replacement character.
        new = NewStrings(k, count, 3 * total_length(k, source, count))
        with k.loop(0, count) as i:
            text, target = Text.behind(k, source[i]), new.begin()
            read, written = k.variable(0, hint="read"), k.variable(0, hint="written")
            with k.repeat(text.length):
                k.break_if(read.value >= text.length)
                code, size = text.character(k.bind(read.value))
                grown = put_character(k, target, k.bind(written.value), k.let(code + table.at(words, code)))
                k.assign(read, read.value + size)
                k.assign(written, written.value + grown)
            k.store(result, i, new.finish(written.value))

    return routine(change_case, [x, t.constant(table.words)], [x.tensor])[0]


@operator("StringNormalizer", for_strings=True)
def string_normalizer(
    x: Value, *, case_change_action: str, is_case_sensitive: int, locale: str = "", stopwords: list[str] | None = None
) -> Value:
    require_one_of("case_change_action", case_change_action, ("LOWER", "UPPER", "NONE"))
    require_rank(x, 1)
    if locale[:3].rstrip("_-.") in ("tr", "az"):
        raise refusal(f"the locale {locale!r} has rules of case that are not supported")

    def changes(upper: bool) -> dict[int, int]:
        return {old: new for old, new in case_changes(upper).items() if old < 128 or locale not in ("C", "POSIX")}

    if stopwords:
        rows = d.product(x.shape[:-1])
        check(d.equal(rows, 1), "with stop words it takes one row of strings, not {}", rows)
        lower = {} if is_case_sensitive else changes(False)
        stops = np.array([word.translate(lower) for word in stopwords], object)
        is_kept = equal(position_in(stops, _change_case(x, lower) if lower else x), len(stops))
        x = _kept(x, is_kept)
    return x if case_change_action == "NONE" else _change_case(x, changes(case_change_action == "UPPER"))


def _kept(row: Value, flags: Value) -> Value:
    """One empty string, if none is kept."""
    count = t.extent_from(t.reduce("add", t.cast(flags, DType.i64), range(flags.rank)), "kept")

    def keep_strings(k: KernelBuilder, source: Buffer, is_kept: Buffer, result: Buffer) -> None:
        found = k.variable(0, hint="found")
        k.store(result, 0, 0)
        with k.loop(0, row.tensor.size) as i, k.branch(is_kept[i]):
            k.store(result, as_dim(found.value), source[i])
            k.assign(found, found.value + 1)

    shape = d.shape_of([*[1] * (row.rank - 1), d.maximum(count, 1)])
    return routine(keep_strings, [row, flags], [TensorType(DType.string, shape)])[0]
