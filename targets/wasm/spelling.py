"""Where LLVM text that suits a CPU has to be put otherwise for WebAssembly."""

from __future__ import annotations

import re

from .masks import without_mask_intrinsics

# No tensor lies below this address.
PAGE_BYTES = 1 << 16
# Or this near to the memory's end, since a load with a mask reads all its lanes.
CLEAR_BYTES = 1024

_CONSTANT_OFFSET = re.compile(r"getelementptr (\w+, ptr %[\w.]+, i64 (\d+))$", re.MULTILINE)


def respelt(source: str) -> str:
    # One instruction with relaxed SIMD, and otherwise a product and a sum.
    source = source.replace("@llvm.fma.", "@llvm.fmuladd.")
    return without_mask_intrinsics(_CONSTANT_OFFSET.sub(_without_wrapping, source))


def _without_wrapping(offset: re.Match[str]) -> str:
    """A load can take a constant offset only if adding it cannot wrap, which holds below the lowest address."""
    return f"getelementptr nuw {offset[1]}" if 8 * int(offset[2]) < PAGE_BYTES else offset[0]
