"""From text to tokens and back, through Hugging Face's libraries."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...runtime.errors import Error, FileError

Prompt = str | Sequence[Mapping[str, Any]]


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        # On import, it advises installing PyTorch, which a tokenizer does not need.
        logging.getLogger("transformers").addFilter(_is_not_about_pytorch)
        try:
            from transformers import AutoTokenizer
        except ImportError:
            raise Error("generating text needs transformers; install Tensorkiln with its extra `generate`") from None
        try:
            self._inner: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # Its errors have no base class.
            raise FileError(f"cannot load the tokenizer in {str(folder)!r}: {error}") from None

    @property
    def end(self) -> int | None:
        return self._inner.eos_token_id  # type: ignore[no-any-return]

    def encode(self, prompt: Prompt, chat: bool) -> list[int]:
        try:
            if isinstance(prompt, str) and not (chat and self._inner.chat_template):
                return list(self._inner(prompt, verbose=False).input_ids)
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
            text = self._inner.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            return list(self._inner(text, add_special_tokens=False, verbose=False).input_ids)
        except Exception as error:  # A template raises whatever it likes.
            raise Error(f"the model's tokenizer refuses the prompt: {error}") from None

    def decoder(self, before: list[int]) -> Callable[[int], str | None]:
        """Takes each token in turn, and gives the text that it completes. The tokens `before` decide a first space."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(before, skip_special_tokens=True)
        return lambda token: stream.step(self._inner.backend_tokenizer, token)


def _is_not_about_pytorch(record: logging.LogRecord) -> bool:
    return "PyTorch" not in record.getMessage()
