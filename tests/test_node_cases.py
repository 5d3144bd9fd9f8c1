"""ONNX's node tests, through `tensorkiln.backend` and at their own tolerances."""

import contextlib
import itertools
import os
import pickle
import random
import re
import warnings
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
import pytest
from checked import MODES
from differential.cases import Build
from onnx import numpy_helper
from tensorkiln import backend

# By a pattern for the name. A case that is listed and passes is a failure too.
KNOWN_FAILURES = {
    r"test_bernoulli.*": "expects NumPy's random stream",
    r"test_training_dropout(_default)?(_mask)?": "expects NumPy's random stream",
    r"test_image_decoder_.*": "ImageDecoder is not supported",
    r"test_logsoftmax_small_log_probability_float(32|64)_.*_expanded(_ver18)?": (
        "asks for more accuracy than its graph gives"
    ),
    r"test_dft_inverse(_opset19)?": "expects NumPy's rounding error of 2e-7 where the result is 0",
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts what ceil_mode overhangs as padding, which ONNX Runtime does not"
    ),
}
# The same, for those that fail only with their dims left open.
KNOWN_SYMBOLIC_FAILURES = {r"test_gathernd_.*": "the rank of its result depends on an extent"}


class Case(NamedTuple):
    model: bytes
    data_sets: list
    rtol: float
    atol: float


def generate_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {x.name: (x.model.SerializeToString(), x.data_sets, x.rtol, x.atol) for x in collect_testcases(None)}


def load_cases(config):
    """onnx takes many seconds to generate them, so they are kept in pytest's cache."""
    if not hasattr(config, "cache"):
        return generate_cases()
    path = config.cache.mkdir("node-cases") / f"{onnx.__version__}-{np.__version__}-{ml_dtypes.__version__}.pickle"
    with contextlib.suppress(FileNotFoundError):
        return pickle.loads(path.read_bytes())
    cases, draft = generate_cases(), path.with_suffix(f".{os.getpid()}")
    draft.write_bytes(pickle.dumps(cases))
    draft.replace(path)
    return cases


_CASES = pytest.StashKey()


def cases_of(config):
    if _CASES not in config.stash:
        config.stash[_CASES] = {name: Case(*fields) for name, fields in sorted(load_cases(config).items())}
    return config.stash[_CASES]


def sampled(config, count, seed, *leading, is_quick=lambda name: True):
    """Parameters for each case that should pass, after `leading`. All but a seeded sample are long tests."""
    names = [name for name in cases_of(config) if not any(re.fullmatch(x, name) for x in KNOWN_FAILURES)]
    sample = set(random.Random(seed).sample(list(filter(is_quick, names)), count))
    return [pytest.param(*leading, name, marks=[pytest.mark.long] * (name not in sample)) for name in names]


def has_only_numbers(model):
    types = [value.type for value in (*model.graph.input, *model.graph.output)]
    return all(x.HasField("tensor_type") and x.tensor_type.elem_type != onnx.TensorProto.STRING for x in types)


def open_dims(model):
    """Gives every dim of every input of rank 2 or more a symbol of its own, and returns how many they are."""
    shapes = [value.type.tensor_type.shape.dim for value in model.graph.input]
    dims = [dim for shape in shapes if len(shape) >= 2 for dim in shape]
    for number, dim in enumerate(dims):
        dim.dim_param = f"dim{number}"
    return len(dims)


def pytest_generate_tests(metafunc):
    if "case" not in metafunc.fixturenames:
        return
    is_symbolic = metafunc.function in (test_with_open_dims, test_checked_with_open_dims)
    known = KNOWN_FAILURES | (KNOWN_SYMBOLIC_FAILURES if is_symbolic else {})
    parameters, seen = [], set()
    for name, case in cases_of(metafunc.config).items():
        if is_symbolic and not open_dims(onnx.load_from_string(case.model)):
            continue
        marks = [pytest.mark.xfail(reason=reason) for pattern, reason in known.items() if re.fullmatch(pattern, name)]
        # The checked build takes one case of each operator, and leaves the others to the long run.
        if metafunc.function is test_checked and (operator := name.split("_")[1]) not in seen:
            seen.add(operator)
        elif metafunc.function is test_checked:
            marks.append(pytest.mark.long)
        parameters.append(pytest.param(case, id=name.removeprefix("test_"), marks=marks))
    metafunc.parametrize("case", parameters)


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def assert_matches(actual, expected, case):
    if expected is None:
        assert actual is None
    elif isinstance(expected, list):
        for item, expected_item in zip(actual, expected, strict=True):
            assert_matches(item, expected_item, case)
    elif (expected := np.asarray(expected)).dtype.kind in "OU":
        assert (actual.dtype, actual.shape, actual.tolist()) == (object, expected.shape, expected.tolist())
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
            return
        # ONNX's own runner allows bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6) if expected.dtype == ml_dtypes.bfloat16 else case.rtol
        np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, case.atol)


def check(model, case):
    prepared = backend.prepare(model, threads=1)
    for inputs, outputs in case.data_sets:
        assert_matches(prepared.run(plain(inputs)), plain(outputs), case)


def test_as_declared(case):
    check(onnx.load_from_string(case.model), case)


@pytest.mark.long
def test_with_open_dims(case):
    open_dims(model := onnx.load_from_string(case.model))
    check(model, case)


def check_in_checked_build(model, case):
    compiled = Build().compile(model)
    constants = {x.name for x in model.graph.initializer}
    names = [x.name for x in model.graph.input if x.name not in constants]
    for (inputs, outputs), mode in itertools.product(case.data_sets, MODES[:2]):
        results = compiled.run(dict(zip(names, plain(inputs), strict=True)), mode)
        assert_matches(list(results.values()), plain(outputs), case)


def test_checked(case):
    check_in_checked_build(onnx.load_from_string(case.model), case)


@pytest.mark.long
def test_checked_with_open_dims(case):
    open_dims(model := onnx.load_from_string(case.model))
    check_in_checked_build(model, case)


def test_enough_cases_are_expected_to_pass(pytestconfig):
    names = list(cases_of(pytestconfig))
    listed = {pattern: re.compile(pattern).fullmatch for pattern in KNOWN_FAILURES | KNOWN_SYMBOLIC_FAILURES}
    assert [pattern for pattern, matches in listed.items() if not any(map(matches, names))] == []
    passing = [name for name in names if not any(listed[pattern](name) for pattern in KNOWN_FAILURES)]
    assert len(passing) >= 2193
    assert sum(any(matches(name) for matches in listed.values()) for name in passing) <= len(passing) / 100
