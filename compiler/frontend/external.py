"""The files in which a model keeps its weights. They are mapped, never copied, and only from the model's folder."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from ...runtime.errors import ModelError
from ...runtime.files import map_file
from ..ir.limits import LimitError
from .parsing import stand_in

Encoded = bytes | bytearray | memoryview
_MAX_OVERLAP = 4
_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"


class ExternalFiles:
    """Those of the model at `path`, apart from any that are `given` in memory."""

    def __init__(self, path: Path | None, given: Mapping[str, Encoded]) -> None:
        self._path, self._given = path, given
        self._mapped: dict[Path, np.ndarray] = {}
        # By the address of a file's bytes.
        self._parts: set[tuple[int, int, int]] = set()
        self._claimed: Counter[int] = Counter()

    def whole(self, location: str) -> np.ndarray:
        if location in self._given:
            return np.frombuffer(self._given[location], np.uint8)
        if self._path is None:
            raise ModelError(f"the model keeps its weights in {location!r}; pass its path, so that they can be found")
        # Protobuf gives bytes for text that is not UTF-8.
        what, relative = f"the model's external data {location!r}", os.fsdecode(location)
        if "\0" in relative:
            raise ModelError(f"{what} is no name of a file; export the model again")
        path = Path(os.path.realpath(self._path.parent / relative))
        if path not in self._mapped:
            if not any(path.is_relative_to(home) for home in self._homes):
                raise ModelError(f"{what} lies outside its folder; move it there")
            if not os.path.isfile(path):
                raise ModelError(f"{what} is missing; put it beside the model")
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

    @cached_property
    def _homes(self) -> list[Path]:
        """In the Hugging Face cache a model and its data are links into the repository's `blobs`, and from there
        large files link on into `blobs` of the whole cache."""
        assert self._path is not None
        homes = [self._path.parent.resolve(), self._path.resolve().parent]
        if self._path.is_symlink():
            blobs = (self._path.parent / self._path.readlink()).parent.resolve()
            shared = blobs.parent.parent / "blobs"
            if blobs.name == "blobs" and os.path.isfile(shared / _SHARED_BLOBS_MARKER):
                homes += [blobs, shared]
        return homes
