"""kiln.h, and the sources that `tensorkiln runtime` writes."""

import functools
import os
import re

import numpy as np
import pytest
import tensorkiln
from click.testing import CliRunner
from devices import HERE, SOURCES, call, counting_loop, emulator, program, runtime_folder, runtime_object, tool
from support import Graph, require_tool
from tensorkiln.cli.main import main

COUNTING = "-Wl,--wrap=malloc,--wrap=calloc,--wrap=mmap"


@functools.cache
def compiled(target="host"):
    """It has an arena, a loop, a sequence and a size that depends on data."""
    g, body = Graph(), Graph()
    _, going, state = body.input("trip", [], np.int64), body.input("going", [], bool), body.input("state", ["n", 256])
    x = g.input("x", ["n", 256])
    y = g.Loop(np.int64(4), None, x, body=body.graph(body.Identity(going), body.Add(state, 0.25)))
    items = g.SequenceConstruct(g.MatMul(g.MatMul(y, np.eye(256, dtype=np.float32)), np.eye(256, dtype=np.float32)), x)
    return tensorkiln.compile(g.model(g.SequenceAt(items, 0), g.NonZero(x)), target=target)


def saved(folder, target):
    compiled(target).save(folder / "model.kiln")
    tensorkiln.compile(counting_loop(), target=target).save(folder / "counter.kiln")
    return folder / "model.kiln", folder / "counter.kiln"


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_api_under_sanitizers(tmp_path, sanitizers):
    checks = program(SOURCES / "api_checks.c", HERE, f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", COUNTING)
    # Older sanitizers cannot start under the wider address randomisation of newer kernels.
    assert call(require_tool("setarch"), "-R", checks, *saved(tmp_path, "host")) == "passed\n"


@pytest.mark.long
@pytest.mark.parametrize(("target", "architecture"), [("aarch64", "aarch64"), ("armv7", "arm")])
def test_the_api_on_arm(tmp_path, target, architecture):
    checks = program(SOURCES / "api_checks.c", architecture, COUNTING)
    assert call(*emulator(architecture), checks, *saved(tmp_path, target)) == "passed\n"


def test_cmake_builds_it_into_a_cpp_project(tmp_path):
    assert CliRunner().invoke(main, ["runtime", "-o", str(tmp_path / "kiln")]).exit_code == 0
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(app CXX)\nadd_subdirectory(kiln)\nadd_executable(app app.cpp)\n"
        "target_compile_options(app PRIVATE -Wall -Wextra -Wpedantic -Werror)\ntarget_link_libraries(app kiln)\n"
    )
    (tmp_path / "app.cpp").write_text(
        '#include <cstdio>\n#include "kiln.h"\nint main(int, char **paths) {\n    kiln_model *model;\n'
        "    return kiln_open(paths[1], 0, &model, nullptr) || std::puts(kiln_input_port(model, 0)->name) < 0;\n}\n"
    )
    require_tool("c++")
    call(require_tool("cmake"), "-S", tmp_path, "-B", tmp_path / "build")
    call("cmake", "--build", tmp_path / "build")
    compiled().save(tmp_path / "model.kiln")
    assert call(tmp_path / "build/app", tmp_path / "model.kiln") == "x\n"
    assert call(tmp_path / "build/kiln/kiln-run", "--help").startswith("usage")

    refusal = CliRunner().invoke(main, ["runtime", "-o", str(tmp_path)])
    assert refusal.exit_code == 1 and "another project's CMakeLists.txt" in refusal.output


def test_the_runtime_is_small_and_names_only_its_own(tmp_path):
    gcc, library = tool("gcc", "aarch64"), tmp_path / "libkiln.so"
    call(gcc, "-O2", "-fPIC", "-shared", "-s", "-Wl,-z,max-page-size=4096", runtime_folder() / "kiln.c", "-o", library)
    assert library.stat().st_size <= 64 * 1024
    names = call(tool("nm", "aarch64"), "-gj", "--defined-only", runtime_object("aarch64")).split()
    assert names and all(name.startswith("kiln_") for name in names)


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    source = tmp_path_factory.mktemp("counter") / "counter.c"
    source.write_text(
        "#include <stdio.h>\nint kiln_cpu_quota(const char *), kiln_core_count(void);\n"
        'int main(int n, char **root) { printf("%d", n > 1 ? kiln_cpu_quota(root[1]) : kiln_core_count()); }\n'
    )
    return program(source)


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000", "cpu.max": "900000 100000"}, 3),
        ("0::/a", {"a/cpu.max": "1000 100000"}, 1),
        ("0::/a", {"a/cpu.max": "max 100000", "b/cpu.max": "100000 100000"}, None),
        ("4:cpu,cpuacct:/docker/1f", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("3:cpuset:/a\nnonsense", {"cpu/a/cpu.cfs_quota_us": "100000", "cpu/a/cpu.cfs_period_us": "100000"}, None),
        ("0::/", {"cpu.max": "100000"}, None),
    ],
)
def test_the_quota_is_the_tightest_of_the_control_groups(tmp_path, counter, groups, files, cpus):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert int(call(counter, tmp_path)) == (cpus or 2**31 - 1)


def test_the_default_thread_count_follows_affinity(counter):
    assert call(require_tool("taskset"), "-c", min(os.sched_getaffinity(0)), counter) == "1"


@pytest.mark.linux
def test_mapped_weights_are_shared_and_ask_for_huge_pages(tmp_path):
    if not os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        pytest.skip("no hardware: needs Linux with huge pages")
    compiled().save(tmp_path / "model.kiln")
    model = tensorkiln.load(tmp_path / "model.kiln")
    with open("/proc/self/smaps") as maps:
        mapping = re.search(rf"(r\S+) .* {re.escape(str(tmp_path))}/model.kiln\n(?s:.*?)VmFlags:(.*)", maps.read())
    assert model and mapping[1] == "r--s" and "hg" in mapping[2].split()
