"""Code for other CPUs, run by the C runtime under qemu-user."""

import functools
from dataclasses import replace

import numpy as np
import onnx
import pytest
import tensorkiln
from devices import Device, Refusal, file_of, require_host
from support import Graph, assert_close, normal, oracle
from tensorkiln.api.compilation import Compilation
from tensorkiln.runtime import format
from tensorkiln.runtime.abi import Status
from tensorkiln.runtime.model import Model
from tensorkiln.targets.cpu.machines import MACHINES
from tensorkiln.targets.cpu.target import CpuTarget


@functools.cache
def network():
    """Has a kernel of each template, with extents that are open and that fill no tile."""
    g = Graph()
    x = g.Relu(g.Conv(g.input("image", ["n", 3, 21, 19]), normal(32, 3, 3, 3) / 5, normal(32), pads=[1] * 4))
    x = g.Conv(x, normal(35, 32, 3, 3) / 17, pads=[1] * 4)
    x = g.MaxPool(g.Conv(x, normal(35, 1, 3, 3) / 3, group=35, pads=[1] * 4), kernel_shape=[2, 2], strides=[2, 2])
    tokens = g.Transpose(g.Reshape(x, [0, 35, -1]), perm=[0, 2, 1])
    q = g.Gelu(g.MatMul(g.LayerNormalization(tokens, normal(35)), normal(35, 23) / 6))
    mixed = g.MatMul(g.Softmax(g.MatMul(q, g.Transpose(q, perm=[0, 2, 1]))), q)
    return g.model(mixed, g.Tanh(g.ReduceMean(g.Gather(mixed, g.input("rows", ["k"], np.int64), axis=1), [1])))


FEEDS = [{"image": normal(n, 3, 21, 19), "rows": np.array([5, -1, 0][:n])} for n in (1, 3)]


@functools.cache
def compiled(target):
    return tensorkiln.compile(network(), target=target)


def assert_same_bits(actual, expected):
    assert [x.tobytes() for x in actual] == [x.tobytes() for x in expected]


@pytest.mark.parametrize(("target", "cpu"), [("aarch64", "cortex-a53"), ("neoverse-v1", "max")])
def test_aarch64_gives_the_bits_of_x86(target, cpu):
    require_host(MACHINES["x86-64-v3"])
    with Device("aarch64", cpu) as device:
        for feeds in FEEDS:
            outputs = device.run(compiled(target), feeds)
            assert_close(outputs, oracle(network(), feeds), 1e-4)
            assert_same_bits(outputs, compiled("x86-64-v3").run(feeds).values())


@pytest.mark.parametrize(("target", "cpu"), [("cortex-a76", "cortex-a76"), ("neoverse-v1", "max")])
def test_medium_precision_multiplies_halves_on_arm(target, cpu):
    """In float16 on the first, and with `bfmmla` on the second."""
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", ["n", 64, 9, 7]), normal(70, 64, 3, 3) / 24, strides=[2, 2]))
    model = g.model(g.MatMul(g.Flatten(x), normal(840, 50)))
    feeds = {"x": normal(5, 64, 9, 7) * np.float32([1, 1e-12, 1e12, 0, 1]).reshape(5, 1, 1, 1)}
    with Device("aarch64", cpu) as device:
        (actual,) = device.run(tensorkiln.compile(model, target=target, precision="medium"), feeds)
    (expected,) = oracle(model, feeds)
    assert not actual[3].any()
    for row in (0, 1, 2, 4):
        assert 1e-5 < np.linalg.norm(actual[row] - expected[row]) / np.linalg.norm(expected[row]) < 1e-2


@pytest.mark.parametrize(
    ("target", "architecture", "cpu"), [("x86-64-v2", "x86_64", "Nehalem"), ("armv7", "arm", "cortex-a7")]
)
def test_older_cpus_agree_within_rounding(target, architecture, cpu):
    with Device(architecture, cpu) as device:
        for feeds in FEEDS:
            assert_close(device.run(compiled(target), feeds), oracle(network(), feeds), 1e-4)
        with pytest.raises(Refusal, match=r"Gather.*\b900\b"):
            device.run(compiled(target), FEEDS[0] | {"rows": np.array([900])})


def test_the_schedules_of_avx512_give_the_bits_of_avx2():
    """qemu has no AVX-512, so LLVM splits its vectors for AVX2."""
    require_host(narrow := MACHINES["x86-64-v3"])
    machine = replace(MACHINES["x86-64-v4"], cpu=narrow.cpu, processor=narrow.processor)
    model = Compilation(network(), CpuTarget(machine)).model()
    for feeds in FEEDS:
        assert_same_bits(model.run(feeds).values(), compiled("x86-64-v3").run(feeds).values())


