"""The arena's plan: safe at every size, and close to the peak of live tensors."""

import random

import pytest
from support import Graph, normal
from tensorkiln.api.compilation import Compilation
from tensorkiln.compiler.ir import dims as d
from tensorkiln.compiler.ir.substitution import Substitution
from tensorkiln.compiler.kernel.ir import THREADS
from tensorkiln.compiler.lowering.arena import Arena, peak
from tensorkiln.compiler.lowering.host import Host
from tensorkiln.targets.registry import host_target


def laid_out(arena, values):
    """Each tenant's size and offset, and the arena's size, where the symbols have these values."""
    known = dict(values)

    def value(x):
        return int(Substitution(known).dim(x))

    def name(x):
        known[symbol := d.symbol(f"height{len(known)}")] = value(x)
        return symbol

    offsets, size = arena.lay_out(name)
    return {x: value(x.size) for x in offsets}, {x: value(offset) for x, offset in offsets.items()}, value(size)


@pytest.mark.parametrize("seed", range(10))
def test_tensors_that_live_together_never_overlap(seed):
    rng, arena, living, pairs = random.Random(seed), Arena(), [], []
    n, m = d.symbol("n"), d.symbol("m")
    for _ in range(30):
        tenant = arena.admit(rng.choice([d.dim(1), n, m, n * m, n * n, m // 7]) * rng.randint(1, 50))
        pairs += [(tenant, other) for other in living]
        living.append(tenant)
        while living and rng.random() < 0.45:
            arena.evict(living.pop(rng.randrange(len(living))))
    for values in ({n: 0, m: 9}, {n: 1, m: 5000}, {n: 700, m: 2}):
        sizes, offsets, total = laid_out(arena, values)
        assert all(0 <= offsets[x] <= total - sizes[x] for x in arena.tenants)
        assert all(offsets[a] + sizes[a] <= offsets[b] or offsets[b] + sizes[b] <= offsets[a] for a, b in pairs)


@pytest.mark.parametrize("batch", [1, 8])
def test_the_arena_of_a_residual_network_is_within_a_tenth_of_the_peak(batch):
    g, channels = Graph(), 16
    x = g.Conv(g.input("x", ["n", 3, 64, 64]), normal(channels, 3, 1, 1))
    for stride, features in [(2, 24), (1, 24), (2, 48), (1, 48)]:
        wide = g.Relu(g.Conv(x, normal(6 * channels, channels, 1, 1)))
        wide = g.Conv(wide, normal(6 * channels, 1, 3, 3), group=6 * channels, strides=[stride] * 2, pads=[1] * 4)
        y = g.Conv(wide, normal(features, 6 * channels, 1, 1))
        x, channels = g.Add(x, y) if stride == 1 else y, features
    compilation = Compilation(g.model(g.GlobalAveragePool(x)), host_target())
    host = Host(compilation.graph, compilation.target)
    host.write()
    (n,) = compilation.graph.nodes[0].primitive.binds
    sizes, _, total = laid_out(host.memory.arena, {n.dim: batch, THREADS: 4})
    assert peak(sizes) <= total <= 1.1 * peak(sizes)
