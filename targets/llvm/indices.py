"""Dims and addresses as LLVM instructions.

A dim cannot trap, so each part of one is computed once, in the outermost scope that knows its symbols.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Atom, Dim, Operation, Symbol
from ...compiler.ir.dtypes import DType, value_range
from ...compiler.ir.scalars import Computed, Expr
from ...compiler.ir.terms import Leaf, Term
from ...compiler.kernel.ir import Buffer
from .instructions import binary, convert, operate
from .text import Body, Operand, literal, type_name

T = TypeVar("T")
# The level of what depends on memory or on variables, and so must be computed where it is used.
_IN_PLACE = 1 << 20
_I32_REACH = 1 << 29
# What sizes are computed with. These neither read anything nor branch.
_MOVABLE = frozenset(
    {"const", "index", "cast", "bitcast", "select", "eq", "lt", "le", "and", "or", "not"}
    | {"add", "sub", "mul", "div", "rem", "neg", "abs", "min", "max", "floor", "ceil", "round"}
)


def in_memory(dtype: DType) -> DType:
    return DType.u8 if dtype is DType.bool else dtype


def split_lanes(x: Dim) -> tuple[Dim, Dim] | None:
    """`x` as its first lane and the step to each next one, if it is that regular."""
    lanes = d.lane(x.width)
    step = x.slope(lanes.symbol)
    if step is None or step.width > 1 or (first := x - step * lanes).width > 1:
        return None
    return first, step


class Indices:
    def __init__(self, body: Body, evaluate: Callable[[Expr], Operand]) -> None:
        self._body, self._evaluate = body, evaluate
        self._on_data: dict[Term, bool] = {}

    def define(self, leaf: Leaf, value: Operand | str) -> None:
        """A symbol's value or a buffer's pointer, for the rest of the scope."""
        self._body.remember(("leaf", leaf), (value, self._body.depth))

    def lookup(self, leaf: Leaf) -> Operand | str:
        return self._body.recall(("leaf", leaf))[0]  # type: ignore[no-any-return]

    def _level(self, term: Term) -> int:
        if self._depends_on_data(term):
            return _IN_PLACE
        symbols = (leaf for leaf in term.leaves if isinstance(leaf, Symbol) and leaf.width == 1)
        return max((self._body.recall(("leaf", symbol))[1] for symbol in symbols), default=0)

    def _depends_on_data(self, term: Term) -> bool:
        # Remembered, since a term is a DAG, and may be exponentially large as a tree.
        if term not in self._on_data:
            is_pinned = isinstance(term, Expr) and (term.op not in _MOVABLE or term.dtype.compute is not term.dtype)
            self._on_data[term] = is_pinned or any(map(self._depends_on_data, _parts(term)))
        return self._on_data[term]

    def _once(self, key: object, term: Term, compute: Callable[[], T], depth: int = 0) -> T:
        """`compute` needs what `term` does, and the scope at `depth`."""
        if self._depends_on_data(term):
            return compute()
        if (known := self._body.recall(key)) is None:
            with self._body.hoisted(self._home(term, depth)):
                self._body.remember(key, known := compute())
        return known  # type: ignore[no-any-return]

    def _home(self, term: Term, depth: int = 0) -> int:
        """A vector is divided a lane at a time, which is too dear to do for a branch that may not be taken."""
        level = max(depth, self._level(term))
        return self._body.behind_branches(level) if _divides_lanes(term) else level

    def _split(self, x: Dim) -> tuple[Dim, Dim]:
        """What can be had earlier or in a scalar, and the rest. A constant comes last, to fold into an address."""
        constant = dict(x.terms).get((), 0)
        if constant and len(x.terms) > 1:
            return x - constant, d.dim(constant)
        ranks = [self._rank(monomial) for monomial, _ in x.terms]
        early = d.polynomial({term[0]: term[1] for term, rank in zip(x.terms, ranks, strict=True) if rank < max(ranks)})
        return early, x - early

    def _rank(self, atoms: Iterable[Atom]) -> tuple[bool, int]:
        return max(((atom.width > 1, self._level(atom)) for atom in atoms), default=(False, 0))

    def type_for(self, *dims: Dim) -> DType:
        """One that holds them all."""
        preferred = self._body.module.features.index_type
        if preferred is DType.i64:
            return preferred
        least, most = value_range(preferred)
        return preferred if all(x.width == 1 and least <= x.low and x.high <= most for x in dims) else DType.i64

    def dim(self, x: Dim, dtype: DType = DType.i64) -> Operand:
        """In a type that is too narrow for it, it wraps."""
        if x.value is not None:
            return literal(x.value, dtype)
        return self._once((x, dtype), x, lambda: self._polynomial(x, dtype))

    def _polynomial(self, x: Dim, dtype: DType) -> Operand:
        body = self._body
        if x.atom:
            return convert(body, self._atom(x.atom), dtype)
        if (enough := self.type_for(x)).bytes < dtype.bytes:
            return convert(body, self.dim(x, enough), dtype)
        if len(x.terms) > 1:
            early, late = self._split(x)
            parts = [d.polynomial(dict([term])) for term in x.terms] if early == 0 else [early, late]
            return functools.reduce(functools.partial(binary, body, "add"), (self.dim(y, dtype) for y in parts))
        ((monomial, coefficient),) = x.terms
        *others, last = sorted(monomial, key=lambda atom: self._rank([atom]))
        rest = d.product([coefficient, *(atom.dim for atom in others)])
        return binary(body, "mul", self.dim(last.dim, dtype), self.dim(rest, dtype))

    def _atom(self, atom: Atom) -> Operand:
        """In any type that holds it."""
        body = self._body
        if isinstance(atom, Computed):
            return self._evaluate(atom.expr) if self._depends_on_data(atom) else self._movable(atom.expr)
        if isinstance(atom, Symbol):
            return self.lookup(atom) if atom.width == 1 else _ramp(DType.i64, atom.width, 1)  # type: ignore[return-value]
        assert isinstance(atom, Operation)
        if atom.kind in ("negative", "zero"):
            return self.truth(atom.dim)
        if atom.kind == "floordiv":
            return self._floordiv(*atom.args)
        dtype = self.type_for(*atom.args)
        result, *others = (self.dim(arg, dtype) for arg in atom.args)
        for other in others:
            if atom.kind == "broadcast":
                result = operate(body, "select", operate(body, "eq", result, literal(1, dtype)), other, result)
            else:
                result = operate(body, atom.kind, result, other)
        return self._hidden(result)

    def _movable(self, x: Expr) -> Operand:
        """Apart from the present statement's other expressions, which an outer scope cannot see."""
        if x.op == "const":
            return literal(x.attr, x.dtype)
        if x.op == "index":
            return self.truth(x.dims[0]) if x.dtype is DType.bool else self.dim(x.dims[0])
        if (known := self._body.recall(x)) is not None:
            return known  # type: ignore[no-any-return]
        args = [self._movable(arg) for arg in x.args]
        with self._body.hoisted(self._home(x)):
            if x.op == "cast":
                value = convert(self._body, args[0], x.dtype)
            elif x.op == "bitcast":
                value = self._body.value(f"bitcast {args[0]} to {type_name(x.dtype, x.width)}", x.dtype, x.width)
            else:
                value = operate(self._body, x.op, *args)
            self._body.remember(x, value)
        return value

    def _hidden(self, x: Operand) -> Operand:
        """Strength reduction would otherwise compute a bound anew in each trip of an inner loop."""
        return x if x.width > 1 or not self._body.depth else self._body.hidden(x)

    def _floordiv(self, x: Dim, divisor: Dim) -> Operand:
        body, dtype = self._body, self.type_for(x, divisor)
        value = self.dim(x, dtype)
        if divisor.value is not None and divisor.value.bit_count() == 1:
            return binary(body, "ashr", value, literal(divisor.value.bit_length() - 1, dtype))
        safe = self.dim(divisor, dtype)
        if not divisor.value:  # Even one that is known to be positive may not be so yet where this is hoisted to.
            safe = operate(body, "max", safe, literal(1, dtype))
        if x.low >= 0:
            quotient = binary(body, "udiv", value, safe)
        else:
            sign = binary(body, "ashr", value, literal(dtype.bits - 1, dtype))
            quotient = binary(body, "xor", binary(body, "udiv", binary(body, "xor", value, sign), safe), sign)
        if divisor.low > 0:
            return quotient
        return operate(body, "select", self.truth(d.equal(divisor, 0)), literal(0, dtype), quotient)

    def truth(self, x: Dim) -> Operand:
        """Whether `x` is not 0."""
        if x.value is not None:
            return literal(x.value, DType.bool)
        return self._once(("truth", x), x, lambda: self._truth(x))

    def _truth(self, x: Dim) -> Operand:
        body, atom = self._body, x.atom
        if isinstance(atom, Operation) and atom.kind in ("negative", "zero"):
            value = self._narrow(atom.args[0])
            return operate(body, "lt" if atom.kind == "negative" else "eq", value, literal(0, value.dtype))
        if len(x.terms) == 1 and not atom:
            return functools.reduce(functools.partial(binary, body, "and"), (self.truth(a.dim) for a in x.atoms()))
        return convert(body, self.dim(x, self.type_for(x)), DType.bool)

    def _narrow(self, x: Dim) -> Operand:
        """Something with the sign of `x`. A mask takes half the registers in 32-bit lanes."""
        first, step = (x.width > 1 and split_lanes(x)) or (x, x)
        if step.value is None or abs(step.value) * x.width > _I32_REACH:
            return self.dim(x, self.type_for(x))
        near = operate(
            self._body,
            "min",
            operate(self._body, "max", self.dim(first), literal(-2 * _I32_REACH)),
            literal(2 * _I32_REACH),
        )
        return binary(self._body, "add", convert(self._body, near, DType.i32), _ramp(DType.i32, x.width, step.value))

    def pointer(self, buffer: Buffer, offset: Dim) -> str:
        """To one element."""
        base, depth = self._body.recall(("leaf", buffer))
        if offset == 0:
            return str(base)

        def compute() -> str:
            early, late = self._split(offset)
            element = type_name(in_memory(buffer.dtype))
            start = self.pointer(buffer, early)
            step = self.dim(late, self._body.module.features.index_type)
            return self._body.name(f"getelementptr {element}, ptr {start}, {step}")

        return self._once((buffer, offset), offset, compute, depth)


def _parts(term: Term) -> Iterable[Term]:
    match term:
        case Dim():
            return term.atoms()
        case Expr():
            return term.args + term.dims
        case Computed():
            return [term.expr]
    return term.args if isinstance(term, Operation) else ()


@functools.lru_cache(maxsize=1 << 12)
def _divides_lanes(term: Term) -> bool:
    if term.width == 1:
        return False
    if isinstance(term, Operation) and term.kind == "floordiv" and (term.args[1].value or 0).bit_count() != 1:
        return True
    return (isinstance(term, Expr) and term.op in ("div", "rem")) or any(map(_divides_lanes, _parts(term)))


def _ramp(dtype: DType, width: int, step: int) -> Operand:
    return Operand(f"<{', '.join(str(literal(position * step, dtype)) for position in range(width))}>", dtype, width)
