"""What the runtime asks of the driver, and what it says when the driver cannot serve it."""

import ctypes.util
import gc
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorkiln
from click.testing import CliRunner
from stand_in.models import TARGET, counting, package_of
from support import Graph, assert_close, normal, run
from tensorkiln import Error
from tensorkiln.cli.commands.compile import command
from tensorkiln.targets.cuda import assembler

WIDTH = 20
WEIGHT_BYTES = 3 * 128


def layers():
    g = Graph()
    x = g.input("x", ["n", WIDTH])
    for seed in range(3):
        x = g.Softmax(g.Mul(x, normal(WIDTH, seed=seed)), axis=seed % 2)
    return g.model(x)


MODEL, FEEDS = layers(), {"x": normal(3, WIDTH)}


def assert_works(compiled, feeds=FEEDS):
    assert_close(list(compiled.run(feeds).values()), run(MODEL, feeds))


def python(script, *arguments):
    return subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True, check=False
    )


def test_a_repeated_run_is_one_graph_and_one_wait_even_at_another_size(gpu):
    compiled, runs = tensorkiln.compile(MODEL, target=TARGET), []
    for rows, seed in ((3, 0), (3, 1), (3, 2), (2, 0), (3, 3)):
        with counting(gpu) as counts:
            assert_works(compiled, {"x": normal(rows, WIDTH, seed=seed)})
        runs.append(counts)
    if gpu:
        first, *later = runs
        assert (first.launches, first.replays, first.uploaded) == (3, 0, WEIGHT_BYTES + FEEDS["x"].nbytes)
        assert {(x.launches, x.replays, x.waits, x.allocations) for x in later} == {(0, 1, 1, 0)}
        assert [x.updated_nodes for x in later] == [0, 0, 3, 3]
        assert later[0].uploaded == later[0].downloaded == FEEDS["x"].nbytes


def test_launches_go_one_by_one_where_there_is_no_memory_for_a_graph(driver):
    compiled = tensorkiln.compile(MODEL, target=TARGET)
    assert_works(compiled)
    with counting(driver) as counts:
        driver.settings.memory = driver.counts.bytes
        assert_works(compiled)
    assert (counts.launches, counts.replays) == (3, 0)


def test_another_thread_may_synchronize_the_context_at_any_time(library):
    compiled, done = tensorkiln.compile(MODEL, target=TARGET), threading.Event()
    expected = compiled.run(FEEDS)

    def synchronize():
        library.cuDevicePrimaryCtxRetain(ctypes.byref(context := ctypes.c_void_p()), 0)
        library.cuCtxPushCurrent_v2(context)
        while not done.wait(1e-4):
            assert library.cuCtxSynchronize() == 0

    with ThreadPoolExecutor(1) as threads:
        other = threads.submit(synchronize)
        try:
            for _ in range(20):
                assert_close([*compiled.run(FEEDS).values()], [*expected.values()], 0)
        finally:
            done.set()
        other.result()


def test_a_shape_that_the_host_has_needs_no_wait(gpu):
    g = Graph()
    reshaped = g.Reshape(g.Neg(g.input("x", ["n"])), g.input("shape", [2], np.int64))
    compiled, feeds = tensorkiln.compile(g.model(reshaped), target=TARGET), {"x": normal(6), "shape": [3, -1]}
    compiled.run(feeds)
    with counting(gpu) as counts:
        assert_close(compiled.run(feeds)[reshaped], -normal(6).reshape(3, 2))
    assert not gpu or counts.waits == 1


def test_threads_share_the_weights_and_everything_is_given_back(gpu):
    with counting(gpu) as overall:
        compiled = tensorkiln.compile(MODEL, target=TARGET)
        with counting(gpu) as counts, ThreadPoolExecutor(3) as threads:
            results = list(threads.map(lambda n: compiled.run({"x": normal(n, WIDTH)}), range(1, 13)))
        assert not gpu or (counts.modules, counts.uploaded) == (1, WEIGHT_BYTES + 78 * WIDTH * 4)
        compiled = None
    assert not gpu or (overall.bytes, overall.modules) == (0, 0)
    on_cpu = tensorkiln.compile(MODEL)
    for n, result in enumerate(results, 1):
        assert_close([*result.values()], [*on_cpu.run({"x": normal(n, WIDTH)}).values()])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    pytest.importorskip("numba_cuda", reason="needs the extra `cuda`")
    tensorkiln.compile(MODEL, target="cuda:sm_80,sm_87,sm_90").save(
        path := tmp_path_factory.mktemp("cuda") / "model.kiln"
    )
    return path


@pytest.mark.parametrize(
    ("architecture", "version", "image"),
    [(80, 12000, "sm_80"), (87, 12020, "sm_87"), (89, 12020, "sm_80"), (90, 13000, "sm_90"), (120, 12000, "ptx")],
)
def test_each_gpu_takes_its_image(driver, saved, architecture, version, image):
    driver.settings.architecture, driver.settings.version = architecture, version
    if version < assembler._driver_version():  # Machine code from a later toolkit is passed over.
        image = "ptx"
    driver.ptx_of_cubin = package_of(MODEL, "cuda:sm_80").ptx()
    assert_works(tensorkiln.load(saved))
    assert driver.loaded == image


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"version": 11080, "architecture": 80}, "supports CUDA 11.8, but the model needs CUDA 12.0; update"),
        ({"gpus": 0}, "finds no GPU"),
        ({"architecture": 61}, "is sm_61, but the model needs sm_80 or newer; use a newer GPU"),
        ({"architecture": 75}, "is sm_75, but the model needs sm_80 or newer; compile it for this GPU"),
        ({"memory": 100}, "out of GPU memory: the weights need 384 bytes"),
    ],
)
def test_a_gpu_that_cannot_serve_is_explained(driver, saved, settings, message):
    gc.collect()
    for name, value in settings.items():
        setattr(driver.settings, name, value + driver.counts.bytes * (name == "memory"))
    model = tensorkiln.load(saved)
    with pytest.raises(Error, match=message):
        model.run(FEEDS)
    driver.reset()
    assert_works(model)


