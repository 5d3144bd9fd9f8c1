"""Tells each product how far it may round its operands."""

from __future__ import annotations

from dataclasses import replace

from ...runtime.precision import Precision
from ..ir.attention import Attention
from ..ir.builder import append
from ..ir.graph import Node, Region, Value
from ..ir.primitives import Product
from .rewriter import rewrite


def permit_rounding(graph: Region, precision: Precision) -> None:
    """A product keeps what the model itself allows it, if that is more."""
    order = list(Precision)

    def permitted(node: Node) -> Value | None:
        primitive = node.primitive
        if not isinstance(primitive, Product | Attention) or order.index(primitive.precision) >= order.index(precision):
            return None
        return append(replace(primitive, precision=precision), *node.inputs).output

    rewrite(graph, permitted)
