"""The ONNX nodes that stand for a quantized layer. All are standard operators."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from ...compiler.frontend.opsets import opsets_of
from .editing import Editor
from .layers import Layer
from .rounding import Rounded

# The scale of every input's bytes. A power of two, so that dividing by it is an exact multiplication.
STEP = 2.0**-8
_FIRST_OPSET_WITH_AXES_AS_INPUT = 18


class Mode(StrEnum):
    STATIC = "static int8"
    DYNAMIC = "dynamic int8"
    WEIGHTS = "int8 weights"
    FOUR_BIT_WEIGHTS = "int4 weights"


@dataclass(frozen=True, eq=False)
class Encoding:
    """What becomes of a site's input: `x * factors + offsets` by channel, which is then rounded to bytes.

    Static bytes have the scale `STEP` and this `zero_point`. Dynamic ones span each row from its least to its greatest.
    """

    mode: Mode
    factors: np.ndarray | None = None
    offsets: np.ndarray | None = None
    zero_point: int = 0


@dataclass(frozen=True, eq=False)
class Quantized:
    """The weights have been divided by the encoding's factors. `bias` makes up for its offsets and for rounding."""

    encoding: Encoding
    weights: Rounded
    bias: np.ndarray | None = None


def emit(layer: Layer, quantized: Quantized, editor: Editor) -> str:
    if layer.is_table:
        return _lookup(layer, quantized, editor)
    if quantized.encoding.mode in (Mode.WEIGHTS, Mode.FOUR_BIT_WEIGHTS):
        return _Product(layer, quantized, editor, layer.dtype).result()
    return _Product(layer, quantized, editor, TensorProto.FLOAT).result()


@dataclass(frozen=True)
class _Product:
    """`dtype` is what it computes in."""

    layer: Layer
    quantized: Quantized
    editor: Editor
    dtype: int

    def result(self) -> str:
        editor, node, encoding = self.editor, self.layer.node, self.quantized.encoding
        x = self._by_channel("Mul", self._widened(node.input[0]), encoding.factors)
        x = self._by_channel("Add", x, encoding.offsets)
        if encoding.mode is Mode.STATIC:
            x = self._in_bytes(x, encoding.zero_point)
        y = self._convolution(x) if self.layer.is_conv else self._matmul(x)
        return y if self.dtype == self.layer.dtype else editor.node("Cast", y, to=self.layer.dtype)

    def _widened(self, x: str) -> str:
        return x if self.dtype == self.layer.dtype else self.editor.shared("Cast", x, to=self.dtype)

    def _real(self, array: np.ndarray | float, hint: str, key: object = None) -> str:
        numbers = np.asarray(array, helper.tensor_dtype_to_np_dtype(self.dtype))
        return self.editor.constant(numbers, hint, None if key is None else (key, numbers.shape, self.dtype))

    def _by_channel(self, operator: str, x: str, operand: np.ndarray | None) -> str:
        if operand is None:
            return x
        aligned = operand.reshape(-1, *[1] * len(self.layer.kernel))
        hint = "factors" if operator == "Mul" else "offsets"
        return self.editor.shared(operator, x, self._real(aligned, hint, self.quantized.encoding))

    def _in_bytes(self, x: str, zero_point: int) -> str:
        grid = self._real(STEP, "step", STEP), self.editor.constant(np.uint8(zero_point), "zero_point", zero_point)
        return self.editor.shared("DequantizeLinear", self.editor.shared("QuantizeLinear", x, *grid), *grid)

    def _bias(self) -> str | None:
        """The node's own, and the correction."""
        own = next((self._widened(name) for name in self.layer.node.input[2:] if name), None)
        if own and (beta := self.layer.attribute("beta", 1)) != 1:
            own = self.editor.node("Mul", own, self._real(beta, "beta"))
        if self.quantized.bias is None:
            return own
        correction = self._real(self.quantized.bias * self.layer.attribute("alpha", 1), "bias")
        return self.editor.node("Add", own, correction) if own else correction

    def _convolution(self, x: str) -> str:
        rounded = self.quantized.weights
        values = self.editor.constant(rounded.values.T.reshape(self.layer.tensor.dims), "filters", rounded)
        scales = self._real(rounded.scales[0], "scales", rounded)
        filters = self.editor.node("DequantizeLinear", values, scales, axis=0)
        return self.editor.like(self.layer.node, x, filters, *filter(None, [self._bias()]))

    def _matmul(self, x: str) -> str:
        editor, rounded = self.editor, self.quantized.weights
        values, scales = _stored(rounded, editor, self.dtype)
        blocks = {"axis": 0, "block_size": rounded.grid.block} if rounded.grid.block else {"axis": 1}
        weights = editor.node("DequantizeLinear", values, scales, **blocks)
        is_dynamic = self.quantized.encoding.mode is Mode.DYNAMIC
        y = self._row_by_row(x, weights) if is_dynamic else editor.node("MatMul", x, weights)
        if (alpha := self.layer.attribute("alpha", 1)) != 1:
            y = editor.node("Mul", y, self._real(alpha, "alpha"))
        return editor.node("Add", y, bias) if (bias := self._bias()) else y

    def _row_by_row(self, x: str, weights: str) -> str:
        """DynamicQuantizeLinear has one range for the whole tensor, which a single token can stretch."""
        editor, rounded = self.editor, self.quantized.weights
        low = self._of_rows("ReduceMin", x)
        span = editor.shared("Sub", self._of_rows("ReduceMax", x), low)
        step = editor.shared("Div", span, self._real(255 * STEP, "span", STEP))
        step = editor.shared("Max", step, self._real(float(np.finfo(np.float32).tiny), "least_step", 0))
        steps = editor.shared("Div", editor.shared("Sub", x, low), step)
        y = editor.node("Mul", editor.node("MatMul", self._in_bytes(steps, 0), weights), step)
        column_sums = self._real(rounded.values.sum(0, np.int64) * rounded.scales[0], "column_sums")
        return editor.node("Add", y, editor.node("Mul", low, column_sums))

    def _of_rows(self, reduction: str, x: str) -> str:
        if opsets_of(self.editor.network.model.opset_import)[""] < _FIRST_OPSET_WITH_AXES_AS_INPUT:
            return self.editor.shared(reduction, x, axes=[-1])
        return self.editor.shared(reduction, x, self.editor.constant(np.array([-1], np.int64), "last_axis", -1))


