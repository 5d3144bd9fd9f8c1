"""The wheels, and the runtime on macOS and Windows. `.ci/long windows` runs the Python package under Wine."""

import ctypes
import hashlib
import os
import re
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorkiln
from devices import HERE, STRICT, call, runtime_folder
from support import Graph, normal, require_tool
from tensorkiln.runtime.sources import runtime_sources

pytestmark = pytest.mark.linux
PROJECT = Path(__file__).parents[2]


@pytest.fixture
def zig():
    pytest.importorskip("ziglang", reason="needs the extra `wheels`")
    return sys.executable, "-m", "ziglang"


@pytest.fixture
def expected(tmp_path):
    """The output of the 模型é.kiln in `tmp_path` for the 入é.npy there. It is large enough for several threads."""
    g = Graph()
    model = tensorkiln.compile(g.model(g.Softmax(g.MatMul(g.input("x", ["n", 256]), normal(256, 256) / 16))))
    model.save(tmp_path / "模型é.kiln")
    np.save(tmp_path / "入é.npy", x := normal(200, 256))
    return next(iter(model.run({"x": x}).values()))


def build_wheels(folder, *systems):
    call(sys.executable, PROJECT / "scripts/build_wheels.py", folder, "--only", *systems)


def extension_in(folder, platform):
    with zipfile.ZipFile(*folder.glob(f"*-cp311-abi3-{platform}.whl")) as wheel:
        return wheel.read("tensorkiln/runtime/_native.abi3.so")


@pytest.mark.long
def test_a_wheel_runs_a_model_with_numpy_alone(zig, tmp_path, expected):
    build_wheels(tmp_path, "linux-x86_64", "linux-aarch64")
    for cpu, elf_machine in {"x86_64": 62, "aarch64": 183}.items():
        assert extension_in(tmp_path, f"manylinux_2_17_{cpu}")[18] == elf_machine
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    call(python, "-m", "pip", "install", "--no-deps", "numpy", *tmp_path.glob(f"*_{HERE}.whl"), env=environment)
    script = """if True:
        import numpy, tensorkiln, tensorkiln.runtime.sources
        numpy.save("y.npy", *tensorkiln.load("模型é.kiln").run({"x": numpy.load("入é.npy")}).values())
        print(*tensorkiln.runtime.sources.runtime_sources())
    """
    assert call(python, "-c", script, cwd=tmp_path, env=environment).split() == list(runtime_sources())
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected)


def assert_signed(library, listing):
    """Apple silicon loads no code without a signature that has the hash of each page."""
    start = int(re.search(r"LC_CODE_SIGNATURE\n.*\n *dataoff (\d+)", listing)[1])
    directory = library[library.index(b"\xfa\xde\x0c\x02", start) :]
    hashes, _, _, count, end, _, _, _, page_bits = struct.unpack_from(">5I4B", directory, 16)
    pages = (library[at : min(at + (1 << page_bits), end)] for at in range(0, end, 1 << page_bits))
    assert end == start
    assert directory[hashes:][: 32 * count] == b"".join(hashlib.sha256(page).digest() for page in pages)


@pytest.mark.long
def test_the_wheel_for_macos_is_signed_and_needs_only_python_and_macos_13(zig, tmp_path):
    build_wheels(tmp_path, "macos")
    (path := tmp_path / "native.so").write_bytes(extension_in(tmp_path, "macosx_13_0_arm64"))
    listing = call(require_tool("llvm-objdump-19"), "--macho", "--private-headers", path)
    assert " ARM64 " in listing
    assert re.search(r"platform macos\n.*\n *minos 13\.0\n", listing)
    assert re.findall(r"LC_LOAD_DYLIB\n.*\n *name (\S+)", listing) == ["/usr/lib/libSystem.B.dylib"]
    assert_signed(path.read_bytes(), listing)

    symbols = call(require_tool("llvm-nm-19"), "-m", path)
    assert re.search(r"\(__TEXT,__text\) external _PyInit__native\n", symbols)
    binds = call(require_tool("llvm-objdump-19"), "--macho", "--bind", "--lazy-bind", path)
    imports = {name: home for home, name in re.findall(r"^__DATA.* (\S+) +_?(\S+)$", binds, re.MULTILINE)}
    assert imports["sysctlbyname"] == "libSystem" and set(imports.values()) == {"libSystem", "flat-namespace"}
    unbound = [name for name, home in imports.items() if home != "libSystem"]
    assert unbound and all(re.match("_?Py", name) and hasattr(ctypes.pythonapi, name) for name in unbound), unbound