def test_armv7_does_without_a_library_what_it_has_no_instructions_for():
    rng = np.random.default_rng(0)
    wide = rng.integers(-(2**63), 2**63, 300) >> rng.integers(0, 64, 300)
    halfway = [2**60 + 2**36 + 1, -(2**60 + 2**36 + 1), 2**53 + 1, -(2**52) - 1, 2**52 + 2**28 + 1, -(2**63), 1]
    a = np.concatenate([halfway, wide])
    feeds = {"a": a, "b": rng.permutation(a) | 1, "x": np.concatenate([a / 8, [0.5, 1.5, -2.5, -0.3, -0.0, 2.0**52]])}
    g = Graph()
    a, b, x = (g.input(name, [name], value.dtype) for name, value in feeds.items())
    pairs = [(g.Cast(a, to=code), g.Cast(b, to=code)) for code in (6, 7, 12, 13)]
    floats = [x, g.Cast(x, to=1)]
    model = g.model(
        *(op(*pair) for pair in pairs for op in (g.Div, g.Mod)),
        *(g.Cast(pair[0], to=code) for pair in pairs[1::2] for code in (1, 11)),
        *(g.Cast(x, to=7) for x in floats),
        *(g.Cast(g.Abs(x), to=13) for x in floats),
        *(op(x) for x in floats for op in (g.Floor, g.Ceil, g.Round)),
    )
    with Device("arm", "cortex-a7") as device:
        outputs = device.run(tensorkiln.compile(model, target="armv7"), feeds)
    assert_same_bits(outputs, tensorkiln.compile(model).run(feeds).values())


def test_armv7_reads_a_padded_row_from_its_start():
    g = Graph()
    model = g.model(g.Conv(g.input("x", [1, 1, 7, 5]), g.input("w", [1, 1, 3, 3]), pads=[1, 0, 1, 0], strides=[2, 2]))
    feeds = {"x": normal(1, 1, 7, 5), "w": normal(1, 1, 3, 3)}
    with Device("arm") as device:
        assert_close(device.run(tensorkiln.compile(model, target="armv7"), feeds), oracle(model, feeds))


@functools.cache
def telling(*names):
    """A file in which each target's image adds that target's position among all."""
    images = []
    for number, (name, machine) in enumerate(MACHINES.items()):
        if name in names:
            g = Graph()
            g.input("x", [], np.int64)
            g.nodes.append(onnx.helper.make_node("Add", ["x", g.constant(number)], ["y"]))
            compilation = Compilation(g.model("y"), CpuTarget(machine))
            assert compilation.program.weights.size == 0
            images.append(compilation.target.image(compilation.program.entry))
    facts = {"properties": {}, "target": ", ".join(names)}
    return Model(format.assemble(compilation.signature, facts, images, 0, lambda section: None), None)


@pytest.mark.parametrize(
    ("architecture", "cpu", "among", "best"),
    [
        ("x86_64", "Nehalem", MACHINES, "x86-64-v2"),
        ("x86_64", "max", MACHINES, "x86-64-v3"),
        ("x86_64", "max,-xsave", MACHINES, "x86-64-v2"),
        ("aarch64", "cortex-a35", MACHINES, "aarch64"),
        ("aarch64", "cortex-a53", MACHINES, "cortex-a53"),
        ("aarch64", "cortex-a72", MACHINES, "cortex-a72"),
        ("aarch64", "cortex-a76", MACHINES, "cortex-a76"),
        ("aarch64", "neoverse-n1", MACHINES, "neoverse-n1"),
        ("aarch64", "max", MACHINES, "neoverse-v1"),
        ("aarch64", "cortex-a76", ["neoverse-v1", "cortex-a53"], "cortex-a53"),
        ("arm", "cortex-a7", MACHINES, "armv7"),
    ],
)
def test_each_cpu_takes_its_best_image(architecture, cpu, among, best):
    with Device(architecture, cpu) as device:
        (position,) = device.run(telling(*among), {"x": np.int64(0)})
    assert list(MACHINES)[position] == best


@pytest.mark.parametrize(
    ("architecture", "cpu", "targets", "message"),
    [
        ("x86_64", "Nehalem", ["x86-64-v3", "armv7"], "needs x86-64-v3 or armv7, but this CPU is x86-64-v2"),
        ("x86_64", "max", ["x86-64-v4"], "needs x86-64-v4, but this CPU is x86-64-v3"),
        ("x86_64", "core2duo", ["x86-64-v2"], "this CPU is x86-64 without SSE4.2"),
        ("aarch64", "cortex-a72", ["cortex-a76"], "needs aarch64 with dotprod, but this CPU is aarch64;"),
        ("arm", "cortex-a9", ["armv7"], "without NEON and VFPv4"),
    ],
)
def test_a_cpu_that_can_run_no_image_says_so(architecture, cpu, targets, message):
    with Device(architecture, cpu) as device, pytest.raises(Refusal, match=message) as refusal:
        device.run(telling(*targets), {"x": np.int64(0)})
    assert refusal.value.status == Status.WRONG_CPU


def test_targets_share_the_weights_that_they_pack_alike():
    g, table, weights = Graph(), normal(4096, 64), normal(64, 4096)
    source = g.model(g.MatMul(g.Gather(table, g.input("ids", ["n"], np.int64)), weights))
    model = tensorkiln.compile(source, target=["x86-64-v2", "cortex-a53", "cortex-a76"])
    assert table.nbytes + 2 * weights.nbytes < len(file_of(model)) < table.nbytes + 2.5 * weights.nbytes
    feeds = {"ids": np.arange(7)}
    for architecture, cpu in [("x86_64", "Nehalem"), ("aarch64", "cortex-a53"), ("aarch64", "cortex-a76")]:
        with Device(architecture, cpu) as device:
            assert_close(device.run(model, feeds), oracle(source, feeds))


@pytest.mark.parametrize("target", ["pentium", [], ["aarch64", 7], None])
def test_an_unknown_target_is_refused_with_the_known_ones(target):
    with pytest.raises(tensorkiln.Error, match="cortex-a53"):
        tensorkiln.compile(network(), target=target)
