"""Each CPU's way to multiply bytes, against exact integer arithmetic. Other CPUs run under qemu-user."""

import contextlib
import re
from dataclasses import replace

import numpy as np
import pytest
import tensorkiln
from devices import HERE, Device, require_host
from numpy.lib.stride_tricks import sliding_window_view
from portable import runnable_here
from support import Graph
from tensorkiln.api.compilation import Compilation
from tensorkiln.targets.cpu.machines import MACHINES
from tensorkiln.targets.cpu.target import CpuTarget

AVX2 = MACHINES["x86-64-v3"]
# The instruction, and the emulator's architecture and CPU.
WAYS = {
    "x86-64-v3": ("vpmaddubsw", None),
    "x86-64-v3-vnni": ("vpdpbusd", None),
    "x86-64-v4-vnni": ("vpdpbusd", None),
    "aarch64": ("smlal", ("aarch64", "cortex-a53")),
    "cortex-a76": ("sdot", ("aarch64", "cortex-a76")),
    "neoverse-v1": ("usmmla", ("aarch64", "max")),
    "armv7": ("vmlal.s16", ("arm", "cortex-a7")),
}


def extreme(dtype, *shape):
    return np.random.default_rng(shape).choice([0, 255, 255, 127, 128, 31], shape).astype(dtype)


def weights(dtype, share_of_extremes, *shape):
    """Two of 64 are the most that AVX2 can add."""
    rng = np.random.default_rng(shape)
    large, small = rng.choice([-128, 127, 65, -65], shape), rng.choice([64, -64, 0, 3, -9, 1, 0], shape)
    return (np.where(rng.random(shape) < share_of_extremes, large, small) + 128 * (dtype is np.uint8)).astype(dtype)


def convolution(x, w, stride):
    patches = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), w.shape[2:], (2, 3))
    return np.einsum("ncyxij,fcij->nfyx", patches[:, :, ::stride, ::stride], w)


def less(values, zero):
    return values.astype(np.int64) - zero


@contextlib.contextmanager
def compiled(model, target):
    """The listing of its kernels, and a function that runs it. No emulator has VNNI, so AVX2 may have to stand in."""
    machine, emulated = MACHINES[target], WAYS[target][1]
    if emulated is None and not machine.runs_here:
        require_host(AVX2)
        machine = replace(machine, cpu=AVX2.cpu, processor=AVX2.processor, features=AVX2.features)
        machine = replace(machine, microkernels=tuple(map(runnable_here, machine.microkernels)))
    compilation = Compilation(model, CpuTarget(machine))
    result = compilation.model()
    with Device(*emulated or (HERE,)) as device:
        yield compilation.listing("kernels"), lambda feeds: device.run(result, feeds)


@pytest.mark.parametrize("target", WAYS)
@pytest.mark.parametrize(
    ("a_zero", "b_type", "is_symmetric", "depth", "share"),
    [
        (np.uint8(201), np.int8, True, 256, 0.1),
        (np.int8(-7), np.uint8, False, 37, 0.01),
        pytest.param(np.uint8(0), np.int8, False, 1024, 0.01, marks=pytest.mark.long),
        pytest.param(np.int8(0), np.int8, True, 3, 0.002, marks=pytest.mark.long),
    ],
)
def test_matmul(target, a_zero, b_type, is_symmetric, depth, share):
    g, b = Graph(), weights(b_type, share, depth, 101)
    b_zero = extreme(b_type, 101) * (not is_symmetric)
    model = g.model(g.MatMulInteger(g.input("a", ["rows", depth], a_zero.dtype), b, a_zero, b_zero))
    with compiled(model, target) as (kernels, run):
        assert {name for name, _ in WAYS.values() if f" {name}(" in kernels} == {WAYS[target][0]}
        for a in (extreme(a_zero.dtype, rows, depth) for rows in (1, 4, 5, 29)):
            np.testing.assert_array_equal(*run({"a": a}), less(a, a_zero) @ less(b, b_zero))


