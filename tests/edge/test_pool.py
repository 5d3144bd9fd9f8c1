"""The pool of threads, and how many of them a run takes by default."""

import pytest
from devices import HERE, SOURCES, call, program
from support import require_tool


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_runs_share_the_pool_under_sanitizers(sanitizers):
    checks = program(SOURCES / "pool_checks.c", HERE, f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all")
    assert call(require_tool("setarch"), "-R", checks) == "passed\n"


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    source = tmp_path_factory.mktemp("cores") / "cores.c"
    source.write_text("""
        #include <stdio.h>
        #include <stdlib.h>
        int kiln_performance_cores(const char *, const _Bool *);
        int main(int count, char **arguments) {
            _Bool is_allowed[1024] = {0};
            for (int i = 2; i < count; i++) is_allowed[atoi(arguments[i])] = 1;
            printf("%d", kiln_performance_cores(arguments[1], is_allowed));
        }
    """)
    return program(source)


SMT = {"siblings": ["0,4", "1,5", "2,6", "3,7"] * 2}
HYBRID = {"siblings": ["0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"], "atoms": "4,5-7"}


@pytest.mark.parametrize(
    ("machine", "allowed", "cores"),
    [
        (SMT, range(8), 4),
        (SMT, [1, 5], 1),
        (SMT, [4, 5, 6], 3),
        (HYBRID, range(8), 2),
        (HYBRID, [5, 6, 7], 3),
        ({"capacities": [414] * 4 + [1024] * 4}, range(8), 4),
        ({"capacities": [280] * 3 + [855] * 4 + [1024]}, range(8), 5),
        ({}, range(6), 6),
    ],
)
def test_the_default_is_a_thread_for_each_physical_performance_core(tmp_path, counter, machine, allowed, cores):
    files = {f"system/cpu/cpu{n}/topology/thread_siblings_list": x for n, x in enumerate(machine.get("siblings", []))}
    files |= {f"system/cpu/cpu{n}/cpu_capacity": x for n, x in enumerate(machine.get("capacities", []))}
    files |= {"cpu_atom/cpus": machine["atoms"]} if "atoms" in machine else {}
    for name, text in files.items():
        path = tmp_path / "sys/devices" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert int(call(counter, tmp_path, *allowed)) == cores
