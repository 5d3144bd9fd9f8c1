"""Where a program's tensors lie and its kernels run."""

from __future__ import annotations

from collections.abc import Iterable

from ...runtime.abi import CallField, Service
from ..ir.dims import Dim
from ..ir.dtypes import DType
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
    # Whether a kernel with no parallel loop is fast enough to move a whole tensor.
    has_fast_threads = True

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

    def write(self, k: KernelBuilder, memory: Memory, address: Expr, source: Expr, size: Dim) -> None:
        """Copies so many bytes of the host's memory to a tensor."""
        old, new = k.buffer_at(source, DType.u8), k.buffer_at(address, DType.u8)
        with k.loop(0, size) as offset:
            k.store(new, offset, old[offset])

    def wait(self, k: KernelBuilder, memory: Memory) -> None:
        """Until the kernels so far have run."""

    def clock(self, k: KernelBuilder) -> Expr:
        """In nanoseconds, once the kernels so far have run."""
        return k.request(Service.CLOCK)

    def state(self, k: KernelBuilder, number: Dim, size: Dim) -> Expr:
        """The address of a stream's buffer for a tensor, or 0."""
        return k.request(Service.STATE, number, size)
