"""Models of one of ONNX Runtime's own operators."""

import ml_dtypes
import numpy as np
from support import Graph, assert_close, oracle, run


class Fixed:
    """An operand that is an initializer. Any other array is an input, with its first extent left open."""

    def __init__(self, array):
        self.array = array


def build(op, *operands, outputs=1, domain="com.microsoft", model_opset=23, **attributes):
    g, feeds, names = Graph(), {}, []
    for x in operands:
        if isinstance(x, np.ndarray) and x.ndim:
            names.append(g.input(f"x{len(names)}", [None, *x.shape[1:]], x.dtype))
            feeds[names[-1]] = x
        else:
            names.append(x.array if isinstance(x, Fixed) else x)
    results = getattr(g, op)(*names, outputs=outputs, domain=domain, **attributes)
    return g.model(*([results] if outputs == 1 else results), opset=model_opset), feeds


def check(op, *operands, tolerance=1e-5, **options):
    model, feeds = build(op, *operands, **options)
    assert_close(run(model, feeds), oracle(model, feeds), tolerance)


def integers(*shape, dtype=np.uint8, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape).astype(dtype)
