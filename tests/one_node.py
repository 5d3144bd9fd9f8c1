"""Models of a single node, whose inputs are declared from the first arrays that they are fed."""

import numpy as np
import pytest
import tensorkiln
from support import Graph, assert_close, oracle

# In place of an operand: an input with a symbol for every dim, and one with a fixed shape.
OPEN, FIXED = object(), object()


class Node:
    def __init__(self, op, *operands, outputs=1, opset=22, **attributes):
        self._op, self._operands, self._outputs, self._opset = op, operands, outputs, opset
        self._attributes, self._model, self._compiled = attributes, None, None

    def _feeds(self, arrays):
        feeds = {f"x{number}": np.asarray(array) for number, array in enumerate(arrays)}
        if self._model is None:
            g, waiting = Graph(), iter(feeds.items())

            def declare(kind):
                name, array = next(waiting)
                return g.input(name, array.shape if kind is FIXED else [None] * array.ndim, array.dtype)

            operands = [declare(x) if x is OPEN or x is FIXED else x for x in self._operands]
            results = getattr(g, self._op)(*operands, outputs=self._outputs, **self._attributes)
            self._model = g.model(*([results] if self._outputs == 1 else results), opset=self._opset)
        return feeds

    def __call__(self, *arrays):
        feeds = self._feeds(arrays)
        self._compiled = self._compiled or tensorkiln.compile(self._model)
        results = list(self._compiled.run(feeds).values())
        return results[0] if self._outputs == 1 else results

    def agrees(self, *arrays, tolerance=1e-5):
        """With ONNX Runtime."""
        actual, expected = self(*arrays), oracle(self._model, self._feeds(arrays))
        assert_close(actual, expected[0] if self._outputs == 1 else expected, tolerance)

    def refuses(self, *arrays, match):
        with pytest.raises(tensorkiln.Error, match=match):
            self(*arrays)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def between(low, high, *shape):
    """Whole numbers, `high` excluded."""
    return np.random.default_rng([high - low, *shape]).integers(low, high, shape)
