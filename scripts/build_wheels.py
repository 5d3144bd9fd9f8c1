"""Builds the wheels for Linux, macOS and Windows, on Linux and without containers.

    pip install build numpy setuptools ziglang
    python scripts/build_wheels.py [FOLDER] [--only SYSTEM...] [--windows-python FOLDER]

Zig's C compiler links for any of them, and the extension uses only Python's stable ABI, so one wheel for each serves
every Python from 3.11.
"""

import argparse
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).resolve().parents[1]


class System(NamedTuple):
    tag: str
    zig_target: str
    linker_flags: str = ""


SYSTEMS = {
    "linux-x86_64": System("manylinux_2_17_x86_64", "x86_64-linux-gnu.2.17"),
    "linux-aarch64": System("manylinux_2_17_aarch64", "aarch64-linux-gnu.2.17"),
    "macos": System("macosx_13_0_arm64", "aarch64-macos.13.0", "-undefined dynamic_lookup"),
    "windows": System("win_amd64", "x86_64-windows-gnu"),
}


def copy_python_headers(folder: Path) -> None:
    """This Python's serve every Unix, whose types have the same sizes. Debian's pyconfig.h knows only its own CPU."""
    headers = Path(sysconfig.get_path("include"))
    shutil.copytree(headers, folder)
    actual = headers.parent / (sysconfig.get_config_var("MULTIARCH") or "") / headers.name / "pyconfig.h"
    if actual.exists():
        shutil.copy(actual, folder)


def unix_variables(system: System, scratch: Path) -> dict[str, str]:
    copy_python_headers(scratch / "include")
    if "macos" in system.zig_target:  # NumPy's headers are Linux's, and ask for this.
        (scratch / "include" / "endian.h").write_text("#include <machine/endian.h>\n")
    compiler = shlex.join([sys.executable, "-m", "ziglang", "cc", "-target", system.zig_target])
    flags = shlex.join(["-DNDEBUG", f"-I{scratch / 'include'}"])
    return {"CC": compiler, "LDSHARED": f"{compiler} -shared -s {system.linker_flags}", "CFLAGS": flags}


def windows_variables(python: Path) -> dict[str, str]:
    """There a `long` has 32 bits, so the headers must be its own. setup.py then calls Zig, as it does on Windows."""
    headers = python / "include", python / "Lib/site-packages/numpy/_core/include"
    if not all(folder.is_dir() for folder in headers):
        sys.exit(f"{python} is not the folder of a Python for Windows that has NumPy.")
    flags = [*(f"-I{folder}" for folder in headers), f"-L{python / 'libs'}"]
    return {"_PYTHON_HOST_PLATFORM": "win-amd64", "CFLAGS": shlex.join(flags)}


def build(source: Path, output: Path, *options: str, variables: dict[str, str]) -> None:
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", str(output), *options, str(source)]
    subprocess.run(command, env=os.environ | variables, check=True)


def build_wheel(name: str, sdist: Path, output: Path, windows_python: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        with tarfile.open(sdist) as archive:
            archive.extractall(scratch, filter="data")
        (source,) = Path(scratch).iterdir()
        system = SYSTEMS[name]
        variables = windows_variables(windows_python) if name == "windows" else unix_variables(system, Path(scratch))
        tag = f"--config-setting=--build-option=--plat-name={system.tag}"
        build(source, output, "--wheel", tag, variables=variables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=PROJECT / "dist", help="by default dist/")
    parser.add_argument("--only", nargs="+", choices=SYSTEMS, metavar="SYSTEM", help=f"of {', '.join(SYSTEMS)}")
    parser.add_argument(
        "--windows-python",
        type=lambda path: Path(path).resolve(),
        metavar="FOLDER",
        help="a Python for Windows that has NumPy; without one there is no wheel for Windows",
    )
    options = parser.parse_args()
    if sys.platform != "linux" or not all(map(importlib.util.find_spec, ("build", "numpy", "setuptools", "ziglang"))):
        sys.exit("Run this on Linux, after `pip install build numpy setuptools ziglang`.")
    names = options.only or [name for name in SYSTEMS if name != "windows" or options.windows_python]
    if "windows" in names and not options.windows_python:
        parser.error("the wheel for Windows needs --windows-python")
    # By way of a source distribution, so that nothing stale in the checkout gets in.
    with tempfile.TemporaryDirectory() as sources:
        build(PROJECT, Path(sources), "--sdist", variables={})
        (sdist,) = Path(sources).iterdir()
        for name in names:
            build_wheel(name, sdist, options.folder, options.windows_python)


if __name__ == "__main__":
    main()
