"""What ONNX lacks for a traced program: a way to say that the trace holds only on some condition."""

from __future__ import annotations

from ...ir import tensors as t
from ...ir.builder import check, refusal
from ...ir.dtypes import DType
from ...ir.graph import Value
from ..registry import operator

OWN_DOMAIN = "ai.tensorkiln"


@operator("Require", domain=OWN_DOMAIN)
def require(condition: Value, *passed: Value, message: str) -> list[Value]:
    """Gives back the other inputs, or fails the run."""
    if condition.dtype is not DType.bool:
        raise refusal("its condition must be a bool")
    check(t.dim_of(condition), message.replace("{", "(").replace("}", ")"))
    return list(passed)
