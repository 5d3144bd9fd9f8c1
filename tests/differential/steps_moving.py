"""Steps that move elements: views, joins, gathers and scatters."""

import numpy as np
from differential.growing import SMALL, need, step
from differential.tensors import INT64, RUNS, Extent, each, put, size_of

_FAR = 2**63 - 1


@step(6)
def transpose(g, x):
    need(x.rank > 1)
    return g.transpose(x, g.rng.sample(range(x.rank), x.rank))


@step(3)
def merge_axes(g, x):
    first = g.axis(x)
    end = g.rng.randint(first + 1, x.rank)
    return g.reshape(x, [*x.shape[:first], size_of(x.shape[first:end]), *x.shape[end:]])


@step(3)
def split_axis(g, x):
    axis = g.axis(x)
    need(factors := [n for n in (2, 3, 4, 5, 8, 16) if x.shape[axis] % n == 0])
    factor = g.pick(*factors)
    return g.reshape(x, put(x.shape, axis, *g.rng.sample([factor, x.shape[axis] // factor], 2)))


@step(2)
def regroup(g, x):
    """The same extents in another order, so that no axis survives."""
    return g.reshape(x, g.rng.sample(x.shape, x.rank))


@step()
def flatten(g, x):
    axis = g.rng.randint(0, x.rank)
    return g.Flatten(x, axis=axis, shape=[size_of(x.shape[:axis]), size_of(x.shape[axis:])])


@step(2)
def squeeze_or_unsqueeze(g, x):
    if ones := [axis for axis, n in enumerate(x.shape) if n == 1 and g.chance(0.7)]:
        kept = [n for axis, n in enumerate(x.shape) if axis not in ones]
        return g.Squeeze(x, g.integers([g.spelt(axis, x.rank) for axis in ones]), shape=kept)
    axis = g.rng.randint(0, x.rank)
    return g.Unsqueeze(x, g.integers([g.spelt(axis, x.rank + 1)]), shape=[*x.shape[:axis], 1, *x.shape[axis:]])


@step(2)
def expand(g, x):
    old = [Extent(1)] * g.pick(0, 1) + x.shape
    shape = [g.extent(SMALL) if n == 1 else n for n in old]
    wanted = [g.pick(n, 1) if n == was else n for n, was in zip(shape, old, strict=True)]
    return g.Expand(x, g.integers(wanted), shape=shape)


@step()
def tile(g, x):
    need(x.rank)
    counts = [g.extent((1, 2, 3)) if g.chance(0.4) else 1 for _ in x.shape]
    return g.Tile(x, g.integers(counts), shape=[n * count for n, count in zip(x.shape, counts, strict=True)])


def _slice_length(size, start, end, stride):
    """Unlike Python, ONNX clamps a backward slice's start into the axis."""
    return len(range(size)[max(start, -size) if stride < 0 else start : end : stride])


@step(5)
def slice_(g, x):
    need(x.rank)
    axes, shape, ranges = g.rng.sample(range(x.rank), min(g.pick(1, 1, 2), x.rank)), list(x.shape), []
    for axis in axes:
        size, stride = shape[axis], g.pick(1, 1, 1, 2, 3, -1, -1, -2)
        ends = [g.pick(0, 0, 1, 2, -1, -3, -_FAR, size // 2), g.pick(_FAR, _FAR, -1, 3, 16, size, size - 1)]
        start, end = ends if stride > 0 else (ends[1], g.pick(-_FAR, ends[0]))
        shape[axis] = each(_slice_length, size, start, end, stride)
        ranges.append((start, end, g.spelt(axis, x.rank), stride))
    need(sum(map(bool, size_of(shape))) >= RUNS - 1 - g.chance(0.1) * RUNS)
    return g.Slice(x, *map(g.integers, zip(*ranges, strict=True)), shape=shape)


@step(2)
def split(g, x):
    axis = g.axis(x)
    sizes = [first := x.shape[axis] // g.pick(2, 2, 3), x.shape[axis] - first]
    if sizes[0] == sizes[1] and min(first) and g.chance(0.5):
        parts = g.Split(x, axis=axis, outputs=2, num_outputs=2)
    else:
        parts = g.Split(x, g.integers(sizes), axis=g.spelt(axis, x.rank), outputs=2)
    parts = [part.like(part.name, put(x.shape, axis, size)) for part, size in zip(parts, sizes, strict=True)]
    g.pool.append(parts[0])
    return parts[1]


@step(5)
def concat(g, x):
    axis = g.axis(x)
    others = [y for y in g.pool if (y.dtype, y.rank, put(y.shape, axis)) == (x.dtype, x.rank, put(x.shape, axis))]
    parts = [x]
    for _ in range(g.pick(1, 1, 2, 3)):
        is_new = not others or g.chance(0.3)
        parts.append(g.weights(put(x.shape, axis, g.extent(SMALL)), x.dtype) if is_new else g.pick(*others))
    g.rng.shuffle(parts)
    shape = put(x.shape, axis, sum(part.shape[axis] for part in parts))
    return g.Concat(*parts, axis=g.spelt(axis, x.rank), shape=shape)


@step(2)
def pad(g, x):
    need(x.rank)
    mode = g.pick("constant", "constant", "edge", "reflect", "wrap")
    amounts = [g.pick(0, 0, 0, 1, 2, 5, -1) for _ in range(2 * x.rank)]
    ends = list(zip(amounts, x.shape, amounts[x.rank :], strict=False))
    need(all(min(n + min(a, 0) + min(b, 0)) >= (mode != "constant") for a, n, b in ends))
    value = g.weights([], x.dtype) if mode == "constant" and g.chance(0.5) else None
    return g.Pad(x, g.integers(amounts), value, mode=mode, shape=[a + n + b for a, n, b in ends])


@step(3)
def gather(g, x):
    axis = g.axis(x)
    indices = g.indices([g.extent(g.pick(SMALL, (1, 7, 17))) for _ in range(g.pick(0, 1, 1, 2))], x.shape[axis])
    indices = g.cast(indices, np.dtype(g.pick("int64", "int64", "int32")))
    return g.Gather(x, indices, axis=g.spelt(axis, x.rank), shape=put(x.shape, axis, *indices.shape))


@step()
def gather_elements(g, x):
    axis = g.axis(x)
    indices = g.indices(put(x.shape, axis, g.extent(SMALL)), x.shape[axis])
    return g.GatherElements(x, indices, axis=g.spelt(axis, x.rank), shape=indices.shape)


@step(0.5)
def gather_nd(g, x):
    need(x.rank > 1 and min(size_of(x.shape)))
    indices = g.indices([g.pick(*SMALL), 2], each(min, *x.shape[:2]))
    need(indices.name not in g.feeds[0])  # Its last extent decides the rank.
    return g.GatherND(x, indices, shape=[indices.shape[0], *x.shape[2:]])


@step()
def scatter_elements(g, x):
    axis = g.axis(x)
    need(x.dtype in (np.float32, np.int32, np.int64))
    indices = g.indices(put(x.shape, axis, g.extent(SMALL)), x.shape[axis])
    reduction = g.pick("none", "add", "mul", "max", "min")
    return g.ScatterElements(x, indices, g.weights(indices.shape, x.dtype), axis=axis, reduction=reduction)


@step(0.5)
def triangle(g, x):
    need(x.rank > 1)
    return g.Trilu(x, g.pick(-2, 0, 0, 1), upper=g.pick(0, 1))


@step(0.5, "image")
def blocks(g, x):
    need(x.rank == 4)
    images, channels, height, width = x.shape
    if channels % 4 == 0:
        shape = [images, channels // 4, height * 2, width * 2]
        return g.DepthToSpace(x, blocksize=2, mode=g.pick("DCR", "CRD"), shape=shape)
    need(height % 2 == 0 and width % 2 == 0)
    return g.SpaceToDepth(x, blocksize=2, shape=[images, channels * 4, height // 2, width // 2])


@step(0.5, "image")
def upsample(g, x):
    need(x.rank == 4 and x.dtype == np.float32 and min(size_of(x.shape)))
    shape = [*x.shape[:2], *(n * 2 for n in x.shape[2:])]
    return g.Resize(x, None, [1.0, 1.0, 2.0, 2.0], mode=g.pick("nearest", "linear"), shape=shape)


@step(2)
def two_transposes(g, x):
    need(x.rank > 2)
    return transpose(g, transpose(g, x))


@step(2, cost=2)
def several_views(g, x):
    """Mostly of one kind, which simplification then joins."""
    views = [transpose, slice_, expand, regroup, merge_axes, concat]
    view = g.pick(*views)
    for _ in range(g.pick(2, 2, 3)):
        x = g.pick(view, view, view, g.pick(*views))(g, x)
    return x


@step()
def compress(g, x):
    """An extent that depends on data."""
    axis = g.axis(x)
    mask = g.input([x.shape[axis]], bool)
    shape = put(x.shape, axis, Extent([int(feeds[mask.name].sum()) for feeds in g.feeds]))
    if g.chance(0.5):
        return g.Compress(x, mask, axis=axis, shape=shape)
    return g.Gather(x, g.Squeeze(g.NonZero(mask), [0]), axis=axis, shape=shape)


@step()
def top(g, x):
    axis = g.axis(x)
    need(min(x.shape[axis]) and x.dtype.kind in "fi")
    count = g.pick(1, min(*x.shape[axis], 3), x.shape[axis])
    shape = put(x.shape, axis, count)
    values, indices = g.TopK(x, g.integers([count]), axis=axis, largest=g.pick(0, 1), outputs=2, shape=shape)
    return g.pick(values, indices.like(indices.name, dtype=INT64))
