"""The running result of a reduction."""

from __future__ import annotations

from ..ir.arithmetic import is_nan, where
from ..ir.dtypes import FLOATS, DType
from ..ir.scalars import Expr, identity_of, make
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Variable


class Total:
    """An extreme of floats keeps its NaNs apart, so that each step waits for one instruction rather than three."""

    def __init__(self, k: KernelBuilder, combiner: str, dtype: DType, width: int) -> None:
        self._k, self._combiner, identity = k, combiner, identity_of(combiner, dtype)
        self._lanes = k.variable(identity, width, "total")
        self._nans = k.variable(identity, width, "nans") if combiner in ("max", "min") and dtype in FLOATS else None

    def include(self, x: Expr) -> None:
        k, old = self._k, self._lanes.value
        if self._nans is None:
            k.assign(self._lanes, x.apply(self._combiner, x, old))
        else:
            k.assign(self._lanes, where(old < x if self._combiner == "max" else x < old, x, old))
            k.assign(self._nans, where(is_nan(x), x, self._nans.value))

    def finish(self) -> Variable:
        if self._nans is not None:
            self._k.assign(self._lanes, where(is_nan(self._nans.value), self._nans.value, self._lanes.value))
        return self._lanes


def across(combiner: str, lanes: Variable) -> Expr:
    return lanes.value if lanes.width == 1 else make("across", lanes.dtype, (lanes.value,), attr=combiner)
