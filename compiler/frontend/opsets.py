"""Which operator or function a node stands for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnx import FunctionProto, NodeProto, OperatorSetIdProto

from ...runtime.errors import ModelError
from .registry import find_operator
from .schemas import NEWEST_OPSETS, find_schema, has_body

# A model's own, by domain, name and overload.
Functions = Mapping[tuple[str, str, str], FunctionProto]


def domain_of(item: NodeProto | OperatorSetIdProto) -> str:
    return "" if item.domain == "ai.onnx" else str(item.domain)


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    opsets = {domain_of(entry): entry.version for entry in imports}
    opsets.setdefault("", NEWEST_OPSETS[""])
    for domain, version in opsets.items():
        if version > (newest := NEWEST_OPSETS.get(domain, version)):
            name = f"opset {version} of {domain}" if domain else f"opset {version}"
            raise ModelError(f"the model uses {name}, and the newest supported is {newest}; export it for that")
    return opsets


def opsets_in(function: FunctionProto, around: Mapping[str, int]) -> dict[str, int]:
    return {**around, **{domain_of(entry): entry.version for entry in function.opset_import}}


def version_of(domain: str, opsets: Mapping[str, int]) -> int:
    """Files forget to import a domain."""
    return opsets.get(domain, NEWEST_OPSETS.get(domain, 1))


def function_key(node: NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def is_supported(domain: str, name: str, opset: int) -> bool:
    return find_operator(domain, name, opset) is not None or has_body(find_schema(domain, name, opset))
