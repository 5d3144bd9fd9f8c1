"""Reading and writing the runtime's `kiln_value`s from the host program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ...runtime.abi import NUMBER_MARK, WORD_BYTES, CallField, Kind, Service, Status, ValueField
from ...runtime.signature import Port
from ..ir.arithmetic import equal
from ..ir.dims import DimLike, dim
from ..ir.dtypes import DType
from ..ir.integers import as_dim
from ..ir.scalars import Expr, Message, lift, when
from ..ir.types import TensorType
from ..kernel.builder import KernelBuilder
from ..kernel.ir import CALL, Return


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

    def extent(self, axis: DimLike) -> Expr:
        return self.k.buffer_at(self[ValueField.DIMS], DType.i64)[axis]

    def describe(self, fields: Mapping[ValueField, Expr | DimLike]) -> None:
        for field in ValueField:
            self[field] = lift(fields.get(field, 0))

    def with_handles(self) -> Record:
        """A copy of an input, with its strings in the form that kernels read."""
        copy = self.k.request(Service.IMPORT_STRINGS, self.address)
        leave_on_failure(self.k)
        return Record(self.k, copy)

    def require_port(self, port: Port) -> list[Expr]:
        """Checks an input against its declaration, and returns the extents of a tensor that are left open."""
        with self.k.branch(~equal(self[ValueField.KIND], Kind.ABSENT) if port.is_optional else dim(1)):
            if port.kind is Kind.TENSOR:
                self._require_tensor(port, port.dtype_code, port.dims)
            else:
                self._require_items(port)
        if port.kind is not Kind.TENSOR or port.is_optional:
            return []
        return [self.extent(axis) for axis, declared in enumerate(port.dims or ()) if isinstance(declared, str)]

    def _require(self, port: Port, actual: Expr, expected: Expr | int, found: str) -> None:
        text = f"input {port.name!r} {found}, but the model expects {port.describe()}"
        self.k.require(equal(actual, expected), Message(text, (as_dim(actual),) if NUMBER_MARK in found else ()))

    def _require_items(self, port: Port) -> None:
        self._require(port, self[ValueField.KIND], port.kind, "is another kind of value")
        if port.kind is Kind.SEQUENCE:
            with self.k.loop(0, self.k.bind(self[ValueField.RANK])) as position:
                self.item(position)._require_tensor(port, port.dtype_code, None)
            return
        self._require(port, self[ValueField.RANK], 2, "is not a pair of keys and values")
        keys, values = self.item(0), self.item(1)
        keys._require_tensor(port, port.key_code, ("count",))
        values._require_tensor(port, port.dtype_code, ("count",))
        self._require(port, values.extent(0), keys.extent(0), "has not as many values as keys")

    def _require_tensor(self, port: Port, dtype_code: int, dims: tuple[int | str, ...] | None) -> None:
        self._require(port, self[ValueField.KIND], Kind.TENSOR, "is another kind of value")
        self._require(port, self[ValueField.DTYPE], dtype_code, f"has the ONNX element type {NUMBER_MARK}")
        self._require(port, self[ValueField.DEVICE], 0, "is not in the host's memory")
        if dims is None:
            return
        rank = self[ValueField.RANK]
        if not dims and not port.is_optional:
            # Callers feed a scalar as [1], which ONNX Runtime has always let pass.
            rank = when(equal(rank, 1), (~equal(self.extent(0), 1)).cast(DType.i64), rank)
        self._require(port, rank, len(dims), f"has a rank of {NUMBER_MARK}")
        for axis, declared in enumerate(dims):
            if isinstance(declared, int):
                self._require(port, self.extent(axis), declared, f"has an extent of {NUMBER_MARK} on axis {axis}")


def tensor_fields(dtype: DType, rank: int, dims: Expr, data: Expr | int) -> dict[ValueField, Expr | DimLike]:
    fields = ValueField.KIND, ValueField.DTYPE, ValueField.RANK, ValueField.DIMS, ValueField.DATA
    return dict(zip(fields, (Kind.TENSOR, dtype, rank, dims, data), strict=True))


def leave_on_failure(k: KernelBuilder) -> None:
    with k.branch(~equal(CALL[CallField.STATUS], Status.OK)):
        k.emit(Return())


class Draft:
    """One record on the stack, in which tensors are described to the runtime."""

    def __init__(self, k: KernelBuilder, max_rank: int) -> None:
        self._k = k
        self._words, self._dims = k.local("draft", DType.i64, len(ValueField)), k.local("dims", DType.i64, max_rank)

    def describe(self, type: TensorType, data: Expr | int = 0, owner: Expr | None = None) -> Expr:
        record = Record(self._k, self._words.address())
        record.describe(tensor_fields(type.dtype, len(type.shape), self._dims.address(), data))
        record[ValueField.OWNER] = lift(0) if owner is None else owner
        for axis, extent in enumerate(type.shape):
            self._k.store(self._dims, axis, extent)
        return self._words.address()
