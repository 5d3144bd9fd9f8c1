"""A model's GPU code as the runtime reads it; runtime/native/gpu.h is the other half.

Saved models depend on the operations and on the layout: they may grow, never change.
"""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum

from ...compiler.ir.dtypes import DType
from .assembler import assemble
from .gpus import generations
from .ptx import compile_module, driver_version
from .source import Source

MAX_ARGUMENTS = 512
_DTYPES = 64
_HEAD = struct.Struct(f"<7q{_DTYPES}s")


class Operation(IntEnum):
    """The device table."""

    BEGIN = 0
    END = 1
    WEIGHTS = 2
    FAULT = 3
    ARENA = 4
    ALLOCATE = 5
    OUTPUT = 6
    LAUNCH = 7
    READ = 8
    IMAGE = 9
    CLOCK = 10
    WRITE = 11
    STATE = 12


class Package:
    """Collects kernels and the messages of their faults, each once."""

    def __init__(self, architectures: tuple[int, ...]) -> None:
        self.architectures = architectures
        self.sources: dict[str, Source] = {}
        self._numbers: dict[Source, int] = {}
        self._launched_on: dict[Source, set[int]] = defaultdict(set)
        self._messages: dict[str, int] = {}

    def number_of_kernel(self, name: str, source: Source, architectures: Iterable[int]) -> int:
        self._launched_on[source].update(architectures)
        if source not in self._numbers:
            self._numbers[source] = number = len(self.sources)
            self.sources[f"{re.sub('[^a-z_]', '', name).strip('_') or 'kernel'}_{number}"] = source
        return self._numbers[source]

    def number_of_message(self, text: str) -> int:
        return self._messages.setdefault(text, len(self._messages) + 1)

    def ptx(self, architecture: int | None = None) -> str:
        """By default for the newest architecture."""
        own = architecture or self.architectures[-1]
        return compile_module(
            {name: x if own in self._launched_on[x] else None for name, x in self.sources.items()}, own
        )

    def encode(self, weight_bytes: int) -> bytes:
        data = bytearray(_HEAD.size)
        modules = {architecture: self.ptx(architecture) for architecture in reversed(self.architectures)}

        def append(part: bytes) -> int:
            data.extend(bytes(-len(data) % 16) + part)
            return len(data) - len(part)

        def text(value: str) -> int:
            return append(value.encode(errors="replace") + b"\0")

        def table(rows: Iterable[tuple[int, ...]]) -> tuple[int, int]:
            packed = [struct.pack(f"<{len(row)}q", *row) for row in rows]
            return len(packed), append(b"".join(packed))

        with ThreadPoolExecutor() as threads:
            cubins = threads.map(assemble, modules.values(), modules)
        images = [(cubin.architecture, 0, cubin.driver_version, append(cubin.code)) for cubin in cubins]
        for gpu in reversed(generations(self.architectures)):
            images.append((gpu.architecture, 1, driver_version(gpu.architecture), text(modules[gpu.architecture])))
        tables = (
            *table(images),
            *table((text(name), source.threads, len(source.pointees)) for name, source in self.sources.items()),
            *table((text(message),) for message in self._messages),
        )
        sizes = {dtype.value: dtype.bytes for dtype in DType}
        _HEAD.pack_into(data, 0, weight_bytes, *tables, bytes(sizes.get(code, 0) for code in range(_DTYPES)))
        return bytes(data)
