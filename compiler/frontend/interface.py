"""A model's inputs and outputs."""

from __future__ import annotations

import difflib
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnx import GraphProto, TypeProto, ValueInfoProto

from ...runtime.abi import Kind
from ...runtime.errors import Error, ModelError
from ...runtime.signature import Port
from ..ir.builder import append, fresh_symbol
from ..ir.control import Inputs
from ..ir.dims import MAX_EXTENT, Dim, dim
from ..ir.dtypes import DType
from ..ir.graph import Value
from ..ir.limits import LimitError, excess_of
from ..ir.types import MapType, OptionalType, SequenceType, TensorType, Type, UnrankedType
from .weights import element_type

UNNAMED = "?"
# By input: for each axis a size, the name of a dim that stays open, or None for what the model declares.
Shapes = Mapping[str, Sequence[int | str | None]]
_MAP_KEYS = DType.i64, DType.string
_MAP_VALUES = *_MAP_KEYS, DType.f32, DType.f64


def declare_inputs(
    declared: Sequence[ValueInfoProto], pinned: Mapping[str, int], shapes: Shapes, unused: Sequence[ValueInfoProto] = ()
) -> list[Value]:
    """Every open dim gets a symbol of its own: files use one name for different sizes, so only operators tie them."""
    _check_pins(pinned)
    ports = [_input_port(value, shapes.get(value.name)) for value in declared]
    all_dims = [port.dims for port in ports] + [shapes.get(x.name, _declared_dims(x.type)) for x in unused]
    names = sorted({x for dims in all_dims for x in dims or () if isinstance(x, str)} - {UNNAMED})
    if unknown := [name for name in pinned if name not in names]:
        raise Error(f"no input has a dim named {unknown[0]!r}; the named dims are {names}, and shapes= sets others")
    ports = [replace(port, dims=port.dims and tuple(_pin(x, pinned) for x in port.dims)) for port in ports]
    types = tuple(map(_type_of, ports))
    symbols = (x.symbol for type in types if isinstance(type, TensorType) for x in type.shape if x.value is None)
    return append(Inputs(tuple(symbols), tuple(ports), types)).outputs


def _pin(declared: int | str, pinned: Mapping[str, int]) -> int | str:
    return int(pinned[declared]) if isinstance(declared, str) and declared in pinned else declared


def _is_size(size: object) -> bool:
    return isinstance(size, numbers.Integral) and 0 <= int(size) <= MAX_EXTENT


def checked_shapes(shapes: object, inputs: Sequence[str]) -> Shapes:
    if shapes is None:
        return {}
    if not isinstance(shapes, Mapping):
        raise Error(f"shapes must be a dict from input names to shapes, not {type(shapes).__name__}")
    for name, shape in shapes.items():
        if name not in inputs:
            raise Error(f"shapes names {name!r}, which is no input; the inputs are {list(inputs)}")
        if not isinstance(shape, list | tuple) or not all(isinstance(x, str | None) or _is_size(x) for x in shape):
            raise Error(f"the shape of input {name!r} must be a list of sizes, names and Nones, not {shape!r}")
    return shapes


def _check_pins(pinned: object) -> None:
    if not isinstance(pinned, Mapping):
        raise Error(f"dims must be a dict from names to sizes, not {type(pinned).__name__}")
    for name, size in pinned.items():
        if not _is_size(size):
            raise Error(f"the dim {name!r} must be pinned to a size from 0 to {MAX_EXTENT}, not {size!r}")


def _tensor_part(type: TypeProto) -> TypeProto.Tensor:
    type = type.optional_type.elem_type if type.HasField("optional_type") else type
    type = type.sequence_type.elem_type if type.HasField("sequence_type") else type
    return type.tensor_type


def _declared_dims(type: TypeProto) -> tuple[int | str, ...] | None:
    tensor = _tensor_part(type)
    if not tensor.HasField("shape"):
        return None
    return tuple(
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else str(x.dim_param) or UNNAMED
        for x in tensor.shape.dim
    )


def _input_port(value: ValueInfoProto, shape: Sequence[int | str | None] | None) -> Port:
    port = port_of(value.name, value.type, f"input {value.name!r}")
    if shape is not None:
        port = replace(port, dims=_given_dims(port, shape))
    if excess := excess_of([x if isinstance(x, int) else 0 for x in port.dims or ()]):
        raise LimitError(f"input {port.name!r} {excess}")
    if port.dims is None and port.kind is Kind.TENSOR and not port.is_optional:
        example = f"shapes={{{port.name!r}: ['batch', 3]}}"
        raise ModelError(f"input {port.name!r} has no declared rank; give it a shape, as in {example}")
    return port


