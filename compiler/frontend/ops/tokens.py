"""Operators that cut strings into pieces."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal
from ...ir.builder import refusal
from ...ir.dims import Dim
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.integers import as_dim
from ...ir.scalars import Expr, lift
from ...ir.strings import RECORD_BYTES, encoded, string_pool
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.strings import NewStrings, Text
from ...routines.tracing import routine
from ..registry import operator
from ..text.automata import Automaton
from .contrib import MICROSOFT
from .operands import require_rank

# From a text and a buffer for each table. It yields once, inside the loop that it writes over the pieces.
Cut = Callable[..., Iterator[Text]]


def _pieces(x: Value, cut: Cut, tables: list[np.ndarray], padding: str = "", marks: str = "") -> list[Value]:
    """A padded row of pieces for each string, between the two `marks` if there are any; and how many they are."""
    size, operands = x.tensor.size, [x, *map(t.constant, tables)]

    def count_pieces(k: KernelBuilder, source: Buffer, *buffers: Buffer) -> None:
        with k.parallel(size, 2000) as i:
            count = k.variable(0, hint="count")
            for _ in cut(Text.behind(k, source[i]), *buffers[:-1]):
                k.assign(count, count.value + 1)
            k.store(buffers[-1], i, count.value)

    (counts,) = routine(count_pieces, operands, [TensorType(DType.i64, x.shape)])
    most = t.extent_from(t.elementwise("max", t.reduce("max", counts, range(x.rank)), 0), "pieces")
    width = most + len(marks) * d.less(0, most)

    def cut_pieces(k: KernelBuilder, source: Buffer, *buffers: Buffer) -> None:
        *words, pool, result = buffers
        new = NewStrings(k, size * most)
        with k.branch(d.less(0, most)), k.loop(0, size) as i:
            cursor = k.variable(lift(i * width), hint="cursor")

            def put(handle: Expr) -> None:
                k.store(result, as_dim(cursor.value), handle)
                k.assign(cursor, cursor.value + 1)

            if marks:
                put(pool.address(RECORD_BYTES))
            for piece in cut(Text.behind(k, source[i]), *words):
                put(new.refer_to(piece))
            if marks:
                put(pool.address(2 * RECORD_BYTES))
            with k.loop(k.bind(cursor.value), (i + 1) * width) as rest:
                k.store(result, rest, pool.address())

    fixed = t.constant(string_pool([padding, *marks]))
    return [*routine(cut_pieces, [*operands, fixed], [TensorType(DType.string, (*x.shape, width))]), counts]


def _skip(text: Text, start: Dim, stops: Callable[[Dim], Expr]) -> Dim:
    """The first position from `start` that `stops`, or else the end."""
    k = text.k
    found = k.variable(lift(text.length), hint="found")
    with k.repeat(text.length - start) as step, k.branch(stops(start + step)):
        k.assign(found, start + step)
        k.break_if(d.dim(1))
    return k.bind(found.value)


@operator("StringSplit", for_strings=True)
def string_split(x: Value, *, delimiter: str = "", maxsplit: int = -1) -> list[Value]:
    size = len(encoded(delimiter))

    def is_last(number: Dim) -> Dim:
        return d.equal(number, maxsplit) if maxsplit >= 0 else d.dim(0)

    def at_delimiters(text: Text, pool: Buffer) -> Iterator[Text]:
        k = text.k
        wanted, cursor = Text.behind(k, pool.address()), k.variable(0, hint="cursor")
        with k.repeat(text.length + d.less(0, text.length)) as number:
            start = k.bind(cursor.value)
            end = _skip(text, start, lambda i: text.part(i, d.minimum(i + size, text.length)).equals(wanted))
            end = k.bind(d.choose(is_last(number), text.length, end))
            yield text.part(start, end)
            k.break_if(d.equal(end, text.length))
            k.assign(cursor, end + size)

    def at_spaces(text: Text) -> Iterator[Text]:
        def is_space(i: Dim) -> Expr:
            return equal(text.bytes[i], ord(" ")) | (text.bytes[i] - ord("\t") <= ord("\r") - ord("\t"))

        k = text.k
        cursor = k.variable(0, hint="cursor")
        with k.repeat(text.length) as number:
            start = _skip(text, k.bind(cursor.value), lambda i: ~is_space(i))
            k.break_if(d.equal(start, text.length))
            k.assign(cursor, _skip(text, start, is_space))
            with k.branch(is_last(number)), k.loop(start, text.length) as i, k.branch(~is_space(i)):
                k.assign(cursor, i + 1)
            yield text.part(start, k.bind(cursor.value))

    return _pieces(x, at_delimiters, [string_pool([delimiter])]) if delimiter else _pieces(x, at_spaces, [])


def _search(automaton: Automaton, words: Buffer, text: Text, start: Dim) -> tuple[Dim, Dim]:
    """The leftmost of the longest matches, or an end of -1."""
    k = text.k
    first, end = k.variable(lift(start), hint="first"), k.variable(-1, hint="end")
    with k.repeat(text.length - start + 1):
        here = k.bind(first.value)
        k.assign(end, automaton.longest(words, text, here))
        k.break_if((end.value >= 0) | d.at_most(text.length, here))
        k.assign(first, _after(text, here))
    return k.bind(first.value), k.bind(end.value)


def _after(text: Text, position: Dim) -> Dim:
    """One character later, or past the end."""
    following = text.k.variable(lift(position + 1), hint="following")
    with text.k.branch(d.less(position, text.length)):
        text.k.assign(following, position + text.character(position)[1])
    return text.k.bind(following.value)


@operator("Tokenizer", domain=MICROSOFT, for_strings=True)
def tokenizer(
    x: Value, *, mark: int, mincharnum: int, pad_value: str, separators: list[str] | None = None, tokenexp: str = ""
) -> Value:
    if x.dtype is not DType.string or not (separators or tokenexp) or mincharnum < 1:
        raise refusal("it needs strings, separators or a tokenexp, and a positive mincharnum")
    require_rank(x, 1)
    if separators == [""] or (not separators and tokenexp == "."):
        separators, tokenexp = None, "(?s)."
    automata = [Automaton.of(pattern) for pattern in separators or [tokenexp]]

    def matches(text: Text, words: Buffer) -> Iterator[Text]:
        k = text.k
        cursor = k.variable(0, hint="cursor")
        with k.repeat(text.length):
            k.break_if(cursor.value >= text.length)
            first, end = _search(automata[0], words, text, k.bind(cursor.value))
            k.break_if(d.less(end, 0))
            token = text.part(first, end)
            for is_long in k.either(token.characters() >= mincharnum):
                k.assign(cursor, end if is_long else _after(text, first))
                if is_long:
                    yield token

    def between(text: Text, words: Buffer, *later: Buffer) -> Iterator[Text]:
        """Each separator cuts what those before it have left."""
        k = text.k
        cursor = k.variable(0, hint="cursor")
        with k.repeat(text.length):
            k.break_if(cursor.value >= text.length)
            start = k.bind(cursor.value)
            first, end = _search(automata[-1 - len(later)], words, text, start)
            token = text.part(start, first)
            with k.branch(token.characters() >= mincharnum):
                yield from between(token, *later) if later else [token]
            k.assign(cursor, d.choose(d.less(first, end), end, _after(text, first)))

    tables = [automaton.words for automaton in automata]
    return _pieces(x, between if separators else matches, tables, pad_value, "\x02\x03" if mark else "")[0]
