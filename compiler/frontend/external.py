"""The files in which a model keeps its weights. They are mapped, never copied, and only from the model's folder."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ...runtime.bundles import Encoded, find_external
from ...runtime.errors import ModelError
from ...runtime.files import map_file
from ..ir.limits import LimitError
from .parsing import stand_in

_MAX_OVERLAP = 4


class ExternalFiles:
    """Those of the model at `path`, apart from any that are `given` in memory."""

    def __init__(self, path: Path | None, given: Mapping[str, Encoded]) -> None:
        self._path, self._given = path, given
        self._paths: dict[str, Path] = {}
        self._mapped: dict[Path, np.ndarray] = {}
        # By the address of a file's bytes.
        self._parts: set[tuple[int, int, int]] = set()
        self._claimed: Counter[int] = Counter()

    def whole(self, location: str) -> np.ndarray:
        if location in self._given:
            return np.frombuffer(self._given[location], np.uint8)
        if self._path is None:
            raise ModelError(f"the model keeps its weights in {location!r}; pass its path, so that they can be found")
        if location not in self._paths:
            self._paths[location] = find_external(self._path, location)
        path = self._paths[location]
        if path not in self._mapped:
            self._mapped[path] = map_file(path)
        return self._mapped[path]

    def part(self, location: str, offset: int, count: int) -> np.ndarray:
        data = self.whole(location)
        flaw = stand_in(data.data)
        if not flaw and offset + count > len(data):
            flaw = f"is truncated: it has {len(data):,} bytes of at least {offset + count:,}; download it again"
        if flaw:
            raise ModelError(f"the model's external data {location!r} {flaw}")
        # Tied weights share their bytes whole. Each part that differs would be stored apart.
        start = data.ctypes.data
        if (start, offset, count) not in self._parts:
            self._parts.add((start, offset, count))
            self._claimed[start] += count
        if self._claimed[start] > _MAX_OVERLAP * len(data):
            raise LimitError(f"the model's tensors overlap in {location!r} over {_MAX_OVERLAP} times; export it again")
        return data[offset : offset + count]
