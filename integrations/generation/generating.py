"""`tensorkiln.generate`."""

from __future__ import annotations

import itertools
import numbers
import os
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

from ...runtime.errors import Error, FileError, InputError
from ...runtime.files import FilePath
from .decoding import Decoder
from .folders import open_folder
from .sampling import Sampler
from .tokenizing import Prompt, Tokenizer

_CONTEXTS = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len")


def generate(
    source: FilePath,
    prompt: Prompt,
    *,
    max_tokens: int | None = 512,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
    chat: bool = True,
    precision: str = "highest",
    threads: int | None = None,
) -> Generation:
    """An iterator over a language model's answer, in pieces of text as they come.

    `source` is a folder as Optimum or onnxruntime-genai's builder writes it, or one .onnx in it, on disk or as
    hf://OWNER/REPO. `prompt` is a text, or a list of messages such as {"role": "user", "content": "Hello"}. It goes
    through the model's chat template if there is one, unless `chat` is False. A `temperature` of 0 takes the
    likeliest token; otherwise one is drawn from the likeliest that together have a probability of `top_p`.
    """
    if not isinstance(source, str | os.PathLike):
        raise Error(f"expected the path of a model's folder, not {type(source).__name__}")
    if max_tokens is not None and (not isinstance(max_tokens, numbers.Integral) or max_tokens < 1):
        raise Error(f"max_tokens must be a positive integer, or None for no limit, not {max_tokens!r}")
    sampler = Sampler(temperature, top_p, seed)
    folder = open_folder(source)
    tokenizer = Tokenizer(folder.tokenizer)
    ids = tokenizer.encode(prompt, chat)
    context = next((size for key in _CONTEXTS if isinstance(size := folder.settings.get(key), int)), None)
    if not ids:
        raise InputError("the prompt is empty; the model needs at least one token to go on from")
    if context is not None and len(ids) > context:
        raise InputError(f"the prompt has {len(ids)} tokens, but the model's context holds {context}; shorten it")
    if folder.encoder and not _tokens_in(folder.settings, "decoder_start_token_id"):
        raise FileError(f"the configuration in {os.fspath(source)!r} has no decoder_start_token_id")

    first = _tokens_in(folder.settings, "decoder_start_token_id") if folder.encoder else ids
    decoder = Decoder(folder, ids, precision=precision, threads=threads)
    limits = [x for x in (max_tokens, context and context - len(first) + 1) if x is not None]
    ends = {*_tokens_in(folder.settings, "eos_token_id"), tokenizer.end}
    tokens = itertools.islice(_continuation(decoder, sampler, first), min(limits, default=None))
    return Generation(len(ids), tokens, ends, tokenizer.decoder(first))


class Generation(Iterator[str]):
    """`tokens` are those so far. The first takes the `prompt_seconds`, and all the others the `decoding_seconds`.

    `is_complete` says that the model ended its answer, rather than `max_tokens` or its context.
    """

    def __init__(
        self,
        prompt_length: int,
        tokens: Iterator[int],
        ends: Container[int | None],
        decode: Callable[[int], str | None],
    ) -> None:
        self.prompt_length = prompt_length
        self.tokens: list[int] = []
        self.prompt_seconds = 0.0
        self.decoding_seconds = 0.0
        self.is_complete = False
        self._coming = tokens
        self._ends = ends
        self._decode = decode

    def __next__(self) -> str:
        while not self.is_complete:
            began = time.perf_counter()
            token = next(self._coming)
            if self.tokens:
                self.decoding_seconds += time.perf_counter() - began
            else:
                self.prompt_seconds = time.perf_counter() - began
            self.tokens.append(token)
            self.is_complete = token in self._ends
            if not self.is_complete and (text := self._decode(token)):
                return text
        raise StopIteration


def _continuation(decoder: Decoder, sampler: Sampler, tokens: Sequence[int]) -> Iterator[int]:
    while True:
        tokens = [sampler.choose(decoder.feed(tokens))]
        yield tokens[0]


def _tokens_in(settings: Mapping[str, Any], key: str) -> list[int]:
    """A configuration has one token, or a list."""
    value = settings.get(key)
    return [token for token in (value if isinstance(value, list) else [value]) if isinstance(token, int)]
