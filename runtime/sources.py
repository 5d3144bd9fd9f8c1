"""The C runtime as a device receives it: one source file, its header, and the program kiln-run."""

from __future__ import annotations

import re
from pathlib import Path

_NATIVE = Path(__file__).with_name("native")
_LOCAL_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_FEATURE_MACRO = re.compile(r"^#define _\w+_SOURCE\b.*\n", re.MULTILINE)
_DECLARED_FUNCTION = re.compile(r"^\w.*?\b(kiln_\w+)\(", re.MULTILINE)
_OPENING = """\
/* The Tensorkiln runtime, joined into one file by `tensorkiln runtime`. It needs C11 and threads:
 *     cc -O2 -pthread app.c kiln.c -ldl */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "kiln.h"
"""


def runtime_sources() -> dict[str, str]:
    """The text of each file, by name."""
    copied = [_NATIVE / "kiln.h", *sorted((_NATIVE / "tool").iterdir())]
    return {"kiln.c": _joined(), "kiln.def": _exports()} | {path.name: path.read_text("utf-8") for path in copied}


def _exports() -> str:
    """What a DLL offers."""
    functions = _DECLARED_FUNCTION.findall(_read("kiln.h"))
    return "LIBRARY kiln.dll\nEXPORTS\n" + "".join(f"    {name}\n" for name in functions)


def _joined() -> str:
    seen = {"kiln.h"}

    def inline(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        return _LOCAL_INCLUDE.sub(lambda match: inline(match[1]), _FEATURE_MACRO.sub("", _read(name)))

    # The macros of windows.h must reach nothing else.
    names = sorted((path.name for path in _NATIVE.glob("*.c")), key=lambda name: (name == "system_windows.c", name))
    return "\n".join([_OPENING, inline("internal.h"), *(inline(name) for name in names if not _needs_python(name))])


def _read(name: str) -> str:
    return (_NATIVE / name).read_text("utf-8")


def _needs_python(name: str) -> bool:
    return "<Python.h>" in _read(name) or any(map(_needs_python, _LOCAL_INCLUDE.findall(_read(name))))
