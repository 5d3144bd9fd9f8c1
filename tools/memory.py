"""The most memory that this process has had resident."""

from __future__ import annotations

import ctypes
import re
import sys
from contextlib import suppress
from pathlib import Path


class _WindowsCounters(ctypes.Structure):
    """PROCESS_MEMORY_COUNTERS."""

    _fields_ = (
        ("size", ctypes.c_uint32),
        ("page_faults", ctypes.c_uint32),
        ("peak_working_set", ctypes.c_size_t),
        ("others", ctypes.c_size_t * 7),
    )


def forget_peak() -> None:
    """Only Linux can."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    if sys.platform == "win32":
        counters = _WindowsCounters()
        this_process = ctypes.c_void_p(-1)
        ctypes.WinDLL("psapi").GetProcessMemoryInfo(this_process, ctypes.byref(counters), ctypes.sizeof(counters))
        return int(counters.peak_working_set)
    # On Linux, `getrusage` would count the parent's too.
    status = Path("/proc/self/status")
    if status.exists() and (match := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(match[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
