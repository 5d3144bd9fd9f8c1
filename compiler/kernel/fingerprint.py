"""A name for a recipe or a kernel that is the same in every process, and differs for different ones."""

from __future__ import annotations

import hashlib
from dataclasses import fields, is_dataclass
from enum import Enum
from types import FunctionType
from typing import Any

import numpy as np

from ..ir.terms import Term
from .ir import Kernel

_PLAIN = (str, int, float, bytes, type(None), range, Enum, np.generic, np.dtype)


def fingerprint(item: object) -> str | None:
    """None if it holds something, such as a closure, whose meaning cannot be spelt out."""
    speller = _Speller()
    try:
        text = speller.spell(item)
    except (_Opaque, RecursionError):
        return None
    return hashlib.sha256("\n".join([*speller.definitions, text]).encode()).hexdigest()


class _Opaque(Exception):
    pass


class _Speller:
    """Each term is defined once and then goes by its number, since a DAG may be exponentially large as a tree."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self._numbers: dict[int, str] = {}

    def spell(self, item: Any) -> str:
        if isinstance(item, Term):
            if id(item) not in self._numbers:
                self.definitions.append(type(item).__name__ + self.spell(item.parts))
                self._numbers[id(item)] = f"#{len(self.definitions)}"
            return self._numbers[id(item)]
        if isinstance(item, _PLAIN):
            return ascii(item)
        if isinstance(item, tuple | list):
            return f"({','.join(map(self.spell, item))})"
        if isinstance(item, dict):
            return self.spell(list(item.items()))
        if isinstance(item, Kernel):
            return "Kernel" + self.spell((item.name, item.buffers, item.body, item.scratch, item.packed))
        if isinstance(item, type | FunctionType) and "<" not in item.__qualname__:
            return f"{item.__module__}.{item.__qualname__}"
        if is_dataclass(item) and not isinstance(item, type):
            return self.spell(type(item)) + self.spell([getattr(item, field.name) for field in fields(item)])
        raise _Opaque
