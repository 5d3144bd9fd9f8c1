"""Builds the stand-in for NVIDIA's driver and loads it, so that the runtime finds it under the real one's name."""

import atexit
import ctypes
import importlib.util
import re
import shutil
import struct
import subprocess
import tempfile
import traceback
from functools import cache
from pathlib import Path

from stand_in.translation import translate

_HERE = Path(__file__).parent
_NO_BINARY_FOR_GPU, _UNSUPPORTED_PTX_VERSION = 209, 222
# The first CUDA release to read each version of PTX, from the release notes in the PTX manual.
_PTX_RELEASES = {"8.0": 12000, "8.6": 12070, "8.7": 12080, "8.8": 12090, "9.0": 13000, "9.1": 13010}
# The programming guide promises binary compatibility for desktop GPUs only, and none between them and Tegra.
_TEGRA = 87


def _words(*names):
    return type("Words", (ctypes.Structure,), {"_fields_": [(name, ctypes.c_int64) for name in names]})


_Settings = _words("version", "architecture", "gpus", "memory")
_Counts = _words(
    *("launches", "replays", "updated_nodes", "waits", "context_waits", "uploaded", "downloaded", "allocations"),
    *("bytes", "modules", "awaited_producers", "starved_launches"),
)


def toolkit_headers():
    """The folder with cuda.h in NVIDIA's wheels or its toolkit, or None."""
    wheels = importlib.util.find_spec("nvidia")
    roots = [*(wheels.submodule_search_locations if wheels else []), "/usr/local"]
    return next((path.parent for root in roots for path in Path(root).glob("*/include/cuda.h")), None)


class Driver:
    """`settings` describes the GPU, and `counts` says what it has been asked for.

    It cannot run machine code. Given a cubin it runs `ptx_of_cubin`, which a test sets; by default it is a GPU
    too new for any cubin. `grids` has the name and the number of threads of each kernel that has run.
    """

    def __init__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="stand-in-"))
        atexit.register(shutil.rmtree, self._folder, ignore_errors=True)
        self.optimisation, self._modules, self._kernels = "-O0", [], {}
        self.path = self._folder / "libcuda.so.1"
        self._build(self.path, _HERE / "libcuda.c", "-O2", f"-I{toolkit_headers()}", "-Wl,-soname,libcuda.so.1")
        self.library = ctypes.CDLL(str(self.path))
        self.settings, self.counts = _Settings.in_dll(self.library, "settings"), _Counts.in_dll(self.library, "counts")
        self._violation = (ctypes.c_char * 256).in_dll(self.library, "violation")
        self._callbacks = {
            "load_module": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._load_module),
            "has_kernel": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_char_p)(self._has_kernel),
            "translate": ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)(self._translate),
            "note_grid": ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)(self._note_grid),
        }
        for name, callback in self._callbacks.items():
            ctypes.c_void_p.in_dll(self.library, name).value = ctypes.cast(callback, ctypes.c_void_p).value
        self.reset()

    def reset(self):
        self.settings.version, self.settings.architecture, self.settings.gpus = 13010, 130, 1
        self.settings.memory = 4 << 30
        self._violation.value, self.ptx_of_cubin, self.loaded = b"", None, None
        self.grids = []

    @property
    def bank_conflicts(self):
        """Of ldmatrix, so far."""
        return ctypes.c_int64.in_dll(self.library, "bank_conflicts").value

    def _note_grid(self, name, threads):
        self.grids.append((name.decode(), threads))

    @property
    def violation(self):
        return self._violation.value.decode()

    def _build(self, library, source, *options):
        flags = "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-ffp-contract=off", f"-I{_HERE}"
        subprocess.run(["cc", *flags, source, "-o", library, *options, "-lm"], check=True)

    def _load_module(self, image):
        own = self.settings.architecture
        if ctypes.string_at(image, 4) == b"\x7fELF":
            abi, flags = struct.unpack_from("<8xB39xI", ctypes.string_at(image, 52))
            architecture, text = (flags if abi < 8 else flags >> 8) & 0xFF, self.ptx_of_cubin
            self.loaded = f"sm_{architecture}"
            if architecture > own or architecture // 10 != own // 10 or (architecture == _TEGRA) != (own == _TEGRA):
                return -_NO_BINARY_FOR_GPU
        else:
            text, self.loaded = ctypes.string_at(image).decode(), "ptx"
            version, architecture = re.match(r"\.version (\S+)\s+\.target sm_(\d+)", text).groups()
            if int(architecture) > own:
                return -_NO_BINARY_FOR_GPU
            if _PTX_RELEASES[version] > self.settings.version:
                return -_UNSUPPORTED_PTX_VERSION
        self._modules.append(dict(re.findall(r"\.entry (\w+)(.*?)(?=\.visible \.entry|\Z)", text, re.DOTALL)))
        return len(self._modules) - 1

    def _has_kernel(self, module, name):
        return name.decode() in self._modules[module]

    def _translate(self, module, name):
        """Called at a kernel's first launch, so that those which never run cost nothing."""
        text = self._modules[module][name.decode()].replace(name.decode(), "kernel")
        try:
            if text not in self._kernels:
                source = self._folder / f"kernel{len(self._kernels)}.c"
                source.write_text(translate(text))
                self._build(source.with_suffix(".so"), source, self.optimisation, self.path)
                self._kernels[text] = ctypes.CDLL(str(source.with_suffix(".so")))
        except Exception:
            traceback.print_exc()
            return None
        return ctypes.cast(self._kernels[text].compiled, ctypes.c_void_p).value


@cache
def load():
    return Driver()
