"""Where a program's tensors lie and its kernels run."""

from __future__ import annotations

from collections.abc import Iterable

from ...runtime.abi import CallField
from ..ir.scalars import Expr
from ..ir.terms import Leaf
from ..ir.types import TensorType
from ..kernel.builder import KernelBuilder
from ..kernel.ir import CALL, Kernel
from .memory import Memory


class Device:
    """The CPU that runs the host program itself. An accelerator answers each of these in its own way."""

    # Whether its kernels store each result only once, so that one may lie where an operand did.
    overwrites_operands = True

    def weights(self, k: KernelBuilder) -> Expr:
        return k.let(CALL[CallField.WEIGHTS])

    def threads(self) -> Expr:
        return CALL[CallField.THREADS]

    def memory(self, k: KernelBuilder, known_on_entry: Iterable[Leaf]) -> Memory:
        return Memory(k, known_on_entry)

    def launcher(self, kernel: Kernel) -> Kernel:
        """What the host calls to run a kernel."""
        return kernel

    def readable(self, k: KernelBuilder, memory: Memory, address: Expr, type: TensorType) -> Expr:
        """Where the host can read a small tensor."""
        return address
