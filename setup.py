"""What pyproject.toml cannot say: the checkout itself is the package, and it has an abi3 extension."""

from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_py import build_py

NATIVE = Path("runtime/native")
folders = [file.parent for top in ("api", "compiler", "runtime", "targets") for file in Path(top).rglob("__init__.py")]


class BuildWithoutThisFile(build_py):
    def find_package_modules(self, package, package_dir):
        return [
            entry
            for entry in super().find_package_modules(package, package_dir)
            if entry[:2] != ("tensorkiln", "setup")
        ]


setup(
    cmdclass={"build_py": BuildWithoutThisFile},
    package_dir={"tensorkiln": "."},
    packages=["tensorkiln", *sorted(".".join(("tensorkiln", *folder.parts)) for folder in folders)],
    package_data={"tensorkiln": ["py.typed"], "tensorkiln.runtime": ["*.pyi", "native/*.[ch]", "native/tool/*"]},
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
