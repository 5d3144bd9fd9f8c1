"""Feeds tokens to a language model, with whatever else its exporter made it ask for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...api.compiling import compile
from ...runtime.errors import ModelError
from ...runtime.model import Model
from ...runtime.signature import Port
from .folders import Folder

# A prompt goes through in pieces, which bounds the memory of a run.
_CHUNK = 512


class Decoder:
    """One stream. A model with an encoder attends to the `prompt`. `options` are those of `compile`."""

    def __init__(self, folder: Folder, prompt: Sequence[int], **options: Any) -> None:
        self._model = compile(folder.decoder, state="auto", last={"logits": 1}, **options)
        self._encoder = folder.encoder and compile(folder.encoder, **options)
        self._prompt = np.array([prompt])
        self._stream = self._model.stream()
        self._encoded: dict[str, np.ndarray] = {}
        self._length = 0

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        """The logits of the token that follows."""
        if self._encoder and not self._encoded:
            given = {"input_ids": self._prompt, "attention_mask": np.ones_like(self._prompt)}
            states, *_ = self._encoder.run(_feeds(self._encoder, given)).values()
            self._encoded = {"encoder_hidden_states": states, "encoder_attention_mask": given["attention_mask"]}
        for start in range(0, len(tokens), _CHUNK):
            logits = self._step(np.array([tokens[start : start + _CHUNK]]))
        return logits

    def _step(self, ids: np.ndarray) -> np.ndarray:
        positions = np.arange(self._length, self._length + ids.size)
        given = {
            "input_ids": ids,
            "attention_mask": np.ones((1, self._length + ids.size), np.int64),
            "position_ids": positions,
            "cache_position": positions,
            "token_type_ids": np.zeros_like(ids),
            "use_cache_branch": np.array(self._length > 0),
            "num_logits_to_keep": np.array(1),
        }
        logits: np.ndarray = self._stream.run(_feeds(self._model, given | self._encoded))["logits"][0, -1]
        self._length += ids.size
        return logits


def _feeds(model: Model, given: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    ports = model._signature.inputs
    if unknown := [port.name for port in ports if port.name not in given]:
        raise ModelError(f"the model needs more than tokens: {unknown}; run it yourself, through model.stream()")
    return {port.name: _fitted(given[port.name], port) for port in ports}


def _fitted(array: np.ndarray, port: Port) -> np.ndarray:
    """With the input's type, and repeated along the leading axes that it lacks."""
    lacking = (port.dims or ())[: max(len(port.dims or ()) - array.ndim, 0)]
    shape = (*(extent if isinstance(extent, int) else 1 for extent in lacking), *array.shape)
    return np.broadcast_to(array, shape).astype(port.dtype, order="C", copy=False)
