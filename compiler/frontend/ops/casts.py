"""Conversions between types."""

from __future__ import annotations

import numpy as np

from ....runtime.abi import NUMBER_TEXT_BYTES, Service
from ...ir.arithmetic import clip, is_nan, maximum, minimum, where
from ...ir.builder import message, refusal
from ...ir.dims import Index
from ...ir.dtypes import FLOAT8S, FLOATS, MINIFLOATS, SUB_BYTE_INTEGERS, DType, largest_finite
from ...ir.graph import Value
from ...ir.primitives import Elements
from ...ir.scalars import Expr
from ...ir.tensors import cast, elementwise, generate, round_to
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.meanings import Copy
from ...routines.strings import NewStrings, Text
from ...routines.tracing import routine
from ..registry import operator
from ..weights import element_type
from .operands import require_one_of


def convert(x: Value, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Value:
    """ONNX's Cast. The options concern only the 8-bit floats."""
    if x.dtype is DType.string and dtype is not DType.string:
        return convert(_parse(x, DType.f64 if dtype is DType.bool else _widest(dtype)), dtype, saturate, round_mode)
    if dtype is DType.string and x.dtype is not DType.string:
        return _format(cast(x, _widest(x.dtype)))
    if dtype in SUB_BYTE_INTEGERS and x.dtype in FLOATS:
        # Unlike wider integers, these take the nearest one, and then its low bits.
        return cast(cast(elementwise("round", cast(x, x.dtype.compute)), DType.i32), dtype)
    if dtype not in MINIFLOATS or (x.dtype is dtype and dtype is not DType.f8e5m2):
        return round_to(x, dtype)
    if dtype is DType.f8e8m0:
        return _to_power_of_two(x, saturate, round_mode)
    wide, limit = cast(x, DType.f32), largest_finite(dtype)
    return cast(clip(wide, -limit, limit) if saturate and dtype in FLOAT8S else wide, dtype)


def _widest(dtype: DType) -> DType:
    return DType.f64 if dtype in FLOATS else dtype if dtype is DType.u64 else DType.i64


def _parse(x: Value, dtype: DType) -> Value:
    def parse_numbers(k: KernelBuilder, source: Buffer, result: Buffer) -> None:
        with k.loop(0, x.tensor.size) as i:
            text = Text.behind(k, source[i])
            parsed = k.request(Service.PARSE_NUMBER, text.bytes.address(), text.length, dtype, result.address(i))
            k.require(parsed > 0, message("string {} of its input is not a number that it can hold", i))

    return routine(parse_numbers, [x], [TensorType(dtype, x.shape)])[0]


def _format(x: Value) -> Value:
    def format_numbers(k: KernelBuilder, source: Buffer, result: Buffer) -> None:
        new = NewStrings(k, x.tensor.size, x.tensor.size * NUMBER_TEXT_BYTES)
        with k.loop(0, x.tensor.size) as i:
            length = k.request(Service.FORMAT_NUMBER, new.begin().address(), x.dtype, source[i].bitcast(DType.i64))
            k.store(result, i, new.finish(length))

    return routine(format_numbers, [x], [TensorType(DType.string, x.shape)])[0]


def _to_power_of_two(x: Value, saturate: int, round_mode: str) -> Value:
    require_one_of("round_mode", round_mode, ("up", "down", "nearest"))
    carry = {"up": 2**52 - 1, "down": 0, "nearest": 2**51}[round_mode]

    def element(index: Index, source: Elements) -> Expr:
        # Every float32 is a normal float64, so rounding is a carry into the exponent.
        size = abs(source[index].cast(DType.f64))
        power = (((size.bitcast(DType.u64) + carry) >> 52) << 52).bitcast(DType.f64)
        power = maximum(power, 2.0**-127)
        power = minimum(power, 2.0**127) if saturate else where((power > 2.0**127) | (size < 2.0**-127), np.nan, power)
        return where(is_nan(size), size, power)

    return generate(DType.f8e8m0, x.shape, element, x)


@operator("Cast", since=6, for_strings=True)
def cast_to(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(x, element_type(to, "the result of a Cast"), saturate, round_mode)


@operator("CastLike", for_strings=True)
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(x, like.dtype, saturate, round_mode)


@operator("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = element_type(to, "the result of a BitCast")
    if dtype is DType.string:
        raise refusal("it cannot make strings")
    if dtype.bits != x.dtype.bits:
        raise refusal(f"it cannot take {x.dtype.bits} bits for {dtype.bits}")
    if all(side.compute is side and side is not DType.bool for side in (dtype, x.dtype)):
        return generate(dtype, x.shape, lambda index, source: source[index].bitcast(dtype), x)

    # An element of a type that is only stored would pass through its compute type, and a NaN would lose its bits.
    def copy_bits(k: KernelBuilder, source: Buffer, result: Buffer) -> None:
        words = k.buffer_at(source.address(), dtype)
        for lanes in k.vectors(x.tensor.size, 16):
            k.store(result, lanes.index, words[lanes.index], lanes.mask)

    return routine(copy_bits, [x], [TensorType(dtype, x.shape)], Copy(x.tensor.size))[0]


@operator("Identity", for_strings=True)
def identity(x: Value) -> Value:
    return x
