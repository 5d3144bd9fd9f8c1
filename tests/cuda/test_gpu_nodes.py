"""ONNX's node tests on the GPU: a seeded sample, and all of them among the long tests."""

import random
import re

import onnx
import pytest
import tensorkiln
from stand_in.models import TARGET
from test_node_cases import KNOWN_FAILURES, assert_matches, cases_of, plain

SAMPLE = 12


def has_strings(model):
    ports = [*model.graph.input, *model.graph.output]
    return any(f"elem_type: {onnx.TensorProto.STRING}\n" in str(port.type) for port in ports)


def pytest_generate_tests(metafunc):
    names = [name for name in cases_of(metafunc.config) if not any(re.fullmatch(x, name) for x in KNOWN_FAILURES)]
    sample = set(random.Random(0).sample([name for name in names if "expanded" not in name], SAMPLE))
    metafunc.parametrize(
        "name", [pytest.param(name, marks=[pytest.mark.long] * (name not in sample)) for name in names]
    )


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
