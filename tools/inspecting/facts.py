"""The facts about a .kiln, which need no compiler to read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ...runtime import format
from ...runtime.model import Model
from ...runtime.signature import Port


def kiln_facts(model: Model) -> dict[str, Any]:
    """A file from an early release lacks the operators, the weights and the summary."""
    facts, signature = model._facts, model._signature
    sizes = {
        name: sum(contents.nbytes for _, contents in format.sections(model._file, tag))
        for name, tag in (("code_bytes", b"CODE"), ("weight_bytes", b"WGHT"))
    }
    compiled = {
        "targets": facts["target"].split(", "),
        "precision": facts["precision"],
        "runs_here": model._runs_here,
        **sizes,
        **facts.get("summary", {}),
    }
    return {
        "format": "kiln",
        "bytes": model._file.nbytes,
        **common_facts(facts, typed(signature.inputs), typed(signature.outputs)),
        "state": model.state,
        "compiled": compiled,
        "refusal": None,
    }


def typed(ports: Iterable[Port]) -> list[dict[str, str]]:
    return [{"name": port.name, "type": port.describe()} for port in ports]


def common_facts(stored: Mapping[str, Any], inputs: object, outputs: object) -> dict[str, Any]:
    """From the metadata that the importer keeps."""
    return {
        "producer": stored.get("producer", ""),
        "description": stored.get("description", ""),
        "opsets": {domain or "ai.onnx": version for domain, version in stored.get("opsets", {}).items()},
        "metadata": stored["properties"],
        "inputs": inputs,
        "outputs": outputs,
        "operators": stored.get("operators", {}),
        "weights": stored.get("weights", {}),
    }
