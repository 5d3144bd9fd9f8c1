"""All that the compiler knows of a target."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from .group import Group


class Target(Protocol):
    @property
    def is_vectorised(self) -> bool:
        """Whether one item of a parallel loop should be a run of vectors (a CPU) or one element (a GPU)."""

    def bind(self, group: Group) -> None:
        """Before anything is written: may change where the group reads its constants."""

    def lower_anchor(self, group: Group) -> bool:
        """Writes the kernel of a group with reductions; or declines, having written nothing."""
