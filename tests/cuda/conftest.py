import os

import pytest
from stand_in import driver as stand_in
from support import require_tool

ON_HARDWARE = bool(os.environ.get("TENSORKILN_TEST_GPU"))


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
