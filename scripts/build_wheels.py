"""Builds the manylinux wheels for x86-64 and aarch64, on either, without containers.

    pip install build ziglang
    python scripts/build_wheels.py [FOLDER]

Zig's C compiler links against an old glibc for any CPU, and the extension uses only Python's stable ABI, so one
wheel for each CPU serves every Python from 3.11.
"""

import argparse
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
CPUS = ("x86_64", "aarch64")
GLIBC = (2, 17)


def copy_python_headers(folder: Path) -> None:
    """This Python's serve both CPUs, whose types have the same sizes. Debian's pyconfig.h knows only its own CPU."""
    headers = Path(sysconfig.get_path("include"))
    shutil.copytree(headers, folder, dirs_exist_ok=True)
    actual = headers.parent / (sysconfig.get_config_var("MULTIARCH") or "") / headers.name / "pyconfig.h"
    if actual.exists():
        shutil.copy(actual, folder)


def build_wheel(cpu: str, headers: Path, output: Path) -> None:
    major, minor = GLIBC
    compiler = shlex.join([sys.executable, "-m", "ziglang", "cc", "-target", f"{cpu}-linux-gnu.{major}.{minor}"])
    tools = {"CC": compiler, "LDSHARED": f"{compiler} -shared -s", "CFLAGS": shlex.join(["-DNDEBUG", f"-I{headers}"])}
    tag = f"--config-setting=--build-option=--plat-name=manylinux_{major}_{minor}_{cpu}"
    with tempfile.TemporaryDirectory() as built:
        # By way of a source distribution, so that nothing stale in the checkout gets in.
        command = [sys.executable, "-m", "build", "--outdir", built, tag, str(PROJECT)]
        subprocess.run(command, env=os.environ | tools, check=True)
        for wheel in Path(built).glob("*.whl"):
            shutil.copy(wheel, output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=PROJECT / "dist", help="by default dist/")
    output = parser.parse_args().folder
    if sys.platform != "linux" or not importlib.util.find_spec("ziglang"):
        sys.exit("Run this on Linux, after `pip install build ziglang`.")
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as headers:
        copy_python_headers(Path(headers))
        for cpu in CPUS:
            build_wheel(cpu, Path(headers), output)


if __name__ == "__main__":
    main()
