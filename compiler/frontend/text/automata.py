"""Compiles a regular expression to a deterministic automaton, and writes the loop that runs it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ...ir import dims as d
from ...ir.arithmetic import equal, where
from ...ir.builder import refusal
from ...ir.dims import Dim
from ...ir.dtypes import DType
from ...ir.integers import as_dim
from ...ir.scalars import lift, when
from ...kernel.ir import Buffer
from ...routines.strings import Text
from .characters import END, CodeTable, Ranges
from .syntax import NEWLINE, WORD, Boundary, Chain, Choice, OneOf, Pattern, Repeat, excerpt, parse

_MAX_NODES, _MAX_STATES = 100_000, 20_000
# In visits of a node: a few states can be large ones, or have rows of many classes.
_MAX_WORK = 20_000_000
_ACCEPT = 0


class _Side(IntEnum):
    """What lies on one side of a position."""

    NOTHING = 0
    WORD = 1
    NEWLINE = 2
    OTHER = 3


# The nodes that have been reached, and what was read last.
_State = tuple[frozenset[int], _Side]


def _holds(boundary: str, before: _Side, after: _Side) -> bool:
    if boundary in "bB":
        return ((before is _Side.WORD) != (after is _Side.WORD)) == (boundary == "b")
    side = before if boundary in "A^" else after
    return side is _Side.NOTHING or (side is _Side.NEWLINE and boundary in "^$")


class _Graph:
    """The nondeterministic automaton. A node tests a character, a boundary or nothing, and leads to others."""

    def __init__(self, text: str) -> None:
        self.nodes: list[tuple[OneOf | Boundary | None, list[int]]] = [(None, [])]
        self._text, self._work = text, 0
        self.start = self._before(parse(text), _ACCEPT)

    def limit(self, count: int, most: int) -> None:
        if count > most:
            raise refusal(f"the regular expression {excerpt(self._text)} needs too many states; simplify it")

    def spend(self, work: int) -> None:
        self._work += work
        self.limit(self._work, _MAX_WORK)

    def _node(self, test: OneOf | Boundary | None, *following: int) -> int:
        self.limit(len(self.nodes), _MAX_NODES)
        self.nodes.append((test, list(following)))
        return len(self.nodes) - 1

    def _before(self, pattern: Pattern, then: int) -> int:
        match pattern:
            case Choice(options):
                return self._node(None, *(self._before(option, then) for option in options))
            case Chain(parts):
                for part in reversed(parts):
                    then = self._before(part, then)
                return then
            case Repeat(part, least, most):
                rest = self._node(None, then)
                if most is None:
                    self.nodes[rest][1].append(self._before(part, rest))
                for _ in range(least, most or 0):
                    rest = self._node(None, then, self._before(part, rest))
                return self._before(Chain((part,) * least), rest)
        return self._node(pattern, then)

    def closure(self, nodes: Iterable[int], before: _Side, after: _Side) -> set[int]:
        """What can be reached without reading."""
        found, stack = set(), list(nodes)
        while stack:
            if (node := stack.pop()) not in found:
                found.add(node)
                test, following = self.nodes[node]
                if test is None or (isinstance(test, Boundary) and _holds(test.kind, before, after)):
                    stack += following
        return found


def _classes(sets: list[Ranges]) -> tuple[CodeTable, np.ndarray]:
    """A class for each code point, such that no set splits one; and for each class, the sets that hold it."""
    starts = np.array(sorted({0, *(end for ranges in sets for span in ranges for end in span)} - {END}))
    inside = [np.searchsorted(np.ravel(ranges), starts, "right") % 2 == 1 for ranges in sets]
    members, numbers = np.unique(np.stack(inside, 1), axis=0, return_inverse=True)
    return CodeTable.of(np.repeat(numbers.ravel(), np.diff(starts, append=starts[-1] + 1))), members


@dataclass(frozen=True)
class Automaton:
    """`words` has the classes' table, then the first state for each `_Side`, and then a row for each state.

    A row has an entry for each class, and a last one for the end of the text: twice the position of the next
    state's row, or 0 if nothing can match any more; plus 1 if a match ends before this character.
    """

    words: np.ndarray
    classes: CodeTable
    end_class: int

    @staticmethod
    def of(text: str) -> Automaton:
        graph = _Graph(text)
        tests = dict.fromkeys(x for x, _ in graph.nodes if isinstance(x, OneOf))
        sets = list(dict.fromkeys([WORD, NEWLINE, *(x.ranges for x in tests)]))
        graph.spend(2 * len(sets) * sum(map(len, sets)))
        classes, members = _classes(sets)
        sides = [_Side.WORD if row[0] else _Side.NEWLINE if row[1] else _Side.OTHER for row in members]
        held = {ranges: np.flatnonzero(column).tolist() for ranges, column in zip(sets, members.T, strict=True)}
        passing = {x: held[x.ranges] for x in tests}
        reads = {n: (passing[x], then[0]) for n, (x, then) in enumerate(graph.nodes) if isinstance(x, OneOf)}
        looks_back = any(isinstance(test, Boundary) for test, _ in graph.nodes)
        first_row = len(classes.words) + len(_Side)
        rows: dict[_State, int] = {}
        states: list[_State] = []

        def row_of(nodes: frozenset[int], before: _Side) -> int:
            state = nodes, before if looks_back else _Side.OTHER
            if nodes and state not in rows:
                graph.limit(len(states), _MAX_STATES)
                rows[state] = first_row + len(states) * (len(sides) + 1)
                states.append(state)
            return rows.get(state, 0)

        entries = [row_of(frozenset([graph.start]), side) for side in _Side]
        for nodes, before in states:
            reached = {after: graph.closure(nodes, before, after) for after in _Side}
            graph.spend((len(sides) + 4 * len(_Side)) * (4 + max(map(len, reached.values()))))
            following: dict[int, set[int]] = defaultdict(set)
            for node in reads.keys() & set().union(*reached.values()):
                numbers, then = reads[node]
                for number in numbers:
                    if node in reached[sides[number]]:
                        following[number].add(then)
            row = [int(_ACCEPT in reached[after]) for after in [*sides, _Side.NOTHING]]
            for number in sorted(following):
                row[number] += 2 * row_of(frozenset(following[number]), sides[number])
            entries += row
        return Automaton(np.concatenate([classes.words, entries]).astype(np.int32), classes, len(sides))

    def longest(self, words: Buffer, text: Text, start: Dim) -> Dim:
        """Where the longest match from `start` ends, or -1."""
        k, byte = text.k, text.bytes[start - 1]
        is_word = sum(((byte >= first) & (byte < end)).cast(DType.i64) for first, end in WORD) + lift(0)
        side = where(equal(byte, ord("\n")), lift(_Side.NEWLINE), where(is_word > 0, lift(_Side.WORD), _Side.OTHER))
        first = k.bind(when(d.less(0, start), side, _Side.NOTHING))
        row = k.variable(words[len(self.classes.words) + first].cast(DType.i64), hint="row")
        position, end = k.variable(lift(start), hint="position"), k.variable(-1, hint="end")
        with k.repeat(text.length - start + 1):
            here, column = k.bind(position.value), k.variable(self.end_class, hint="class")
            with k.branch(d.less(here, text.length)):
                code, size = text.character(here)
                k.assign(column, self.classes.at(words, code))
                k.assign(position, here + size)
            entry = k.let(words[as_dim(row.value + column.value)].cast(DType.i64))
            k.assign(end, where(equal(entry & 1, 1), lift(here), end.value))
            k.assign(row, entry >> 1)
            k.break_if(equal(row.value, 0))
        return k.bind(end.value)
