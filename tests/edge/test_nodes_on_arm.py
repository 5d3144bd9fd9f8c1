"""ONNX's node tests through kiln.h under qemu-user: a seeded sample, and all of them among the long tests."""

import onnx
import pytest
import tensorkiln
from devices import Device
from test_node_cases import assert_matches, cases_of, plain, sampled

SAMPLE = 30
DEVICES = {"aarch64": ("aarch64", "cortex-a53"), "armv7": ("arm", "cortex-a7")}


def pytest_generate_tests(metafunc):
    parameters = [case for target in DEVICES for case in sampled(metafunc.config, SAMPLE, target, target)]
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
