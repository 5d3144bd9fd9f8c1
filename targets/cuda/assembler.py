"""From PTX to machine code, with NVIDIA's ptxas."""

from __future__ import annotations

import importlib.util
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ...runtime.errors import Error
from .ptx import INSTALL


@dataclass(frozen=True)
class Cubin:
    """`report` is what ptxas says of each kernel's registers, memory and spills."""

    architecture: int
    code: bytes
    driver_version: int
    report: str


@cache
def find_ptxas() -> str | None:
    """The one in NVIDIA's wheel comes first, since it matches the compiler that wrote the PTX."""
    wheels = importlib.util.find_spec("nvidia")
    roots = wheels.submodule_search_locations or [] if wheels else []
    folders = [str(Path(root, package, "bin")) for root in roots for package in ("cuda_nvcc", "cu13")]
    return next(filter(None, (shutil.which("ptxas", path=folder) for folder in [*folders, None])), None)


def _ptxas(*arguments: str) -> str:
    if (program := find_ptxas()) is None:
        raise Error(f"compiling for CUDA needs ptxas; {INSTALL}")
    done = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise Error(f"{program} failed: {' '.join(done.stderr.split())[:500]}")
    return done.stdout + done.stderr


@cache
def _driver_version() -> int:
    """Machine code loads in every driver of the same major release as its assembler."""
    release = re.search(r"release (\d+)\.", _ptxas("--version"))
    assert release
    return 1000 * int(release[1])


def assemble(module: str, architecture: int) -> Cubin:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "model.ptx"), Path(folder, "model.cubin")
        source.write_text(module)
        report = _ptxas("--verbose", f"--gpu-name=sm_{architecture}", f"--output-file={result}", str(source))
        return Cubin(architecture, result.read_bytes(), _driver_version(), report)
