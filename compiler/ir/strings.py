"""Strings, as kernels see them.

An element of a string tensor is a handle: 0 for an empty string, or else the address of a record. That is two
words, the offset from the record to the UTF-8 bytes and their count. So constants need no relocation, and a
part of a string shares its bytes. What a run makes lasts until its end.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ...runtime.abi import WORD_BYTES

RECORD_BYTES = 2 * WORD_BYTES


def encoded(text: object) -> bytes:
    return text if isinstance(text, bytes) else str(text).encode(errors="replace")


def string_pool(texts: Iterable[object]) -> np.ndarray:
    """A record for each, and then their bytes."""
    parts = [encoded(text) for text in texts]
    lengths = np.array([len(part) for part in parts], np.int64)
    offsets = RECORD_BYTES * np.arange(len(parts), 0, -1) + np.cumsum(lengths) - lengths
    return np.frombuffer(np.stack([offsets, lengths], 1).tobytes() + b"".join(parts) + bytes(WORD_BYTES), np.uint8)
