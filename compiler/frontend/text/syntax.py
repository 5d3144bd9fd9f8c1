"""Parses regular expressions in the syntax of RE2, which ONNX prescribes."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from typing import NoReturn

from ...ir.builder import refusal
from ...ir.limits import spend
from .characters import END, Ranges, category, complement, in_any_case, spans, union


# Hashed by identity: a repeated set makes many nodes, and its ranges can be hundreds.
@dataclass(frozen=True, eq=False)
class OneOf:
    ranges: Ranges


@dataclass(frozen=True)
class Boundary:
    """A, z, b and B as in RE2, and ^ and $ for the ends of a line."""

    kind: str


@dataclass(frozen=True)
class Chain:
    parts: tuple[Pattern, ...]


@dataclass(frozen=True)
class Choice:
    options: tuple[Pattern, ...]


@dataclass(frozen=True)
class Repeat:
    part: Pattern
    least: int
    most: int | None


Pattern = OneOf | Boundary | Chain | Choice | Repeat

WORD, NEWLINE = spans("09AZ__az"), spans("\n\n")
_PERL = {"d": spans("09"), "w": WORD, "s": spans("\t\n\f\r  ")}
_POSIX = {
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "ascii": "\0\x7f",
    "blank": "\t\t  ",
    "cntrl": "\0\x1f\x7f\x7f",
    "digit": "09",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "punct": "!/:@[`{~",
    "space": "\t\r  ",
    "upper": "AZ",
    "word": "09AZ__az",
    "xdigit": "09AFaf",
}
_CONTROLS = dict(zip("afnrtv", "\a\f\n\r\t\v", strict=True))
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_MAX_COUNT, _MAX_DEPTH, _MAX_LENGTH = 1000, 100, 100_000


def parse(text: str) -> Pattern:
    parser = _Parser(text)
    if len(text) > _MAX_LENGTH:
        parser.fail(f"has over {_MAX_LENGTH:,} characters; simplify it")
    pattern = parser.choice(0)
    return parser.fail("has a ) too many") if parser.take(r"\)") else pattern


def excerpt(text: str) -> str:
    return repr(text) if len(text) <= 200 else f"{text[:200]!r}..."


@cache
def _token(text: str) -> re.Pattern[str]:
    return re.compile(text, re.DOTALL | re.ASCII)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._position, self._flags = text, 0, frozenset[str]()

    def fail(self, flaw: str) -> NoReturn:
        raise refusal(f"the regular expression {excerpt(self._text)} {flaw}")

    def take(self, token: str) -> re.Match[str] | None:
        if match := _token(token).match(self._text, self._position):
            self._position = match.end()
        return match

    def choice(self, depth: int) -> Pattern:
        if depth > _MAX_DEPTH:
            self.fail("is nested too deeply")
        options: list[list[Pattern]] = [[]]
        while not self.take(r"(?=\))|\Z"):
            if self.take(r"\|"):
                options.append([])
            elif match := self.take(r"(?:([*+?])|\{(\d{1,8})(,?)(\d{0,8})\})\??"):
                if not options[-1] or isinstance(options[-1][-1], Repeat):
                    self.fail("repeats nothing, or a repetition")
                options[-1][-1] = Repeat(options[-1][-1], *self._counts(match))
            else:
                options[-1] += self._atoms(depth)
        return Choice(tuple(Chain(tuple(parts)) for parts in options))

    def _counts(self, match: re.Match[str]) -> tuple[int, int | None]:
        """Whether it is greedy does not matter, since only whole or longest matches are sought."""
        if match[1]:
            return _REPEATS[match[1]]
        least, most = int(match[2]), int(match[4] or match[2])
        if not least <= most <= _MAX_COUNT:
            self.fail(f"has a count that is out of order or over {_MAX_COUNT}")
        return least, None if match[3] and not match[4] else most

    def _atoms(self, depth: int) -> list[Pattern]:
        outer = self._flags
        if match := self.take(r"\(\?([imsU]*)(?:-([imsU]+))?([:)])"):
            self._flags = (outer | set(match[1])) - set(match[2] or "")
            if match[3] == ")":
                return []
        if match or self.take(r"\(\?P?<\w+>|\((?!\?)"):
            group, self._flags = self.choice(depth + 1), outer
            return [group] if self.take(r"\)") else self.fail("lacks a )")
        if self.take(r"\("):
            self.fail("looks around, or has a kind of group that RE2 lacks")
        if match := self.take(r"\\([AzbB])"):
            return [Boundary(match[1])]
        if match := self.take(r"[$^]"):
            return [Boundary(match[0] if "m" in self._flags else {"^": "A", "$": "z"}[match[0]])]
        if match := self.take(r"\\Q(.*?)(?:\\E|\Z)"):
            return [OneOf(self._cased(spans(2 * letter))) for letter in match[1]]
        if self.take(r"\."):
            return [OneOf(complement(() if "s" in self._flags else NEWLINE))]
        if match := self.take(r"\[(\^?)"):
            return [OneOf(complement(self._members()) if match[1] else self._members())]
        if (ranges := self._named_class()) is not None:
            return [OneOf(ranges)]
        return [OneOf(self._cased(spans(2 * self._letter())))]

    def _cased(self, ranges: Ranges, negated: object = False) -> Ranges:
        if "i" in self._flags:
            ranges = in_any_case(ranges)
        spend(len(ranges) // 16)
        return complement(ranges) if negated else ranges

    def _members(self) -> Ranges:
        members: list[Ranges] = []
        while not (members and self.take(r"\]")):
            if match := self.take(r"\[:(\^?)(\w+):\]"):
                named = _POSIX.get(match[2]) or self.fail(f"has the unknown class {match[0]}")
                members.append(self._cased(spans(named), match[1]))
            elif (ranges := self._named_class()) is not None:
                members.append(ranges)
            else:
                first = self._letter()
                last = self._letter() if self.take(r"-(?!\])") else first
                members.append(self._cased(spans(first + last)) if first <= last else self.fail("has a backward range"))
        return union(span for ranges in members for span in ranges)

    def _named_class(self) -> Ranges | None:
        if match := self.take(r"\\([dwsDWS])"):
            return self._cased(_PERL[match[1].lower()], match[1].isupper())
        if match := self.take(r"\\([pP])(?:(\w)|\{(\^?)(\w+)\})"):
            ranges = category(match[2] or match[4]) or self.fail(f"has {match[0]}, which is no general category")
            return self._cased(ranges, (match[1] == "P") != bool(match[3]))
        return None

    def _letter(self) -> str:
        if match := self.take(r"\\x(?:([0-9a-fA-F]{2})|\{([0-9a-fA-F]{1,8})\})"):
            code = int(match[1] or match[2], 16)
            return chr(code) if code < END else self.fail(f"has {match[0]}, which is beyond Unicode")
        if match := self.take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return chr(int(match[1], 8))
        if match := self.take(r"\\([afnrtv])"):
            return _CONTROLS[match[1]]
        if match := self.take(r"\\([^a-zA-Z0-9])|([^\\])"):
            return match[1] or match[2]
        match = self.take(r"\\.")
        return self.fail(f"has the escape {match[0]}, which is not supported" if match else "ends too soon")