@pytest.mark.long
@pytest.mark.parametrize("system", ["aarch64-macos.13.0", "x86_64-macos.13.0"])
def test_the_runtime_builds_for_macos(zig, tmp_path, system):
    """A call of a function that came after that version is a warning, and so an error."""
    sources = runtime_folder() / "kiln.c", runtime_folder() / "kiln-run.c"
    call(*zig, "cc", "-target", system, *STRICT, *sources, "-o", tmp_path / "kiln-run")
    assert (tmp_path / "kiln-run").read_bytes()[:4] == b"\xcf\xfa\xed\xfe"


def build_for_windows(folder, *options):
    toolchain = "-DCMAKE_SYSTEM_NAME=Windows", f"-DCMAKE_C_COMPILER={require_tool('x86_64-w64-mingw32-gcc')}"
    call(require_tool("cmake"), "-S", runtime_folder(), "-B", folder, *toolchain, *options)
    call("cmake", "--build", folder)


def assert_kiln_run_gives(expected, wine, folder):
    arguments = "模型é.kiln", "入é.npy", "-o", "出\\é", "--threads", 3, "--runs", 50
    assert "median of 50" in wine("kiln-run.exe", *arguments, cwd=folder)
    np.testing.assert_array_equal(np.load(folder / "出/é/0.npy"), expected)


def test_the_runtime_gives_the_same_bits_on_windows(tmp_path, wine, expected):
    build_for_windows(tmp_path)
    assert_kiln_run_gives(expected, wine, tmp_path)


@pytest.mark.long
def test_the_dll_serves_a_program_with_the_conventions_of_msvc(zig, tmp_path, wine, expected):
    build_for_windows(tmp_path, "-DKILN_DLL_BY_ZIG=ON", f"-DPython_EXECUTABLE={sys.executable}")
    assert_kiln_run_gives(expected, wine, tmp_path)

    # Microsoft's C library is not to be had here, so the program does without one.
    (tmp_path / "main.c").write_text(
        f"""
        #include "kiln.h"
        int _fltused;
        static const int64_t dims[] = {{1, 256}};
        static float x[256];
        static kiln_value output;
        int start(void) {{
            kiln_model *model;
            if (kiln_open(u8"模型é.kiln", 0, &model, 0)) return 1;
            kiln_value input = kiln_tensor(KILN_FLOAT32, 2, dims, x);
            if (kiln_run(kiln_context_new(model, 1), &input, &output, 0)) return 2;
            return ((float *)output.data)[255] == {1 / 256}f ? 0 : 3;
        }}
        """,
        "utf-8",
    )
    compiling = "--target=x86_64-pc-windows-msvc", "-ffreestanding", *STRICT, "-I", runtime_folder(), "-c", "main.c"
    call(require_tool("clang"), *compiling, "-o", "main.obj", cwd=tmp_path)
    call(require_tool("lld-link"), "-entry:start", "-subsystem:console", "main.obj", "kiln.lib", cwd=tmp_path)
    wine("main.exe", cwd=tmp_path)


def test_the_dll_exports_every_function_of_the_header():
    declared = call(require_tool("cpp"), runtime_folder() / "kiln.h")
    assert runtime_sources()["kiln.def"].split()[3:] == re.findall(r"\b(kiln_\w+)\(", declared)


def test_free_threaded_python_is_refused_at_once():
    script = """if True:
        import runpy, sysconfig, setuptools
        sysconfig.get_config_vars()["Py_GIL_DISABLED"] = 1
        try:
            runpy.run_path("setup.py")
        except SystemExit as refusal:
            print(refusal)
    """
    assert "does not install on free-threaded Python" in call(sys.executable, "-c", script, cwd=PROJECT)
