"""Reads a list of execution providers. Tensorkiln has two: the CPU, and CUDA."""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import gpu
from .errors import BadValue

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
Providers = Sequence[str | tuple[str, Mapping[Any, Any]]]


@dataclass(frozen=True)
class Request:
    """The providers that may run the model, the preferred one first, and the options of CUDA."""

    order: tuple[str, ...]
    cuda_options: dict[str, str]

    @property
    def cuda_obstacle(self) -> str | None:
        if obstacle := gpu.obstacle():
            return obstacle
        if self.cuda_options.get("device_id", "0") not in ("0", "None"):
            return "models run on the first GPU, so choose it with CUDA_VISIBLE_DEVICES and not with device_id"
        if self.cuda_options.get("user_compute_stream", "0") not in ("0", "1"):
            return "runs are ordered with the default stream only, so leave out user_compute_stream"
        return None


def read_providers(providers: Providers | None, options: Sequence[Mapping[Any, Any]] | None) -> Request | None:
    """None leaves the choice open. The CPU stands in for CUDA only where it is listed."""
    if not isinstance(providers, Sequence | None) or isinstance(providers, str):
        raise BadValue(f"providers must be a list, such as [{CPU!r}], not {providers!r}")
    if not providers:
        return None
    if options is not None:
        if not isinstance(options, Sequence) or len(options) != len(providers):
            raise BadValue("provider_options must be a list with one dict for each provider")
        entries: list[Any] = list(zip(providers, options, strict=True))
    else:
        entries = [(entry, {}) if isinstance(entry, str) else entry for entry in providers]
    listed: dict[str, Mapping[Any, Any]] = {}
    for entry in entries:
        match entry:
            case (str(name), Mapping() as settings):
                listed.setdefault(name, settings)
            case _:
                raise BadValue(f"a provider must be a name, or a pair of a name and a dict, not {entry!r}")
    order = tuple(name for name in listed if name in (CPU, CUDA))
    if not order:
        warnings.warn(f"Tensorkiln has none of the providers {list(listed)}, so it uses the CPU", stacklevel=4)
    return Request(order or (CPU,), {str(key): str(value) for key, value in listed.get(CUDA, {}).items()})


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    """CUDA is among them with NVIDIA's driver and the extra `cuda`."""
    return [CUDA, CPU] if gpu.is_offered() and importlib.util.find_spec("numba_cuda") else [CPU]


def get_device() -> str:
    return "GPU" if CUDA in get_available_providers() else "CPU"
