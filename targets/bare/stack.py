"""The most stack that a run can take. No function calls itself, so that is the deepest path of calls."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

from ...runtime.abi import ALIGNMENT

# What LLVM leaves out of a frame's size: a return address, and the padding that aligns the frame.
_UNCOUNTED_BYTES = ALIGNMENT + 8
_DEFINITION = re.compile(r"^define [^@]*@([\w.]+)\((.*?)^}|^@([\w.]+) = ([^\n]*)", re.MULTILINE | re.DOTALL)


def stack_bytes(source: str, frames: Mapping[str, int], root: str) -> int:
    """A function counts as called by whatever names it. `frames` has the bytes of each, as LLVM compiled `source`."""
    texts = {function or data: body + contents for function, body, data, contents in _DEFINITION.findall(source)}
    # Services are called through the table, and helpers by LLVM: any of them may come on top of any path.
    unnamed = {name for name in [*texts, *frames] if name.startswith("service.") or name not in texts}

    def frame(name: str) -> int:
        return frames[name] + _UNCOUNTED_BYTES if name in frames else 0

    @functools.cache
    def deepest(name: str) -> int:
        callees = set(re.findall(r"@([\w.]+)", texts[name])) & texts.keys() - unnamed
        return frame(name) + max(map(deepest, callees), default=0)

    total = deepest(root) + sum(map(frame, unnamed))
    return total + -total % ALIGNMENT
