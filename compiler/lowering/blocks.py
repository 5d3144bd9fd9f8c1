"""Copies that the host program makes itself. One kernel serves every size, since a block's extents are arguments."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from ..ir import dims as d
from ..ir.dims import Dim
from ..ir.dtypes import DType
from ..ir.primitives import Elements
from ..ir.scalars import Expr, const
from ..ir.types import TensorType
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Kernel
from .maps import write
from .storage import Strided

if TYPE_CHECKING:
    from .host import Host

ROWS, COLUMNS, PITCH = (d.symbol(f"joined_{name}") for name in ("rows", "columns", "pitch"))


def write_block(
    host: Host,
    dtype: DType,
    source: Expr | None,
    target: Expr,
    rows: Dim | Expr,
    columns: Dim | Expr,
    pitch: Dim | Expr,
) -> None:
    """From dense rows, or from zeros if there is no source, to rows that lie `pitch` elements apart."""
    kernel = _kernel(DType[f"u{8 * dtype.bytes}"], source is not None, host.target.is_vectorised)
    addresses = [target] if source is None else [source, target]
    host.launch(kernel, [], addresses, {ROWS: rows, COLUMNS: columns, PITCH: pitch})


@cache
def _kernel(dtype: DType, has_source: bool, vectorised: bool) -> Kernel:
    k = KernelBuilder("copy" if has_source else "clear")
    block = TensorType(dtype, (ROWS, COLUMNS))
    if has_source:
        source = Strided(k.parameter("in", dtype), block, (COLUMNS, d.dim(1))).elements
    else:
        source = Elements(block, lambda _: const(0, dtype))
    write(k, Strided(k.parameter("out", dtype), block, (PITCH, d.dim(1))), source, vectorised)
    return k.finish()
