"""How long a site takes in each mode. A model rather than a clock, so that the same arguments give the same file.

The figures are of two cores of an AMD Zen 4. Only their ratios matter.
"""

from __future__ import annotations

import math

from ...compiler.lowering.target import Target
from .forms import Mode
from .layers import Layer
from .sites import Site

_FLOAT_OPERATIONS, _MEMORY_BYTES = 190e9, 40e9  # In a second.
_WINOGRAD_GAIN = 1.6
# Seconds to round one value of the input, and to apply the scales to one of the output.
_ENCODING = {Mode.STATIC: 0.03e-9, Mode.DYNAMIC: 0.2e-9}
_SCALING = 0.02e-9
_KERNEL_SECONDS = 30e-9
# Widening a weight costs as much as multiplying so many rows by it.
_WIDENING_ROWS = 1
# A table is hardly read in one run. This much of it stands for the memory and the loading that it takes.
_TABLE_SHARE = 0.05
# For layers within If and Loop, which the samples do not reach.
_ASSUMED_ROWS = 16
_BYTES_IN_A_DOT = 4


def int8_gain(target: Target) -> float:
    """How many times as fast as float32 the target multiplies bytes."""
    if target.name.endswith("vnni") or target.name.startswith(("neoverse", "cortex-a76", "cuda")):
        return 3.4
    return 1.6


def seconds(site: Site, mode: Mode | None, gain: float) -> float:
    """With None for float."""
    if site.first.is_table:
        return _TABLE_SHARE * _reading(site.first, mode)
    rows = site.ranges.count / len(site.ranges.lows) if site.ranges else _ASSUMED_ROWS
    total = sum(_product(layer, rows, mode, gain) for layer in site.layers)
    if mode in _ENCODING:
        total += _KERNEL_SECONDS + rows * _channels(site.first) * _ENCODING[mode]
    return total


def _channels(layer: Layer) -> int:
    return layer.weights.shape[0] // math.prod(layer.kernel)


def _reading(layer: Layer, mode: Mode | None) -> float:
    return math.prod(layer.weights.shape) * (1 if mode else layer.numpy_dtype.itemsize) / _MEMORY_BYTES


def _product(layer: Layer, input_rows: float, mode: Mode | None, gain: float) -> float:
    strides = layer.attribute("strides", ())
    rows = input_rows / math.prod(strides)
    depth, columns = layer.weights.shape
    row_seconds = 2 * depth * columns / _FLOAT_OPERATIONS
    if mode in _ENCODING:
        padding = 1 + -_channels(layer) % _BYTES_IN_A_DOT / _channels(layer)
        arithmetic = rows * (row_seconds * padding / gain + columns * _SCALING)
    elif mode:
        arithmetic = (rows + _WIDENING_ROWS) * row_seconds
    else:
        is_winograd = layer.kernel == (3, 3) and math.prod(strides) == 1
        arithmetic = rows * row_seconds / (_WINOGRAD_GAIN if is_winograd else 1)
    return max(arithmetic, _reading(layer, mode))
