"""Objects for each system, and what their headers promise: the check of the CPU, the stack and the pool."""

import struct

import numpy as np
import pytest
import tensorkiln
from click.testing import CliRunner
from devices import HERE, SOURCES, STRICT, call, emulator, require_host, tool
from support import Graph, normal, require_tool
from tensorkiln.cli.main import main
from tensorkiln.targets.bare.cpu_checks import cpu_check
from tensorkiln.targets.bare.systems import SYSTEMS
from tensorkiln.targets.cpu.machines import MACHINES

ROWS = 64


def network():
    """With several parallel loops, and a scratch for each thread."""
    g = Graph()
    rows = g.Gather(normal(50, 64), g.input("ids", [ROWS, 8], np.int64))
    weights = g.Softmax(g.MatMul(rows, g.Transpose(rows, perm=[0, 2, 1])))
    return g.model(g.Tanh(g.MatMul(g.MatMul(weights, rows), normal(64, 40) / 8)))


def compile_object(path, model, *options):
    path.with_suffix(".onnx").write_bytes(model.SerializeToString())
    arguments = ["compile", path.with_suffix(".onnx"), "--emit=object", "-o", path, *options]
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def build(folder, target, system, model=None):
    g = Graph()
    model = model or g.model(g.Tanh(g.MatMul(g.input("x", [7, 9]), normal(9, 20))))  # Its code has constants.
    result = compile_object(folder / "net.o", model, "--target", target, "--system", system)
    assert result.exit_code == 0, result.output
    return folder / "net.o"


@pytest.mark.parametrize(("target", "cpu"), [("cortex-a76", "arm64"), ("x86-64-v3", "x86_64")])
@pytest.mark.parametrize(("system", "platform"), [("macos", 1), ("ios", 2), ("ios-simulator", 7)])
def test_apples_objects_link_and_name_their_platform(tmp_path, target, cpu, system, platform):
    if (system, cpu) == ("ios", "x86_64"):
        result = compile_object(tmp_path / "net.o", network(), "--target", target, "--system", system)
        assert "does not run on x86-64-v3" in result.output and "ios-simulator" in result.output
        return
    build_version_command = 0x32
    assert struct.pack("<III", build_version_command, 24, platform) in build(tmp_path, target, system).read_bytes()
    linking = ["-flavor", "darwin", "-arch", cpu, "-platform_version", system, "14.0", "14.0", "-fatal_warnings"]
    call(
        require_tool("lld"),
        *linking,
        "-dylib",
        "-exported_symbol",
        "_net_run",
        "net.o",
        "-o",
        "net.dylib",
        cwd=tmp_path,
    )


@pytest.mark.parametrize("target", ["aarch64", "armv7", "x86-64-v2"])
def test_androids_object_links_for_16_kb_pages_and_keeps_branch_protection(tmp_path, target):
    protection = ["-z", "force-bti"] if target == "aarch64" else []
    linking = ["-shared", "--no-undefined", "--fatal-warnings", "-z", "text", "-z", "max-page-size=16384", *protection]
    call(require_tool("ld.lld"), *linking, build(tmp_path, target, "android"), "-o", tmp_path / "net.so")


@pytest.mark.parametrize("target", ["x86-64-v3", "aarch64"])
def test_windows_objects_link_with_no_library(tmp_path, target):
    linking = ["/dll", "/noentry", "/nodefaultlib", "/export:net_run", "/out:net.dll"]
    call(require_tool("lld-link"), *linking, build(tmp_path, target, "windows").name, cwd=tmp_path)


def test_two_windows_objects_with_the_same_constants_link_together(tmp_path):
    for name in "ab":
        assert (
            compile_object(tmp_path / f"{name}.obj", network(), "--target=x86-64-v4", "--system=windows").exit_code == 0
        )
    linking = ["/dll", "/noentry", "/nodefaultlib", "/export:a_run", "/export:b_run", "/out:both.dll"]
    call(require_tool("lld-link"), *linking, "a.obj", "b.obj", cwd=tmp_path)


def expected_digest(target):
    """As edge/pooled.c computes it."""
    ids = np.arange(ROWS * 8).reshape(ROWS, 8) % 50
    (y,) = tensorkiln.compile(network(), target=target, favor="size").run({"ids": ids}).values()
    return str(int(y.view(np.uint32).sum(dtype=np.uint32)))


@pytest.mark.parametrize("architecture", [HERE, "aarch64", "arm"], ids=["host", "aarch64", "arm"])
def test_a_pool_gives_the_same_bits_within_the_arena_and_the_stack(tmp_path, architecture):
    build(tmp_path, {HERE: "host", "aarch64": "cortex-a76", "arm": "armv7"}[architecture], "linux", network())
    compiling = [*STRICT, "-I.", "-static", "-pthread", SOURCES / "pooled.c", "net.o", "-o", "main"]
    call(tool("gcc", architecture), *compiling, cwd=tmp_path)
    digest = call(*emulator(architecture), tmp_path / "main").strip()
    assert architecture == "arm" or digest == expected_digest("host")


def test_windows_gives_the_same_bits_under_wine(tmp_path, wine):
    require_host(MACHINES["x86-64-v3"])
    build(tmp_path, "x86-64-v3", "windows", network())
    compiling = [*STRICT, "-I.", "-static", SOURCES / "pooled.c", "net.o", "-lpthread", "-o", "main.exe"]
    call(require_tool("x86_64-w64-mingw32-gcc"), *compiling, cwd=tmp_path)
    assert wine(tmp_path / "main.exe").strip() == expected_digest("x86-64-v3")


@pytest.mark.parametrize(
    ("architecture", "cpu", "best"),
    [
        ("x86_64", "core2duo", None),
        ("x86_64", "Nehalem", "x86-64-v2"),
        ("x86_64", "Haswell", "x86-64-v3"),
        ("aarch64", "cortex-a53", "aarch64"),
        ("aarch64", "cortex-a76", "neoverse-n1"),
        ("aarch64", "max", "neoverse-v1"),
        (HERE, None, "host"),
    ],
)
def test_a_header_knows_whether_the_cpu_runs_its_code(tmp_path, architecture, cpu, best):
    machines = [x for x in MACHINES.values() if x.processor.architecture_name == architecture]
    checks = [cpu_check(f"m{number}", machine, SYSTEMS["linux"]) for number, machine in enumerate(machines)]
    calls = "".join(f'printf("%d ", m{number}_runs_here());' for number in range(len(machines)))
    (tmp_path / "main.c").write_text("\n".join(["#include <stdio.h>", *checks, f"int main(void) {{ {calls} }}"]))
    call(tool("gcc", architecture), *STRICT, "-static", "main.c", "-o", "main", cwd=tmp_path)
    answers = call(*emulator(architecture, cpu), tmp_path / "main").split()
    running = [machine for machine, answer in zip(machines, answers, strict=True) if answer == "1"]
    if best == "host":
        assert running == [machine for machine in machines if machine.runs_here]
    else:
        assert [machine.cpu for machine in running[:1]] == ([MACHINES[best].cpu] if best else [])
