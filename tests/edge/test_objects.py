"""`--emit object`, and bounded dims."""

import re
import subprocess

import numpy as np
import pytest
import tensorkiln
from click.testing import CliRunner
from devices import HERE, SOURCES, STRICT, call, emulator, tool
from support import Graph, assert_close, normal, oracle
from tensorkiln.cli.main import main


def compile_to(path, model, *options):
    path.with_suffix(".onnx").write_bytes(model.SerializeToString())
    arguments = ["compile", path.with_suffix(".onnx"), "-o", path, *["--emit=object"] * (path.suffix == ".o"), *options]
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def run_c(folder, body):
    """Links it with every object in the folder."""
    headers = "".join(f'#include "{path}"\n' for path in [SOURCES / "check.h", *folder.glob("*.h")])
    (folder / "main.c").write_text(f"{headers}int main(void) {{{body}}}\n")
    call(tool("gcc"), *STRICT, folder / "main.c", *folder.glob("*.o"), "-o", folder / "main")
    call(folder / "main")


def small_cnn():
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", [1, 2, 9, 9]), normal(20, 2, 3, 3)))
    return g.model(g.Sigmoid(g.MatMul(g.Flatten(g.GlobalAveragePool(x)), normal(20, 6) / 9)))


# How each CPU asks Linux to write and to exit.
FREESTANDING = r"""
#include "net.h"
static void ask(long number, long a, long b, long c) {
#if defined(__x86_64__)
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
#else
    register long n __asm__(NUMBER) = number, x __asm__("r0") = a, y __asm__("r1") = b, z __asm__("r2") = c;
    __asm__ volatile("svc 0" : "+r"(x) : "r"(n), "r"(y), "r"(z) : "memory");
#endif
}
static char arena[NET_ARENA_BYTES];
static float x[NET_IN_X_ELEMENTS], y[6];
ENTRY void _start(void) {
    for (int i = 0; i < NET_IN_X_ELEMENTS; i++) x[i] = (float)(i % 7 - 3);
    int status = net_run(x, y, arena, sizeof arena, 0);
    ask(WRITE, 1, (long)y, sizeof y);
    ask(EXIT, status, 0, 0);
}
"""


@pytest.mark.parametrize(
    ("target", "architecture", "macros"),
    [
        ("x86-64-v2", "x86_64", ["WRITE=1", "EXIT=60", "ENTRY=__attribute__((force_align_arg_pointer))"]),
        ("aarch64", "aarch64", ["WRITE=64", "EXIT=93", 'NUMBER="x8"', "ENTRY="]),
        ("armv7", "arm", ["WRITE=4", "EXIT=1", 'NUMBER="r7"', "ENTRY="]),
    ],
)
def test_a_program_needs_no_library(tmp_path, target, architecture, macros):
    model = small_cnn()
    assert compile_to(tmp_path / "net.o", model, "--target", target).exit_code == 0
    (tmp_path / "main.c").write_text(FREESTANDING)
    flags = [*STRICT, "-ffreestanding", "-nostdlib", "-static", "-s", *(f"-D{macro}" for macro in macros)]
    call(tool("gcc", architecture), *flags, "main.c", "net.o", "-o", "main", cwd=tmp_path)
    written = subprocess.run([*emulator(architecture), tmp_path / "main"], capture_output=True, check=True).stdout
    x = (np.arange(162, dtype=np.float32) % 7 - 3).reshape(1, 2, 9, 9)
    assert_close([np.frombuffer(written, np.float32)[None]], oracle(model, {"x": x}))
    assert (tmp_path / "main").stat().st_size < 48 * 1024


