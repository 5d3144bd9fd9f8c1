"""Lets a caller give one buffer as both the past and the present of a GroupQueryAttention."""

from __future__ import annotations

from ...runtime.signature import Signature
from ..ir import dims as d
from ..ir.arithmetic import equal, where
from ..ir.builder import message
from ..ir.dims import Dim
from ..ir.graph import Node, Region, Value
from ..ir.scalars import lift
from ..ir.state import RaggedConcat
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Buffer
from ..routines.tracing import LANES, routine
from .dead_code import remove_dead_code
from .rewriter import rewrite
from .state import Equalities


def share_caches(graph: Region, signature: Signature) -> dict[str, str]:
    """Returns the outputs that may be written over an input, each with that input."""
    if not any(value.made_by(RaggedConcat) for value in graph.results):
        return {}
    remove_dead_code(graph)
    equalities = Equalities(graph)
    inputs = dict(zip(graph.nodes[0].outputs, signature.inputs, strict=False))
    outputs = dict(zip(reversed(graph.results), reversed(signature.outputs), strict=True))
    shared = {}

    def rule(node: Node) -> Value | None:
        if not isinstance(node.primitive, RaggedConcat) or node.output not in outputs:
            return None
        past, new, counts = node.inputs
        source = equalities.source(past)
        if source not in inputs or len(source.uses) > 1 or len(past.uses) > 1:
            return None
        shared[outputs[node.output].name] = inputs[source].name
        return _appended(source, new, counts, node.primitive.total, node.output)

    rewrite(graph, rule)
    return shared


def _appended(past: Value, new: Value, counts: Value, total: Dim, present: Value) -> Value:
    batch, heads, capacity, size = present.shape
    room, fresh = past.shape[2], new.shape[2] * size
    misfit = message("a buffer that is both past and present holds {} positions, but needs {}", room, total)

    def append_to_cache(k: KernelBuilder, old: Buffer, news: Buffer, starts: Buffer, result: Buffer) -> None:
        is_shared = k.let(equal(old.address(), result.address()))
        k.require(~is_shared | d.at_most(total, room), misfit)
        # In a shared buffer, what lies beyond the longest item is left alone.
        end = k.bind(where(is_shared, lift(total), capacity)) * size
        written = k.bind(where(is_shared, lift(fresh), capacity * size))
        with k.parallel(batch * heads, written // LANES + 16) as item:
            kept = k.bind(starts[item // heads]) * size
            row = k.pointer(result, item * capacity * size)
            with k.branch(~is_shared):
                for lanes in k.vectors(kept, LANES):
                    k.store(row, lanes.index, old[item * room * size + lanes.index], lanes.mask)
            for lanes in k.vectors(fresh, LANES):
                k.store(row, kept + lanes.index, news[item * fresh + lanes.index], lanes.mask)
            for lanes in k.vectors(d.maximum(end - kept - fresh, 0), LANES):
                k.store(row, kept + fresh + lanes.index, 0, lanes.mask)

    return routine(append_to_cache, [past, new, counts], [present.tensor])[0]
