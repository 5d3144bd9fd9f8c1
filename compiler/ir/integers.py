"""Integer expressions as dims, so that the algebra of dims can reason about them."""

from __future__ import annotations

from collections.abc import Callable

from . import dims as d
from .dims import Dim
from .dtypes import FLOATS, DType, value_range
from .scalars import Computed, Expr

# Integers from data are clamped to this on becoming dims, so that sums of a few cannot overflow.
MAX_DATA_DIM = 2**60


def as_dim(x: Expr) -> Dim:
    """An integer or a truth value as a dim, keeping as much of its structure as is safe."""
    if (exact := exact_dim(x)) is not None:
        return exact
    low, high = value_range(x.dtype)
    if high > MAX_DATA_DIM:
        x = x.apply("max", x.apply("min", x, MAX_DATA_DIM), max(low, -MAX_DATA_DIM))
    return _computed(x)


def as_guarded_dim(x: Expr) -> Dim:
    """Like `as_dim`, where a guard has found the integer small, so that it needs no clamping."""
    exact = exact_dim(x)
    return _computed(x) if exact is None else exact


def _computed(x: Expr) -> Dim:
    low, high = value_range(x.dtype)
    return Computed.intern(x.cast(DType.i64), max(low, -MAX_DATA_DIM), min(high, MAX_DATA_DIM)).dim


def exact_dim(x: Expr) -> Dim | None:
    """The dim that is `x`, if `x` is integer arithmetic on dims."""
    if x.op in ("const", "index") and x.dtype not in FLOATS:
        return x.dims[0] if x.dims else d.dim(int(x.attr))
    if x.dtype not in (DType.i64, DType.i32, DType.bool) or not x.args or any(arg.dtype in FLOATS for arg in x.args):
        return None
    args = []
    for arg in x.args:
        args.append(exact_dim(arg))
        if args[-1] is None:
            return None
    match x.op, *args:
        case "cast", Dim() as a if x.dtype is not DType.i32 or all(atom.high <= d.MAX_EXTENT for atom in a.atoms()):
            return 1 - d.equal(a, 0) if x.dtype is DType.bool else _unless_wrapping(a, x.dtype)
        case "div", Dim() as a, Dim() as b if d.never_negative(a) and d.never_negative(b):
            return a // b
        case "rem", Dim() as a, Dim() as b if d.never_negative(a) and b.low > 0:
            return a % b
    rule = (_CONDITION_RULES if x.dtype is DType.bool else _INTEGER_RULES).get(x.op)
    result = None if rule is None else rule(*args)
    return result if result is None or x.dtype is DType.bool else _unless_wrapping(result, x.dtype)


def _unless_wrapping(x: Dim, dtype: DType) -> Dim | None:
    """Dims never wrap around. That is sound for sizes, but not once a number near the type's limit is mixed in."""
    limit = value_range(dtype)[1] // 8
    return x if x.value is not None or all(abs(coefficient) <= limit for _, coefficient in x.terms) else None


_INTEGER_RULES: dict[str, Callable[..., Dim]] = {
    "add": Dim.__add__,
    "sub": Dim.__sub__,
    "mul": Dim.__mul__,
    "neg": Dim.__neg__,
    "abs": lambda a: d.maximum(a, -a),
    "max": d.maximum,
    "min": d.minimum,
    "select": d.choose,
}
_CONDITION_RULES: dict[str, Callable[..., Dim]] = {
    "eq": d.equal,
    "lt": d.less,
    "le": d.at_most,
    "and": Dim.__mul__,
    "or": d.any_of,
    "not": lambda a: 1 - a,
}
