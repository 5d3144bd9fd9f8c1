"""What a session says about its model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...runtime.abi import Kind
from ...runtime.signature import DTYPE_NAMES, Port

Extent = int | str | None
_UNNAMED = "?"
_RESPELT = {"float32": "float", "float64": "double", "float4_e2m1fn": "float4e2m1", "float8_e8m0fnu": "float8e8m0"}


@dataclass(frozen=True, repr=False, eq=False)
class NodeArg:
    """An input or an output. Each axis is a size, the name of a dim, or None."""

    name: str
    type: str
    _dims: tuple[Extent, ...]

    @property
    def shape(self) -> list[Extent]:
        """A fresh list, since callers fill in the open dims."""
        return list(self._dims)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Declarations:
    """What an ONNX model says of itself. `overridable` inputs have initializers, and `unranked` ones no shape."""

    inputs: list[NodeArg]
    overridable: list[NodeArg]
    outputs: list[NodeArg]
    unranked: set[str]
    metadata: ModelMetadata


def refined(arg: NodeArg, known: Iterable[Extent]) -> NodeArg:
    """A known size wins over what is declared, and a declared name over another."""
    known = tuple(known)
    if len(known) != len(arg.shape):
        return replace(arg, _dims=known or arg._dims)
    pairs = zip(known, arg.shape, strict=True)
    return replace(arg, _dims=tuple(new if isinstance(new, int) or old is None else old for new, old in pairs))


def element_name(code: int) -> str:
    name = DTYPE_NAMES.get(code, "undefined")
    return _RESPELT.get(name, name.replace("_", ""))


def node_arg(port: Port) -> NodeArg:
    type = f"tensor({element_name(port.dtype_code)})"
    type = f"map({element_name(port.key_code)},{type})" if port.key_code else type
    type = f"seq({type})" if port.kind is Kind.SEQUENCE else type
    dims = port.dims if port.dims and port.kind is Kind.TENSOR else ()
    extents = tuple(None if x == _UNNAMED else x for x in dims)
    return NodeArg(port.name, f"optional({type})" if port.is_optional else type, extents)
