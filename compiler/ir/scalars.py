"""Scalar expressions: what one element of a tensor is. Primitives and kernels are both written in them.

Besides the operations of `arithmetic.OPS`, an expression is one of:

    const      the number `attr`
    index      the dim `dims[0]`
    cast       its argument converted; a float saturates on its way to an integer, and NaN gives 0
    bitcast    its argument's bits
    when       like select, but only the side that is chosen is evaluated, so it can guard a load
    fault      fails the run with the message `attr` about the numbers `dims`, and gives 0
    read       the element at `dims` of the operand numbered `attr` (in the graph IR)
    load       the element at the offset `dims[0]` of the buffer `attr` (in the kernel IR, as are the rest)
    variable   what the variable `attr` holds
    address    the address of the element `dims[0]` of the buffer `attr`
    text       the address of the string `attr`
    truncate   like cast, for a float that is known to fit
    instruction  the instruction `attr` of some target, on its arguments
    pick       the lanes `attr` of its arguments, laid end to end
    across     the lanes of its argument, combined pairwise with the operation `attr`
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arithmetic import OPS, Arithmetic, Number
from .dims import Atom, Dim, Operation
from .dtypes import FLOATS, INTEGERS, DType, value_range
from .terms import Leaf, Term


class Expr(Term, Arithmetic):
    op: str
    dtype: DType
    args: tuple[Expr, ...]
    dims: tuple[Dim, ...]
    attr: Any

    def _build(self, *parts: Any) -> None:
        self.op, self.dtype, self.args, self.dims, self.attr = parts
        label = self.attr.name if isinstance(self.attr, Leaf) else self.attr
        self._inherit(f"{self.op} {self.dtype} {label}", self.args + self.dims)
        if isinstance(self.attr, Leaf):
            self.leaves |= {self.attr}
        if self.op == "const":
            self.attr = np.frombuffer(self.attr, self.dtype.numpy)[0]
        elif self.op == "variable":
            self.width = self.attr.width
        elif self.op in ("across", "pick"):
            self.width = len(self.attr) if self.op == "pick" else 1

    def apply(self, op: str, *args: Expr | Number) -> Expr:
        operands = args[1:] if op in ("select", "when") else args
        dtype = next(arg.dtype for arg in operands if isinstance(arg, Expr))
        lifted = [lift(arg, dtype) for arg in operands]
        assert all(arg.dtype is dtype for arg in lifted), f"{op} of {[str(arg.dtype) for arg in lifted]}"
        if op in ("select", "when"):
            return make(op, dtype, (lift(args[0], DType.bool), *lifted))
        return make(op, DType.bool if OPS[op].is_test else dtype, tuple(lifted))

    def cast(self, dtype: DType) -> Expr:
        return self if dtype is self.dtype else make("cast", dtype, (self,))

    def bitcast(self, dtype: DType) -> Expr:
        return make("bitcast", dtype, (self,))

    def __repr__(self) -> str:
        operands = ", ".join(map(str, self.args + self.dims))
        match self.op:
            case "const":
                return str(self.attr)
            case "index":
                return self.dims[0].grouped()
            case "variable":
                return str(self.attr.name)
            case "read":
                return f"${self.attr}[{operands}]"
            case "load" | "address":
                return f"{'&' * (self.op == 'address')}{self.attr.name}[{operands}]"
            case "cast" | "bitcast":
                return f"{self.op}<{self.dtype}>({operands})"
            case "instruction":
                return f"{self.attr}({operands})"
            case "text" | "fault" | "across" | "pick":
                return f"{self.op}({self.attr!r}{', ' * bool(operands)}{operands})"
        return f"{self.op}({operands})"


class Computed(Atom):
    """An integer expression as a factor of a dim: an index that depends on data, for one."""

    expr: Expr

    def _build(self, *parts: Any) -> None:
        self.expr, self.low, self.high = parts
        self._inherit("computed", [self.expr])

    def __repr__(self) -> str:
        return f"{{{self.expr}}}"


@dataclass(frozen=True)
class Message:
    """Text for a run-time error, in which each `abi.NUMBER_MARK` stands for the next of the numbers."""

    text: str
    numbers: tuple[Dim, ...] = ()


def make(op: str, dtype: DType, args: tuple[Expr, ...] = (), dims: tuple[Dim, ...] = (), attr: Any = None) -> Expr:
    if op in ("select", "when") and args[0].op == "const":
        return args[1] if args[0].attr else args[2]
    if op == "index" and dims[0].value is not None:
        return const((dims[0].value + 2**63) % 2**64 - 2**63, dtype)
    if (op in OPS or op in ("cast", "bitcast")) and all(arg.op == "const" for arg in args):
        return const(compute(op, dtype, [np.asarray(arg.attr) for arg in args]), dtype)
    return Expr.intern(op, dtype, args, dims, attr)


def compute(op: str, dtype: DType, args: list[np.ndarray]) -> np.ndarray:
    """What generated code would give for one operation."""
    with np.errstate(all="ignore"):
        if op == "bitcast":
            return args[0].view(dtype.numpy)
        if op != "cast":
            return np.asarray(OPS[op].meaning(*args)).astype(dtype.numpy, copy=False)
        if dtype in FLOATS:
            return args[0].astype(dtype.compute.numpy).astype(dtype.numpy, copy=False)
        if DType.of(args[0].dtype) not in FLOATS or dtype not in INTEGERS:
            return args[0].astype(dtype.numpy)
        step = saturating_step(dtype)
        low, high = (np.array(end, step.numpy) for end in value_range(step))
        x = np.nan_to_num(args[0].astype(np.float64), nan=0)
        return np.where(x <= low, low, np.where(x >= high, high, x.astype(step.numpy))).astype(dtype.numpy)


def saturating_step(dtype: DType) -> DType:
    """Floats reach narrow integers through i32 and then wrap, as they do in C on common CPUs."""
    return DType.i32 if dtype.bytes < 4 else dtype


def const(value: Any, dtype: DType) -> Expr:
    with np.errstate(over="ignore"):
        return Expr.intern("const", dtype, (), (), np.asarray(value).astype(dtype.numpy).tobytes())


def lift(value: Expr | Number, dtype: DType = DType.i64) -> Expr:
    if isinstance(value, Dim):
        if dtype is DType.bool:
            return make("index", dtype, dims=(value,))
        return make("index", DType.i64, dims=(value,)).cast(dtype)
    return value if isinstance(value, Expr) else const(value, dtype)


def when(condition: Expr | Dim, then: Expr, otherwise: Expr | Number) -> Expr:
    return then.apply("when", condition, then, otherwise)


def pick(lanes: Sequence[int], *vectors: Expr) -> Expr:
    return make("pick", vectors[0].dtype, vectors, attr=tuple(lanes))


def truncated(x: Expr) -> Expr:
    return make("truncate", DType.i32, (x,))


def fault(dtype: DType, message: Message) -> Expr:
    return make("fault", dtype, dims=message.numbers, attr=message.text)


def identity_of(combiner: str, dtype: DType) -> Expr:
    """What a reduction of no elements gives."""
    low, high = value_range(dtype)
    return const({"add": 0, "mul": 1, "max": low, "min": high}[combiner], dtype)


def walk(*roots: Term) -> Iterator[Term]:
    """Every distinct term under the roots, parents first."""
    seen, stack = set(), list(reversed(roots))
    while stack:
        term = stack.pop()
        if term in seen:
            continue
        seen.add(term)
        yield term
        match term:
            case Expr():
                stack += term.dims + term.args
            case Dim():
                stack += term.atoms()
            case Operation():
                stack += term.args
            case Computed():
                stack.append(term.expr)


def find(op: str, *roots: Term) -> list[Expr]:
    return [term for term in walk(*roots) if isinstance(term, Expr) and term.op == op]


def cost_of(*roots: Expr) -> int:
    """Roughly the instructions that evaluating them takes."""
    exprs = [term for term in walk(*roots) if isinstance(term, Expr) and term.op != "const"]
    return sum(OPS[x.op].cost if x.op in OPS else 1 for x in exprs)
