"""A model's inputs and outputs."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence

from onnx import TypeProto, ValueInfoProto

from ...runtime.abi import Kind
from ...runtime.errors import Error, ModelError
from ...runtime.signature import Port
from ..ir.builder import append, fresh_symbol
from ..ir.control import Inputs
from ..ir.dims import MAX_EXTENT, Dim, dim
from ..ir.graph import Value
from ..ir.types import SequenceType, TensorType, Type
from .reading import element_type

UNNAMED = "?"


def declare_inputs(declared: Sequence[ValueInfoProto], pinned: Mapping[str, int]) -> list[Value]:
    """Every open dim gets a symbol of its own: files use one name for different sizes, so only operators tie them."""
    _check_pins(pinned)
    ports = [_input_port(value, {}) for value in declared]
    names = sorted({x for port in ports for x in port.dims or () if isinstance(x, str)} - {UNNAMED})
    if unknown := [name for name in pinned if name not in names]:
        raise Error(f"no input has a dim named {unknown[0]!r}; the named dims are {names}")
    ports = [_input_port(value, pinned) for value in declared]
    types = tuple(map(_type_of, ports))
    symbols = (x.symbol for type in types if isinstance(type, TensorType) for x in type.shape if x.value is None)
    return append(Inputs(tuple(symbols), tuple(ports), types)).outputs


def _check_pins(pinned: object) -> None:
    if not isinstance(pinned, Mapping):
        raise Error(f"dims must be a dict from names to sizes, not {type(pinned).__name__}")
    for name, size in pinned.items():
        if not isinstance(size, numbers.Integral) or not 0 <= int(size) <= MAX_EXTENT:
            raise Error(f"the dim {name!r} must be pinned to a size from 0 to {MAX_EXTENT}, not {size!r}")


def _tensor_part(type: TypeProto) -> TypeProto.Tensor:
    return type.sequence_type.elem_type.tensor_type if type.HasField("sequence_type") else type.tensor_type


def _declared_dims(type: TypeProto) -> tuple[int | str, ...] | None:
    tensor = _tensor_part(type)
    if not tensor.HasField("shape"):
        return None
    return tuple(
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or UNNAMED
        for x in tensor.shape.dim
    )


def _input_port(value: ValueInfoProto, pinned: Mapping[str, int]) -> Port:
    what = f"input {value.name!r}"
    kind = {"tensor_type": Kind.TENSOR, "sequence_type": Kind.SEQUENCE}.get(value.type.WhichOneof("value") or "")
    if kind is None:
        raise ModelError(f"{what} must be declared as a tensor or a sequence of tensors")
    dtype, dims = element_type(_tensor_part(value.type).elem_type, what), _declared_dims(value.type)
    if dims is None and kind is Kind.TENSOR:
        raise ModelError(f"{what} has no declared rank; give it a shape in the model")
    return Port(value.name, kind, dtype, dims and tuple(int(pinned[x]) if x in pinned else x for x in dims))  # type: ignore[index]


def _type_of(port: Port) -> Type:
    dtype = element_type(port.dtype_code, port.name)
    if port.kind is Kind.SEQUENCE:
        # Items are checked as they are taken out, and files often declare extents that only some of them have.
        return SequenceType(dtype, None if port.dims is None else ((None,) * len(port.dims),))

    def extent(axis: int, declared: int | str) -> Dim:
        if isinstance(declared, int):
            return dim(declared)
        return fresh_symbol(declared, source=f"axis {axis} of input {port.name!r}")

    return TensorType(dtype, tuple(extent(axis, declared) for axis, declared in enumerate(port.dims or ())))


def output_port(declared: ValueInfoProto, type: Type) -> Port:
    """What was inferred. The declaration, which may be stale, lends only the names of dims."""
    if isinstance(type, SequenceType):
        return Port(declared.name, Kind.SEQUENCE, type.dtype, None)
    labels = _declared_dims(declared.type) or ()
    names = [x if isinstance(x, str) else UNNAMED for x in labels]
    names = names if len(names) == len(type.shape) else [UNNAMED] * len(type.shape)
    dims = tuple(name if x.value is None else x.value for x, name in zip(type.shape, names, strict=True))
    return Port(declared.name, Kind.TENSOR, type.dtype, dims)
