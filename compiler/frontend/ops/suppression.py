"""NonMaxSuppression, with ONNX Runtime's arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import maximum, minimum
from ...ir.builder import check
from ...ir.dims import Dim
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.integers import as_dim
from ...ir.scalars import Expr, const, lift, make, when
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.tracing import LANES, routine
from ..registry import operator
from .heaps import Heap, packed, position_in, require_packable, sort_keys
from .operands import only_element, require_one_of, require_rank, require_shape
from .scans import running

# A box is its two low edges, its two high edges and its area.
_FIELDS = 5


def _edges_and_areas(boxes: Value, is_centred: bool) -> Value:
    first, second = t.narrow(boxes, 2, 0, 2), t.narrow(boxes, 2, 2, 2)
    if is_centred:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = minimum(first, second), maximum(first, second)
    return t.concat([low, high, t.reduce("mul", high - low, [2])], 2)


def _overlaps(a: Sequence[Expr], b: Sequence[Expr], threshold: Expr) -> Expr:
    height, width = (maximum(minimum(a[2 + axis], b[2 + axis]) - maximum(a[axis], b[axis]), 0) for axis in (0, 1))
    shared = height * width
    return shared / (a[4] + b[4] - shared) > threshold


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Value, scores: Value, most: Value | None = None, overlap: Value | None = None,
    least_score: Value | None = None, *, center_point_box: int,
) -> Value:  # fmt: skip
    require_one_of("center_point_box", center_point_box, (0, 1))
    require_rank(scores, 3, 3, "its scores")
    batch, classes, length = scores.shape
    require_packable(length)
    boxes = _edges_and_areas(require_shape(boxes, (batch, length, 4), "its boxes"), bool(center_point_box))
    limit = d.clamp(0 if most is None else t.dim_of(most), 0, length)
    threshold = const(0, DType.f32) if overlap is None else only_element(overlap)
    check(as_dim((threshold >= 0) & (threshold <= 1)), "its iou_threshold must lie between 0 and 1")
    is_candidate = (
        t.full(scores.shape, True, DType.bool) if least_score is None else scores > t.reshape(least_score, ())
    )

    def suppress(
        k: KernelBuilder, box: Buffer, key: Buffer, counts: Buffer, chosen: Buffer, kept_counts: Buffer
    ) -> None:
        with k.parallel(batch * classes, length * 8 + limit * limit // 2) as row:
            heap, found, kept = Heap(k, k.private("heap", DType.i64, length), Expr.__lt__), k.variable(0), k.variable(0)
            with k.loop(0, length) as position, k.branch(counts[row * length + position]):
                k.store(heap.items, as_dim(found.value), packed(key[row * length + position], position))
                k.assign(found, found.value + 1)
            size, image = k.bind(found.value), k.pointer(box, row // classes * length * _FIELDS)

            def fields(position: Dim) -> list[Expr]:
                return [k.let(image[position * _FIELDS + field]) for field in range(_FIELDS)]

            # The boxes kept so far, a field at a time, so that a candidate meets a vector of them.
            rivals = [k.private("rivals", DType.f32, limit) for _ in range(_FIELDS)]
            heap.build(size)
            with k.repeat(size) as step:
                k.break_if(kept.value >= limit)
                best, count = k.bind(position_in(heap.pop(size - step))), k.bind(kept.value)
                candidate, is_hidden = fields(best), k.variable(const(False, DType.bool))
                with k.repeat(d.ceildiv(count, LANES)) as vector:
                    other = vector * LANES + d.lane(LANES)
                    overlaps = _overlaps(candidate, [field[other] for field in rivals], threshold)
                    hits = k.let(when(d.less(other, count), overlaps.cast(DType.i32), 0))
                    k.assign(is_hidden, make("across", DType.i32, (hits,), attr="max") > 0)
                    k.break_if(is_hidden.value)
                with k.branch(~is_hidden.value):
                    k.store(chosen, row * limit + count, best)
                    for field, value in zip(rivals, candidate, strict=True):
                        k.store(field, count, value)
                    k.assign(kept, count + 1)
            k.store(kept_counts, row, kept.value)

    types = [TensorType(DType.i64, shape) for shape in ((batch * classes, limit), (batch * classes,))]
    chosen, counts = routine(suppress, [boxes, sort_keys(scores, descending=True), is_candidate], types)
    return _listed(chosen, counts, classes)


def _listed(chosen: Value, counts: Value, classes: Dim) -> Value:
    """A row of (image, class, box) for the first `counts` of each row of `chosen`."""
    (rows, limit), total = chosen.shape, t.extent_from(t.reduce("add", counts, [0]), "selected")

    def gather_rows(k: KernelBuilder, boxes: Buffer, count: Buffer, start: Buffer, result: Buffer) -> None:
        with k.parallel(rows, limit * 3) as row, k.loop(0, k.bind(count[row])) as place:
            for field, value in enumerate((lift(row // classes), lift(row % classes), boxes[row * limit + place])):
                k.store(result, (as_dim(start[row]) + place) * 3 + field, value)

    starts = running(counts, 0, Expr.__add__, 0, exclusive=1)
    return routine(gather_rows, [chosen, counts, starts], [TensorType(DType.i64, (total, d.dim(3)))])[0]
