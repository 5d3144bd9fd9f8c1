"""What the generator knows of a tensor.

There is no symbolic algebra here to get wrong: a graph is made for a few runs at once, and an extent is just its size
in each.
"""

import math
import operator
from dataclasses import dataclass

import numpy as np
from onnx import helper

RUNS = 4
FLOAT32, INT64 = np.dtype(np.float32), np.dtype(np.int64)


class Extent(tuple):
    """A size in each run. One that is the same in all equals that integer."""

    def __new__(cls, sizes):
        return super().__new__(cls, [sizes] * RUNS if isinstance(sizes, int) else sizes)

    @property
    def fixed(self):
        return self[0] if min(self) == max(self) else None

    def __eq__(self, other):
        return tuple(self) == tuple(Extent(other))

    def __ne__(self, other):
        return not self == other

    __hash__ = tuple.__hash__

    def __add__(self, other):
        return each(operator.add, self, other)

    def __sub__(self, other):
        return each(operator.sub, self, other)

    def __mul__(self, other):
        return each(operator.mul, self, other)

    def __floordiv__(self, other):
        return each(operator.floordiv, self, other)

    def __mod__(self, other):
        return each(operator.mod, self, other)

    __radd__, __rmul__ = __add__, __mul__


def each(function, *extents):
    return Extent(map(function, *map(Extent, extents)))


def size_of(shape):
    return math.prod(shape, start=Extent(1))


def put(items, position, *new):
    return [*items[:position], *new, *items[position + 1 :]]


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: np.dtype
    shape: list

    @property
    def rank(self):
        return len(self.shape)

    def like(self, name, shape=None, dtype=None):
        shape = self.shape if shape is None else list(map(Extent, shape))
        return Tensor(name, self.dtype if dtype is None else np.dtype(dtype), shape)

    def number(self, value):
        return np.array(value).astype(self.dtype)
