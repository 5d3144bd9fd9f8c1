from typing import Any

import numpy as np

# Its name, its dtype, and that of its keys.
_Port = tuple[str, np.dtype[Any], np.dtype[Any] | None]

class Failure(Exception):
    """Its arguments are a `kiln_status` and a message."""

class Runner:
    def __init__(
        self, file: np.ndarray, inputs: tuple[_Port, ...], outputs: tuple[_Port, ...], threads: int
    ) -> None: ...
    def run(self, feeds: object) -> dict[str, Any] | None:
        """The outputs, or None if the feeds are not a dict of dense arrays with the right names and dtypes."""
    def seed(self, seed: int) -> None: ...

def checksum(file: np.ndarray) -> int: ...
def verify(file: np.ndarray) -> None: ...
def cpu_runs(cpu: int) -> bool: ...
