"""Loads and stores. A vector's offset decides whether it is one access, or one for each lane."""

from __future__ import annotations

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim
from ...compiler.ir.dtypes import DType
from ...compiler.kernel.ir import Buffer
from .indices import Indices, in_memory, split_lanes
from .instructions import any_lane, binary, convert, lane_of, operate, shuffle
from .text import Body, Operand, literal, suffix, type_name, vector_of

# Up to this step, whole vectors and shuffles take fewer instructions than a load for each lane.
_MAX_SHUFFLED_STEP = 8


class Accesses:
    """Lanes outside `mask` touch no memory. At least one lane is inside it."""

    def __init__(self, body: Body, indices: Indices) -> None:
        self._body, self._indices = body, indices

    def load(self, buffer: Buffer, offset: Dim, mask: Operand | None) -> Operand:
        value = self._load(buffer, offset, mask)
        return convert(self._body, value, DType.bool) if buffer.dtype is DType.bool else value

    def _load(self, buffer: Buffer, offset: Dim, mask: Operand | None) -> Operand:
        body, dtype, width = self._body, in_memory(buffer.dtype), offset.width
        if width == 1:
            return self._contiguous(buffer, offset, 1, None)
        regular = split_lanes(offset)
        if regular is None:
            return self._gather(buffer, offset, mask)
        first, step = regular
        if step == 1:
            return self._contiguous(buffer, first, width, mask)
        if (step.low, step.high) == (0, 1):  # An extent that may or may not be broadcast.
            return body.either(
                self._indices.truth(step),
                lambda: self._contiguous(buffer, first, width, mask),
                lambda: body.splat(self._contiguous(buffer, first, 1, mask), width),
            )
        if mask is not None and step == -1:
            backwards = self._contiguous(buffer, first - (width - 1), width, _reversed(body, body.splat(mask, width)))
            return _reversed(body, backwards)
        if mask is not None:
            return self._gather(buffer, offset, mask)
        if step.value and abs(step.value) <= min(_MAX_SHUFFLED_STEP, width // 2):
            return self._deinterleaved(buffer, first, step.value, width)
        return self._assembled(self._strided(buffer, first, step, width), dtype)

    def _deinterleaved(self, buffer: Buffer, first: Dim, step: int, width: int) -> Operand:
        """Out of whole vectors. The last overlaps the one before it, so that none reaches beyond the last lane."""
        places = [lane * step for lane in range(width)]
        last_start = max(places) - width + 1
        result = Operand("poison", in_memory(buffer.dtype), width)
        for start in [*range(min(places), last_start, width), last_start]:
            piece = self._contiguous(buffer, first + start, width, None)
            order = [width + place - start if 0 <= place - start < width else lane for lane, place in enumerate(places)]
            result = shuffle(self._body, result, piece, order)
        return result

    def _assembled(self, pointers: list[str], dtype: DType) -> Operand:
        body, width = self._body, len(pointers)
        vector = Operand("poison", dtype, width)
        for position, pointer in enumerate(pointers):
            element = body.value(f"load {type_name(dtype)}, ptr {pointer}", dtype)
            vector = body.value(f"insertelement {vector}, {element}, i32 {position}", dtype, width)
        return vector

    def _contiguous(self, buffer: Buffer, first: Dim, width: int, mask: Operand | None) -> Operand:
        dtype, pointer = in_memory(buffer.dtype), self._indices.pointer(buffer, first)
        type = type_name(dtype, width)
        if mask is None or width == 1:
            return self._body.value(f"load {type}, ptr {pointer}, align {dtype.bytes}", dtype, width)
        name, aligned = f"masked.load.{suffix(dtype, width)}.p0", ("ptr", f"align {dtype.bytes} {pointer}")
        return Operand(self._body.intrinsic(name, type, aligned, mask, (type, "zeroinitializer")), dtype, width)

    def _gather(self, buffer: Buffer, offset: Dim, mask: Operand | None) -> Operand:
        """Most CPUs load lane by lane faster than they gather, so the instruction serves only where lanes are off."""
        body, dtype, width = self._body, in_memory(buffer.dtype), offset.width
        pointers = self._pointers(buffer, offset)

        def by_lanes() -> Operand:
            vector = f"{vector_of('ptr', width)} {pointers}"
            return self._assembled([body.name(f"extractelement {vector}, i32 {lane}") for lane in range(width)], dtype)

        if mask is None:
            return by_lanes()

        def masked() -> Operand:
            name, type = f"masked.gather.{suffix(dtype, width)}.v{width}p0", type_name(dtype, width)
            aligned = _aligned(pointers, dtype, width)
            return Operand(body.intrinsic(name, type, aligned, mask, (type, "zeroinitializer")), dtype, width)

        return body.either(any_lane(body, operate(body, "not", mask)), masked, by_lanes)

    def store(self, buffer: Buffer, offset: Dim, value: Operand, mask: Operand | None) -> None:
        body, dtype, width = self._body, in_memory(buffer.dtype), offset.width
        value = body.splat(convert(body, value, dtype) if value.dtype is DType.bool else value, width)
        first, step = (offset, d.dim(1)) if width == 1 else split_lanes(offset) or (offset, None)
        if step == 1:
            pointer = self._indices.pointer(buffer, first)
            if mask is None:
                body.do(f"store {value}, ptr {pointer}, align {dtype.bytes}")
            else:
                aligned = "ptr", f"align {dtype.bytes} {pointer}"
                lanes = self._store_mask(mask, dtype)
                body.intrinsic(f"masked.store.{suffix(dtype, width)}.p0", "void", value, aligned, lanes)
        elif step is not None and mask is None:
            for position, pointer in enumerate(self._strided(buffer, first, step, width)):
                body.do(f"store {lane_of(body, value, literal(position))}, ptr {pointer}")
        else:
            name, lanes = f"masked.scatter.{suffix(dtype, width)}.v{width}p0", mask or literal(True, DType.bool, width)
            body.intrinsic(name, "void", value, _aligned(self._pointers(buffer, offset), dtype, width), lanes)

    def _store_mask(self, mask: Operand, dtype: DType) -> Operand:
        """Where it sees that only one lane is stored, LLVM 22 forgets to narrow it, and writes past its end."""
        body = self._body
        if not body.module.features.narrowing_stores or dtype is DType.f32 or dtype.bytes == 8:
            return mask
        return binary(body, "and", mask, body.splat(convert(body, body.hidden(literal(1)), DType.bool), mask.width))

    def _strided(self, buffer: Buffer, first: Dim, step: Dim, width: int) -> list[str]:
        """Each from the one before, which takes one register where hoisted offsets would take `width`."""
        pointers, element = [self._indices.pointer(buffer, first)], type_name(in_memory(buffer.dtype))
        while len(pointers) < width:
            pointers.append(self._body.name(f"getelementptr {element}, ptr {pointers[-1]}, {self._indices.dim(step)}"))
        return pointers

    def _pointers(self, buffer: Buffer, offset: Dim) -> str:
        """What the lanes share goes into the base, which leaves less to do for each."""
        shared = d.polynomial({atoms: n for atoms, n in offset.terms if all(atom.width == 1 for atom in atoms)})
        dtype, base = in_memory(buffer.dtype), self._indices.pointer(buffer, shared)
        return self._body.name(f"getelementptr {type_name(dtype)}, ptr {base}, {self._indices.dim(offset - shared)}")


def _reversed(body: Body, vector: Operand) -> Operand:
    return shuffle(body, vector, vector, list(reversed(range(vector.width))))


def _aligned(pointers: str, dtype: DType, width: int) -> tuple[str, str]:
    """As the argument of a gather or a scatter."""
    return vector_of("ptr", width), f"align {dtype.bytes} {pointers}"
