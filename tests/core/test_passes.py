"""Each file in passes/ has models, each with its IR before and after the pass that the file is named for.

After a change that is meant, rewrite them and read the difference: python tests/core/test_passes.py
"""

import re
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper
from tensorkiln.compiler.frontend.importer import import_model
from tensorkiln.compiler.ir.printer import print_graph
from tensorkiln.compiler.passes import pipeline
from tensorkiln.runtime.precision import Precision
from tensorkiln.targets.cpu import templates

FILES = sorted(Path(__file__).with_name("passes").glob("*.txt"))
HEADER = '<ir_version: 10, opset_import: ["" : 21]>'
TEMPLATES = templates.TEMPLATES.keys() | {pipeline.RowChain, pipeline.Narrow}


def model_of(text):
    """An input whose name starts with w is a weight: small whole numbers, which any type holds."""
    model = onnx.parser.parse_model(HEADER + text)
    for port in [x for x in model.graph.input if x.name.startswith("w")]:
        shape = [x.dim_value for x in port.type.tensor_type.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
        weights = np.random.default_rng(shape).integers(1, 9, shape).astype(dtype)
        model.graph.initializer.append(numpy_helper.from_array(weights, port.name))
        model.graph.input.remove(port)
    return model


def around(name, text, monkeypatch):
    """The IR on both sides of the pass's first turn in the pipeline that changes it, or else of its last."""
    function, seen = getattr(pipeline, name), []

    def shown(graph):
        return re.sub(r"  # .*", "", print_graph(graph))

    def watched(graph, *arguments):
        before = shown(graph)
        result = function(graph, *arguments)
        # Most passes leave what they have replaced to the next.
        if shown(graph) != before and name != "remove_dead_code":
            dead_code(graph)
        seen.append((before, shown(graph)))
        return result

    dead_code = pipeline.remove_dead_code
    monkeypatch.setattr(pipeline, name, watched)
    monkeypatch.setattr(pipeline, "_CLEANUPS", [watched if x is function else x for x in pipeline._CLEANUPS])
    recognisers = [(watched if x is function else x, made) for x, made in pipeline._RECOGNISERS]
    monkeypatch.setattr(pipeline, "_RECOGNISERS", recognisers)
    precision = Precision.MEDIUM if name in ("permit_rounding", "narrow_activations") else Precision.HIGHEST
    offered = TEMPLATES - ({pipeline.Chain} if name == "chain_rows" else {pipeline.RowChain})
    pipeline.optimise(import_model(model_of(text), {}).graph, True, offered, precision)
    return next(((before, after) for before, after in seen if before != after), seen[-1])


def rewritten(path):
    cases = []
    for title, text in re.findall(r"^=== (.*)\n((?:(?!---|===).*\n)*)", path.read_text(), re.MULTILINE):
        with pytest.MonkeyPatch.context() as monkeypatch:
            before, after = around(path.stem, text, monkeypatch)
        outcome = f"--- stays\n{before}" if before == after else f"--- before\n{before}--- after\n{after}"
        cases.append(f"=== {title}\n{text}{outcome}")
    return "\n".join(cases)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_before_and_after(path):
    assert "--- after" in path.read_text()
    assert rewritten(path) == path.read_text()


if __name__ == "__main__":
    for path in FILES:
        path.write_text(rewritten(path))
