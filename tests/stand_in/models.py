"""Compiling for the GPU, and comparing with the CPU target."""

import gc
import os
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import tensorkiln
from support import assert_close
from tensorkiln.api.compilation import Compilation
from tensorkiln.integrations.onnxruntime import gpu
from tensorkiln.targets.cuda.gpus import GPUS
from tensorkiln.targets.registry import find_targets

ON_HARDWARE = bool(os.environ.get("TENSORKILN_TEST_GPU"))


def _own_architecture():
    own = gpu.architecture()
    assert own, f"TENSORKILN_TEST_GPU is set, but {gpu.obstacle()}"
    return max(number for number in GPUS if number <= own)


ARCHITECTURE = _own_architecture() if ON_HARDWARE else 80
TARGET = f"cuda:sm_{ARCHITECTURE}"


def package_of(model, target=TARGET, precision="highest", **options):
    compilation = Compilation(model, *find_targets(target, precision=precision), **options)
    return compilation.target.lower(compilation.graph)[1]


def assert_agrees_with_cpu(model, *feeds, target=TARGET, tolerance=1e-5, precision="highest"):
    """One compilation serves all the feeds. Returns it."""

    def widened(x):
        return x.astype(np.float32) if getattr(x, "dtype", None) == "bfloat16" else x

    on_gpu, on_cpu = tensorkiln.compile(model, target=target, precision=precision), tensorkiln.compile(model)
    for feed in feeds:
        actual, expected = ([widened(x) for x in each.run(feed).values()] for each in (on_gpu, on_cpu))
        assert_close(actual, expected, tolerance)
    return on_gpu


@contextmanager
def counting(driver):
    """Yields what will say how the stand-in's counts have changed. A real driver, which is None here, has none."""
    gc.collect()
    change = SimpleNamespace()
    before = driver and type(driver.counts).from_buffer_copy(driver.counts)
    yield change
    for name, _ in before._fields_ if driver else ():
        setattr(change, name, getattr(driver.counts, name) - getattr(before, name))
