"""Chooses a routine's kernel by its meaning."""

from __future__ import annotations

from ....compiler.ir.dims import Dim
from ....compiler.kernel.ir import Buffer, Kernel
from ....compiler.lowering.group import Bindings, Operand
from ....compiler.routines.meanings import Compaction, Copy, OrderedScatter, PartialSort, PrefixScan, TreeEnsemble
from ....compiler.routines.recurrence import Recurrence
from ....compiler.routines.tracing import Routine
from ....compiler.routines.updates import Overwrite
from ..statements import GpuBuilder
from .forests import write_forest
from .recurrence import write_recurrence
from .scans import write_compaction, write_scan
from .scatters import write_scatter
from .sorts import write_sort


def parallel_kernel(routine: Routine, operands: tuple[Operand, ...]) -> Kernel:
    k = GpuBuilder(routine.kernel.name)
    bindings = Bindings(k, operands)
    results = [k.parameter("out", type.dtype) for type in routine.types]
    buffers = [*(source.buffer for source in bindings.sources), *results]
    match routine.meaning:
        case Copy(size):
            _copy(k, size, *buffers)
        case PrefixScan() as scan:
            write_scan(k, scan, *buffers)
        case Compaction() as compaction:
            write_compaction(k, compaction, *buffers)
        case PartialSort() as sort:
            write_sort(k, sort, *buffers)
        case OrderedScatter() as scatter:
            if not isinstance(routine, Overwrite):
                _copy(k, scatter.size, buffers[0], *results)
            write_scatter(k, scatter, *buffers[1:])
        case TreeEnsemble() as forest:
            write_forest(k, forest, *buffers)
        case Recurrence() as recurrence:
            write_recurrence(k, recurrence, bindings, results)
        case _:
            return routine.kernel
    return k.finish()


def _copy(k: GpuBuilder, size: Dim, source: Buffer, result: Buffer) -> None:
    with k.teams(size, 1) as (item, _):
        k.store(result, item, k.buffer_at(source.address(), result.dtype)[item])
