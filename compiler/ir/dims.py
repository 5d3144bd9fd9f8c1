"""Symbolic integers: extents, indices, offsets, and conditions (which are 0 or 1).

A `Dim` is a polynomial over atoms, in a canonical form, with known bounds. Two dims that are the
same object are equal in every run; two that are not may still be equal in some.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, reduce
from typing import Any, TypeAlias

from .lazy import cached_property
from .limits import spend
from .terms import Leaf, Term

MAX_EXTENT = 2**47
_REMEMBERED = 1 << 13
_KEY = operator.attrgetter("key")
Monomial: TypeAlias = tuple["Atom", ...]
DimLike: TypeAlias = "Dim | int"
Shape: TypeAlias = tuple["Dim", ...]
Index: TypeAlias = tuple["Dim", ...]
# Pairs of a typical extent and the value that something then has.
Estimates: TypeAlias = tuple[tuple[int, int], ...]


class Atom(Term):
    """A factor of a monomial. Its value lies in [low, high]."""

    low: int
    high: int

    @cached_property
    def dim(self) -> Dim:
        return Dim.intern((((self,), 1),))

    def ceilings(self) -> tuple[Dim, ...]:
        """Dims that the atom never exceeds."""
        return ()

    def floors(self) -> tuple[Dim, ...]:
        return ()


class Symbol(Atom, Leaf):
    """An unknown. An index stays below `limit`; `source` tells a user where an extent came from."""

    limit: Dim | None
    source: str
    estimates: Estimates

    def _build(self, *parts: Any) -> None:
        self.name, self.low, self.high, self.limit, self.source, lanes, self.estimates = parts
        self._inherit(self.name, [] if self.limit is None else [self.limit])
        self.leaves, self.width = frozenset({self}), lanes

    def ceilings(self) -> tuple[Dim, ...]:
        return () if self.limit is None else (self.limit - 1,)

    def __repr__(self) -> str:
        return self.name


class Operation(Atom):
    """One of `OPERATIONS`, on dims that did not simplify."""

    kind: str
    args: tuple[Dim, ...]

    def _build(self, *parts: Any) -> None:
        self.kind, self.args, self.low, self.high = parts
        self._inherit(self.kind, self.args)

    def ceilings(self) -> tuple[Dim, ...]:
        if self.kind == "floordiv":
            return self.args[:1] if self.args[0].low >= 0 and self.args[1].low >= 0 else ()
        return self.args if self.kind == "min" else ()

    def floors(self) -> tuple[Dim, ...]:
        return self.args if self.kind == "max" else ()

    def __repr__(self) -> str:
        if self.kind == "floordiv":
            return f"({self.args[0].grouped()} // {self.args[1].grouped()})"
        if self.kind in ("negative", "zero"):
            return f"({self.args[0]} {'<' if self.kind == 'negative' else '=='} 0)"
        return f"{self.kind}({', '.join(map(str, self.args))})"


class Dim(Term):
    """A sum of monomials with integer coefficients. A constant one equals its `int`, and has it as `value`.

    `atom` is the atom that it is, if it is just one.
    """

    terms: tuple[tuple[Monomial, int], ...]
    value: int | None
    atom: Atom | None
    low: int
    high: int

    def _build(self, *parts: Any) -> None:
        (self.terms,) = parts
        labels, atoms = [], list[Atom]()
        self.low = self.high = 0
        for monomial, coefficient in self.terms:
            low = high = coefficient
            for atom in monomial:
                ends = low * atom.low, low * atom.high, high * atom.low, high * atom.high
                low, high = min(ends), max(ends)
            self.low, self.high = self.low + low, self.high + high
            labels.append(f"{coefficient}:{len(monomial)}")
            atoms += monomial
        self._inherit(" ".join(labels), atoms)
        self.value = None if atoms else self.low
        self.atom = atoms[0] if labels == ["1:1"] else None

    @property
    def symbol(self) -> Symbol:
        assert isinstance(self.atom, Symbol), f"{self} is not a symbol"
        return self.atom

    def atoms(self) -> Iterator[Atom]:
        return (atom for monomial, _ in self.terms for atom in monomial)

    def map_atoms(self, replace: Callable[[Atom], Dim]) -> Dim:
        if self.atom:
            return replace(self.atom)
        sums: dict[Monomial, int] = {}
        for old, coefficient in self.terms:
            for monomial, factor in product(map(replace, old)).terms:
                sums[monomial] = sums.get(monomial, 0) + coefficient * factor
        return polynomial(sums)

    def slope(self, symbol: Symbol) -> Dim | None:
        """The change for each step of `symbol`, or None if this dim is not linear in it."""
        terms = {}
        for monomial, coefficient in self.terms:
            varying = [atom for atom in monomial if symbol in atom.leaves]
            if varying == [symbol]:
                terms[tuple(atom for atom in monomial if atom is not symbol)] = coefficient
            elif varying:
                return None
        return polynomial(terms)

    def __add__(self, other: DimLike) -> Dim:
        return _add(self, dim(other), 1) if isinstance(other, _NUMBERS) else NotImplemented

    def __mul__(self, other: DimLike) -> Dim:
        return _multiply(self, dim(other)) if isinstance(other, _NUMBERS) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: DimLike) -> Dim:
        return _add(self, dim(other), -1) if isinstance(other, _NUMBERS) else NotImplemented

    def __rsub__(self, other: DimLike) -> Dim:
        return _add(dim(other), self, -1)

    def __floordiv__(self, other: DimLike) -> Dim:
        return floordiv(self, dim(other))

    def __rfloordiv__(self, other: DimLike) -> Dim:
        return floordiv(dim(other), self)

    def __mod__(self, other: DimLike) -> Dim:
        # Not an atom of its own, so that an index that is split and joined again cancels.
        return self - self // other * other

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, int) and self.value == other)

    def __hash__(self) -> int:
        return self.key if self.value is None else hash(self.value)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} may be known only at run time: compare it with 0 or 1")

    def __int__(self) -> int:
        assert self.value is not None, f"{self} is not a constant"
        return self.value

    def grouped(self) -> str:
        return str(self) if self.atom or self.value is not None else f"({self})"

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in self.terms:
            factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
            text += (" - " if coefficient < 0 else " + ") + "*".join(factors + sorted(map(str, monomial)))
        return (text[3:] if text[1] == "+" else "-" + text[3:]) if text else "0"


_NUMBERS = Dim, int


def polynomial(terms: Mapping[Monomial, int]) -> Dim:
    """The highest degree comes first, which long division relies on."""
    kept = [term for term in terms.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), *map(_KEY, term[0])))
    return Dim.intern(tuple(kept))


@lru_cache(maxsize=_REMEMBERED)
def _constant(value: int) -> Dim:
    return polynomial({(): value})


def dim(value: DimLike) -> Dim:
    return value if isinstance(value, Dim) else _constant(int(value))


ZERO = dim(0)


def shape_of(extents: Iterable[DimLike]) -> Shape:
    return tuple(map(dim, extents))


def symbol(name: str, low: int = 0, high: int = MAX_EXTENT, source: str = "", estimates: Estimates = ()) -> Dim:
    return Symbol.intern(name, low, high, None, source, 1, estimates).dim


def counter(name: str, limit: DimLike) -> Dim:
    """A symbol that runs over [0, limit)."""
    return Symbol.intern(name, 0, max(dim(limit).high - 1, 0), dim(limit), "", 1, ()).dim


def lane(width: int) -> Dim:
    """The number of each lane in a vector. Whatever depends on it is a vector."""
    return dim(0) if width == 1 else Symbol.intern(f"lane{width}", 0, width - 1, None, "", width, ()).dim


def total(terms: Iterable[DimLike]) -> Dim:
    sums: dict[Monomial, int] = {}
    for term in terms:
        for monomial, coefficient in dim(term).terms:
            sums[monomial] = sums.get(monomial, 0) + coefficient
    return polynomial(sums)


@lru_cache(maxsize=_REMEMBERED)
def _add(a: Dim, b: Dim, sign: int) -> Dim:
    sums = dict(a.terms)
    for monomial, coefficient in b.terms:
        sums[monomial] = sums.get(monomial, 0) + sign * coefficient
    return polynomial(sums)


def product(factors: Iterable[DimLike]) -> Dim:
    return reduce(_multiply, [dim(factor) for factor in factors] or [dim(1)])


@lru_cache(maxsize=_REMEMBERED)
def _multiply(a: Dim, b: Dim) -> Dim:
    if a.value == 1 or b.value == 1:
        return b if a.value == 1 else a
    spend(len(a.terms) * len(b.terms) // 4)
    sums: dict[Monomial, int] = {}
    for left, x in a.terms:
        for right, y in b.terms:
            fresh = tuple(atom for atom in right if (atom.low, atom.high) != (0, 1) or atom not in left)
            monomial = tuple(sorted(left + fresh, key=_KEY))
            sums[monomial] = sums.get(monomial, 0) + x * y
    return polynomial(sums)


def _operation(kind: str, args: Iterable[Dim], low: int, high: int) -> Dim:
    return dim(low) if low == high else Operation.intern(kind, tuple(args), low, high).dim


# Order


@lru_cache(maxsize=_REMEMBERED)
def never_negative(x: Dim, effort: int = 5) -> bool:
    """Whether x >= 0 can be proved, by moving atoms to the ends of their ranges one at a time."""
    if x.low >= 0 or x.high < 0 or not effort:
        return x.low >= 0
    for monomial, coefficient in x.terms:
        for position, atom in enumerate(monomial):
            others = monomial[:position] + monomial[position + 1 :]
            ends = atom.ceilings() if coefficient < 0 else atom.floors()
            if ends and all(other.low >= 0 for other in others):
                weight = polynomial({others: coefficient})
                return any(never_negative(x + weight * (end - atom.dim), effort - 1) for end in ends)
    return False


@lru_cache(maxsize=_REMEMBERED)
def _negative(x: Dim) -> Dim:
    if never_negative(x):
        return dim(0)
    return dim(1) if never_negative(-1 - x) else _operation("negative", [x], 0, 1)


def _zero(x: Dim) -> Dim:
    if x.value is not None or never_negative(x - 1) or never_negative(-1 - x):
        return dim(x == 0)
    if (x.low, x.high) in ((0, 1), (-1, 0)):
        return 1 - x if x.high else 1 + x
    return _operation("zero", [x if x.terms[0][1] > 0 else -x], 0, 1)


def less(a: DimLike, b: DimLike) -> Dim:
    return _negative(dim(a) - b)


def at_most(a: DimLike, b: DimLike) -> Dim:
    return less(a, b + 1)


def equal(a: DimLike, b: DimLike) -> Dim:
    return _zero(dim(a) - b)


def within(x: DimLike, limit: DimLike) -> Dim:
    return at_most(0, x) * less(x, limit)


def any_of(*conditions: Dim) -> Dim:
    count = total(conditions)
    return count if count.high <= 1 else less(0, count)


def choose(condition: Dim, a: DimLike, b: DimLike) -> Dim:
    return condition * (dim(a) - b) + b


def _members(kind: str, args: Iterable[DimLike]) -> list[Dim]:
    """The distinct arguments of an associative operation."""
    found: set[Dim] = set()
    for arg in map(dim, args):
        found.update(arg.atom.args if isinstance(arg.atom, Operation) and arg.atom.kind == kind else [arg])
    return sorted(found, key=_KEY)


def _extreme(kind: str, args: Iterable[DimLike], sign: int, pick: Callable[[Iterable[int]], int]) -> Dim:
    kept: list[Dim] = []
    for x in _members(kind, args):
        if not any(never_negative((other - x) * sign) for other in kept):
            kept = [other for other in kept if not never_negative((x - other) * sign)] + [x]
    return kept[0] if len(kept) == 1 else _operation(kind, kept, pick(x.low for x in kept), pick(x.high for x in kept))


def minimum(*args: DimLike) -> Dim:
    return _extreme("min", args, -1, min)


def maximum(*args: DimLike) -> Dim:
    return _extreme("max", args, 1, max)


def clamp(x: DimLike, low: DimLike, high: DimLike) -> Dim:
    return minimum(maximum(x, low), high)


def broadcast(*extents: DimLike) -> Dim:
    """The extent that is not 1, if there is one. The caller checks that the others agree with it."""
    members = [x for x in _members("broadcast", extents) if x != 1]
    certain = [x for x in members if x.value is not None] or [x for x in members if x.low > 1]
    if certain or len(members) < 2:
        return (certain or members or [dim(1)])[0]
    return _operation("broadcast", members, min(x.low for x in members), max(x.high for x in members))


# Division


@lru_cache(maxsize=_REMEMBERED)
def floordiv(x: Dim, divisor: Dim) -> Dim:
    """Rounds down. A symbolic divisor is never negative; one of 0 gives 0, unless it has cancelled."""
    if divisor.value is not None:
        return _floordiv_constant(x, divisor.value)
    quotient, rest = _long_division(x, divisor)
    if rest == 0 or (never_negative(rest) and never_negative(divisor - 1 - rest)):
        return quotient
    if len(divisor.terms) == 1:
        common = math.gcd(divisor.terms[0][1], *(coefficient for _, coefficient in x.terms))
        if common > 1:
            return floordiv(x // common, divisor // common)
    return _operation("floordiv", [x, divisor], min(x.low, 0), max(x.high, 0))


def _long_division(x: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    (lead, scale), quotient = divisor.terms[0], dim(0)
    for _ in range(4 * len(x.terms)):
        for monomial, coefficient in x.terms:
            if coefficient % scale == 0 and all(monomial.count(atom) >= lead.count(atom) for atom in lead):
                rest = list(monomial)
                for atom in lead:
                    rest.remove(atom)
                step = polynomial({tuple(rest): coefficient // scale})
                quotient, x = quotient + step, x - step * divisor
                break
        else:
            break
    return quotient, x


def _floordiv_constant(x: Dim, divisor: int) -> Dim:
    if divisor <= 0:
        return _floordiv_constant(-x, -divisor) if divisor else dim(0)
    quotient = polynomial({monomial: c // divisor for monomial, c in x.terms if c % divisor == 0 or not monomial})
    rest = x - quotient * divisor
    if rest.low // divisor == rest.high // divisor:
        return quotient + rest.low // divisor
    # (g*a + s) // (g*c) is a // c when s lies in [0, g): this is how a lane drops out of a quotient.
    for g in sorted({math.gcd(divisor, c) for _, c in rest.terms} - {1}, reverse=True):
        coarse = polynomial({monomial: c // g for monomial, c in rest.terms if c % g == 0 or not monomial})
        fine = rest - coarse * g
        if fine.low >= 0 and fine.high < g:
            return quotient + coarse // (divisor // g)
    offset = dict(rest.terms).get((), 0)
    inner = (rest - offset).atom
    if isinstance(inner, Operation) and inner.kind == "floordiv" and inner.args[1].value is not None:
        return quotient + (inner.args[0] + inner.args[1] * offset) // (inner.args[1] * divisor)
    return quotient + _operation("floordiv", [rest, dim(divisor)], rest.low // divisor, rest.high // divisor)


def ceildiv(x: DimLike, divisor: DimLike) -> Dim:
    return (dim(x) + divisor - 1) // divisor


def round_up(x: DimLike, multiple: int) -> Dim:
    return ceildiv(x, multiple) * multiple


OPERATIONS: dict[str, Callable[..., Dim]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
    "negative": _negative,
    "zero": _zero,
}
