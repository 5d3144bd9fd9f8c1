"""Cutting constants into panels, at compile time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ....compiler.ir.dims import Dim, Index, Shape
from ....compiler.ir.indexing import point
from ....compiler.ir.packed import Unpacked, unpack_fields
from ....compiler.ir.primitives import Elements
from ....compiler.ir.subnormals import is_subnormal
from ....compiler.lowering.group import Bindings
from ....compiler.lowering.storage import Strided, linear_parts

_CACHED_ELEMENTS = 1 << 16


def as_panels(matrices: np.ndarray, width: int, batch_rank: int) -> np.ndarray:
    """From [*batch, *K, N] to [*batch, panel, *K, width], padded with zeros."""
    *outer, columns = matrices.shape
    whole, rest = divmod(columns, width)
    shape = (*outer[:batch_rank], math.ceil(columns / width), *outer[batch_rank:], width)
    panels = np.zeros(shape, matrices.dtype)
    by_row = np.moveaxis(panels, batch_rank, -2)
    by_row[..., :whole, :] = matrices[..., : whole * width].reshape(*outer, whole, width)
    by_row[..., whole:, :rest] = matrices[..., None, whole * width :]
    return panels


def as_words(matrices: np.ndarray, bits: int, kr: int) -> np.ndarray:
    """From [..., K, N] to [..., K / kr, N], where a word has `kr` terms of a column, the first in its lowest bits."""
    terms = matrices.view(f"u{matrices.itemsize}")
    words = np.zeros_like(terms[..., ::kr, :], f"u{bits * kr // 8}")
    for number in range(kr):
        fields = (terms[..., number::kr, :] & (2**bits - 1)).astype(words.dtype)
        words[..., : fields.shape[-2], :] |= fields << number * bits
    return words


def without_subnormals(weights: np.ndarray) -> np.ndarray:
    """In place. A subnormal weight costs some CPUs a hundred cycles at each use."""
    for piece in np.array_split(weights, min(len(weights), weights.size // _CACHED_ELEMENTS) or 1):
        piece[is_subnormal(piece)] = 0
    return weights


@dataclass(frozen=True)
class ConstantView:
    """A strided view of a flattened constant. Where it leaves the constant, a guard hides the value.

    With `packed_bits`, the constant is bytes, and the view is of their fields.
    """

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    packed_bits: int | None = None

    @staticmethod
    def at(offset: Dim, index: Index, shape: Shape, packed_bits: int | None = None) -> ConstantView | None:
        """If the offset is linear in the index, and all is known."""
        parts = linear_parts(offset, index)
        if parts is None or any(x.value is None for x in (parts[0], *parts[1], *shape)):
            return None
        return ConstantView(int(parts[0]), tuple(map(int, shape)), tuple(map(int, parts[1])), packed_bits)

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        if self.packed_bits:
            constant = unpack_fields(constant.reshape(-1), self.packed_bits)
        flat = np.ascontiguousarray(constant.view(f"u{constant.itemsize}")).reshape(-1)
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        before = max(-self.start - sum(min(reach, 0) for reach in reaches), 0)
        after = max(self.start + sum(max(reach, 0) for reach in reaches) + 1 - flat.size, 0)
        if before or after:
            flat = np.pad(flat, (before, after))
        strides = [stride * flat.itemsize for stride in self.strides]
        view = np.ndarray(self.shape, flat.dtype, flat, (before + self.start) * flat.itemsize, strides)
        return view.view(constant.dtype)

    def words(self, constant: np.ndarray, bits: int) -> np.ndarray:
        """`as_words` of 32 bits. Most files store 4-bit weights so, and then nothing need be unpacked."""
        kr = 32 // bits
        *outer, step, across = self.strides
        is_dense = (self.packed_bits or 8 * constant.itemsize) == bits and step == 1
        if not is_dense or constant.nbytes % 4 or any(x % kr for x in (self.start, self.shape[-2], *outer, across)):
            return as_words(self(constant), bits, kr)
        shape = (*self.shape[:-2], self.shape[-2] // kr, self.shape[-1])
        of_words = ConstantView(self.start // kr, shape, (*(x // kr for x in outer), 1, across // kr))
        return of_words(np.ascontiguousarray(constant).reshape(-1).view(np.uint32))


def constant_view(bindings: Bindings, x: Elements) -> tuple[int, ConstantView] | None:
    """The number of the constant operand that `x` is a view of, perhaps a widened one, and that view."""
    index = point(x.shape)
    stored = Strided.behind(x.packed) if isinstance(x, Unpacked) else Strided.narrow_behind(x)
    if stored is None or (number := bindings.constant_behind(stored.buffer)) is None:
        return None
    if not isinstance(x, Unpacked):
        view = ConstantView.at(stored.offset(index), index, x.shape)
    elif stored.start == 0:
        view = ConstantView.at(x.position(index), index, x.shape, x.type.dtype.bits)
    else:
        view = None
    return None if view is None else (number, view)


@dataclass(frozen=True)
class PlainPanels:
    view: ConstantView
    width: int
    batch_rank: int

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        bits = self.view(constant).view(f"u{constant.itemsize}")  # NumPy copies its own types faster.
        return without_subnormals(as_panels(bits, self.width, self.batch_rank).view(constant.dtype))


@dataclass(frozen=True)
class WidenedPanels:
    matrices: Callable[[np.ndarray], np.ndarray]
    width: int
    batch_rank: int

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        panels = as_panels(self.matrices(constant), self.width, self.batch_rank)
        return without_subnormals(panels.astype(np.float32, copy=False))


@dataclass(frozen=True)
class PairedPanels:
    """Of int16. A word holds two neighbouring terms."""

    matrices: Callable[[np.ndarray], np.ndarray]
    width: int
    batch_rank: int

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        return as_panels(as_words(self.matrices(constant), 16, 2), self.width, self.batch_rank)
