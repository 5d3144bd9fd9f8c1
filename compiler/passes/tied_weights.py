"""Finds an embedding table that is also, transposed, the weights of a matmul, as in most small language models."""

from __future__ import annotations

from ..ir.builder import append
from ..ir.dtypes import FLOATS
from ..ir.graph import Node, Region, Value
from ..ir.primitives import Cast, Constant, Generate, MatMul
from ..ir.subnormals import is_subnormal
from ..ir.tied import Tied
from .rewriter import rewrite

# A tied table's rows are scattered, which a small one is not worth.
_MIN_WEIGHTS = 1 << 16


def tie_weights(graph: Region) -> None:
    weights = (_stored(node.inputs[1]) for node in graph.walk() if isinstance(node.primitive, MatMul))
    matrices = {matrix: matrix for matrix in weights if matrix}

    def tied(node: Node) -> Value | None:
        table = _stored(node.output) if isinstance(node.primitive, Constant | Cast) else None
        if table is None or not all(isinstance(user.primitive, Generate) for user in node.output.uses):
            return None
        matrix = matrices.get(Constant(table.array.T))
        if matrix is None or is_subnormal(table.array).any():  # A matmul takes those for 0.
            return None
        result = append(Tied((1, 0)), append(matrix).output).output
        return result if result.dtype is node.output.dtype else append(Cast(node.output.dtype), result).output

    rewrite(graph, tied)


def _stored(value: Value) -> Constant | None:
    """A large matrix of floats, which may have been narrowed."""
    source = value.operands[0] if value.made_by(Cast) else value
    constant = source.made_by(Constant)
    fits = constant and source.dtype in FLOATS and source.rank == 2 and constant.array.size >= _MIN_WEIGHTS
    return constant if fits else None
