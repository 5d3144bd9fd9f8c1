from typing import Any

import numpy as np

# Its name, its dtype, that of its keys, and the input that it may overwrite.
_Port = tuple[str, np.dtype[Any], np.dtype[Any] | None, str | None]

class Failure(Exception):
    """Its arguments are a `kiln_status` and a message."""

class Stream:
    def length(self) -> int: ...
    def reset(self) -> None: ...
    def truncate(self, length: int) -> None: ...
    def copy(self) -> Stream: ...

class Runner:
    def __init__(
        self, file: np.ndarray, inputs: tuple[_Port, ...], outputs: tuple[_Port, ...], threads: int
    ) -> None: ...
    def run(self, feeds: object, out: object, stop: object, stream: Stream | None = None, /) -> dict[str, Any] | None:
        """The outputs, or None unless `feeds` and `out` are dicts of arrays with the right names and dtypes."""
    def stream(self) -> Stream: ...
    def seed(self, seed: int) -> None: ...
    def limit_memory(self, bytes: int) -> None: ...

def cancel(stop: object) -> None:
    """Cancels the runs in progress that were given `stop`."""

def read_file(path: bytes) -> np.ndarray:
    """Empty for what is not a regular file."""

def checksum(file: np.ndarray) -> int: ...
def verify(file: np.ndarray) -> None: ...
def cpu_runs(cpu: int) -> bool: ...
def this_cpu() -> int:
    """Its instruction set plus 65536 times its Arm core, as in a .kiln."""

def core_count() -> int:
    """The default number of threads: physical performance cores, within the affinity and the cgroup's quota."""

def borrow(capsule: object) -> tuple[object, tuple[int, int], tuple[int, int, int], bool]:
    """Takes over a DLPack capsule: a view to feed, its device, its type, and whether it is dense."""

def as_array(view: object, dtype: np.dtype[Any]) -> np.ndarray: ...
def lend(memory: object, shape: tuple[int, ...], code: int, bits: int, is_default_stream: bool) -> object: ...
