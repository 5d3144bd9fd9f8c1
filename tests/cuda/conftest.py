import ctypes
from dataclasses import replace

import pytest
from stand_in import driver as stand_in
from stand_in.models import ON_HARDWARE
from support import require_tool
from tensorkiln.targets.cuda.gpus import GPUS


@pytest.fixture(autouse=True)
def compiler():
    pytest.importorskip("numba_cuda", reason="needs the extra `cuda`")


@pytest.fixture
def driver():
    """The stand-in for NVIDIA's driver. A test fails if it breaks one of its rules."""
    if ON_HARDWARE:
        pytest.skip("no hardware can stand in for the stand-in")
    require_tool("cc")
    loaded = stand_in.load()
    loaded.reset()
    yield loaded
    assert loaded.violation == ""
    assert not loaded.library.has_context()


@pytest.fixture
def gpu(request):
    """The real one if TENSORKILN_TEST_GPU is set, and else the stand-in."""
    return None if ON_HARDWARE else request.getfixturevalue("driver")


@pytest.fixture
def library(gpu):
    """The driver's functions, for a test that plays the part of another library."""
    return gpu.library if gpu else ctypes.CDLL("libcuda.so.1")


@pytest.fixture
def few_multiprocessors(monkeypatch):
    """So that a small product takes the large tiles."""
    for number, each in GPUS.items():
        monkeypatch.setitem(GPUS, number, replace(each, multiprocessors=4))
