"""Which inputs and outputs `state=` pairs."""

import pytest
import tensorkiln
from tensorkiln.compiler.frontend.pairing import pair_state
from tensorkiln.runtime.abi import Kind
from tensorkiln.runtime.signature import Port, Signature


def signature(inputs, outputs):
    """A port is a name, or a name and its dims."""

    def port(x):
        name, dims = (x, ("batch", 8)) if isinstance(x, str) else x
        return Port(name, Kind.TENSOR, 1, dims)

    return Signature(tuple(map(port, inputs)), tuple(map(port, outputs)))


@pytest.mark.parametrize(
    "pairs",
    [
        {"past_key_values.0.key": "present.0.key", "past_key_values.10.key": "present.10.key"},
        {
            "past_key_values.0.decoder.key": "present.0.decoder.key",
            "past_key_values.0.encoder.key": "present.0.encoder.key",
        },
        {"past_key_self_0": "present_key_self_0", "past_value_self_0": "present_value_self_0"},
        {"past_0": "present_0", "past_1": "present_1", "past_conv.1": "present_conv.1"},
        {
            "past_key_values.3.conv_state": "present.3.conv_state",
            "past_key_values.3.recurrent_state": "present.3.recurrent_state",
        },
        {"state": "stateN"},
        {"h": "hn", "c": "cn"},
        {"h0": "h_n", "c0": "c_n"},
        {"in_cache0": "out_cache0", "in_cache1": "out_cache1"},
        {"cache_last_time": "cache_last_time_next", "cache_last_channel": "cache_last_channel_next"},
        {"hidden_in": "hidden_out", "cellState": "newCellState"},
        {"memory": "state_out"},
    ],
)
def test_the_usual_names(pairs):
    ports = signature(["input", "audio_in", *pairs], ["output", "audio_out", *reversed(pairs.values())])
    assert pair_state(ports, "auto") == pairs


def test_what_no_output_can_feed_stays_an_input():
    inputs = [("cache_position", ("new",)), "encoder_hidden_states", "past.0.key", ("past.0.cross", (1, 2, 3))]
    ports = signature(inputs, ["present.0.key", "hidden_states"])
    assert pair_state(ports, "auto") == {"past.0.key": "present.0.key"}


@pytest.mark.parametrize(
    ("inputs", "outputs", "state", "error"),
    [
        (["state"], ["state_out", "new_state"], "auto", r"'state' could be fed by any of \['state_out', 'new_state'\]"),
        (["past_a", "past_b"], ["present"], "auto", r"could feed any of the inputs \['past_a', 'past_b'\]"),
        (["x"], ["x_out"], "auto", "found no state by name.*'x' .*'x_out'"),
        (["x"], ["y"], {"z": "y"}, r"'z', which is no input; the inputs are \['x'\]"),
        (["x"], ["y"], {"x": "x"}, "'x', which is no output"),
        (["x"], [("y", (1, 9))], {"x": "y"}, "output 'y' .* cannot feed input 'x'"),
        (["x"], ["y"], "yes", "state must be 'auto', or a dict"),
        (["x"], ["y"], {"x": 0}, "state must be 'auto', or a dict"),
    ],
)
def test_refusals(inputs, outputs, state, error):
    with pytest.raises(tensorkiln.Error, match=error):
        pair_state(signature(inputs, outputs), state)
