"""Loading where memory that was written may never be run, as under systemd's MemoryDenyWriteExecute."""

import subprocess
import sys

import pytest
import tensorkiln
from devices import HERE, call, program
from support import Graph


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    g = Graph()
    path = tmp_path_factory.mktemp("hardened") / "model.kiln"
    tensorkiln.compile(g.model(g.Neg(g.input("x", [1])))).save(path)
    return path


@pytest.mark.linux
def test_a_model_runs_under_the_kernels_own_ban(saved):
    script = """if True:
        import ctypes, sys
        PR_SET_MDWE = 65
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (1, 0, 0, 0))):
            sys.exit("unknown")
        import numpy, tensorkiln
        print(*tensorkiln.load(sys.argv[1]).run({"x": numpy.float32([2])}).values())
    """
    done = subprocess.run([sys.executable, "-c", script, saved], capture_output=True, text=True)
    if done.stderr == "unknown\n":
        pytest.skip("no hardware: needs Linux 6.3")
    assert done.stdout == "[-2.]\n", done.stderr


@pytest.mark.parametrize(("refusals", "said"), [(0, "ran -2"), (1, "ran -2"), (2, "--emit object")])
def test_each_way_to_map_code_is_tried_and_then_the_cause_is_named(saved, tmp_path, refusals, said):
    """A stand-in for the system refuses to make memory executable, and so many mappings of files."""
    (source := tmp_path / "refusing.c").write_text("""
        #define _POSIX_C_SOURCE 200809L
        #include <errno.h>
        #include <stdio.h>
        #include <stdlib.h>
        #include <sys/mman.h>
        #include "kiln.h"
        static int refusals;
        void *__real_mmap(void *, size_t, int, int, int, off_t);
        int __wrap_mprotect(void) { return errno = EPERM, -1; }
        void *__wrap_mmap(void *at, size_t size, int protection, int flags, int file, off_t offset) {
            if ((protection & PROT_EXEC) && refusals-- > 0) return errno = EPERM, MAP_FAILED;
            return __real_mmap(at, size, protection, flags, file, offset);
        }
        int main(int count, char **arguments) {
            refusals = atoi(arguments[count - 1]);
            kiln_model *model;
            kiln_error error;
            if (kiln_open(arguments[1], 0, &model, &error)) return puts(error.message) < 0;
            kiln_value input = kiln_tensor(KILN_FLOAT32, 1, (int64_t[]){1}, (float[]){2}), output = {0};
            if (!kiln_run(kiln_context_new(model, 1), &input, &output, NULL)) printf("ran %g", *(float *)output.data);
        }
    """)
    assert said in call(program(source, HERE, "-Wl,--wrap=mmap,--wrap=mprotect"), saved, refusals)
