"""What pyproject.toml cannot say: the checkout itself is the package, and it has an abi3 extension."""

from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_py import build_py

NATIVE = Path("runtime/native")
LAYERS = ("cli", "integrations", "tools", "api", "targets", "compiler", "runtime")
folders = [file.parent for top in LAYERS for file in Path(top).rglob("__init__.py")]


class BuildTheRoot(build_py):
    """Leaves this file out of the package's root, and puts the modules of integrations/public there."""

    def find_package_modules(self, package, package_dir):
        modules = super().find_package_modules(package, package_dir)
        if package != "tensorkiln":
            return modules
        public = [(package, file.stem, str(file)) for file in sorted(Path("integrations/public").glob("*.py"))]
        return [entry for entry in modules if entry[1] != "setup"] + public


setup(
    cmdclass={"build_py": BuildTheRoot},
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
