"""Dims and expressions as lines of Numba source, one operation to a line."""

from __future__ import annotations

import itertools
import keyword
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Atom, Dim, Operation, Symbol
from ...compiler.ir.dtypes import FLOATS, DType
from ...compiler.ir.scalars import Computed, Expr
from ...compiler.ir.terms import Leaf, Term
from ...compiler.kernel.ir import Buffer
from ...runtime.abi import NUMBERS_PER_MESSAGE
from .expansions import RAW, expand

# Where a kernel leaves its first fault for the host.
FAULT = Buffer("fault", DType.i64)


def type_name(dtype: DType) -> str:
    """A type that is only stored is held as its bits."""
    if dtype is DType.bool:
        return "boolean"
    return dtype.name if dtype.compute is dtype else f"u{8 * dtype.bytes}"


def element_name(dtype: DType) -> str:
    return "u8" if dtype is DType.bool else type_name(dtype)


@dataclass
class _Scope:
    """`known` has the names of leaves, and of dims that depend on nothing but symbols."""

    lines: list[str] = field(default_factory=list)
    known: dict[Leaf | Term, str] = field(default_factory=dict)


class Expressions:
    """Each method writes the lines that a value needs, and returns a name or a literal for it."""

    def __init__(self, number_of_message: Callable[[str], int]) -> None:
        self._number_of_message = number_of_message
        self._scopes, self._serial = [_Scope()], itertools.count()
        self._values: dict[Expr | Dim, str] = {}

    @property
    def lines(self) -> list[str]:
        return self._scopes[-1].lines

    def begin_statement(self) -> None:
        """Memory and variables may have changed, so nothing that was evaluated still holds."""
        self._values = {}

    @contextmanager
    def nested(self, head: str, clauses: list[str] | None = None) -> Iterator[None]:
        """The sides of a branch are gathered in `clauses`, so that nothing is hoisted to between them."""
        outer, self._values = self._values, dict(self._values)
        self._scopes.append(_Scope())
        yield
        body, self._values = self._scopes.pop().lines, outer
        (self.lines if clauses is None else clauses).extend([f"{head}:", *(f"    {x}" for x in body or ["pass"])])

    def fresh(self, hint: str = "t") -> str:
        """The hint may come from a model, so only its first few plain letters are kept."""
        return f"{re.sub('[^a-z]', '', hint)[:12] or 'n'}_{next(self._serial)}"

    def define(self, leaf: Leaf | Computed, name: str | None = None) -> str:
        for scope in self._scopes:  # A symbol may be given a new value.
            if leaf in scope.known:
                scope.known = {key: x for key, x in scope.known.items() if leaf not in getattr(key, "leaves", ())}
        self._scopes[-1].known[leaf] = name = name or self.fresh(leaf.name if isinstance(leaf, Leaf) else "extent")
        return name

    def name_of(self, leaf: Leaf) -> str:
        return next(scope.known[leaf] for scope in reversed(self._scopes) if leaf in scope.known)

    def _named(self, text: str, depth: int = -1) -> str:
        self._scopes[depth].lines.append(f"{(name := self.fresh())} = {text}")
        return name

    # Dims

    def _depth(self, term: Term) -> int | None:
        """The outermost scope that can compute it. None if it depends on memory or on variables."""
        if isinstance(term, Symbol):
            return max(depth for depth, scope in enumerate(self._scopes) if term in scope.known)
        if not isinstance(term, Dim | Operation):
            return None
        depths = [self._depth(part) for part in (term.atoms() if isinstance(term, Dim) else term.args)]
        return None if None in depths else max(filter(None, depths), default=0)

    def dim(self, x: Dim) -> str:
        """A dim cannot trap, so each part of one is computed once, as early as it can be."""
        if x.value is not None:
            return str(x.value)
        if isinstance(x.atom, Symbol):
            return self.name_of(x.atom)
        if isinstance(x.atom, Computed):
            return self._scopes[0].known.get(x.atom) or self.value(x.atom.expr)
        depth = self._depth(x)
        if depth is None:
            if x not in self._values:
                self._values[x] = self._named(self._spell(x))
            return self._values[x]
        if x not in self._scopes[depth].known:
            name = self._named(self._spell(x), depth)
            self._scopes[depth].known[x] = name
        return self._scopes[depth].known[x]

    def _spell(self, x: Dim) -> str:
        if isinstance(x.atom, Operation):
            return self._operation(x.atom)
        # What changes least comes first, and the constant last, where it folds into an address.
        terms = sorted(x.terms, key=lambda term: (not term[0], max(map(self._lateness, term[0]), default=0)))
        text = ""
        for monomial, coefficient in terms:
            scale = abs(coefficient) if text else coefficient
            factors = [self.dim(atom.dim) for atom in sorted(monomial, key=self._lateness)]
            term = _chain("mul", [str(scale)] * (scale != 1 or not monomial) + factors)
            text = _chain("sub" if coefficient < 0 else "add", [text, term]) if text else term
        return text

    def _lateness(self, atom: Atom) -> int:
        return len(self._scopes) if (depth := self._depth(atom)) is None else depth

    def _operation(self, atom: Operation) -> str:
        if atom.kind == "floordiv":
            return self._floordiv(*atom.args)
        args = [self.dim(arg) for arg in atom.args]
        return _chain(atom.kind, args) if args[1:] else f"{atom.kind}({args[0]})"

    def _floordiv(self, x: Dim, divisor: Dim) -> str:
        value = self.dim(x)
        if divisor.value is not None and divisor.value.bit_count() == 1:
            return f"shr({value}, {divisor.value.bit_length() - 1})"
        # A GPU has no divider, and takes several times as long over 64 bits as over 32.
        divide = "quotient32" if max(x.high, -x.low, divisor.high) < 2**32 else "quotient"
        safe = self.dim(divisor) if divisor.value else f"max({self.dim(divisor)}, 1)"
        text = f"{divide}({value}, {safe})"
        if x.low < 0:
            text = f"xor({divide}(xor({value}, shr({value}, 63)), {safe}), shr({value}, 63))"
        return text if divisor.low > 0 else f"mul({text}, {self.dim(d.less(0, divisor))})"

    def truth(self, x: Dim) -> str:
        return f"truth({self.dim(x)})"

    # Expressions

    def pointer(self, address: Expr, dtype: DType | None = None) -> str:
        """To `dtype`, by default that of the buffer which the address is in."""
        if address.op != "address":
            return f"pointer({self.value(address)}, {element_name(dtype or DType.u8)})"
        start, (offset,) = self.name_of(address.attr), address.dims
        text = start if offset == 0 else f"advance({start}, {self.dim(offset)})"
        return text if dtype in (None, address.attr.dtype) else f"recast({text}, {element_name(dtype)})"

    def value(self, x: Expr) -> str:
        if x not in self._values:
            self._values[x] = self._evaluate(x)
        return self._values[x]

    def _evaluate(self, x: Expr) -> str:
        match x.op:
            case "const":
                return _literal(x)
            case "index":
                return self._named(self.truth(x.dims[0])) if x.dtype is DType.bool else self.dim(x.dims[0])
            case "variable":
                return self.name_of(x.attr)
            case "load":
                element = f"load({self.name_of(x.attr)}, {self.dim(x.dims[0])})"
                return self._named(f"truth({element})" if x.dtype is DType.bool else element)
            case "address":
                return self._named(f"address({self.pointer(x)})")
            case "when":
                return self._when(*x.args)
            case "fault":
                numbers = [*map(self.dim, x.dims), *"0" * NUMBERS_PER_MESSAGE][:NUMBERS_PER_MESSAGE]
                self.lines.append(
                    f"fail({self.name_of(FAULT)}, {self._number_of_message(x.attr)}, {', '.join(numbers)})"
                )
                return f"{type_name(x.dtype)}(0)"
        for arg in x.args:  # First, so that an expansion's branches do not each compute them.
            self.value(arg)
        if (expansion := expand(x)) is not None:
            return self.value(expansion)
        return self._named(_operation(x, ", ".join(map(self.value, x.args))))

    def _when(self, condition: Expr, *sides: Expr) -> str:
        result = self.fresh()
        clauses: list[str] = []
        for head, side in zip((f"if {self.value(condition)}", "else"), sides, strict=True):
            with self.nested(head, clauses):
                value = self.value(side)
                self.lines.append(f"{result} = {value}")
        self.lines.extend(clauses)
        return result


def _chain(function: str, args: list[str]) -> str:
    return reduce(lambda a, b: f"{function}({a}, {b})", args)


def _literal(x: Expr) -> str:
    if x.dtype in (DType.bool, DType.i64):
        return str(x.attr.item())
    if x.dtype.compute is not x.dtype:
        return f"{type_name(x.dtype)}({x.attr.view(f'u{x.dtype.bytes}')})"
    return f"{x.dtype}({float(x.attr) if x.dtype in FLOATS else int(x.attr)})"


def _operation(x: Expr, operands: str) -> str:
    op = x.op.removeprefix(RAW)
    if op in ("bitcast", "saturate"):
        return f"{op}({operands}, {type_name(x.dtype)})"
    if op != "cast":
        return f"{op}{'_' * keyword.iskeyword(op)}({operands})"
    if DType.f16 in (x.dtype, x.args[0].dtype):
        return f"{'to' if x.dtype is DType.f16 else 'from'}_half({operands})"
    return f"convert({operands}, {x.dtype})"
