"""Finds targets by their names."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..compiler.lowering.target import Target
from ..runtime.errors import Error
from ..runtime.precision import Precision
from .cortex_m.target import find_cortex_m_targets
from .cpu.target import CpuTarget, find_cpu_targets
from .cuda.gpus import is_cuda
from .wasm.target import find_wasm_targets


def _find_cuda_targets(names: Sequence[object], compact: bool, precision: Precision) -> Sequence[Target]:
    """Importing its templates would delay every other compilation."""
    if not any(map(is_cuda, names)):
        return []
    from .cuda.target import find_cuda_target

    return [find_cuda_target(names, precision)]


# Each gives nothing for the names of another kind, but for the last, which refuses them.
_KINDS: list[Callable[[Sequence[object], bool, Precision], Sequence[Target]]] = [
    find_wasm_targets,
    find_cortex_m_targets,
    _find_cuda_targets,
    find_cpu_targets,
]


def find_targets(names: object, favor: object = "speed", precision: object = "highest") -> list[Target]:
    """Of a name or a list of them, the best first."""
    if favor not in ("speed", "size"):
        raise Error(f"favor must be 'speed' or 'size', not {favor!r}")
    listed = list(names) if isinstance(names, list | tuple) else [names]
    found = (find(listed, favor == "size", Precision.named(precision)) for find in _KINDS)
    return list(next(filter(None, found)))


def host_target(precision: object = "highest") -> CpuTarget:
    (target,) = find_cpu_targets(["host"], False, Precision.named(precision))
    return target
