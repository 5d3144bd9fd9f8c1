"""Seeded graphs of mixed operators, against ONNX Runtime and against themselves with fusion off."""

import random

import pytest
from support import Graph, assert_close, normal, oracle
from tensorkiln.api.compiling import Compilation, host_target

EXTENTS = (1, 2, 3, 5, 8, 16, 17, 33)


class Grower:
    """Each step takes a value with its shape, in which a string is a symbolic dim, and returns another or None."""

    def __init__(self, seed):
        self.g, self.rng, self.values = Graph(), random.Random(seed), []
        shape = [self.rng.choice([f"d{axis}", *self.rng.sample(EXTENTS, 2)]) for axis in range(self.rng.randint(2, 4))]
        self.values.append((self.g.input("x", shape), shape))
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        while len(self.values) < 9:
            if result := self.rng.choice(steps)(*self.rng.choice(self.values[-2:])):
                self.values.append(result)

    def weights(self, *shape):
        return normal(*shape, seed=self.rng.randrange(1000))

    def step_unary(self, x, shape):
        return getattr(self.g, self.rng.choice(["Relu", "Tanh", "Neg", "Abs", "Sigmoid", "Erf"]))(x), shape

    def step_binary(self, x, shape):
        def fits(other):
            return len(other) <= len(shape) and all(a in (1, b) for a, b in zip(other[::-1], shape[::-1], strict=False))

        parameter = [n if isinstance(n, int) and self.rng.random() < 0.5 else 1 for n in shape]
        y = self.rng.choice([self.weights(*parameter), *(value for value, other in self.values if fits(other))])
        return getattr(self.g, self.rng.choice(["Add", "Mul", "Max"]))(*self.rng.sample([x, y], 2)), shape

    def step_transpose(self, x, shape):
        order = self.rng.sample(range(len(shape)), len(shape))
        return self.g.Transpose(x, perm=order), [shape[axis] for axis in order]

    def step_merge_axes(self, x, shape):
        if len(shape) > 2:
            axis = self.rng.randrange(len(shape) - 1)
            a, b = shape[axis : axis + 2]
            merged = a * b if isinstance(a, int) and isinstance(b, int) else f"{a}*{b}"
            extents = self.g.Shape(x, end=axis), [-1], self.g.Shape(x, start=axis + 2)
            return self.g.Reshape(x, self.g.Concat(*extents, axis=0)), [*shape[:axis], merged, *shape[axis + 2 :]]
        return None

    def step_split_axis(self, x, shape):
        if len(shape) < 5 and isinstance(shape[-1], int) and shape[-1] % 2 == 0:
            parts = self.rng.sample([2, shape[-1] // 2], 2)
            return self.g.Reshape(x, [0] * (len(shape) - 1) + parts), shape[:-1] + parts
        return None

    def step_slice(self, x, shape):
        axis, step = self.rng.randrange(len(shape)), self.rng.choice([2, -1, -3])
        extent = -(-shape[axis] // abs(step)) if isinstance(shape[axis], int) else f"({shape[axis]})/{abs(step)}"
        ends = ([0], [2**62]) if step > 0 else ([-1], [-(2**62)])
        return self.g.Slice(x, *ends, [axis], [step]), [*shape[:axis], extent, *shape[axis + 1 :]]

    def step_concat(self, x, shape):
        axis, y = self.rng.randrange(len(shape)), self.rng.choice([v for v, other in self.values if other == shape])
        extent = 2 * shape[axis] if isinstance(shape[axis], int) else f"2*{shape[axis]}"
        return self.g.Concat(x, y, axis=axis), [*shape[:axis], extent, *shape[axis + 1 :]]

    def step_gather(self, x, shape):
        axis = self.rng.randrange(len(shape))
        return self.g.Gather(x, [0, -1, 0], axis=axis), [*shape[:axis], 3, *shape[axis + 1 :]]

    def step_reduce(self, x, shape):
        axes = self.rng.sample(range(len(shape)), self.rng.randint(1, 2))
        reduced = getattr(self.g, self.rng.choice(["ReduceMean", "ReduceMax"]))(x, axes)
        if self.rng.random() < 0.5:
            return self.g.Add(x, reduced), shape
        return reduced, [1 if axis in axes else n for axis, n in enumerate(shape)]

    def step_softmax(self, x, shape):
        return self.g.Softmax(x, axis=self.rng.randrange(len(shape))), shape

    def step_matmul(self, x, shape):
        if isinstance(shape[-1], int):
            columns = self.rng.choice(EXTENTS)
            return self.g.MatMul(x, self.weights(shape[-1], columns) / shape[-1] ** 0.5), [*shape[:-1], columns]
        return None

    def step_attend(self, x, shape):
        swapped = self.g.Transpose(x, perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
        return self.g.MatMul(self.g.Softmax(self.g.Mul(self.g.MatMul(x, swapped), 0.05)), x), shape

    def step_window(self, x, shape):
        if not (3 <= len(shape) <= 4 and isinstance(channels := shape[1], int)):
            return None
        kernel = [self.rng.choice([1, 3])] * (len(shape) - 2)
        pads = [n // 2 for n in kernel] * 2
        match self.rng.randrange(3):
            case 0:
                return self.g.MaxPool(x, kernel_shape=kernel, pads=pads), shape
            case 1:
                return self.g.Conv(x, self.weights(channels, 1, *kernel) / 3, pads=pads, group=channels), shape
        features = self.rng.choice(EXTENTS)
        filters = self.weights(features, channels, *kernel) / (3 * channels**0.5)
        return self.g.Conv(x, filters, pads=pads), [shape[0], features, *shape[2:]]


@pytest.mark.parametrize("seed", [*range(30), *(pytest.param(n, marks=pytest.mark.long) for n in range(30, 400))])
def test_random_graph(seed):
    grower = Grower(seed)
    model = grower.g.model(*dict.fromkeys([grower.values[-1][0], grower.rng.choice(grower.values[1:])[0]]))
    compiled = [Compilation(model, host_target(), fusion=fusion).model(2) for fusion in (True, False)]
    for _ in range(3):
        feeds = {
            "x": normal(*(n if isinstance(n, int) else grower.rng.choice(EXTENTS[:-1]) for n in grower.values[0][1]))
        }
        for each in compiled:
            assert_close(list(each.run(feeds).values()), oracle(model, feeds), 1e-4)
