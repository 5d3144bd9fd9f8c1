"""What an ONNX model declares, and the changes to it that a session's options ask for."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from onnx import GraphProto, ModelProto, TensorProto, TypeProto, ValueInfoProto

from ...compiler.frontend.reading import Source, bundled, external_files
from ...compiler.frontend.weights import TensorReader
from ...runtime.bundles import Bundle, Encoded
from ...runtime.files import FilePath, replacing
from ...runtime.signature import DTYPE_NAMES
from .description import Declarations, Extent, ModelMetadata, NodeArg, element_name
from .errors import InvalidArgument
from .options import FOLDER_ENTRY, SessionOptions

# Before it, every initializer had to be listed among the inputs.
_FIRST_IR_WITH_DEFAULTS = 4
_NO_VERSION = 2**63 - 1


def with_weights(source: FilePath | bytes, model: ModelProto, options: SessionOptions) -> Source:
    """The source, with the initializers and the external files that the options supply. It edits `model`."""
    folder = options._entries.get(FOLDER_ENTRY)
    if not (folder or options._initializers or options._files):
        return source
    files: dict[str, Encoded] = dict(options._files)
    replaced = [tensor for tensor in _initializers(model.graph) if tensor.name in options._initializers]
    if missing := options._must_replace - {tensor.name for tensor in replaced}:
        raise InvalidArgument(f"the options replace the initializers {sorted(missing)}, which the model does not have")
    for tensor in replaced:
        name, array = tensor.name, options._initializers[tensor.name]
        expected = f"{DTYPE_NAMES.get(tensor.data_type)}{list(tensor.dims)}"
        if (found := f"{array.dtype}{list(array.shape)}") != expected:
            raise InvalidArgument(f"the options give {found} for the initializer {name!r}, which is {expected}")
        tensor.CopyFrom(TensorProto(name=name, data_type=tensor.data_type, dims=tensor.dims, data_location="EXTERNAL"))
        tensor.external_data.add(key="location", value=(location := f"<initializer {name}>"))
        files[location] = array.reshape(-1).view("u1").data
    home = Path(folder, "model") if folder else None if isinstance(source, bytes) else Path(source)
    return Bundle(model.SerializeToString(), external_files(model, TensorReader(home, files)))


def _initializers(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for attribute in (x for node in graph.node for x in node.attribute if x.HasField("g")):
        yield from _initializers(attribute.g)


def save_as_optimised(source: Source, path: FilePath) -> None:
    """Applications open that file at their next start. The optimisations are in the cache, so a copy serves."""
    bundle = bundled(source)
    if bundle.files:
        warnings.warn(f"{path} is not written, as the model has external data; save a .kiln instead", stacklevel=5)
        return
    with replacing(path) as file:
        file.write(bundle.model)


def pinned_dims(model: ModelProto, options: SessionOptions) -> dict[str, list[Extent]]:
    """The shape of each input with a dim that the options override. Like ONNX Runtime, it ignores other names."""
    shapes = {}
    for value in model.graph.input:
        dims = value.type.tensor_type.shape.dim
        sizes: list[Extent] = [
            options._sizes_by_name.get(x.dim_param, options._sizes_by_denotation.get(x.denotation.lower()))
            for x in dims
        ]
        for size, x in zip(sizes, dims, strict=True):
            if size is not None and x.dim_value > 0 and size != x.dim_value:
                raise InvalidArgument(f"the options make a dim of input {value.name!r} {size}, but it is {x.dim_value}")
        if any(size is not None for size in sizes):
            shapes[value.name] = sizes
    return shapes


def declarations_of(model: ModelProto) -> Declarations:
    return Declarations(*declared_inputs(model), declared(model.graph.output), without_rank(model), metadata_of(model))


def declared_inputs(model: ModelProto) -> tuple[list[NodeArg], list[NodeArg]]:
    """Those that must be fed, and those whose initializers may be overridden."""
    weights = {x.name for x in model.graph.initializer} | {x.values.name for x in model.graph.sparse_initializer}
    inputs = declared(model.graph.input)
    overridable = [x for x in inputs if x.name in weights and model.ir_version >= _FIRST_IR_WITH_DEFAULTS]
    return [x for x in inputs if x.name not in weights], overridable


def without_rank(model: ModelProto) -> set[str]:
    tensors = (x for x in model.graph.input if x.type.HasField("tensor_type"))
    return {x.name for x in tensors if not x.type.tensor_type.HasField("shape")}


def declared(values: Iterable[ValueInfoProto]) -> list[NodeArg]:
    return list({x.name: NodeArg(x.name, _type_name(x.type), _dims(x.type)) for x in values}.values())


def metadata_of(model: ModelProto) -> ModelMetadata:
    texts = model.producer_name, model.graph.name, model.domain, model.doc_string, model.graph.doc_string
    producer, graph, domain, description, graph_description = map(str, texts)
    version = model.model_version if model.HasField("model_version") else _NO_VERSION
    properties = {str(entry.key): str(entry.value) for entry in model.metadata_props}
    return ModelMetadata(producer, graph, domain, description, graph_description, version, properties)


def _type_name(type: TypeProto) -> str:
    match type.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(type.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(type.optional_type.elem_type)})"
        case "map_type":
            return f"map({element_name(type.map_type.key_type)},{_type_name(type.map_type.value_type)})"
    return f"tensor({element_name(type.tensor_type.elem_type)})"


def _dims(type: TypeProto) -> tuple[Extent, ...]:
    tensor = (type.optional_type.elem_type if type.HasField("optional_type") else type).tensor_type
    return tuple(
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None for x in tensor.shape.dim
    )
