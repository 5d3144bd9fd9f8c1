"""Which outputs of a model feed which of its inputs in the next run."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ...runtime.abi import Kind
from ...runtime.errors import Error, ModelError
from ...runtime.signature import STRING, Port, Signature, list_ports

# An input is taken for state only if its name has one of these words.
_STATEFUL = {
    "past",
    "prev",
    "previous",
    "state",
    "states",
    "cache",
    "memory",
    "mem",
    "mems",
    "hidden",
    "cell",
    "h",
    "c",
}
# What tells an input from its output.
_BEFORE = {"past", "prev", "previous", "old", "in", "input", "initial", "init"}
_AFTER = {"present", "new", "next", "out", "output", "final", "updated", "n"}
_RECURRENT = {"h0": "h", "c0": "c", "hn": "h", "cn": "c", "hx": "h", "cx": "c"}
_REMEDY = "name the pairs, as in state={'past': 'present'}"


def pair_state(signature: Signature, state: object) -> dict[str, str]:
    """From each input that is state to its output, in the order of the inputs."""
    if isinstance(state, str) and state == "auto":
        return _guess(signature)
    if (
        not isinstance(state, Mapping)
        or not state
        or not all(isinstance(x, str) for pair in state.items() for x in pair)
    ):
        raise Error(f"state must be 'auto', or a dict from inputs to the outputs that feed them, not {state!r}")
    for past, present in state.items():
        before, after = _named(signature.inputs, past, "input"), _named(signature.outputs, present, "output")
        if not _can_feed(after, before):
            raise Error(
                f"output {list_ports([after])} cannot feed input {list_ports([before])}: "
                "state must be a tensor of numbers that keeps its type, its rank and its fixed dims"
            )
    return {port.name: state[port.name] for port in signature.inputs if port.name in state}


def _named(ports: tuple[Port, ...], name: str, side: str) -> Port:
    for port in ports:
        if port.name == name:
            return port
    raise Error(f"state names {name!r}, which is no {side}; the {side}s are {[port.name for port in ports]}")


def _can_feed(output: Port, input: Port) -> bool:
    if any(port.kind is not Kind.TENSOR or port.is_optional for port in (output, input)):
        return False
    if output.dtype_code != input.dtype_code or input.dtype_code == STRING:
        return False
    if output.dims is None or input.dims is None:
        return True
    pairs = zip(output.dims, input.dims, strict=False)
    return len(output.dims) == len(input.dims) and all(a == b or str in (type(a), type(b)) for a, b in pairs)


def _words(name: str) -> list[str]:
    spelt_out = re.sub(r"past_key_values?", "past", name)
    spelt_out = re.sub(r"(?<![a-z])[hc][0nx](?![a-z0-9])", lambda match: _RECURRENT[match[0]], spelt_out)
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", spelt_out)]
    # Transformers' word for a layer's activations, which are no state.
    return " ".join(words).replace("hidden states", "activations").split()


def _stem(name: str) -> list[str]:
    words = [word for word in _words(name.replace("present_key_values", "present")) if word not in _BEFORE | _AFTER]
    return sorted(words)


def _guess(signature: Signature) -> dict[str, str]:
    """By name, and then, among those left over, by type alone."""
    inputs = [port for port in signature.inputs if _STATEFUL.intersection(_words(port.name))]
    outputs = {port.name: (port, _stem(port.name)) for port in signature.outputs}
    pairs = {}
    for port in inputs:
        stem = _stem(port.name)
        if namesakes := [output for output, other in outputs.values() if other == stem and _can_feed(output, port)]:
            pairs[port.name] = _only(port, namesakes)
    left_over = [
        output
        for name, (output, _) in outputs.items()
        if name not in pairs.values() and (_STATEFUL | {"present"}).intersection(_words(name))
    ]
    for port in inputs:
        if port.name not in pairs and (alike := [output for output in left_over if _can_feed(output, port)]):
            pairs[port.name] = _only(port, alike)
    if not pairs:
        raise ModelError(
            f"found no state by name; {_REMEDY}. The inputs are {list_ports(signature.inputs) or 'none'}, "
            f"and the outputs are {list_ports(signature.outputs)}"
        )
    for present in pairs.values():
        if len(rivals := [past for past in pairs if pairs[past] == present]) > 1:
            raise ModelError(f"output {present!r} could feed any of the inputs {rivals}; {_REMEDY}")
    return {port.name: pairs[port.name] for port in inputs if port.name in pairs}


def _only(port: Port, candidates: list[Port]) -> str:
    if len(candidates) > 1:
        raise ModelError(f"input {port.name!r} could be fed by any of {[x.name for x in candidates]}; {_REMEDY}")
    return candidates[0].name
