"""Fourier transforms, and the windows and filters that go with them."""

from __future__ import annotations

import functools
import math

import numpy as np

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import cos, equal, expm1, floor, log1p, maximum, where
from ...ir.builder import check
from ...ir.dims import Dim, Index, Shape
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.integers import as_dim
from ...ir.primitives import Elements
from ...ir.scalars import Expr, const, lift, when
from ..registry import operator
from ..weights import element_type
from .axes import Axes, around, either, regroup
from .fft import Complex, fft, fitted, is_power_of_two
from .operands import extents_of, only_element, require_rank, require_shape

# Up to these, one matrix product is faster than the fast transform.
_MAX_MATRIX_POWER_OF_TWO = 128
_MAX_MATRIX_ELEMENTS = 1 << 20


def _transform(x: Value, length: Dim, inverse: int, onesided: int) -> Value:
    """Along the last axis but one of [..., points, parts]. Onesided, it is the spectrum that has half the points."""
    check(d.less(0, length), "its length must be positive, not {}", length)
    check(d.within(x.shape[-1] - 1, 2), "the last extent of its input must be 1 or 2, not {}", x.shape[-1])
    length = d.maximum(length, 1)
    half, wide = length // 2 + 1, t.cast(x, x.dtype.compute)
    wide = fitted(wide, x.rank - 2, half if onesided and inverse else length)
    wide = wide if x.shape[-1] == 1 else fitted(wide, x.rank - 1, d.dim(2))
    result = (length, d.dim(1)) if onesided and inverse else (half if onesided else length, d.dim(2))
    elements = d.product(wide.shape[-2:] + result)
    is_small = elements.value is not None and elements.value <= _MAX_MATRIX_ELEMENTS
    if is_small and not (is_power_of_two(length) and int(length) > _MAX_MATRIX_POWER_OF_TWO):
        return t.cast(_by_matrix(wide, int(length), inverse, result), x.dtype)
    return t.cast(_by_fft(wide, length, inverse, result), x.dtype)


def _by_matrix(x: Value, length: int, inverse: int, result: Shape) -> Value:
    """Each row of the matrix is the transform of one unit impulse."""
    (points, parts), (bins, result_parts) = map(int, x.shape[-2:]), map(int, result)
    impulses = np.kron(np.eye(points), np.array([[1], [1j]])[:parts])
    transform = np.fft.irfft if result_parts == 1 else np.fft.ifft if inverse else np.fft.fft
    rows = transform(impulses, length)[:, :bins]
    matrix = np.stack([rows.real, rows.imag], -1)[..., :result_parts].reshape(points * parts, -1)
    product = t.matmul(regroup(x, (*x.shape[:-2], points * parts)), t.constant(matrix, x.dtype))
    return regroup(product, x.shape[:-2] + result)


def _by_fft(x: Value, length: Dim, inverse: int, result: Shape) -> Value:
    def part(number: int, index: Index, data: Elements) -> Expr:
        if number == x.shape[-1]:
            return const(0, x.dtype)
        if result[1] == 2:
            return data[*index, number]
        # The half that is missing mirrors the other.
        mirrored = data[*index[:-1], length - index[-1], number]
        return when(d.less(index[-1], x.shape[-2]), data[*index, number], -mirrored if number else mirrored)

    signal = Complex(*(t.generate(x.dtype, (*x.shape[:-2], length), functools.partial(part, n), x) for n in (0, 1)))
    spectrum = fft(signal.swapped).swapped if inverse else fft(signal)

    def joined(index: Index, real: Elements, imaginary: Elements) -> Expr:
        value = where(lift(d.equal(index[-1], 0), DType.bool), real[index[:-1]], imaginary[index[:-1]])
        return value / length if inverse else value

    return t.generate(x.dtype, x.shape[:-2] + result, joined, spectrum.real, spectrum.imaginary)


