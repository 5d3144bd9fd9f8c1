"""Hands the caller the outputs that no kernel writes in place."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...runtime.abi import Kind, ValueField
from ..ir.arithmetic import equal
from ..ir.dims import dim
from ..ir.dtypes import DType
from ..ir.graph import Value
from ..ir.scalars import lift
from ..ir.types import MapType, OptionalType, SequenceType, TensorType, Type
from .records import Record
from .sequences import export

if TYPE_CHECKING:
    from .host import Host


def is_written_in_place(type: Type) -> bool:
    return isinstance(type, TensorType) and type.dtype is not DType.string


def give_output(host: Host, value: Value, output: Record) -> None:
    type, source = value.type, Record(host.k, host.place(value).address)
    content = type.content if isinstance(type, OptionalType) else type
    for is_absent in host.k.either(equal(source[ValueField.KIND], Kind.ABSENT) if content is not type else dim(0)):
        if is_absent:
            output[ValueField.KIND] = lift(Kind.ABSENT)
        elif _is_ready(content):
            output.describe({field: source[field] for field in ValueField} | {ValueField.DTYPE: lift(value.dtype)})
        else:
            export(host, value, output)


def _is_ready(type: Type) -> bool:
    """Whether a caller can read the box where it is."""
    if isinstance(type, MapType):
        return type.per_row or DType.string not in (type.key, type.dtype)
    return isinstance(type, SequenceType) and type.dtype is not DType.string