def _given_dims(port: Port, shape: Sequence[int | str | None]) -> tuple[int | str, ...]:
    """What the caller says wins, since files fix dims that their operators leave open."""
    if port.kind is Kind.MAP:
        raise Error(f"input {port.name!r} is a map, which has no shape")
    declared = port.dims if port.dims is not None and len(port.dims) == len(shape) else [UNNAMED] * len(shape)
    pairs = zip(shape, declared, strict=True)
    return tuple(old if new is None else (new or UNNAMED) if isinstance(new, str) else int(new) for new, old in pairs)


def port_of(name: str, type: TypeProto, what: str) -> Port:
    is_optional = type.HasField("optional_type")
    content = type.optional_type.elem_type if is_optional else type
    if content.HasField("map_type") and not is_optional:
        codes = content.map_type.key_type, content.map_type.value_type.tensor_type.elem_type
        if codes[0] not in _MAP_KEYS or codes[1] not in _MAP_VALUES:
            raise ModelError(f"{what} must map int64 or string to int64, string, float or double")
        return Port(name, Kind.MAP, codes[1], None, codes[0])
    tensor = _tensor_part(type)
    if not tensor.elem_type:
        raise ModelError(f"{what} must be declared as a tensor, a sequence of tensors, an optional of those, or a map")
    kind = Kind.SEQUENCE if content.HasField("sequence_type") else Kind.TENSOR
    return Port(name, kind, element_type(tensor.elem_type, what), _declared_dims(type), 0, is_optional)


def content_type(port: Port) -> SequenceType | UnrankedType:
    if port.dims is None:
        return (SequenceType if port.kind is Kind.SEQUENCE else UnrankedType)(DType(port.dtype_code), None)
    if port.kind is Kind.SEQUENCE:
        # Items are checked as they are taken out, and files often declare extents that only some of them have.
        return SequenceType(DType(port.dtype_code), ((None,) * len(port.dims),))
    return UnrankedType(DType(port.dtype_code), (tuple(x if isinstance(x, int) else None for x in port.dims),))


def _type_of(port: Port) -> Type:
    dtype = DType(port.dtype_code)
    if port.kind is Kind.MAP:
        return MapType(DType(port.key_code), dtype)
    if port.is_optional or port.kind is Kind.SEQUENCE:
        return OptionalType(content_type(port)) if port.is_optional else content_type(port)

    def extent(axis: int, declared: int | str) -> Dim:
        if isinstance(declared, int):
            return dim(declared)
        return fresh_symbol(declared, source=f"axis {axis} of input {port.name!r}")

    return TensorType(dtype, tuple(extent(axis, declared) for axis, declared in enumerate(port.dims or ())))


def chosen_outputs(graph: GraphProto, names: object) -> list[ValueInfoProto]:
    """The declarations of any tensors of the graph. Most have none, and get a bare name."""
    if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
        raise Error(f"outputs must be a list of one or more names of tensors, not {names!r}")
    known = {name for node in graph.node for name in node.output} | {x.name for x in graph.input}
    known |= {x.name for x in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
    for name in names:
        if not name or name not in known:
            raise Error(f"the model has no tensor named {name!r}; {_instead_of(name, known, graph)}")
    declared = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
    return [declared[name] if name in declared else ValueInfoProto(name=name) for name in names]


def _instead_of(name: str, known: set[str], graph: GraphProto) -> str:
    if made := [x for node in graph.node if name and node.name == name for x in node.output if x]:
        return f"that is a node, whose outputs are {made}"
    texts = [x for x in known if isinstance(x, str)]
    if close := difflib.get_close_matches(name, texts) or sorted(x for x in texts if name and name in x)[:3]:
        return f"did you mean {' or '.join(map(repr, close))}?"
    return f"its own outputs are {[value.name for value in graph.output]}"


def output_port(declared: ValueInfoProto, type: Type) -> Port:
    """What was inferred. The declaration, which may be stale, lends only the names of dims."""
    if isinstance(type, OptionalType):
        return replace(output_port(declared, type.content), is_optional=True)
    if isinstance(type, MapType):
        return Port(declared.name, Kind.SEQUENCE if type.per_row else Kind.MAP, type.dtype, None, type.key)
    if not isinstance(type, TensorType):
        return Port(declared.name, Kind.SEQUENCE if isinstance(type, SequenceType) else Kind.TENSOR, type.dtype, None)
    labels = _declared_dims(declared.type) or ()
    names = [x if isinstance(x, str) else UNNAMED for x in labels]
    names = names if len(names) == len(type.shape) else [UNNAMED] * len(type.shape)
    dims = tuple(name if x.value is None else x.value for x, name in zip(type.shape, names, strict=True))
    return Port(declared.name, Kind.TENSOR, type.dtype, dims)
