"""Keeps what was learnt from parsing an ONNX model, so that a later start need not import a parser."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import TypeVar

from ..runtime.bundles import Encoded
from ..runtime.digests import digest_of
from ..runtime.files import FilePath, map_file
from .cache import Cache

T = TypeVar("T")


def remembered(learn: Callable[[FilePath | bytes], T], source: FilePath | bytes) -> T:
    """`learn(source)`, which must be picklable, and follow from the model's own bytes."""
    if (cache := Cache.open()) is None:
        return learn(source)
    digest = digest_of(_contents(source))
    key = f"{learn.__qualname__} of {digest}"
    if record := cache.read(key):
        known: T = pickle.loads(record)
        return known
    facts = learn(source)
    if isinstance(source, bytes) or digest_of(_contents(source)) == digest:
        cache.write(key, pickle.dumps(facts))
    return facts


def _contents(source: FilePath | bytes) -> Encoded:
    return source if isinstance(source, bytes) else map_file(source).data
