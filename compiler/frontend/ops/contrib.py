"""What ONNX Runtime's operators share. They have no schema, so they check the types of their own operands."""

from __future__ import annotations

from ...ir.builder import refusal
from ...ir.dtypes import FLOATS, INTEGERS, MINIFLOATS, DType
from ...ir.graph import Value

MICROSOFT = "com.microsoft"


def _require(kind: str, dtypes: frozenset[DType], operands: tuple[Value | None, ...]) -> None:
    for x in operands:
        if x is not None and x.dtype not in dtypes:
            raise refusal(f"it has an operand of {x.dtype.numpy} where it needs {kind}")


def require_reals(*operands: Value | None) -> None:
    _require("floats", FLOATS - MINIFLOATS, operands)


def require_integers(*operands: Value | None) -> None:
    _require("integers", INTEGERS, operands)


def require_numbers(*operands: Value | None) -> None:
    _require("numbers", INTEGERS | FLOATS, operands)


def refuse_unless_absent(**features: object) -> None:
    """For inputs and attributes that are not supported. A number counts as absent when it is 0."""
    for name, value in features.items():
        if isinstance(value, Value) or value:
            raise refusal(f"its {name} is not supported; export the model without it")
