"""The order of the passes."""

from __future__ import annotations

from collections.abc import Container

from ...runtime.precision import Precision
from ..ir import limits
from ..ir.attention import Attention
from ..ir.fused import Chain, RowChain
from ..ir.graph import Primitive, Region
from ..ir.halves import Demote, Narrow
from ..ir.primitives import Constant
from ..ir.siblings import Share
from ..ir.tied import Tied
from ..ir.verifier import verify
from .attention import recognise_attention
from .chains import chain_convolutions
from .copies import insert_copies
from .dead_code import remove_dead_code
from .folding import fold_constants
from .fusion import fuse
from .halves import widen_halves
from .image_statistics import reduce_images_by_channel
from .in_place import update_in_place
from .integer_products import multiply_integers
from .layout import choose_layouts
from .narrow_activations import narrow_activations
from .narrowing import narrow_constants
from .permissions import permit_rounding
from .quantized_pools import pool_integers
from .row_chains import chain_rows
from .saturated_clips import drop_saturated_clips
from .shapes import refine_shapes
from .siblings import join_siblings
from .simplification import simplify
from .sinking import sink_widening
from .subexpressions import share_subexpressions
from .tied_weights import tie_weights

_CLEANUPS = (simplify, fold_constants, share_subexpressions, remove_dead_code)
_MAX_ROUNDS = 6
_FOLDS_PER_WEIGHT = 8
# Each with the primitive that it makes, where only some targets are good at that.
_RECOGNISERS = (
    (multiply_integers, None),
    (pool_integers, None),
    (drop_saturated_clips, None),
    (reduce_images_by_channel, None),
    (recognise_attention, Attention),
)


def clean_up(graph: Region) -> None:
    for _ in range(_MAX_ROUNDS):
        changes = [cleanup(graph) for cleanup in _CLEANUPS]
        if not any(changes):
            return


def optimise(
    graph: Region,
    fusion: bool = True,
    templates: Container[type[Primitive]] = (),
    precision: Precision = Precision.HIGHEST,
) -> None:
    """Afterwards every tensor is computed by a `Fused` group or a `Routine`, and has its layout.

    `templates` are the primitives for which the target has one.
    """
    remove_dead_code(graph)
    weights = sum(node.primitive.array.nbytes for node in graph.walk() if isinstance(node.primitive, Constant))
    with limits.folding(_FOLDS_PER_WEIGHT * weights):
        _run_passes(graph, fusion, templates, precision)
    update_in_place(graph)
    verify(graph)


def _run_passes(graph: Region, fusion: bool, templates: Container[type[Primitive]], precision: Precision) -> None:
    refine_shapes(graph)
    clean_up(graph)
    if Demote in templates and widen_halves(graph):
        clean_up(graph)
    if fusion:
        for recognise, result in _RECOGNISERS:
            if result is not None and result not in templates:
                continue
            if recognise(graph):
                clean_up(graph)
            else:
                remove_dead_code(graph)  # What a pass tried and gave up on must not count as a use in the next.
        narrow_constants(graph)
        if Tied in templates:
            tie_weights(graph)
        if Share in templates:
            join_siblings(graph)
        sink_widening(graph)
        remove_dead_code(graph)
    permit_rounding(graph, precision)
    insert_copies(graph)
    fuse(graph, fusion)
    remove_dead_code(graph)
    choose_layouts(graph)
    if fusion and Chain in templates:
        chain_convolutions(graph)
        remove_dead_code(graph)
    if fusion and RowChain in templates:
        chain_rows(graph)
        remove_dead_code(graph)
    if fusion and Narrow in templates:
        narrow_activations(graph)