@pytest.mark.parametrize("target", WAYS)
@pytest.mark.parametrize(
    ("x_zero", "w_zero", "channels", "stride"),
    [
        (np.uint8(77), np.uint8(131), 32, 2),
        pytest.param(np.int8(-128), np.int8(0), 18, 1, marks=pytest.mark.long),
        pytest.param(np.uint8(9), np.int8(5), 3, 2, marks=pytest.mark.long),
    ],
)
def test_convolution(target, x_zero, w_zero, channels, stride):
    g, w = Graph(), weights(type(w_zero), 0.1 if channels == 32 else 0.01, 21, channels, 3, 3)
    x = extreme(x_zero.dtype, 2, channels, 14, 17)
    source = g.input("x", x.shape, x.dtype)
    model = g.model(g.ConvInteger(source, w, x_zero, w_zero, pads=[1] * 4, strides=[stride] * 2))
    with compiled(model, target) as (_, run):
        np.testing.assert_array_equal(*run({"x": x}), convolution(less(x, x_zero), less(w, w_zero), stride))


@pytest.mark.parametrize("channels", [112, 116])
def test_winograd_is_exact_and_used_only_while_the_largest_result_fits(channels):
    w = np.repeat(np.int8([-128, 127] * 8), channels * 9).reshape(16, channels, 3, 3)
    w[5:] = extreme(np.int8, 11, channels, 3, 3)
    g, x = Graph(), np.stack([extreme(np.uint8, channels, 15, 18), np.full((channels, 15, 18), 255, np.uint8)])
    model = g.model(g.ConvInteger(g.input("x", x.shape, x.dtype), w, pads=[1] * 4))
    with compiled(model, "x86-64-v3") as (kernels, run):
        assert ("planes" in kernels) == (channels * 9 * 128 * 255 < 2**25)
        np.testing.assert_array_equal(*run({"x": x}), convolution(less(x, 0), less(w, 0), 1))


@pytest.mark.parametrize("is_constant", [True, False])
def test_weights_that_are_all_extreme_or_unknown(is_constant):
    g, a, b = Graph(), extreme(np.uint8, 7, 64), weights(np.int8, 1, 64, 21)
    model = g.model(
        g.MatMulInteger(g.input("a", a.shape, a.dtype), b if is_constant else g.input("b", b.shape, b.dtype))
    )
    (result,) = tensorkiln.compile(model).run({"a": a} | ({} if is_constant else {"b": b})).values()
    np.testing.assert_array_equal(result, less(a, 0) @ less(b, 0))


@pytest.mark.parametrize("target", WAYS)
def test_the_inner_loop_has_the_instruction_and_spills_nothing(target):
    g, instruction = Graph(), WAYS[target][0]
    model = g.model(g.MatMulInteger(g.input("a", [120, 512], np.uint8), weights(np.int8, 0, 512, 192)))
    text = Compilation(model, CpuTarget(MACHINES[target])).listing("asm")
    loops = re.findall(r"^(\.LBB\w+):.*\n((?:\s.*\n)*?)\t(?:j\w+|b\.?\w\w|cbn?z)\t(?:\w+, )?\1$", text, re.MULTILINE)
    body = max((body for _, body in loops), key=lambda body: body.count(instruction))
    assert body.count(instruction) >= 8 and not re.search(r"\[sp\b|%rsp", body)
    # The unsigned operand comes second to last, and is the one that is broadcast.
    spread = set(re.findall(r"broadcast\w+\t.*, (%\w+)", body))
    assert set(re.findall(r"vpdpbusd\t.*, (%\w+), %\w+$", body, re.MULTILINE)) <= spread


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantizing_a_nan_gives_0(dtype):
    g = Graph()
    values = g.QuantizeLinear(g.input("x", [None]), 0.5, dtype(3))
    model = g.model(g.DequantizeLinear(values, 0.5, dtype(3)))
    (result,) = tensorkiln.compile(model).run({"x": np.float32([np.nan, 1, np.inf])}).values()
    assert result.tolist() == [-1.5, 1, (np.iinfo(dtype).max - 3) / 2]
