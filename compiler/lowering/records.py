"""Reading and writing the runtime's `kiln_value`s from the host program."""

from __future__ import annotations

from dataclasses import dataclass

from ...runtime.abi import NUMBER_MARK, WORD_BYTES, Kind, ValueField
from ...runtime.signature import Port
from ..ir.arithmetic import equal
from ..ir.dims import DimLike
from ..ir.dtypes import DType
from ..ir.scalars import Expr, Message, as_dim, lift
from ..ir.types import TensorType
from ..kernel.builder import KernelBuilder


@dataclass(frozen=True)
class Record:
    k: KernelBuilder
    address: Expr

    def __getitem__(self, field: ValueField) -> Expr:
        return self.k.buffer_at(self.address, DType.i64)[field]

    def __setitem__(self, field: ValueField, value: Expr) -> None:
        self.k.store(self.k.buffer_at(self.address, DType.i64), field, value)

    def following(self, count: DimLike) -> Record:
        return Record(self.k, self.address + count * len(ValueField) * WORD_BYTES)

    def item(self, position: DimLike) -> Record:
        return Record(self.k, self[ValueField.DATA]).following(position)

    def extent(self, axis: int) -> Expr:
        return self.k.buffer_at(self[ValueField.DIMS], DType.i64)[axis]

    def require_port(self, port: Port) -> list[Expr]:
        """Checks an input against its declaration, and returns the extents that are left open."""

        def require(actual: Expr, expected: int, found: str) -> None:
            text = f"input {port.name!r} {found}, but the model expects {port.describe()}"
            self.k.require(equal(actual, expected), Message(text, (as_dim(actual),) if NUMBER_MARK in found else ()))

        require(self[ValueField.KIND], port.kind, "is another kind of value")
        require(self[ValueField.DTYPE], port.dtype_code, f"has the ONNX element type {NUMBER_MARK}")
        require(self[ValueField.DEVICE], 0, "is not in the host's memory")
        if port.kind is not Kind.TENSOR or port.dims is None:
            return []
        require(self[ValueField.RANK], len(port.dims), f"has a rank of {NUMBER_MARK}")
        for axis, declared in enumerate(port.dims):
            if isinstance(declared, int):
                require(self.extent(axis), declared, f"has an extent of {NUMBER_MARK} on axis {axis}")
        return [self.extent(axis) for axis, declared in enumerate(port.dims) if isinstance(declared, str)]


class Draft:
    """One record on the stack, in which tensors are described to the runtime."""

    def __init__(self, k: KernelBuilder, max_rank: int) -> None:
        self._k = k
        self._words, self._dims = k.local("draft", DType.i64, len(ValueField)), k.local("dims", DType.i64, max_rank)

    def describe(self, type: TensorType, data: Expr | int = 0, owner: Expr | None = None) -> Expr:
        fields: dict[ValueField, Expr | int] = {
            ValueField.KIND: Kind.TENSOR,
            ValueField.DTYPE: type.dtype,
            ValueField.RANK: len(type.shape),
            ValueField.DIMS: self._dims.address(),
            ValueField.DATA: data,
            ValueField.OWNER: lift(0) if owner is None else owner,
        }
        for field in ValueField:
            self._k.store(self._words, field, fields.get(field, 0))
        for axis, extent in enumerate(type.shape):
            self._k.store(self._dims, axis, extent)
        return self._words.address()
