"""Tiny stateful models with seeded weights, spelt as the exporters spell them."""

import numpy as np
from onnx import TensorProto, helper
from support import Graph, normal

WORDS, WIDTH, HEADS = 29, 16, 2
SIZE = WIDTH // HEADS


def named(g, value, name):
    g.nodes.append(helper.make_node("Identity", [value], [name]))
    return name


def _heads(g, x, seed):
    return g.Transpose(
        g.Reshape(g.MatMul(x, normal(WIDTH, WIDTH, seed=seed) / 4), [0, 0, HEADS, SIZE]), perm=[0, 2, 1, 3]
    )


def _attend(g, x, k, v, seed, is_causal):
    scores = g.MatMul(_heads(g, x, seed), g.Transpose(k, perm=[0, 1, 3, 2]))
    if is_causal:
        total, new = g.Gather(g.Shape(k), 2), g.Gather(g.Shape(x), 1)
        queries = g.Unsqueeze(g.Range(g.Sub(total, new), total, 1), [1])
        scores = g.Where(g.LessOrEqual(g.Range(0, total, 1), queries), scores, -np.inf)
    mixed = g.Transpose(g.MatMul(g.Softmax(scores, axis=-1), v), perm=[0, 2, 1, 3])
    return g.LayerNormalization(g.Add(x, g.Reshape(mixed, [0, 0, WIDTH])), np.ones(WIDTH, np.float32))


def decoder(layers=2):
    """As Optimum and torch.onnx write one. It also looks up `probe` last, so that a run can fail late."""
    g = Graph()
    x = g.Gather(normal(WORDS, WIDTH), g.input("input_ids", ["batch", "new"], np.int64))
    presents = []
    for layer in range(layers):
        for number, part in enumerate(("key", "value")):
            past = g.input(f"past_key_values.{layer}.{part}", ["batch", HEADS, "past", SIZE])
            whole = g.Concat(past, _heads(g, x, 3 * layer + number), axis=2)
            presents.append(named(g, whole, f"present.{layer}.{part}"))
        x = _attend(g, x, *presents[-2:], 3 * layer + 2, is_causal=True)
    logits = g.MatMul(x, normal(WIDTH, WORDS))
    late = g.Gather(logits, g.input("probe", [], np.int64), axis=2)
    return g.model(named(g, logits, "logits"), named(g, late, "probed"), *presents)


def merged_decoder():
    """Optimum's: one branch starts the caches, and the other appends to one pair and only reads the other."""
    g = Graph()
    ids, encoded = g.input("input_ids", ["batch", "new"], np.int64), g.input("encoded", ["batch", "source", WIDTH])
    parts = [f"0.{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]
    pasts = [g.input(f"past_key_values.{part}", ["batch", HEADS, f"{part[2:9]}_length", SIZE]) for part in parts]

    def branch(has_past):
        b = Graph()
        x = b.Gather(normal(WORDS, WIDTH), ids)
        own = [_heads(b, x, seed) for seed in (0, 1)]
        own = [b.Concat(past, new, axis=2) for past, new in zip(pasts, own, strict=False)] if has_past else own
        cross = pasts[2:] if has_past else [_heads(b, encoded, seed) for seed in (2, 3)]
        x = _attend(b, _attend(b, x, *own, 4, is_causal=True), *cross, 5, is_causal=False)
        given = [b.Identity(np.zeros((0, HEADS, 1, SIZE), np.float32)) for _ in cross] if has_past else cross
        return b.graph(b.MatMul(x, normal(WIDTH, WORDS)), *own, *given)

    condition = g.input("use_cache_branch", [1], bool)
    results = g.If(condition, then_branch=branch(True), else_branch=branch(False), outputs=5)
    names = ["logits", *(f"present.{part}" for part in parts)]
    return g.model(*(named(g, value, name) for value, name in zip(results, names, strict=True)))


def grouped_decoder(**attributes):
    """As onnxruntime-genai's builder writes one, around GroupQueryAttention."""
    g = Graph()
    x = g.Gather(normal(WORDS, WIDTH), g.input("input_ids", ["batch_size", "sequence_length"], np.int64))
    mask = g.input("attention_mask", ["batch_size", "total_sequence_length"], np.int64)
    last = g.Cast(g.Sub(g.ReduceSum(mask, [1], keepdims=0), 1), to=TensorProto.INT32)
    total = g.Cast(g.Gather(g.Shape(mask), 1), to=TensorProto.INT32)
    pasts = [g.input(f"past_key_values.0.{x}", ["batch_size", 2, "past_sequence_length", 16]) for x in ("key", "value")]
    q, k, v = (g.MatMul(x, normal(WIDTH, width, seed=seed) / 4) for seed, width in enumerate((64, 32, 32)))
    angles = np.arange(256, dtype=np.float32)[:, None] * 0.7 ** np.arange(8, dtype=np.float32)
    y, *presents = g.GroupQueryAttention(
        q, k, v, *pasts, last, total, np.cos(angles), np.sin(angles),
        outputs=3, domain="com.microsoft", num_heads=4, kv_num_heads=2, do_rotary=1, **attributes,
    )  # fmt: skip
    presents = [named(g, value, f"present.0.{x}") for value, x in zip(presents, ("key", "value"), strict=True)]
    return g.model(named(g, g.MatMul(y, normal(64, WORDS)), "logits"), *presents)


def listener():
    """An LSTM behind a convolution that keeps its last frames."""
    g = Graph()
    frames = g.Concat(g.input("conv_cache", ["batch", 3, 2]), g.input("audio", ["batch", 3, "frames"]), axis=2)
    features = g.Transpose(g.Conv(frames, normal(5, 3, 3) / 3), perm=[2, 0, 1])
    h, c = (g.input(name, [1, "batch", 4]) for name in ("h0", "c0"))
    y, h, c = g.LSTM(features, normal(1, 16, 5), normal(1, 16, 4), None, None, h, c, hidden_size=4, outputs=3)
    late = g.Gather(y, g.input("probe", [], np.int64), axis=3)
    cache = named(g, g.Slice(frames, [-2], [2**62], [2]), "conv_cache_out")
    return g.model(named(g, late, "speech"), cache, named(g, h, "hn"), named(g, c, "cn"))


def tokens(batch, count, seed=0):
    return np.random.default_rng([seed, count]).integers(WORDS, size=(batch, count))


class ByHand:
    """Passes the state around, as a user would without a stream. `run` is that of a model without state."""

    def __init__(self, run, pairs, initial):
        self._run, self._pairs, self.state = run, pairs, dict(initial)

    def run(self, feeds):
        outputs = self._run(feeds | self.state)
        for past, present in self._pairs.items():
            if (value := outputs.pop(present)).size:
                self.state[past] = value
        return outputs
