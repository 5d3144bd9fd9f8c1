"""Sets of code points, and tables that are indexed by them."""

from __future__ import annotations

import sys
import unicodedata
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from ...ir.dims import minimum
from ...ir.dtypes import DType
from ...ir.integers import as_dim
from ...ir.limits import spend
from ...ir.scalars import Expr
from ...kernel.ir import Buffer

END = sys.maxunicode + 1
_PAGE = 128
# No code point beyond this has a case.
_LAST_CASED = 0x1F000
# Half-open, sorted and apart.
Ranges = tuple[tuple[int, int], ...]


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return tuple(merged)


def complement(ranges: Ranges) -> Ranges:
    ends = [0, *(end for span in ranges for end in span), END]
    return tuple((start, end) for start, end in zip(ends[::2], ends[1::2], strict=True) if start < end)


def spans(firsts_and_lasts: str) -> Ranges:
    """Of "azAZ", the ASCII letters."""
    return union((ord(a), ord(b) + 1) for a, b in zip(firsts_and_lasts[::2], firsts_and_lasts[1::2], strict=True))


@cache
def _categories() -> dict[str, list[tuple[int, int]]]:
    names = np.array(list(map(unicodedata.category, map(chr, range(END)))))
    starts = [0, *(np.flatnonzero(names[1:] != names[:-1]) + 1).tolist()]
    found = defaultdict(list)
    for start, end in zip(starts, [*starts[1:], END], strict=True):
        if (name := str(names[start])) != "Cn":
            found[name].append((start, end))
            found[name[0]].append((start, end))
    return dict(found, Any=[(0, END)])


def category(name: str) -> Ranges | None:
    return union(_categories()[name]) if name in _categories() else None


@cache
def case_changes(upper: bool) -> dict[int, int]:
    """One code point for one, as the C library has them: so ß has no upper case."""
    changed = ((code, chr(code).upper() if upper else chr(code).lower()[0]) for code in range(_LAST_CASED))
    return {code: ord(text) for code, text in changed if len(text) == 1 and ord(text) != code}


@cache
def _case_orbits() -> list[set[int]]:
    orbits = defaultdict(set)
    cased = {code for upper in (True, False) for change in case_changes(upper).items() for code in change}
    for code in cased - {ord("İ"), ord("\N{LATIN SMALL LETTER DOTLESS I}")}:
        orbits[chr(code).casefold()].add(code)
    return list(orbits.values())


@lru_cache(maxsize=1024)
def in_any_case(ranges: Ranges) -> Ranges:
    spend(25)
    ends = [end for span in ranges for end in span]
    orbits = (orbit for orbit in _case_orbits() if any(bisect_right(ends, code) % 2 for code in orbit))
    return union([*ranges, *((code, code + 1) for orbit in orbits for code in orbit)])


@dataclass(frozen=True)
class CodeTable:
    """An integer for each code point: where each page starts, and then the distinct pages."""

    words: np.ndarray
    last: int

    @staticmethod
    def of(values: np.ndarray) -> CodeTable:
        """Code points beyond the array have its last value."""
        padded = np.pad(values, (0, -len(values) % _PAGE), "edge").reshape(-1, _PAGE)
        pages: dict[bytes, int] = {}
        starts = [pages.setdefault(page.tobytes(), len(padded) + _PAGE * len(pages)) for page in padded]
        words = np.concatenate([starts, np.frombuffer(b"".join(pages), padded.dtype)])
        return CodeTable(words.astype(np.int32), len(values) - 1)

    def at(self, words: Buffer, code: Expr) -> Expr:
        position = minimum(as_dim(code.cast(DType.u32)), self.last)
        return words[as_dim(words[position // _PAGE]) + position % _PAGE].cast(DType.i64)
