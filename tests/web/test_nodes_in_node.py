"""ONNX's node tests as JavaScript modules: a seeded sample, and all of them among the long tests."""

import onnx
import pytest
from javascript import Node, try_to_compile
from test_node_cases import assert_matches, cases_of, has_only_numbers, plain, sampled

SAMPLE = 12


def pytest_generate_tests(metafunc):
    metafunc.parametrize("name", sampled(metafunc.config, SAMPLE, seed=0))


@pytest.fixture(scope="module")
def node():
    with Node() as process:
        yield process


def test_node(name, node, tmp_path, pytestconfig):
    case = cases_of(pytestconfig)[name]
    model = onnx.load_from_string(case.model)
    result = try_to_compile(tmp_path, model)
    if not has_only_numbers(model):
        assert "compile a .kiln" in result.output
        return
    assert result.exit_code == 0, result.output
    constants = {x.name for x in model.graph.initializer}
    names = [x.name for x in model.graph.input if x.name not in constants]
    for inputs, outputs in case.data_sets:
        (actual,) = node.run(tmp_path / "model.mjs", dict(zip(names, plain(inputs), strict=True)), threads=1)
        assert_matches([actual[x.name] for x in model.graph.output], plain(outputs), case)
