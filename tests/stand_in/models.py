"""Compiling for the GPU, and comparing with the CPU target."""

import numpy as np
import tensorkiln
from support import assert_close
from tensorkiln.api.compiling import Compilation
from tensorkiln.targets.registry import find_targets

# One architecture assembles faster than three, and the oldest runs on every GPU.
TARGET = "cuda:sm_75"


def package_of(model, target=TARGET, **options):
    compilation = Compilation(model, *find_targets(target), **options)
    return compilation.target.lower(compilation.graph)[1]


def assert_agrees_with_cpu(model, *feeds, target=TARGET, tolerance=1e-5):
    """One compilation serves all the feeds. Returns it."""

    def widened(x):
        return x.astype(np.float32) if getattr(x, "dtype", None) == "bfloat16" else x

    on_gpu, on_cpu = tensorkiln.compile(model, target=target), tensorkiln.compile(model)
    for feed in feeds:
        actual, expected = ([widened(x) for x in each.run(feed).values()] for each in (on_gpu, on_cpu))
        assert_close(actual, expected, tolerance)
    return on_gpu
