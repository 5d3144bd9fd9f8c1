"""From Numba source to PTX. With `intrinsics`, the only file that calls Numba."""

from __future__ import annotations

import importlib
import re
from collections.abc import Mapping
from functools import cache, lru_cache
from unittest import mock

import numpy as np

from ...runtime.errors import Error
from .source import FUNCTION, Source

INSTALL = "install Tensorkiln's extra with `pip install 'tensorkiln[cuda]'`"
_EMPTY = ".visible .entry nothing()\n{\n\tret;\n}"
_HEADER = re.compile(r"^\.version .*\n\.target .*\n\.address_size .*\n", re.MULTILINE)
# Where a module names something of its own: a kernel, a function, or a variable outside them.
_DECLARED = re.compile(
    r"^(?:\.\w+ )*(?:\.func +(?:\(.*?\) )?|\.(?:global|const|shared) (?:\.\w+ (?:\d+ )?)*)([\w$]+)", re.MULTILINE
)


def compile_module(sources: Mapping[str, Source | None], architecture: int) -> str:
    """One module, with an entry of each name. It is empty where there is no source, and then never launched.

    NVVM writes every kernel for the oldest GPU, since what is newer is inline assembly. It would claim the PTX of its
    own release, which shuts out older drivers; ptxas checks that the oldest version for the architecture is true.
    """
    version = ".".join(map(str, ptx_version(architecture)))
    header = f".version {version}\n.target sm_{architecture}\n.address_size 64\n"
    parts = (_EMPTY if source is None else _HEADER.split(_compile(source))[1] for source in sources.values())
    return header + "".join(map(_renamed, parts, sources))


def ptx_version(architecture: int) -> tuple[int, int]:
    return (8, 7) if architecture >= 120 else (8, 6) if architecture >= 100 else (8, 0)


def driver_version(architecture: int) -> int:
    """Of the first CUDA release that reads its PTX, as the driver counts: 12080 for 12.8."""
    return {(8, 0): 12000, (8, 6): 12070, (8, 7): 12080}[ptx_version(architecture)]


@cache
def _import_numba() -> None:
    """numba-cuda 0.30 overloads `np.row_stack` when it first compiles, and NumPy 2.5 has removed that."""
    try:
        with mock.patch.object(np, "row_stack", np.vstack, create=True):
            importlib.import_module("numba.cuda.np.arrayobj")
    except ImportError as error:
        raise Error(f"compiling for CUDA needs numba-cuda ({error}); {INSTALL}") from None


@lru_cache(maxsize=1024)
def _compile(source: Source) -> str:
    _import_numba()
    from numba.cuda import compile_ptx, types

    from .intrinsics import NAMESPACE, TYPES

    names = {**NAMESPACE, "__name__": "tensorkiln"}
    try:
        exec(source.text, names)
    except SyntaxError as error:  # Python limits how deeply blocks nest.
        raise Error(f"a kernel is too intricate for Numba ({error.msg}); compile the model for 'host'") from None
    signature = types.void(*(types.int64 if x is None else types.CPointer(TYPES[x]) for x in source.pointees))
    # Unless it is told that one block on a multiprocessor will do, ptxas spills registers to fit in more.
    text, _ = compile_ptx(names[FUNCTION], signature, cc=(7, 5), launch_bounds=(source.threads, 1))
    return str(text)


def _renamed(text: str, name: str) -> str:
    """Numba's names differ from one process to the next, and would clash between kernels."""
    text = re.sub(r"[ \t]*//.*|^\.common .*NumbaEnv.*", "", text, flags=re.MULTILINE)
    entry = re.search(r"\.entry ([\w$]+)", text)
    assert entry
    text = text.replace(entry[1], name)
    for number, declared in enumerate(dict.fromkeys(_DECLARED.findall(text))):
        text = re.sub(rf"(?<![\w$]){re.escape(declared)}(?![\w$])", f"{name}_part{number}", text)
    return "\n" + re.sub(r"\n\s*\n", "\n", text).strip() + "\n"
