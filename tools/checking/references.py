"""The engines that say what any tensor of a model should be."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ...compiler.frontend.contents import nodes_within
from ...compiler.frontend.opsets import opsets_of
from ...compiler.frontend.ordering import schedule
from ...compiler.frontend.reading import read_model, tensors_in
from ...runtime.errors import Error
from ..peers import has_onnxruntime, import_onnxruntime

ENGINES = ("onnxruntime", "onnx.reference")
# A shape or a list of axes has to be read while the graph is checked.
MOST_INLINED_BYTES = 1024


class Failure(Error):
    """The reference could not run the model, which says nothing of Tensorkiln."""


class Engine:
    """Runs any part of the model at `path`."""

    name: str

    def __init__(self, path: str) -> None:
        self.model, self._tensors = read_model(path)

    def run(self, names: Sequence[str], feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The feeds may be any tensors of the graph, and then replace the nodes that make them."""
        part = self._part(names, feeds)
        taken = {value.name: feeds[value.name] for value in part.graph.input if value.name in feeds}
        try:
            results = self._run(part, taken)
        except Exception as error:  # Neither engine's errors have a base class.
            raise Failure(f"{self.name} cannot run it: {' '.join(str(error).split())[:300]}") from None
        return dict(zip(names, results, strict=True))

    def doubts(self) -> list[str]:
        """The operators of the model on which this engine is known to go wrong."""
        return []

    def _run(self, part: onnx.ModelProto, feeds: dict[str, Any]) -> list[Any]:
        raise NotImplementedError

    def _part(self, names: Sequence[str], feeds: Mapping[str, Any]) -> onnx.ModelProto:
        """Without the declared shapes, which may be stale or replaced."""
        model, graph = self.model, self.model.graph
        nodes, needed = schedule([node for node in graph.node if feeds.keys().isdisjoint(node.output)], names)
        given = {name: value for name, value in feeds.items() if name in needed}
        weights = [x for x in graph.initializer if x.name in needed and x.name not in given]
        sparse = [x for x in graph.sparse_initializer if x.values.name in needed]
        boxes = {x.name: x for x in graph.input if x.name in needed and not x.type.HasField("tensor_type")}
        inputs = {name: _declaration(name, x) for name, x in given.items() if isinstance(x, np.ndarray)} | boxes
        outputs = [inputs.get(name) or onnx.ValueInfoProto(name=name) for name in names]
        part = onnx.helper.make_graph(nodes, "part", [*inputs.values()], outputs, weights, sparse_initializer=sparse)
        # The compiler takes a missing opset for the newest, which an engine may not have.
        opsets = list({entry.domain: entry for entry in model.opset_import}.values())
        version = max(model.ir_version, 4)  # Before that, weights had to be inputs too.
        return onnx.helper.make_model(part, ir_version=version, opset_imports=opsets, functions=model.functions)

    def _external(self, part: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, np.ndarray]]:
        """Found as the compiler finds it: neither engine follows the links of Hugging Face's cache."""
        for tensor in tensors_in(part):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                yield tensor, self._tensors.array(tensor)


def _declaration(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_value_info(name, code, [None] * array.ndim)


def inline(tensor: onnx.TensorProto, array: np.ndarray) -> None:
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


class OnnxRuntime(Engine):
    """With no rewriting of the graph, so that it computes what the file says."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._ort = import_onnxruntime()
        self.name = f"ONNX Runtime {self._ort.__version__}"

    def _run(self, part: onnx.ModelProto, feeds: dict[str, Any]) -> list[Any]:
        options = self._ort.SessionOptions()
        options.graph_optimization_level = self._ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Otherwise its 8-bit products saturate on AVX2.
        options.add_session_config_entry("session.x64quantprecision", "1")
        # Large weights stay outside, since a protobuf cannot pass 2 GB.
        files, top = {}, {tensor.name for tensor in part.graph.initializer}
        for tensor, array in self._external(part):
            if tensor.name in top and array.nbytes > MOST_INLINED_BYTES:
                location = next(entry.value for entry in tensor.external_data if entry.key == "location")
                files[location] = self._tensors.files.whole(location)
            else:
                inline(tensor, array)
        if files:
            sizes = [data.nbytes for data in files.values()]
            options.add_external_initializers_from_files_in_memory([*files], [*files.values()], sizes)
        session = self._ort.InferenceSession(part.SerializeToString(), options, ["CPUExecutionProvider"])
        return list(session.run(None, feeds))


class OnnxReference(Engine):
    name = "onnx.reference"

    def doubts(self) -> list[str]:
        opset = opsets_of(self.model.opset_import)[""]

        def is_doubtful(node: onnx.NodeProto) -> bool:
            match node.op_type:
                case "ConvTranspose":
                    return any(x.name == "group" and x.i > 1 for x in node.attribute)
                case "Softmax" | "LogSoftmax" | "Hardmax":
                    return opset < 13
                case "RNN" | "GRU" | "LSTM":
                    return any(node.input[4:5])
            return node.op_type.startswith("TreeEnsemble")

        return sorted({node.op_type for node in nodes_within(self.model.graph.node) if is_doubtful(node)})

    def _run(self, part: onnx.ModelProto, feeds: dict[str, Any]) -> list[Any]:
        from onnx.reference import ReferenceEvaluator

        for tensor, array in self._external(part):
            inline(tensor, array)
        with warnings.catch_warnings(action="ignore"):
            return list(ReferenceEvaluator(part).run(None, feeds))


def engines_for(path: str, chosen: Collection[str]) -> Iterator[Engine]:
    """The one that was chosen, or else those that there are, the most trusted first."""
    if "onnxruntime" in chosen and not has_onnxruntime():
        raise Error("ONNX Runtime is not installed; `pip install onnxruntime`, or use --reference onnx.reference")
    if "onnx.reference" not in chosen and has_onnxruntime():
        yield OnnxRuntime(path)
    if "onnxruntime" not in chosen:
        yield OnnxReference(path)
