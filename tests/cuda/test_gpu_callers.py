"""A caller's own arrays for the outputs of a model on the GPU."""

import numpy as np
import pytest
import tensorkiln
from stand_in.models import TARGET
from support import Graph, assert_close, normal


def test_outputs_come_down_into_the_callers_arrays(gpu):
    g, x = Graph(), normal(20, 30)
    y = g.Neg(g.input("x", ["n", 30]))
    model, flat = tensorkiln.compile(g.model(y), target=TARGET), np.zeros(x.size + 1, np.float32)
    with pytest.raises(tensorkiln.Error, match=f"{y}.*needs 2400 bytes"):
        model.run({"x": x}, out={y: flat[:-2]})
    assert_close(model.run({"x": x}, out={y: flat})[y], -x, 0)
    assert flat.tolist() == [*(-x).flat, 0]
