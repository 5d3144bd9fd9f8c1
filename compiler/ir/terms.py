"""What symbolic dims and scalar expressions have in common: equal terms are one object."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

from .limits import spend

_MAX_BULK, _MAX_DEPTH = 20_000, 60
_TERMS: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
L = TypeVar("L", bound="Leaf")


class Leaf:
    """Something that a term mentions by name: a symbol, a buffer or a variable."""

    name: str


class Term:
    """An immutable node of a DAG, compared by identity.

    `key` depends on the structure alone, so ordering by it gives the same code in every process.
    `width` is the number of vector lanes over which the term varies, and 1 for a scalar.
    `bulk` counts the terms that spelling it out would take, and `depth` how deeply they nest.
    """

    parts: tuple[Any, ...]
    key: int
    leaves: frozenset[Leaf]
    width: int
    bulk: int
    depth: int

    @classmethod
    def intern(cls, *parts: Any) -> Self:
        identity = (cls, *parts)
        term = _TERMS.get(identity)
        if term is None:
            spend()
            term = cls.__new__(cls)
            term.parts = parts
            term._build(*parts)
            term = _TERMS.setdefault(identity, term)
        return term  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.intern, self.parts

    @property
    def is_intricate(self) -> bool:
        """Whether to stop building on it: algebra on terms recurses, and can take time for all of their bulk."""
        return self.bulk > _MAX_BULK or self.depth > _MAX_DEPTH

    def _build(self, *parts: Any) -> None:
        raise NotImplementedError

    def _inherit(self, label: str, children: Iterable[Term]) -> None:
        keys, self.leaves, self.width = [zlib.crc32(label.encode())], frozenset(), 1
        self.bulk = self.depth = 1
        for child in children:
            self.bulk, self.depth = self.bulk + child.bulk, max(self.depth, child.depth + 1)
            keys.append(child.key)
            self.leaves = child.leaves if self.leaves <= child.leaves else self.leaves | child.leaves
            self.width = max(self.width, child.width)
        self.key = hash(tuple(keys))


def of_kind(kind: type[L], leaves: Iterable[Leaf]) -> list[L]:
    """The leaves of one kind, in a fixed order."""
    return sorted((leaf for leaf in leaves if isinstance(leaf, kind)), key=lambda leaf: leaf.name)
