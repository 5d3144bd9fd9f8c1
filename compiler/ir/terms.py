"""What symbolic dims and scalar expressions have in common: equal terms are one object."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

_TERMS: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
L = TypeVar("L", bound="Leaf")


class Leaf:
    """Something that a term mentions by name: a symbol, a buffer or a variable."""

    name: str


class Term:
    """An immutable node of a DAG, compared by identity.

    `key` depends on the structure alone, so ordering by it gives the same code in every process.
    `width` is the number of vector lanes over which the term varies, and 1 for a scalar.
    """

    key: int
    leaves: frozenset[Leaf]
    width: int

    @classmethod
    def intern(cls, *parts: Any) -> Self:
        identity = (cls, *parts)
        term = _TERMS.get(identity)
        if term is None:
            term = cls.__new__(cls)
            term._build(*parts)
            term = _TERMS.setdefault(identity, term)
        return term  # type: ignore[no-any-return]

    def _build(self, *parts: Any) -> None:
        raise NotImplementedError

    def _inherit(self, label: str, children: Iterable[Term]) -> None:
        keys, self.leaves, self.width = [zlib.crc32(label.encode())], frozenset(), 1
        for child in children:
            keys.append(child.key)
            self.leaves = child.leaves if self.leaves <= child.leaves else self.leaves | child.leaves
            self.width = max(self.width, child.width)
        self.key = hash(tuple(keys))


def of_kind(kind: type[L], leaves: Iterable[Leaf]) -> list[L]:
    """The leaves of one kind, in a fixed order."""
    return sorted((leaf for leaf in leaves if isinstance(leaf, kind)), key=lambda leaf: leaf.name)