def test_memory_that_runs_out_is_explained_and_idle_memory_is_given_up_first(driver, saved):
    model = tensorkiln.load(saved)
    assert_works(model, {"x": normal(500, WIDTH)})
    gc.collect()
    driver.settings.memory = driver.counts.bytes
    with pytest.raises(Error, match=r"out of GPU memory: the run needs \d+ more bytes; try smaller inputs"):
        model.run({"x": normal(5000, WIDTH)})
    for rows in (500, 400, 300, 500):
        assert_works(model, {"x": normal(rows, WIDTH)})


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="no hardware lacks a driver here")
def test_no_driver_is_explained_and_running_needs_no_compiler(saved):
    script = f"""import sys, numpy, tensorkiln
try:
    tensorkiln.load(sys.argv[1]).run({{"x": numpy.zeros((1, {WIDTH}), "f4")}})
except tensorkiln.Error as error:
    print(error, {{"numba", "llvmlite", "onnx"}}.isdisjoint(sys.modules))"""
    assert (
        "there is no NVIDIA driver (libcuda.so.1); install one, or compile the model for 'host' True"
        in python(script, saved).stdout
    )


@pytest.mark.parametrize("target", ["cuda:", "cuda:sm_61", "cuda:80", "cuda:sm_75,tf32", ["cuda", "host"]])
def test_bad_targets_are_refused(target):
    with pytest.raises(Error, match=r"unknown option|no TF32|goes alone"):
        tensorkiln.compile(MODEL, target=target)


def test_strings_are_refused_when_compiling():
    g = Graph()
    text = g.Cast(g.Relu(g.input("x", [2])), to=8, name="spell")
    with pytest.raises(Error, match=r"does not work on strings.*spell.*compile it for 'host'"):
        tensorkiln.compile(g.model(text), target="cuda")


def test_the_command_writes_one_module_of_ptx(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL.SerializeToString())
    arguments = [str(tmp_path / "model.onnx"), "--target", "cuda", "--emit", "ptx", "-o", str(tmp_path / "model.ptx")]
    assert CliRunner().invoke(command, arguments).exit_code == 0
    ptx = (tmp_path / "model.ptx").read_text()
    assert ptx == package_of(MODEL, "cuda").ptx() and ptx.count(".version") == 1


def test_a_host_read_of_gpu_memory_would_be_caught(driver):
    script = """import ctypes, sys
driver, address = ctypes.CDLL(sys.argv[1]), ctypes.c_uint64()
(ctypes.c_int64 * 4).in_dll(driver, "settings")[3] = 8
(ctypes.c_int64 * 4).in_dll(driver, "settings")[2] = 1
assert driver.cuInit(0) == driver.cuCtxPushCurrent_v2(1) == 0
assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(8)) == 0
ctypes.c_char.from_address(address.value).value"""
    assert python(script, driver.path).returncode in (-signal.SIGSEGV, -signal.SIGBUS)


@pytest.mark.parametrize(
    ("old", "new", "violation"),
    [
        (r"bar\.sync\s+0;", "", "races with another on shared byte"),
        (r"(st\.global\.f32\s+\[%rd\d+)\]", r"\1+4096]", "out of bounds"),
        (r"\.maxntid 256", ".maxntid 128", "blocks of 256 threads"),
    ],
)
def test_the_stand_in_catches_a_broken_kernel(driver, old, new, violation):
    g = Graph()
    model = g.model(g.ReduceSum(g.input("x", [600])))
    driver.settings.architecture, driver.ptx_of_cubin = 80, re.sub(old, new, package_of(model).ptx())
    with pytest.raises(Error, match=violation):
        run(model, {"x": normal(600)}, target=TARGET)
    driver.reset()


@pytest.mark.parametrize(
    ("old", "new", "violation"),
    [
        (r"cp\.async\.wait_group 1;", "cp.async.wait_group 2;", "before its cp.async is waited for"),
        (r"(ldmatrix.*\[%r\d+)\]", r"\1+8]", "ldmatrix is given a bad row"),
    ],
)
def test_the_stand_in_catches_a_broken_pipeline(driver, old, new, violation):
    g = Graph()
    model = g.model(g.MatMul(g.input("x", [19, 136], np.float16), normal(136, 70, dtype=np.float16)))
    driver.settings.architecture, driver.ptx_of_cubin = 80, re.sub(old, new, package_of(model).ptx())
    with pytest.raises(Error, match=violation):
        run(model, {"x": normal(19, 136, dtype=np.float16)}, target=TARGET)
    driver.reset()


@pytest.mark.parametrize("lost_bit", [4, 2048], ids=["in a block", "between blocks"])
def test_the_stand_in_catches_a_race_in_global_memory(driver, lost_bit):
    g = Graph()
    model = g.model(g.Neg(g.input("x", [1024])))
    broken = re.sub(r"st\.global\.f32\s+\[(%rd\d+)\]", rf"and.b64 \1, \1, {~lost_bit};\n\g<0>", package_of(model).ptx())
    driver.settings.architecture, driver.ptx_of_cubin = 80, broken
    with pytest.raises(Error, match="races with another on global byte"):
        run(model, {"x": normal(1024)}, target=TARGET)
    driver.reset()