def test_two_models_link_into_one_program_and_keep_to_their_arenas(tmp_path):
    g = Graph()
    rows = g.Gather(np.arange(40, dtype=np.float32).reshape(10, 4), g.input("ids", ["batch"], np.int64))
    wide = g.MatMul(g.MatMul(rows, np.ones((4, 50), np.float32)), np.ones((50, 3), np.float32))
    assert compile_to(tmp_path / "a.o", g.model(wide), "--prefix=first", "--dim=batch=2..32").exit_code == 0

    g, body = Graph(), Graph()
    _, going, a, b = (body.input(*x) for x in [("i", [], np.int64), ("go", [], bool), ("a", [90]), ("b", [90])])
    fibonacci = body.graph(body.Identity(going), body.Identity(b), body.Add(a, b))
    x = g.input("x", [90])
    last, _ = g.Loop(g.input("trips", [], np.int64), None, g.Sub(x, x), x, body=fibonacci, outputs=2)
    assert compile_to(tmp_path / "2nd.o", g.model(last)).exit_code == 0

    run_c(
        tmp_path,
        """
        static char memory[1 << 20];
        memset(memory, 0x55, sizeof memory);
        char *arena = memory + 1;
        first_error error;
        int64_t ids[33] = {9}, count[1], dims[2];
        float y[96], x[90] = {1, 2};
        #define FIRST(capacity, bytes) first_run(ids, count, y, capacity, dims, arena, bytes, &error)
        for (*count = 2; *count <= 32; ++*count) {
            CHECK(!FIRST(96, FIRST_ARENA_BYTES) && dims[0] == *count && dims[1] == 3);
            CHECK(y[0] == 50 * 150 && y[3 * *count - 1] == 50 * 6);
        }
        for (size_t i = FIRST_ARENA_BYTES; i < 100000; i++) CHECK(arena[i] == 0x55);
        REFUSED(FIRST(96, FIRST_ARENA_BYTES), FIRST_BAD_INPUT, "of 33 on axis 0, but the model was compiled for batch");
        *count = -5;
        REFUSED(FIRST(96, FIRST_ARENA_BYTES), FIRST_BAD_INPUT, "extent of -5");
        *count = 32;
        REFUSED(FIRST(96, FIRST_ARENA_BYTES * 9 / 10), FIRST_OUT_OF_MEMORY, "the arena is too small");
        REFUSED(FIRST(95, FIRST_ARENA_BYTES), FIRST_BUFFER_TOO_SMALL, "needs 384 bytes, but its buffer holds 380");
        ids[7] = -1234567890123;
        REFUSED(FIRST(96, FIRST_ARENA_BYTES), FIRST_BAD_INPUT, "-1234567890123");
        REFUSED(first_run(NULL, count, y, 96, dims, arena, 0, &error), FIRST_BAD_INPUT, "in_ids is null");

        int64_t trips = 20;
        CHECK(!model_2nd_run(x, &trips, y, arena, MODEL_2ND_ARENA_BYTES, NULL) && y[0] == 6765 && y[1] == 2 * 6765);
        trips = 100000;
        CHECK(!model_2nd_run(x, &trips, y, arena, MODEL_2ND_ARENA_BYTES, NULL) && MODEL_2ND_ARENA_BYTES < 8192);
        """,
    )
    assert call(tool("nm", HERE), "-gj", tmp_path / "a.o").split() == ["first_run", "first_run_on"]


def test_without_bounds_the_caller_chooses_the_arena(tmp_path):
    g = Graph()
    result = compile_to(tmp_path / "net.o", g.model(g.ReduceSum(g.NonZero(g.input("x", ["n"])), keepdims=0)))
    assert "no bound" in result.output and "NET_ARENA_BYTES" not in (tmp_path / "net.h").read_text()
    run_c(
        tmp_path,
        """
        static char arena[4096];
        float x[] = {0, 1, 0, 1, 1};
        int64_t dims[] = {5}, sum;
        CHECK(!net_run(x, dims, &sum, arena, sizeof arena, NULL) && sum == 8);
        """,
    )


def test_a_models_names_stay_out_of_the_c(tmp_path):
    g, names = Graph(), ["*/ #error\n??/", "int", "a.b", "A/B", "a_b_dims", "é"]
    model = g.model(g.Sum(*(g.input(name, ["*/ #error \\\n"]) for name in names)))
    assert compile_to(tmp_path / "net.o", model).exit_code == 0
    assert len(set(re.findall(r"const float \*in\w*", (tmp_path / "net.h").read_text()))) == len(names)
    for compiler, language in (("gcc", "c"), ("g++", "c++")):
        call(tool(compiler), "-Wall", "-Wpedantic", "-Werror", "-fsyntax-only", "-x", language, tmp_path / "net.h")


def test_a_kiln_keeps_to_its_bounds_too(tmp_path):
    g = Graph()
    compile_to(tmp_path / "net.kiln", g.model(g.Neg(g.input("x", ["n", "m"]))), "--dim=n=1..4", "--dim=m=2")
    model = tensorkiln.load(tmp_path / "net.kiln")
    assert_close(list(model.run({"x": normal(4, 2)}).values()), [-normal(4, 2)])
    for size in (0, 5):
        with pytest.raises(tensorkiln.Error, match=rf"'x' has an extent of {size} on axis 0.* n=1\.\.4"):
            model.run({"x": normal(size, 2)})


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("net.o", [], "compile a .kiln"),
        ("net.o", ["--prefix=a-b"], "must be a letter"),
        ("net.o", ["--target=aarch64", "--target=armv7"], "one target"),
        ("net.h", ["--emit=object"], "names the object file"),
        ("net.kiln", ["--prefix=net"], "needs --emit object"),
        ("net.kiln", ["--dim=n=4..1"], "from a low size to a high one"),
        ("net.kiln", ["--dim=n=1.."], "NAME=LOW..HIGH"),
        ("net.kiln", ["--dim=m=1..4"], "the open dims are ['n']"),
    ],
)
def test_what_cannot_be_written_is_refused(tmp_path, name, options, message):
    g = Graph()
    result = compile_to(tmp_path / name, g.model(g.SequenceConstruct(g.input("x", ["n"]))), *options)
    assert result.exit_code == 1 and message in result.output
    assert [path.name for path in tmp_path.iterdir()] == ["net.onnx"]


def test_a_dash_is_standard_output_and_never_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written = compile_to(tmp_path / "net.kiln", small_cnn(), "--precision=high")
    assert re.search(r"net.kiln' \([\d.]+ kB\)", written.output)
    assert "conv" in CliRunner().invoke(main, ["compile", "net.onnx", "--emit=graph", "-o", "-"]).stdout.lower()
    assert "is not text" in CliRunner().invoke(main, ["compile", "net.onnx", "-o", "-"]).output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.kiln", "net.onnx"]
