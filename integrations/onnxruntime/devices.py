"""How ONNX Runtime names a place in memory. Tensorkiln has two: the host's, and the first GPU's."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from .errors import Misuse

OrtAllocatorType = IntEnum("OrtAllocatorType", {"INVALID": -1, "ORT_DEVICE_ALLOCATOR": 0, "ORT_ARENA_ALLOCATOR": 1})
OrtMemType = IntEnum("OrtMemType", {"CPU_INPUT": -2, "CPU_OUTPUT": -1, "CPU": -1, "DEFAULT": 0})
OrtMemoryInfoDeviceType = IntEnum("OrtMemoryInfoDeviceType", {"CPU": 0, "GPU": 1, "FPGA": 2, "NPU": 3})
OrtDeviceMemoryType = IntEnum("OrtDeviceMemoryType", {"DEFAULT": 0, "HOST_ACCESSIBLE": 5})
_NVIDIA = 0x10DE


def names_the_gpu(device_type: str, device_id: int | None) -> bool:
    kind = str(device_type).lower()
    if kind not in ("cpu", "cuda", "gpu"):
        raise Misuse(f"there is no device {device_type!r}; use 'cpu' or 'cuda'")
    if kind != "cpu" and device_id:
        raise Misuse(f"models run on the first GPU, not on GPU {device_id}; choose it with CUDA_VISIBLE_DEVICES")
    return kind != "cpu"


@dataclass(frozen=True)
class OrtDevice:
    _is_gpu: bool

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        return OrtDevice(names_the_gpu(ort_device_name, device_id))

    def device_id(self) -> int:
        return 0

    def device_type(self) -> int:
        return int(self._is_gpu)

    def device_vendor_id(self) -> int:
        return _NVIDIA if self._is_gpu else 0

    def device_mem_type(self) -> int:
        return OrtDeviceMemoryType.DEFAULT


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    """Tunes an allocator that Tensorkiln does not have: its arena is planned at compile time."""

    def __init__(self, *settings: object) -> None:
        pass
