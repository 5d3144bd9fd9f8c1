"""Names for contents: of a model's files, and of the compiler itself."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from contextlib import suppress

import numpy as np

from .bundles import Encoded
from .pages import release_file_pages
from .threads import map_on_threads

_PIECE_BYTES = 2 << 20
_PIECES_RESIDENT = 64
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LAYERS = ("integrations", "api", "targets", "compiler", "runtime")
# The starts of the names of the distributions that have a say in the code. The last three are for CUDA.
_LIBRARIES = ("llvmlite-", "ml_dtypes-", "numpy-", "onnx-", "onnx_weekly-", "numba", "nvidia_cuda_", "nvidia_nv")


def digest_of(*parts: Encoded | str) -> str:
    encoded = (part.encode(errors="surrogatepass") if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(b"".join(map(_digest, encoded))).hexdigest()


def _digest(part: Encoded) -> bytes:
    """Of the digests of its pieces, so that all cores can help. A mapped file is never resident all at once."""
    data = np.frombuffer(part, np.uint8)
    pieces = [data[start : start + _PIECE_BYTES].data for start in range(0, data.size, _PIECE_BYTES)]
    digests = []
    for first in range(0, len(pieces), _PIECES_RESIDENT):
        digests += map_on_threads(lambda x: hashlib.sha256(x).digest(), pieces[first : first + _PIECES_RESIDENT])
        release_file_pages(data)
    return hashlib.sha256(b"".join(digests)).digest()


@functools.cache
def compiler_digest() -> str:
    """Of its own source and of its libraries' versions, none of which it imports."""
    digest = hashlib.sha256(repr((sys.version_info[:2], _installed_libraries())).encode())
    for layer in _LAYERS:
        for folder, subfolders, names in os.walk(os.path.join(_PACKAGE, layer)):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
            for name in sorted(names):
                if name.endswith((".py", ".pyc")):
                    with open(os.path.join(folder, name), "rb", buffering=0) as file:
                        digest.update(file.read() + b"\0")
    return digest.hexdigest()


def _installed_libraries() -> list[str]:
    """The names of their metadata folders, which hold the versions. `importlib.metadata` would double a warm start."""
    found: list[str] = []
    for folder in sys.path:
        with suppress(OSError, TypeError):
            names = (name.lower() for name in os.listdir(folder or "."))
            found += sorted(name for name in names if name.startswith(_LIBRARIES) and name.endswith("-info"))
    return list(dict.fromkeys(found))
