"""Whether a file is valid ONNX, which many that run everywhere are not."""

from __future__ import annotations

import onnx

from ...compiler.frontend.reading import read_model, tensors_in
from ...runtime.errors import ModelError
from .references import MOST_INLINED_BYTES, inline


def flaw_of(path: str) -> str | None:
    """The first that ONNX's own checker and its strict shape inference find."""
    try:
        model, tensors = read_model(path)
        for tensor in tensors_in(model):
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                continue
            if (array := tensors.array(tensor)).nbytes <= MOST_INLINED_BYTES:
                inline(tensor, array)
            else:
                # It has just been read. The checker, which refuses links, takes this for data in memory.
                del tensor.external_data[:]
                tensor.external_data.add(key="location", value="#read")
        onnx.checker.check_model(model, full_check=True)
    except (ModelError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return " ".join(str(error).split())
    return None
