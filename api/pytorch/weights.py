"""Notices when tensors that were compiled as constants change, at little cost to each call.

PyTorch counts the writes to a tensor, but not those through `.data` or NumPy. So each call also looks at a few elements
of every tensor, and at all of a stretch that moves on from call to call.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Sequence

import numpy as np
import torch

_PROBES = 8
_STRETCH_BYTES = 128 << 10


class Snapshot:
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        memories = [_memory_of(tensor) for tensor in tensors]
        self._marks = _marks(tensors)
        # An odd step, so that the probes lie in different columns.
        self._probes = [memory[:: len(memory) // _PROBES | 1] for memory in memories]
        self._probed = self._read_probes()
        self._stretches = itertools.cycle([(parts, _checksums(parts)) for parts in _stretches(memories)])
        self._is_stale = False

    def matches(self, tensors: Sequence[torch.Tensor]) -> bool:
        if _marks(tensors) != self._marks:
            return False
        parts, checksums = next(self._stretches)
        if self._read_probes() != self._probed or _checksums(parts) != checksums:
            self._is_stale = True
        return not self._is_stale

    def _read_probes(self) -> list[bytes]:
        return [probe.tobytes() for probe in self._probes]


def _marks(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """A snapshot keeps its tensors' memory alive, so no other tensor can come to have the same address."""
    return [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in tensors]


def _memory_of(tensor: torch.Tensor) -> np.ndarray:
    """From its first element to its last, as unsigned integers of its width. Only the CPU's can be looked at."""
    if not tensor.is_cpu or not tensor.numel():
        return np.empty(0, np.uint8)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory: np.ndarray = np.from_dlpack(tensor.detach().as_strided([span], [1]).view(torch.uint8))
    return memory.view(f"u{min(tensor.element_size(), 8)}")


def _stretches(memories: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    stretches: list[list[np.ndarray]] = [[]]
    room = _STRETCH_BYTES
    for memory in memories:
        rest = memory.view(np.uint8)
        while len(rest) > room:
            stretches[-1].append(rest[:room])
            stretches.append([])
            rest = rest[room:]
            room = _STRETCH_BYTES
        stretches[-1].append(rest)
        room -= len(rest)
    return stretches


def _checksums(parts: Sequence[np.ndarray]) -> list[int]:
    return [zlib.crc32(part.data) for part in parts]
