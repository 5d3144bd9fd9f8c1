"""From Numba source to PTX. With `intrinsics`, the only file that calls Numba."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache

from ...runtime.errors import Error
from .source import FUNCTION, Source

INSTALL = "install Tensorkiln's extra with `pip install 'tensorkiln[cuda]'`"
_HEADER = re.compile(r"^\.version .*\n\.target .*\n\.address_size .*\n", re.MULTILINE)
# Where a module names something of its own: a kernel, a function, or a variable outside them.
_DECLARED = re.compile(
    r"^(?:\.\w+ )*(?:\.func +(?:\(.*?\) )?|\.(?:global|const|shared) (?:\.\w+ (?:\d+ )?)*)([\w$]+)", re.MULTILINE
)


def compile_module(sources: Mapping[str, Source], architecture: int) -> str:
    """One module, with an entry of each name."""
    # A model may have no kernels, and a module still needs its header.
    parts = {name: _compile(source, architecture) for name, source in (sources or {"idle": _IDLE}).items()}
    header = _HEADER.search(next(iter(parts.values())))
    assert header
    return header[0] + "".join(_renamed(_HEADER.split(text)[1], name) for name, text in parts.items())


_IDLE = Source(f"def {FUNCTION}():\n    pass\n", (), 1)


@lru_cache(maxsize=1024)
def _compile(source: Source, architecture: int) -> str:
    try:
        from numba.cuda import compile_ptx, types

        from .intrinsics import NAMESPACE, TYPES
    except ImportError as error:
        raise Error(f"compiling for CUDA needs numba-cuda ({error}); {INSTALL}") from None
    names = {**NAMESPACE, "__name__": "tensorkiln"}
    try:
        exec(source.text, names)
    except SyntaxError as error:  # Python limits how deeply blocks nest.
        raise Error(f"a kernel is too intricate for Numba ({error.msg}); compile the model for 'host'") from None
    signature = types.void(*(types.int64 if x is None else types.CPointer(TYPES[x]) for x in source.pointees))
    # Unless it is told that one block on a multiprocessor will do, ptxas spills registers to fit in more.
    text, _ = compile_ptx(names[FUNCTION], signature, cc=divmod(architecture, 10), launch_bounds=(source.threads, 1))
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


def driver_version(module: str) -> int:
    """Of the first CUDA release that reads the module, as the driver counts: 12090 for 12.9."""
    found = re.match(r"\.version (\d+)\.(\d+)", module)
    assert found
    major, minor = int(found[1]), int(found[2])
    # PTX 8.0 came with CUDA 12.0, and 9.0 with 13.0. The minor numbers parted when CUDA skipped 12.7.
    return (major + 4) * 1000 + 10 * (minor + (major == 8 and minor >= 7))
