"""Which operands a kernel's result may take the place of.

Templates and maps store each result once. So an operand that is read only to make the result at its own index, such as
the residual of a convolution, is no longer needed where it is overwritten.
"""

from __future__ import annotations

from ..ir.fused import Fused
from ..ir.graph import Value
from ..ir.primitives import Cast, Elementwise, Reduce
from ..ir.quantized import Centre, Dequantize

_BY_INDEX = Elementwise, Cast, Centre


def overwritable(result: Value) -> list[Value]:
    fused = result.made_by(Fused)
    # A reduction over rows keeps its terms in the result's memory between passes.
    if fused is None or any(isinstance(step.primitive, Reduce) for step in fused.steps):
        return []
    operands = result.operands
    alike = [x for x in operands if _lies_alike(x, result)]
    elsewhere = _read_elsewhere(fused, len(operands)) if alike else set()
    return [x for x in alike if all(number not in elsewhere for number, y in enumerate(operands) if y is x)]


def _lies_alike(x: Value, y: Value) -> bool:
    return x.dtype.bytes == y.dtype.bytes and x.shape == y.shape and x.strides == y.strides


def _read_elsewhere(fused: Fused, operands: int) -> set[int]:
    """The numbers of the values that are read at some other index than the result's."""
    numbers: set[int] = set()
    for number, step in reversed(list(enumerate(fused.steps, operands))):
        keeps_index = isinstance(step.primitive, _BY_INDEX) or (
            isinstance(step.primitive, Dequantize) and step.primitive.block == 1
        )
        if number in numbers or not keeps_index:
            numbers.update(step.operands)
    return numbers
