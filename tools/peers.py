"""What running another engine beside Tensorkiln takes."""

from __future__ import annotations

import importlib.util
import os
import sys
from typing import Any

from ..runtime.abi import Kind
from ..runtime.feeds import conform
from ..runtime.model import Model


def has_onnxruntime() -> bool:
    """The real one: after `tensorkiln.onnxruntime.install()` that name is Tensorkiln, which always agrees."""
    if "onnxruntime" not in sys.modules:
        return importlib.util.find_spec("onnxruntime") is not None
    module = sys.modules["onnxruntime"]
    return module is not None and not module.get_build_info().startswith("Tensorkiln")


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return importlib.import_module("onnxruntime")


def as_taken(feeds: dict[str, Any], model: Model) -> dict[str, Any]:
    """Converted to the model's types, so that both engines get the same."""
    conformed = conform(feeds, model._signature.inputs, model._facts["constants"], model._facts["unused"])
    tensors = {port.name for port in model._signature.inputs if port.kind is Kind.TENSOR}
    return {name: conformed[name] if name in tensors else feeds[name] for name in conformed if name in feeds}
