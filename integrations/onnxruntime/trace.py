"""The runs of a session, in the trace format that ONNX Runtime writes. `tensorkiln profile` times the kernels."""

from __future__ import annotations

import json
import os
import threading
import time
from datetime import datetime

from ...runtime.files import replacing


class Trace:
    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._events: list[tuple[str, int, int, int]] = []

    def add(self, name: str, start_ns: int) -> None:
        """An event that ends now."""
        self._events.append((name, start_ns, time.time_ns(), threading.get_native_id()))

    def save(self) -> str:
        shared = {"cat": "Session", "ph": "X", "pid": os.getpid(), "args": {}}
        events = [
            {"name": name, "tid": thread, "ts": (start - self.start_ns) // 1000, "dur": (end - start) // 1000} | shared
            for name, start, end, thread in self._events
        ]
        with replacing(self._path) as file:
            file.write(json.dumps(events).encode())
        return self._path
