"""What pyproject.toml cannot say: the checkout itself is the package, and it has an abi3 extension."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

NATIVE = Path("runtime/native")
LAYERS = ("cli", "integrations", "tools", "api", "targets", "compiler", "runtime")
WINDOWS_TARGETS = {"win-amd64": "x86_64-windows-gnu", "win-arm64": "aarch64-windows-gnu"}
PLATFORM = sysconfig.get_platform()
folders = [file.parent for top in LAYERS for file in Path(top).rglob("__init__.py")]

if sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit(
        "Tensorkiln does not install on free-threaded Python. Use the usual build: a run releases the GIL, so threads "
        "run models in parallel there too."
    )
if sys.maxsize < 2**32:
    sys.exit("Tensorkiln needs a 64-bit Python. A 32-bit device can run a .kiln from C: see docs/deployment.md.")


class BuildTheRoot(build_py):
    """Leaves this file out of the package's root, and puts the modules of integrations/public there."""

    def find_package_modules(self, package, package_dir):
        modules = super().find_package_modules(package, package_dir)
        if package != "tensorkiln":
            return modules
        public = [(package, file.stem, str(file)) for file in sorted(Path("integrations/public").glob("*.py"))]
        return [entry for entry in modules if entry[1] != "setup"] + public


class BuildWithZig(build_ext):
    """For Windows, where MSVC lacks the System V convention by which the runtime calls a model."""

    def get_ext_filename(self, fullname):
        return f"{Path(*fullname.split('.'))}.pyd"

    def build_extension(self, extension):
        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "ziglang", "cc", "-target", WINDOWS_TARGETS[PLATFORM], "-shared", "-s"]
        command += shlex.split(os.environ.get("CFLAGS", ""))
        command += [f"-D{name}={value}" for name, value in extension.define_macros]
        command += [f"-I{folder}" for folder in (*extension.include_dirs, *self.include_dirs)]
        command += [f"-L{folder}" for folder in self.library_dirs if os.path.isdir(folder)]
        command += [*extension.extra_compile_args, *extension.sources, "-lpython3", "-o", output]
        subprocess.run([*command, f"-Wl,--out-implib,{Path(self.build_temp, 'unused.lib')}"], check=True)


setup(
    cmdclass={"build_py": BuildTheRoot, "build_ext": BuildWithZig if PLATFORM in WINDOWS_TARGETS else build_ext},
    package_dir={"tensorkiln": "."},
    packages=["tensorkiln", *sorted(".".join(("tensorkiln", *folder.parts)) for folder in folders)],
    package_data={
        "tensorkiln": ["py.typed"],
        "tensorkiln.runtime": ["*.pyi", "native/*.[ch]", "native/tool/*"],
        "tensorkiln.targets.wasm": ["loader.*"],
        "tensorkiln.tools.inspecting": ["page.*"],
    },
    include_package_data=False,
    ext_modules=[
        Extension(
            "tensorkiln.runtime._native",
            sources=sorted(map(str, NATIVE.glob("*.c"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            include_dirs=[numpy.get_include()],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-std=c11", "-O2", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
