"""Building C programs against the runtime, and running models through kiln.h on this CPU or an emulated one."""

import atexit
import functools
import platform
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support import Graph, require_tool
from tensorkiln.runtime import format
from tensorkiln.runtime.abi import Kind
from tensorkiln.runtime.signature import DTYPE_NAMES, numpy_dtype
from tensorkiln.runtime.sources import runtime_sources

HERE = {"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine())
SOURCES = Path(__file__).parent / "edge"
STRICT = ("-O2", "-std=c11", "-Wall", "-Wextra", "-Werror")
_PREFIXES = {"x86_64": "x86_64-linux-gnu-", "aarch64": "aarch64-linux-gnu-", "arm": "arm-linux-gnueabihf-"}
_STRING = 8


def tool(name, architecture=HERE):
    return require_tool(name if architecture == HERE else _PREFIXES[architecture] + name)


def emulator(architecture, cpu=None):
    """What to put before a command."""
    if architecture == HERE and cpu is None:
        return []
    return [require_tool(f"qemu-{architecture}"), *(["-cpu", cpu] if cpu else [])]


def call(*command, **options):
    """Its output. It has to succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, f"{done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


def require_host(machine):
    if not machine.runs_here:
        pytest.skip(f"no hardware: needs {machine.name}")


@functools.cache
def runtime_folder():
    folder = Path(tempfile.mkdtemp(prefix="kiln-runtime-"))
    atexit.register(shutil.rmtree, folder)
    for name, text in runtime_sources().items():
        (folder / name).write_text(text, "utf-8")
    return folder


@functools.cache
def runtime_object(architecture=HERE, *flags):
    path = Path(tempfile.mkdtemp(dir=runtime_folder())) / "kiln.o"
    call(tool("gcc", architecture), *STRICT, *flags, "-c", runtime_folder() / "kiln.c", "-o", path)
    return path


@functools.cache
def program(source, architecture=HERE, *flags):
    """`source` linked with the runtime; statically for another CPU, so that the emulator needs no libraries."""
    path = Path(tempfile.mkdtemp(dir=runtime_folder())) / source.stem
    linking = [runtime_object(architecture, *flags), "-pthread", "-lm", *["-static"] * (architecture != HERE)]
    call(tool("gcc", architecture), *STRICT, *flags, "-I", runtime_folder(), source, *linking, "-o", path)
    return path


def file_of(model):
    return b"".join(format.sealed(model._file))


def counting_loop():
    """A model that counts to its input, `trips`."""
    g, body = Graph(), Graph()
    _, going, count = body.input("trip", [], np.int64), body.input("going", [], bool), body.input("count", [], np.int64)
    step = body.graph(body.Identity(going), body.Add(count, 1))
    return g.model(g.Loop(g.input("trips", [], np.int64), None, np.int64(0), body=step))


class Refusal(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Device:
    """A process of edge/serve.c. Values are arrays, lists of values, dicts and None, as in `Model.run`."""

    def __init__(self, architecture=HERE, cpu=None, flags=()):
        command = [*emulator(architecture, cpu), program(SOURCES / "serve.c", architecture, *flags)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self._process.communicate()
        assert failure or self._process.returncode == 0

    def run(self, model, feeds, threads=2):
        """The outputs, as a list."""
        file, ports = file_of(model), model._signature.inputs
        values = (_encode(feeds.get(port.name), port) for port in ports)
        self._process.stdin.write(b"".join([_words(threads, len(file)), file, _words(len(ports)), *values]))
        self._process.stdin.flush()
        if status := self._word():
            raise Refusal(status, self._bytes().decode())
        return [self._value() for _ in range(self._word())]

    def _word(self):
        data = self._process.stdout.read(8)
        assert data, f"the device died with {self._process.wait()}"
        return int.from_bytes(data, "little", signed=True)

    def _bytes(self):
        return self._process.stdout.read(self._word())

    def _value(self):
        kind, dtype, count = self._word(), self._word(), self._word()
        if kind != Kind.TENSOR:
            items = [self._value() for _ in range(count)]
            if kind == Kind.MAP:
                return dict(zip(*(item.tolist() for item in items), strict=True))
            return items if kind == Kind.SEQUENCE else None
        shape = [self._word() for _ in range(count)]
        if dtype == _STRING:
            return np.array([self._bytes().decode() for _ in range(int(np.prod(shape)))], object).reshape(shape)
        return np.frombuffer(self._bytes(), numpy_dtype(dtype)).reshape(shape)


def _words(*words):
    return struct.pack(f"<{len(words)}q", *words)


def _encode(value, port):
    if value is None:
        return _words(Kind.ABSENT, 0, 0)
    if isinstance(value, list):
        return _words(Kind.SEQUENCE, port.dtype_code, len(value)) + b"".join(_encode(item, port) for item in value)
    array = np.asarray(value)
    if array.dtype.kind in "OU":
        code, pieces = _STRING, [text.encode() for text in array.flat]
    else:
        code = next(code for code, name in DTYPE_NAMES.items() if name == array.dtype.name)
        pieces = [array.tobytes()]
    return _words(Kind.TENSOR, code, array.ndim, *array.shape) + b"".join(_words(len(x)) + x for x in pieces)
