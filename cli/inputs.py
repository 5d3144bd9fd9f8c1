"""What a command feeds its model."""

from __future__ import annotations

import difflib
import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..api.seeded import seeded_feeds
from ..runtime.format import is_compiled
from ..runtime.model import Model
from ..runtime.signature import Port
from ..tools.values import outline
from ..tools.wording import counted, listed, shown
from .files.hints import Hints
from .files.reading import read_values
from .terminal import remark

# A shorter run of bytes may be among the weights by chance.
_LEAST_WORD_BYTES = 5


@dataclass(frozen=True)
class Inputs:
    """What --input and its companions say."""

    files: tuple[str, ...]
    columns: tuple[str, ...]
    decimal: str | None
    encoding: str | None

    def hints(self, path: str) -> Hints:
        return Hints(self.columns, self.decimal, self.encoding, remark, lambda word: _holds(path, word))

    def feeds(self, path: str, ports: Sequence[Port], dims: Mapping[str, int]) -> dict[str, Any]:
        if is_compiled(path):
            steered = () if self.files else [dim for port in ports for dim in port.dims or ()]
            if idle := [name for name in dims if name not in steered]:
                remark(f"--dim {idle[0]} has no effect: for a .kiln, it only sizes an open dim of the seeded inputs.")
        if self.files:
            return read_values(self.files, ports, self.hints(path))
        if feeds := seeded_feeds(ports, dims):
            outlines = ", ".join(f"{name} {outline(value)}" for name, value in feeds.items())
            remark(f"No --input given, so using seeded random inputs: {outlines}")
        return feeds

    def remark_on_categories(self, model: Model, feeds: Mapping[str, Any]) -> None:
        """An encoder gives zeros or its default for a category that it does not know, so a typo would pass."""
        for name, known in model._facts.get("categories", {}).items() if self.files else ():
            given = np.asarray(feeds.get(name, ()))
            if given.dtype.kind not in "OUiu":
                continue
            texts = list(map(str, given.flat))
            if not (unknown := set(texts) - set(known)):
                continue
            first = next(text for text in texts if text in unknown)
            count = counted(sum(text in unknown for text in texts), "value")
            close = difflib.get_close_matches(first, known, 1)
            hint = f"the nearest is {shown(close[0])}" if close else f"it knows {listed(known)}"
            remark(f"The model has no category for {count} of {name!r}, the first of them {shown(first)}; {hint}.")


def _holds(path: str, word: str) -> bool:
    """A model's categories and vocabulary are in its file as UTF-8."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return len(word.encode()) >= _LEAST_WORD_BYTES and contents.find(word.encode()) >= 0
