"""The scripts of examples/, run as a user would."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from devices import call
from support import oracle, require_tool

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Shared, so that the scripts make the model once."""
    folder = tmp_path_factory.mktemp("examples")
    (folder / "tensorkiln").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m tensorkiln "$@"\n')
    (folder / "tensorkiln").chmod(0o755)
    return folder


@pytest.mark.parametrize(
    ("name", "tools"),
    [("c_program", ["cc"]), ("cross_compiled", ["aarch64-linux-gnu-gcc", "qemu-aarch64"]), ("bare_object", ["cc"])],
)
def test_an_example_finds_the_class(folder, name, tools):
    for tool in tools:
        require_tool(tool)
    environment = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    _, best, _, score = call("sh", EXAMPLES / name / "run.sh", cwd=folder, env=environment).split()
    model = onnx.load(folder / "model.onnx")
    shape = [x.dim_value or 1 for x in model.graph.input[0].type.tensor_type.shape.dim]
    (scores,) = oracle(model, {"image": np.full(shape, 0.5, np.float32)})
    assert (int(best), float(score)) == (scores.argmax(), pytest.approx(scores.max(), abs=1e-4))
