"""ONNX's node tests through kiln.h under qemu-user: a seeded sample, and all of them among the long tests."""

import random
import re

import onnx
import pytest
import tensorkiln
from devices import Device
from test_node_cases import KNOWN_FAILURES, assert_matches, cases_of, plain

SAMPLE = 30
DEVICES = {"aarch64": ("aarch64", "cortex-a53"), "armv7": ("arm", "cortex-a7")}


def pytest_generate_tests(metafunc):
    names = [name for name in cases_of(metafunc.config) if not any(re.fullmatch(x, name) for x in KNOWN_FAILURES)]
    parameters = []
    for target in DEVICES:
        sample = set(random.Random(target).sample(names, SAMPLE))
        parameters += [pytest.param(target, name, marks=[pytest.mark.long] * (name not in sample)) for name in names]
    metafunc.parametrize(("target", "name"), parameters)


@pytest.fixture(scope="module")
def devices():
    with Device(*DEVICES["aarch64"]) as wide, Device(*DEVICES["armv7"]) as narrow:
        yield {"aarch64": wide, "armv7": narrow}


def test_node(target, name, devices, pytestconfig):
    case = cases_of(pytestconfig)[name]
    model = tensorkiln.compile(onnx.load_from_string(case.model), target=target)
    for inputs, outputs in case.data_sets:
        feeds = {port.name: value for port, value in zip(model._signature.inputs, plain(inputs), strict=True)}
        assert_matches(devices[target].run(model, feeds), plain(outputs), case)
