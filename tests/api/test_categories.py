"""`run` remarks on a category that the model's encoder does not know."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support import Graph
from tensorkiln.cli.main import main

ML = {"domain": "ai.onnx.ml"}


@pytest.mark.parametrize("path", ["model.onnx", "model.kiln"])
def test_only_what_no_encoder_knows_is_remarked_on(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g = Graph()
    city = g.OneHotEncoder(g.Reshape(g.input("city", ["n", 1], object), [-1]), cats_strings=["Bern", "Rome"], **ML)
    floor = g.OneHotEncoder(g.input("floor", ["n", 1], np.int64), cats_int64s=[1, 2], **ML)
    age = g.input("age", ["n", 1], np.int64)
    onnx.save(g.model(city, floor, g.OneHotEncoder(age, cats_int64s=[0], **ML), g.Neg(age)), "model.onnx")
    CliRunner().invoke(main, ["compile", "model.onnx"])

    def remarks(rows):
        result = CliRunner().invoke(main, ["run", path, "--input", "-"], input=f"city,floor,age\n{rows}")
        assert result.exit_code == 0
        return result.stderr.splitlines()[:-1]

    assert remarks("Bern,1,40\nRome,2,50") == []
    assert remarks("Bern,1,40\nRoma,7,50\nOslo,2,60") == [
        "The model has no category for 2 values of 'city', the first of them 'Roma'; the nearest is 'Rome'.",
        "The model has no category for 1 value of 'floor', the first of them '7'; it knows '1', '2'.",
    ]
