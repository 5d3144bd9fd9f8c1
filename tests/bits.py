"""Prints a digest of some models' outputs, which is the same on every system, on x86-64-v3 or later and on aarch64.

python tests/bits.py [ZOO]
"""

import hashlib
import logging
import sys
from pathlib import Path

import numpy as np
import tensorkiln
from support import Graph, normal


def convolutions():
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", ["n", 3, 21, 19]), normal(32, 3, 3, 3) / 5, normal(32), pads=[1] * 4))
    x = g.Conv(g.Conv(x, normal(35, 32, 3, 3) / 17, pads=[1] * 4), normal(35, 1, 3, 3), group=35)
    return g.model(g.GlobalAveragePool(g.Sigmoid(x))), {"x": normal(3, 3, 21, 19)}


def attention():
    g = Graph()
    q = g.Gelu(g.MatMul(g.LayerNormalization(g.input("x", [2, "n", 64]), normal(64)), normal(64, 48) / 8))
    return g.model(g.MatMul(g.Softmax(g.MatMul(q, g.Transpose(q, perm=[0, 2, 1]))), q)), {"x": normal(2, 70, 64)}


def quantized():
    g = Graph()
    x, scale, zero_point = g.DynamicQuantizeLinear(g.input("x", ["n", 100]), outputs=3)
    sums = g.MatMulInteger(x, (normal(100, 40) * 20).astype(np.int8), zero_point)
    return g.model(g.Tanh(g.Mul(g.Cast(sums, to=1), g.Mul(scale, 0.01)))), {"x": normal(9, 100)}


def numbers_as_text():
    """The C library prints and parses these."""
    g = Graph()
    text = g.Cast(g.input("x", ["n"]), to=8)
    return g.model(text, g.Cast(text, to=11)), {"x": np.float32([0.1, -1e-30, 3e38, 1e-45, 7, np.inf, -0.0])}


def contents(value):
    is_numbers = isinstance(value, np.ndarray) and not value.dtype.hasobject
    return value.tobytes() if is_numbers else repr(list(value)).encode()


def digest(model, feeds):
    outputs = tensorkiln.compile(model, cache=False).run(feeds).values()
    return hashlib.sha256(b"".join(map(contents, outputs))).hexdigest()


if __name__ == "__main__":
    logging.disable()  # Under Wine, remarks on slow compilations would land among the digests.
    for case in (convolutions, attention, quantized, numbers_as_text):
        print(case.__name__, digest(*case()))
    for path in sorted(Path(sys.argv[1]).glob("*/model.onnx")) if sys.argv[1:] else ():
        print(path.parent.name, digest(path, dict(np.load(path.with_name("inputs.npz")))))
