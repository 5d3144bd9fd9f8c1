"""RNN, GRU and LSTM, against ONNX Runtime."""

import numpy as np
import pytest
import tensorkiln
from support import Graph, assert_agrees, assert_close, kernels_of, normal, oracle, run

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, units, *, lengths=False, peepholes=False, fed_weights=False, dtype=np.float32, **attributes):
    """The model, and a function from the steps and the batch to its feeds."""
    g, gates = Graph(), GATES[op] * units
    directions = 1 + (attributes.get("direction") == "bidirectional")
    shapes = {"w": (directions, gates, 5), "r": (directions, gates, units), "b": (directions, 2 * gates)}
    weights = {name: (normal(*shape) * units**-0.5).astype(dtype) for name, shape in shapes.items()}
    operands = [g.input(name, [None] * x.ndim, dtype) if fed_weights else x for name, x in weights.items()]
    states = ["h", "c"][: 1 + (op == "LSTM")]
    outputs = getattr(g, op)(
        g.input("x", [None, None, 5], dtype),
        *operands,
        g.input("lengths", [None], np.int32) if lengths else None,
        *(g.input(name, [None, None, units], dtype) for name in states),
        *([normal(directions, 3 * units)] if peepholes else []),
        hidden_size=units,
        outputs=1 + len(states),
        **attributes,
    )

    def feeds(steps, batch):
        arrays = {"x": normal(steps, batch, 5, dtype=dtype)} | (weights if fed_weights else {})
        arrays |= {name: normal(directions, batch, units, dtype=dtype, seed=n) for n, name in enumerate(states)}
        return arrays | ({"lengths": ((steps - np.arange(batch)) % (steps + 1)).astype(np.int32)} if lengths else {})

    return g.model(*outputs), feeds


@pytest.mark.parametrize(
    ("op", "units", "options"),
    [
        ("LSTM", 19, {"direction": "bidirectional", "lengths": True, "peepholes": True, "clip": 1.5}),
        ("LSTM", 3, {"direction": "reverse", "input_forget": 1, "fed_weights": True}),
        ("LSTM", 128, {"lengths": True}),
        ("GRU", 37, {"direction": "bidirectional", "lengths": True, "clip": 0.9}),
        ("GRU", 16, {"direction": "reverse", "linear_before_reset": 1, "lengths": True}),
        ("GRU", 136, {"direction": "bidirectional"}),
        ("RNN", 70, {"direction": "bidirectional", "lengths": True, "activations": ["Relu", "Tanh"]}),
        ("RNN", 1, {}),
    ],
)
def test_agrees_with_onnx_runtime(op, units, options):
    model, feeds = layer(op, units, **options)
    assert_agrees(model, feeds(4, 1), feeds(3, 11), feeds(1, 4))


def test_only_functions_with_parameters_use_them_up():
    names = ["HardSigmoid", "Softsign", "ScaledTanh", "Sigmoid", "Elu", "Affine"]
    alphas, betas = [0.3, 0.8, 0.5, 0.7], [0.4, 1.2, 0.1]
    model, feeds = layer(
        "LSTM", 4, direction="bidirectional", activations=names, activation_alpha=alphas, activation_beta=betas
    )
    assert_agrees(model, feeds(3, 2))


def test_batch_first_layout():
    model, feeds = layer("GRU", 4, direction="bidirectional")
    history, last = oracle(model, given := feeds(3, 2))
    swapped = {name: x.swapaxes(0, 1) for name, x in given.items()}
    actual = run(layer("GRU", 4, direction="bidirectional", layout=1)[0], swapped)
    assert_close(actual, [history.transpose(2, 0, 1, 3), last.swapaxes(0, 1)])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 3e-3), (np.float64, 1e-5)])
def test_other_types(dtype, tolerance):
    (single, single_feeds), (model, feeds) = layer("LSTM", 4), layer("LSTM", 4, dtype=dtype)
    expected = [x.astype(dtype) for x in oracle(single, single_feeds(3, 2))]
    assert_close(run(model, feeds(3, 2)), expected, tolerance)


def test_no_steps_leave_the_state():
    model, feeds = layer("RNN", 4)
    history, last = run(model, feeds(0, 2))
    assert history.shape == (0, 1, 2, 4)
    np.testing.assert_array_equal(last, feeds(0, 2)["h"])


@pytest.mark.parametrize("units", [32, 160])
def test_bits_depend_on_neither_threads_nor_batch(units):
    model, feeds = layer("LSTM", units)
    given = feeds(9, 21)
    together = run(model, given, threads=3)[0]
    alone = run(model, {name: x[:, 2:3] for name, x in given.items()}, threads=1)[0]
    np.testing.assert_array_equal(together[:, :, 2:3], alone)


def test_a_layer_is_one_product_and_one_loop():
    assert [name for name in kernels_of(layer("LSTM", 20)[0]) if name != "map"] == ["matmul", "recurrence"]


def test_bad_lengths_and_states_are_refused():
    model, feeds = layer("RNN", 4, lengths=True)
    compiled = tensorkiln.compile(model)
    for length in (4, -1):
        with pytest.raises(tensorkiln.Error, match=f"length {length}, but there are 3 steps"):
            compiled.run(feeds(3, 2) | {"lengths": np.int32([1, length])})
    with pytest.raises(tensorkiln.Error, match="initial_h"):
        compiled.run(feeds(3, 2) | {"h": normal(1, 1, 4)})


def test_unknown_activation_is_refused():
    with pytest.raises(tensorkiln.Error, match="swish"):
        tensorkiln.compile(layer("RNN", 4, activations=["Swish"])[0])
