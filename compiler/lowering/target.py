"""All that the compiler and its callers know of a target."""

from __future__ import annotations

from collections.abc import Container
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from ...runtime.format import Image
    from ...runtime.precision import Precision
    from ..ir.graph import Primitive, Region
    from ..kernel.builder import KernelBuilder
    from ..kernel.ir import Kernel
    from ..routines.tracing import Routine
    from .group import Group, Operand
    from .host import Host, Program
    from .weights import Weights

Form = Literal["kiln", "object", "module"]


class Target(Protocol):
    """Hashable, and its `repr` says all that decides its code."""

    @property
    def name(self) -> str: ...

    @property
    def precision(self) -> Precision: ...

    @property
    def form(self) -> Form:
        """What a model for it is written as, unless something else is asked for."""

    @property
    def runs_here(self) -> bool:
        """Whether this CPU runs its host program."""

    @property
    def templates(self) -> Container[type[Primitive]]:
        """The primitives that it has kernels for. The passes make the optional ones only if they are here."""

    @property
    def is_vectorised(self) -> bool:
        """Whether one item of a parallel loop should be a run of vectors (a CPU) or one element (a GPU)."""

    def builder(self, name: str) -> KernelBuilder:
        """For the kernel of a fused group."""

    def bind(self, group: Group) -> None:
        """Before anything is written: may change where the group reads its constants."""

    def lower_map(self, group: Group) -> None:
        """Writes the kernel of a group without reductions."""

    def lower_anchor(self, group: Group) -> bool:
        """Writes the kernel of a group with reductions; or declines, having written nothing."""

    def lower_routine(self, routine: Routine, operands: tuple[Operand, ...]) -> Kernel:
        """For one that has a meaning: its own kernel, or one that suits the target better."""

    def program(self, graph: Region, weights: Weights | None = None, writer: type[Host] = ...) -> Program:
        """The host program and its kernels. Programs for several targets may add to the same `weights`."""

    def image(self, entry: Kernel) -> Image:
        """The machine code of a program, as a .kiln holds it."""

    def listing(self, graph: Region, stage: str) -> str:
        """A stage after the graph, as text. Refuses one that the target does not have."""
