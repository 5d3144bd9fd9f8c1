"""How long a site takes in each mode. A model rather than a clock, so that the same arguments give the same file."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...compiler.lowering.target import Target
from .forms import Mode
from .layers import Layer
from .sites import Site

# In float operations: to find a row's range and round one of its values, and to scale one result.
_DYNAMIC_ENCODING, _SCALING = 38, 4
# A kernel takes as long to start as to round so many values.
_LEAST_ENCODED = 1000
# Widening a weight costs as much as multiplying so many rows by it.
_WIDENING_ROWS = 1
# A table is hardly read in one run. This much of it stands for the memory and the loading that it takes.
_TABLE_SHARE = 0.05
# For layers within If and Loop, which the samples do not reach.
_ASSUMED_ROWS = 16


@dataclass(frozen=True)
class Costs:
    """Each is in float operations, which a second has `rate` of. The defaults are of two cores of an AMD Zen 4.

    A gain is a speed over that of plain float32. An instruction multiplies `dot_bytes` channels of an input.
    """

    rate: float = 190e9
    reading_a_byte: float = 4.75
    static_encoding: float = 6
    int8_gain: float = 3.4
    dot_bytes: int = 4
    winograd_gain: float = 1.6

    @staticmethod
    def of(target: Target) -> Costs:
        if target.name.startswith("cortex-m"):
            # Rounding counts for nothing, since bytes between the layers save memory, which is scarcer than time.
            return Costs(100e6, reading_a_byte=0.5, static_encoding=0, int8_gain=3, dot_bytes=1, winograd_gain=1)
        has_dot = target.name.endswith("vnni") or target.name.startswith(("neoverse", "cortex-a76", "cuda"))
        return Costs() if has_dot else Costs(int8_gain=1.6)

    def seconds(self, site: Site, mode: Mode | None) -> float:
        """With None for float."""
        if site.first.is_table:
            return _TABLE_SHARE * self._reading(site.first, mode) / self.rate
        rows = site.ranges.count / len(site.ranges.lows) if site.ranges else _ASSUMED_ROWS
        total = sum(max(self._arithmetic(layer, rows, mode), self._reading(layer, mode)) for layer in site.layers)
        if mode is Mode.STATIC:
            total += self.static_encoding * max(rows * site.first.channels, _LEAST_ENCODED)
        elif mode is Mode.DYNAMIC:
            total += _DYNAMIC_ENCODING * max(rows * site.first.channels, _LEAST_ENCODED)
        return total / self.rate

    def _reading(self, layer: Layer, mode: Mode | None) -> float:
        return math.prod(layer.weights.shape) * (1 if mode else layer.numpy_dtype.itemsize) * self.reading_a_byte

    def _arithmetic(self, layer: Layer, input_rows: float, mode: Mode | None) -> float:
        stride = math.prod(layer.attribute("strides", ()))
        rows = input_rows / stride
        depth, columns = layer.weights.shape
        each_row = 2 * depth * columns
        if mode is None:
            is_winograd = layer.kernel == (3, 3) and stride == 1 and layer.groups == 1
            return rows * each_row / (self.winograd_gain if is_winograd else 1)
        if mode is Mode.WEIGHTS:
            return (rows + _WIDENING_ROWS) * each_row
        channels = layer.channels // layer.groups
        padding = math.ceil(channels / self.dot_bytes) * self.dot_bytes / channels
        return rows * (each_row * padding / self.int8_gain + columns * _SCALING)
