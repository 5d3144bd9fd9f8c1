"""The constants that a model reads at run time."""

from __future__ import annotations

import numpy as np

from ...runtime.abi import ALIGNMENT
from ..ir.primitives import Constant
from ..kernel.ir import Packing


class Weights:
    """Each is stored once for each layout that a kernel reads it in."""

    def __init__(self) -> None:
        self.size = 0
        self._placed: dict[tuple[Constant, Packing | None], tuple[int, np.ndarray]] = {}

    def offset(self, constant: Constant, packing: Packing | None = None) -> int:
        key = constant, packing
        if key not in self._placed:
            array = constant.array if packing is None else packing(constant.array)
            self._placed[key] = self.size, array
            self.size += array.nbytes + -array.nbytes % ALIGNMENT
        return self._placed[key][0]

    def write(self, section: np.ndarray) -> None:
        for offset, array in self._placed.values():
            section[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
