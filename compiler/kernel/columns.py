"""How the columns of a wide matrix are shared out, for kernels that walk down them."""

from __future__ import annotations

from ..ir import dims as d
from ..ir.dims import Dim
from .builder import KernelBuilder
from .ir import THREADS

# In vectors.
LEAST_BLOCK, MOST_BLOCK = 8, 128


def block_of_columns(k: KernelBuilder, vectors: Dim, matrices: Dim) -> Dim:
    """How many of a row's vectors one item takes: as many as still leave each thread an item."""
    shares = d.maximum(d.ceildiv(THREADS, d.maximum(matrices, 1)), 1)
    return k.bind(d.clamp(d.ceildiv(vectors, shares), LEAST_BLOCK, MOST_BLOCK), "block")
