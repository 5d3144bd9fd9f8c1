"""Constant folding. Import folds as it goes; this folds what other passes have since made constant."""

from __future__ import annotations

from ..ir.folding import fold
from ..ir.graph import Region
from .rewriter import rewrite


def fold_constants(graph: Region) -> bool:
    return rewrite(graph, lambda node: fold(node.primitive, node.inputs))
