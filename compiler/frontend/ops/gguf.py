"""DequantizePacked: the block formats of GGUF files.

A format is a function from the blocks to their numbers. It is written on whole tensors, all of [blocks, any].
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal, where
from ...ir.builder import refusal
from ...ir.dims import Index
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.integers import as_dim
from ...ir.packed import field_at
from ...ir.primitives import Elements
from ...ir.scalars import Expr
from ..registry import operator
from ..weights import element_type
from .operands import require_one_of, require_shape

_NONLINEAR_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
# Twice the values of float4e2m1, with one zero. The scales that go with them are halved.
_DOUBLED_FLOAT4S = 2 * np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32) + 0
_HALVED_POWERS = np.ldexp(1.0, np.arange(256) - 128)
_HALVED_FLOAT8S = np.nan_to_num(np.arange(128, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32) / 2)


class _Blocks:
    def __init__(self, data: Value, size: int) -> None:
        self._data, self._size = data, size

    def fields(self, start: int, count: int, bits: int = 8, run: int = 1) -> Value:
        """From `count` bytes. Each `run` of them gives all its lowest fields, then all its next, and so on."""

        def element(index: Index, data: Elements) -> Expr:
            block, position = index
            return field_at(lambda byte: data[block, start + byte * run + position % run], position // run, bits)

        return t.generate(DType.i32, (self._data.shape[0], count * 8 // bits), element, self._data)

    def signed(self, start: int, count: int) -> Value:
        return t.cast(t.cast(self.fields(start, count), DType.i8), DType.i32)

    def real(self, start: int, dtype: DType = DType.f16) -> Value:
        def element(index: Index, data: Elements) -> Expr:
            word = DType[f"u{dtype.bits}"]
            first, *rest = (data[index[0], start + n].cast(word) << 8 * n for n in range(dtype.bytes))
            return sum(rest, first).bitcast(dtype)

        return t.generate(DType.f32, (self._data.shape[0], 1), element, self._data)

    def scaled(self, *factors: Value) -> Value:
        """The product in order, where each element of a factor serves an equal run of the block."""

        def element(index: Index, *tables: Elements) -> Expr:
            first, *rest = (x[index[0], index[1] // (self._size // x.shape[1])].cast(DType.f32) for x in tables)
            return functools.reduce(Expr.__mul__, rest, first)

        return t.generate(DType.f32, (self._data.shape[0], self._size), element, *factors)


def _looked_up(table: Sequence[float] | np.ndarray, levels: Value) -> Value:
    return t.generate(
        DType.f32, levels.shape, lambda i, x, at: x[(as_dim(at[i]),)], t.constant(table, DType.f32), levels
    )


def _five_bits(b: _Blocks, start: int) -> Value:
    return b.fields(start + 4, 16, 4, 16) | b.fields(start, 4, 1) << 4


def _q2_k(b: _Blocks) -> Value:
    pairs = b.fields(0, 16)
    return b.scaled(b.real(80), pairs & 15, b.fields(16, 64, 2, 32)) - b.scaled(b.real(82), pairs >> 4)


def _q3_k(b: _Blocks) -> Value:
    scales = b.fields(96, 8, 4, 8) | b.fields(104, 4, 2, 4) << 4
    return b.scaled(b.real(108), scales - 32, (b.fields(32, 64, 2, 32) | b.fields(0, 32, 1, 32) << 2) - 4)


def _with_minima(b: _Blocks, levels: Value) -> Value:
    """Eight scales and eight minima have six bits each. The last four of both take their top bits from the first."""
    scales, minima = (
        t.concat([first & 63, (b.fields(12, 4) >> shift & 15) | first >> 6 << 4], 1)
        for first, shift in ((b.fields(4, 4), 0), (b.fields(8, 4), 4))
    )
    return b.scaled(b.real(0), scales, levels) - b.scaled(b.real(2), minima)


def _q6_k(b: _Blocks) -> Value:
    return b.scaled(b.real(208), b.signed(192, 16), (b.fields(0, 128, 4, 64) | b.fields(128, 64, 2, 32) << 4) - 32)


def _iq4_xs(b: _Blocks) -> Value:
    scales = b.fields(4, 4, 4) | b.fields(2, 2, 2) << 4
    return b.scaled(b.real(0), scales - 32, _looked_up(_NONLINEAR_LEVELS, b.fields(8, 128, 4, 16)))


def _tq1_0(b: _Blocks) -> Value:
    """A byte is a fraction in base 3."""
    runs = [(b.fields(start, count), digits) for start, count, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4))]
    parts = [(run * 3**digit & 255) * 3 >> 8 for run, digits in runs for digit in range(digits)]
    return b.scaled(b.real(52), t.concat(parts, 1) - 1)


def _mxfp4(b: _Blocks) -> Value:
    return b.scaled(_looked_up(_HALVED_POWERS, b.fields(0, 1)), _looked_up(_DOUBLED_FLOAT4S, b.fields(1, 16, 4, 16)))


def _nvfp4(b: _Blocks) -> Value:
    levels = b.fields(0, 4)
    scales = where(equal(levels, 255), 240, _looked_up(_HALVED_FLOAT8S, levels & 127))
    return b.scaled(scales, _looked_up(_DOUBLED_FLOAT4S, b.fields(4, 32, 4, 8)))


# The numbers in a block, its bytes, and what they mean.
_FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Value]]] = {
    "q1_0": (128, 18, lambda b: b.scaled(b.real(0), b.fields(2, 16, 1) * 2 - 1)),
    "q2_0": (64, 18, lambda b: b.scaled(b.real(0), b.fields(2, 16, 2) - 1)),
    "q4_0": (32, 18, lambda b: b.scaled(b.real(0), b.fields(2, 16, 4, 16) - 8)),
    "q4_1": (32, 20, lambda b: b.scaled(b.real(0), b.fields(4, 16, 4, 16)) + b.real(2)),
    "q5_0": (32, 22, lambda b: b.scaled(b.real(0), _five_bits(b, 2) - 16)),
    "q5_1": (32, 24, lambda b: b.scaled(b.real(0), _five_bits(b, 4)) + b.real(2)),
    "q8_0": (32, 34, lambda b: b.scaled(b.real(0), b.signed(2, 32))),
    "q8_1": (32, 36, lambda b: b.scaled(b.real(0), b.signed(4, 32))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b: _with_minima(b, b.fields(16, 128, 4, 32))),
    "q5_k": (256, 176, lambda b: _with_minima(b, b.fields(48, 128, 4, 32) | b.fields(16, 32, 1, 32) << 4)),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b: b.scaled(b.real(0, DType.f32), b.signed(4, 256))),
    "iq4_nl": (32, 18, lambda b: b.scaled(b.real(0), _looked_up(_NONLINEAR_LEVELS, b.fields(2, 16, 4, 16)))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b: b.scaled(b.real(64), b.fields(0, 64, 2, 32) - 1)),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
}


@operator("DequantizePacked")
def dequantize_packed(x: Value, *, format: str, shape: list[int], output_dtype: int) -> Value:
    require_one_of("format", format, [f"gguf:{name}" for name in _FORMATS])
    size, block_bytes, decode = _FORMATS[format.removeprefix("gguf:")]
    if not shape or min(shape) < 0 or shape[-1] % size or math.prod(shape) > d.MAX_EXTENT:
        raise refusal(f"its shape {shape} must end in a multiple of {size}, and fit in memory")
    count = math.prod(shape) // size
    blocks = t.reshape(require_shape(x, [count * block_bytes], "its input"), (count, block_bytes))
    return t.cast(t.reshape(decode(_Blocks(blocks, size)), shape), element_type(output_dtype, "output_dtype"))
