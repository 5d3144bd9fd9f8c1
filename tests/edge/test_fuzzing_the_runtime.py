"""libFuzzer on the two readers in C, under AddressSanitizer and UndefinedBehaviorSanitizer.

TENSORKILN_FUZZ_SECONDS sets the length of each run. What a run finds is left in the test's folder.
"""

import io
import os
import subprocess

import ml_dtypes
import numpy as np
import pytest
from devices import SOURCES, call, runtime_folder
from support import normal, require_tool
from tensorkiln.runtime import format
from tensorkiln.runtime.abi import Kind
from tensorkiln.runtime.signature import Port, Signature

NPY_WORDS = ["'descr'", "'shape'", "'fortran_order'", "True", "False", "'<U", "'|V", "0, ", "4294967296, ", "-"]


def kiln_seeds():
    ports = (
        Port("x", Kind.TENSOR, 1, ("batch", 3)),
        Port("list", Kind.SEQUENCE, 8, None, is_optional=True),
        Port("map", Kind.MAP, 1, (), 7),
    )
    images = [format.Image(cpu, 0xD08 * (cpu is format.Cpu.AARCH64), bytes(8), 4) for cpu in format.Cpu]
    for signature, some in [(Signature(ports[:2], ports[2:]), images), (Signature((), ports[:1]), images[::3])]:
        yield b"".join(format.sealed(format.assemble(signature, {}, some, 0, lambda weights: None)))


def npy_seeds():
    arrays = {
        1: np.asfortranarray(normal(2, 3, 2)),
        7: np.array(5),
        8: np.array([["", "plain"], ["é€", "\U0001f600"]]).T,
        9: np.array([True, False]),
        11: np.zeros((0, 4)),
        16: normal(3, dtype=ml_dtypes.bfloat16),
        19: normal(3, dtype=ml_dtypes.float8_e5m2),
    }
    for dtype, array in arrays.items():
        np.lib.format.write_array(file := io.BytesIO(), array, version=(1 + dtype % 3, 0))
        yield bytes([dtype]) + file.getvalue()


def fuzzer(folder, harness, seeds, words):
    """The command that runs it from `folder`."""
    flags = "-O1", "-g", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all", "-DKILN_NO_GPU"
    sources = SOURCES / harness, runtime_folder() / "kiln.c"
    call(require_tool("clang"), *flags, "-I", runtime_folder(), *sources, "-o", folder / "fuzzer")
    (folder / "words").write_text("".join(f'"{word}"\n' for word in words))
    (folder / "corpus").mkdir()
    for number, seed in enumerate(seeds()):
        (folder / "corpus" / str(number)).write_bytes(seed)
    limits = "-max_len=8192", "-malloc_limit_mb=64", "-timeout=60"
    return [require_tool("setarch"), "-R", "./fuzzer", "corpus", "-dict=words", "-use_value_profile=1", *limits]


@pytest.mark.long
@pytest.mark.parametrize(
    ("harness", "seeds", "words"),
    [("fuzz_loader.c", kiln_seeds, ["SIGN", "META", "CODE", "WGHT"]), ("fuzz_npy.c", npy_seeds, NPY_WORDS)],
    ids=["loader", "npy"],
)
def test_fuzzing_finds_nothing(tmp_path, harness, seeds, words):
    length = f"-max_total_time={os.environ.get('TENSORKILN_FUZZ_SECONDS', 30)}"
    command = [*fuzzer(tmp_path, harness, seeds, words), length]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and "DONE" in done.stderr, done.stderr[-4000:]
