"""The constants that a model reads at run time."""

from __future__ import annotations

import numpy as np

from ...runtime.abi import ALIGNMENT
from ...runtime.pages import on_own_pages, release_file_pages
from ..ir.primitives import Constant
from ..kernel.ir import Packing

_Key = tuple[Constant, Packing | None]
# So many bytes are not worth a further copy.
_HELD_FREELY = 1 << 27


class Weights:
    """Each is stored once for each layout that a kernel reads it in."""

    def __init__(self) -> None:
        self.size = 0
        self._offsets: dict[_Key, int] = {}
        # By position, since hashing a constant would map its pages again.
        self._packed: dict[int, np.ndarray] = {}

    def offset(self, constant: Constant, packing: Packing | None = None) -> int:
        key = constant, packing
        if key not in self._offsets:
            array = _laid_out(*key)
            if packing is not None:
                self._packed[len(self._offsets)] = on_own_pages(array) if self.size > _HELD_FREELY else array
                release_file_pages(constant.array)
            self._offsets[key] = self.size
            self.size += array.nbytes + -array.nbytes % ALIGNMENT
        return self._offsets[key]

    def write(self, section: np.ndarray) -> None:
        """Drops each packed array once it is written, so writing again means packing again."""
        for number, (key, offset) in enumerate(self._offsets.items()):
            array = self._packed.pop(number) if number in self._packed else _laid_out(*key)
            section[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
            release_file_pages(array)


def _laid_out(constant: Constant, packing: Packing | None) -> np.ndarray:
    return constant.array if packing is None else packing(constant.array)
