"""Steps with control flow or sequences."""

import numpy as np
from differential.growing import need, step
from differential.tensors import INT64, RUNS, Extent, Tensor, each, put

_COUNTER, _TRUTH = Tensor("", INT64, []), Tensor("", np.dtype(bool), [])


def _made_here(g, x):
    """A subgraph may not give an outer value, or one value twice, as its result."""
    return g.Identity(x).name


def _condition(g, x):
    """A truth value, and what it is in each run."""
    if x.rank and g.chance(0.5):
        extent, limit = g.pick(*x.shape), g.pick(1, 2, 6)
        return g.Less(g.integers([extent]), limit, dtype=bool), [size < limit for size in extent]
    truths = [g.chance(0.5) for _ in range(RUNS)]
    return g.fed_in_shape(list(map(np.array, truths))), truths


@step(2, cost=3)
def branch(g, x):
    (condition, truths), bodies, results = _condition(g, x), {}, []
    for side in ("then_branch", "else_branch"):
        with g.subgraph() as body:
            y = x if g.chance(0.15) else g.grow(x, keeps_type=g.chance(0.5))[0]
            need(y.rank == x.rank)
            results.append(y := g.cast(y, x.dtype))
            bodies[side] = body.graph(_made_here(g, y))
    pairs = zip(*(y.shape for y in results), strict=True)
    shape = [each(lambda truth, a, b: a if truth else b, truths, *pair) for pair in pairs]
    return g.If(condition, **bodies, shape=shape, dtype=x.dtype)


@step(2.5, cost=3)
def loop(g, x):
    """With two carried values, the second of which may grow, stay as it is or take the place of the first."""
    limit, stop = g.extent((1, 2, 3)), g.pick(None, None, 0, 1)
    trips = limit if stop is None else each(min, limit, stop + 1)
    fate, collects = g.pick("stays", "follows", "grows" if x.rank else "stays"), min(trips) > 0 and g.chance(0.4)
    axis, other = g.axis(x) if x.rank else 0, g.weights(x.shape, x.dtype)
    with g.subgraph() as body:
        trip, going, first, second = map(g.argument, (_COUNTER, _TRUTH, x, x))
        g.pool += [first] if fate == "grows" else [first, second]
        y = g.Add(first, g.cast(trip, x.dtype)) if x.dtype != np.bool_ and g.chance(0.3) else first
        y, _ = g.grow(y, keeps_type=True)
        z = g.Concat(second, y, axis=axis) if fate == "grows" else first if fate == "follows" else second
        again = going if stop is None else g.Less(trip, stop)
        graph = body.graph(*(_made_here(g, value) for value in [again, y, z, *[y] * collects]))
    count = g.Squeeze(g.integers([limit]), [0])
    y, z, *history = g.Loop(count, True, x, other, body=graph, outputs=2 + collects, shape=x.shape, dtype=x.dtype)
    z = z.like(z.name, put(x.shape, axis, x.shape[axis] * (trips + 1))) if fate == "grows" else z
    results = [y, z, *(item.like(item.name, [trips, *x.shape]) for item in history)]
    g.rng.shuffle(results)
    g.pool += results[1:]
    return results[0]


@step(cost=3)
def scan(g, x):
    axis = g.axis(x)
    need(x.dtype != np.bool_ and min(x.shape[axis]) > 0 and max(x.shape[axis]) < 20)
    row = x.like("", put(x.shape, axis))
    initial = g.weights(row.shape, x.dtype)
    with g.subgraph() as body:
        g.pool += [state := g.argument(row), item := g.argument(row)]
        total = g.pick(g.Add, g.Max)(state, item)
        graph = body.graph(_made_here(g, total), _made_here(g, g.grow(total, keeps_type=True)[0]))
    options = {f"scan_{side}_directions": [g.pick(0, 1)] for side in ("input", "output")}
    options |= {"scan_input_axes": [axis], "scan_output_axes": [axis], "num_scan_inputs": 1}
    final, history = g.Scan(initial, x, body=graph, **options, outputs=2)
    g.pool.append(final)
    return x.like(history.name)


@step(cost=2)
def sequence(g, x):
    axis, y = g.axis(x), g.grow(x, keeps_type=True)[0]
    items, count = g.SequenceInsert(g.SequenceConstruct(x, y), g.weights(x.shape, x.dtype), g.pick(None, 0, -1)), 3
    if g.chance(0.4):
        items, count = g.SequenceErase(items, g.pick(None, 0, 1)), 2
    if g.chance(0.3):
        return g.SequenceAt(items, g.indices([], Extent(count)))
    if g.chance(0.5):
        return g.ConcatFromSequence(items, axis=axis, new_axis=1, shape=[*x.shape[:axis], count, *x.shape[axis:]])
    return g.ConcatFromSequence(items, axis=axis, shape=put(x.shape, axis, x.shape[axis] * count))