@operator("DFT")
def dft(x: Value, length: Value | None = None, axis: Value | None = None, *, inverse: int, onesided: int) -> Value:
    require_rank(x, 2)
    chosen = Axes([-2 if axis is None else t.dim_of(axis)], x.rank)
    check(1 - chosen.flags[-1], "its axis cannot be the last, which holds the real and imaginary parts")
    outer, points, inner = around(x.shape[:-1], chosen.positions[0])
    usual = 2 * (points - 1) if inverse and onesided else points
    rows = t.transpose(regroup(x, (outer, points, inner, x.shape[-1])), [0, 2, 1, 3])
    transformed = _transform(rows, usual if length is None else t.dim_of(length), inverse, onesided)
    result = t.transpose(transformed, [0, 2, 1, 3])
    shape = [either(flag, result.shape[1], extent) for flag, extent in zip(chosen.flags, x.shape[:-1], strict=False)]
    return regroup(result, (*shape, result.shape[-1]))


@operator("STFT")
def stft(x: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int) -> Value:
    require_rank(x, 2, 3)
    x = x if x.rank == 3 else t.unsqueeze(x, [2])  # PyTorch has exported real signals so.
    hop = t.dim_of(step)
    size = t.dim_of(length) if length is not None else x.shape[1] if window is None else window.tensor.size
    check(d.less(0, hop), "its frame_step must be positive, not {}", hop)
    check(d.within(size - 1, x.shape[1]), "a frame of {} does not fit in a signal of {}", size, x.shape[1])
    hop, size = d.maximum(hop, 1), d.maximum(size, 1)
    shape = x.shape[0], d.maximum(x.shape[1] - size, 0) // hop + 1, size, x.shape[2]
    frames = t.generate(x.dtype.compute, shape, lambda i, signal: signal[i[0], i[1] * hop + i[2], i[3]], x)
    if window is not None:
        frames *= t.unsqueeze(t.cast(require_shape(window, [size], "its window"), frames.dtype), [1])
    return t.cast(_transform(frames, size, 0, onesided), x.dtype)


def _cosine_window(size: Value, periodic: int, dtype: int, mean: float, first: float, second: float = 0) -> Value:
    """From the weights of the first two harmonics."""
    (length,) = extents_of(t.reshape(size, [1]))

    def element(index: Index) -> Expr:
        angle = lift(index[0], DType.f64) * (2 * math.pi) / (length if periodic else length - 1)
        return mean + cos(angle) * first + (2 * cos(angle) * cos(angle) - 1) * second

    return t.cast(t.generate(DType.f64, [length], element), element_type(dtype, "its result"))


@operator("HannWindow")
def hann_window(size: Value, *, periodic: int, output_datatype: int) -> Value:
    return _cosine_window(size, periodic, output_datatype, 0.5, -0.5)


@operator("HammingWindow")
def hamming_window(
    size: Value, *, periodic: int, output_datatype: int, alpha: float = 25 / 46, beta: float = 21 / 46
) -> Value:
    return _cosine_window(size, periodic, output_datatype, alpha, -beta)


@operator("BlackmanWindow")
def blackman_window(size: Value, *, periodic: int, output_datatype: int) -> Value:
    return _cosine_window(size, periodic, output_datatype, 0.42, -0.5, 0.08)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    bands: Value, length: Value, rate: Value, low: Value, high: Value, *, output_datatype: int
) -> Value:
    (count,), (points,), (samples,) = (extents_of(t.reshape(x, [1])) for x in (bands, length, rate))
    lowest, highest = (only_element(edge).cast(DType.f64) for edge in (low, high))
    is_audible = (lowest >= 0) & (lowest <= highest) & (floor(highest * (points + 1) / samples) <= points // 2)
    check(as_dim(is_audible), "its edges must rise, from 0 to at most half the sample rate")
    start, end = log1p(lowest / 700), log1p(highest / 700)

    def edge(index: Index) -> Expr:
        hertz = 700 * expm1(start + (end - start) / (count + 2) * index[0])
        return floor(hertz * (points + 1) / samples)

    def weight(index: Index, edges: Elements) -> Expr:
        here, (left, centre, right) = lift(index[0], DType.f64), (edges[index[1] + n,] for n in range(3))
        slope = where(here < centre, (here - left) / (centre - left), (right - here) / (right - centre))
        return where(equal(here, centre), 1, maximum(slope, 0))

    weights = t.generate(DType.f64, (points // 2 + 1, count), weight, t.generate(DType.f64, [count + 2], edge))
    return t.cast(weights, element_type(output_datatype, "its result"))