def _stored(rounded: Rounded, editor: Editor, dtype: int) -> tuple[str, str]:
    """The values [K, N], and their scales as `dtype`."""
    narrowed = rounded.values.astype(ml_dtypes.int4) if rounded.grid.bits == 4 else rounded.values
    values = editor.constant(narrowed, "weights", rounded)
    scales = editor.constant(rounded.scales if rounded.grid.block else rounded.scales[0], "scales", rounded)
    is_ready = rounded.scales.dtype == helper.tensor_dtype_to_np_dtype(dtype)
    return values, scales if is_ready else editor.shared("Cast", scales, to=dtype)


def _lookup(table: Layer, quantized: Quantized, editor: Editor) -> str:
    """Stored as a head's weights are, so that a tied head shares them. Only the rows that are read become floats."""
    rounded, indices = quantized.weights, table.node.input[1]
    values, scales = _stored(rounded, editor, table.dtype)
    if rounded.grid.bits == 4:  # Gather takes nothing narrower than a byte.
        values = editor.node("Cast", values, to=TensorProto.INT8)
    values = editor.node("Gather", editor.node("Transpose", values), indices)
    if rounded.grid.block:
        scales = editor.node("Gather", editor.node("Transpose", scales), indices)
        rows = editor.node("DequantizeLinear", values, scales, axis=-1, block_size=rounded.grid.block)
    else:
        last_axis = editor.constant(np.array([-1], np.int64), "last_axis", -1)
        scales = editor.node("Unsqueeze", editor.node("Gather", scales, indices), last_axis)
        rows = editor.node("Mul", editor.node("Cast", values, to=table.dtype), scales)
    if (factors := quantized.encoding.factors) is None:
        return rows
    return editor.node("Mul", rows, editor.constant(factors.astype(table.numpy_dtype), "factors"))
