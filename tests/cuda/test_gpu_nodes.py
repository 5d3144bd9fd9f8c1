"""ONNX's node tests on the GPU: a seeded sample, and all of them among the long tests."""

import onnx
import pytest
import tensorkiln
from stand_in.models import TARGET
from test_node_cases import assert_matches, cases_of, plain, sampled

SAMPLE = 12


def has_strings(model):
    ports = [*model.graph.input, *model.graph.output]
    return any(f"elem_type: {onnx.TensorProto.STRING}\n" in str(port.type) for port in ports)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("name", sampled(metafunc.config, SAMPLE, seed=0, is_quick=lambda name: "expanded" not in name))


def test_node(name, gpu, pytestconfig):
    case = cases_of(pytestconfig)[name]
    proto = onnx.load_from_string(case.model)
    if has_strings(proto):
        with pytest.raises(tensorkiln.Error, match="does not work on strings"):
            tensorkiln.compile(proto, target=TARGET)
        return
    model = tensorkiln.compile(proto, target=TARGET, cache=False)
    for inputs, outputs in case.data_sets:
        feeds = {port.name: value for port, value in zip(model._signature.inputs, plain(inputs), strict=True)}
        assert_matches(list(model.run(feeds).values()), plain(outputs), case)
