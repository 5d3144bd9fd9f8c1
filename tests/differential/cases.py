"""A seed's graph, its feeds, and the way in which it is compiled."""

import contextlib
import functools
import importlib
import re
from dataclasses import dataclass, replace

import llvmlite.binding as llvm
import numpy as np
import onnx
from checked import CheckedModel
from differential import steps_layers, steps_reducing, steps_spellings
from differential.growing import OPSET, SMALL, STEPS, Grower, Misfit
from differential.steps_elementwise import TYPES
from differential.steps_reducing import CHANNELS
from onnx import helper
from portable import runnable_here
from tensorkiln.api.compilation import Compilation, assemble
from tensorkiln.runtime.format import Image
from tensorkiln.runtime.precision import Precision
from tensorkiln.targets.cpu.machines import MACHINES
from tensorkiln.targets.cpu.target import CpuTarget
from tensorkiln.targets.llvm.functions import ENTRY
from tensorkiln.targets.llvm.linker import link
from tensorkiln.targets.registry import find_targets, host_target

for _family in ("moving", "flow"):
    importlib.import_module(f"differential.steps_{_family}")

# The steps that templates serve, each with a kind of kernel or of packed weights that it should give.
TEMPLATE_STEPS = {
    steps_reducing.matmul: "PlainPanels",
    steps_reducing.convolution: "PlainPanels",
    steps_reducing.depthwise_convolution: "conv",
    steps_reducing.pool: "pool",
    steps_spellings.wide_3x3: "OverflowLimit",
    steps_spellings.inverted_residual: "chain",
    steps_spellings.attention: "attention",
    steps_spellings.quantized_product: "matmul",
    steps_spellings.quantized_convolution: "conv",
    steps_spellings.integer_product: "matmul",
    steps_layers.integer_convolution: "conv",
}


@functools.cache
def _hasty_machine(processor):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    options = {"cpu": processor.name, "features": processor.features, "reloc": "pic", "codemodel": "small"}
    return llvm.Target.from_triple(processor.triple).create_target_machine(opt=0, **options)


class _HastyTarget(CpuTarget):
    """LLVM optimises nothing, which takes a fraction of the time."""

    def image(self, entry):
        machine = _hasty_machine(self.machine.processor)
        header = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
        # The fast instruction selector would fold a scalar's load into a blend, which reads 16 bytes.
        source = re.sub(r"= load (float|double),", r"= load volatile \1,", self.llvm(entry))
        module = llvm.parse_assembly(header + source, llvm.create_context())
        return Image(self.machine.cpu, self.machine.part, *link(machine.emit_object(module), ENTRY))


class _NaiveTarget(_HastyTarget):
    """Each primitive by its definition, one element at a time."""

    templates, is_vectorised = (), False

    def lower_anchor(self, group):
        return False

    def lower_routine(self, routine, operands):
        return routine.kernel


class _GpuModel:
    def __init__(self, compilation):
        self.program = compilation.target.program(compilation.graph)
        self._model = assemble(self.program, compilation.target, compilation.signature, {}, 1)

    def run(self, feeds, mode):
        return self._model.run(feeds)


@dataclass(frozen=True)
class Build:
    """`tiles` names the machine whose vectors and tiles are used, though always in this CPU's instructions.

    A small cache makes small products take the paths of large ones. With `optimised` off there is no fusion, no
    recognition, no template and no vector. `gpu` names a CUDA target, whose stand-in does its own checking.
    """

    optimised: bool = True
    llvm_optimises: bool = False
    tiles: str | None = None
    cache_bytes: int | None = None
    threads: int = 1
    precision: str = "highest"
    gpu: str | None = None

    def compile(self, model):
        if self.gpu:
            return _GpuModel(Compilation(model, *find_targets(self.gpu, precision=self.precision)))
        machine = host_target().machine
        if other := MACHINES.get(self.tiles):
            microkernels = tuple(map(runnable_here, other.microkernels))
            machine = replace(machine, vector_bytes=other.vector_bytes, microkernels=microkernels)
        machine = replace(machine, cache_bytes=self.cache_bytes or machine.cache_bytes)
        target = _NaiveTarget if not self.optimised else CpuTarget if self.llvm_optimises else _HastyTarget
        return CheckedModel(
            Compilation(model, target(machine, precision=Precision(self.precision)), fusion=self.optimised),
            self.threads,
        )


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    feeds: list
    builds: tuple = (Build(llvm_optimises=True), Build(optimised=False))


def subgraphs(node):
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def names_used_by(node):
    """Those that its subgraphs mention too."""
    inner = (name for graph in subgraphs(node) for x in graph.node for name in names_used_by(x))
    return {*node.input, *inner} - {""}


def assembled(nodes, inputs, initializers, outputs, feeds, builds):
    """A case of only what the outputs need."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.insert(0, node)
            needed |= names_used_by(node)
    inputs, initializers = ([x for x in items if x.name in needed] for items in (inputs, initializers))
    graph = helper.make_graph(kept, "case", inputs, [onnx.ValueInfoProto(name=x) for x in outputs], initializers)
    model = helper.make_model(graph, ir_version=11, opset_imports=[helper.make_opsetid("", OPSET)])
    return Case(model, [{x.name: feed[x.name] for x in inputs} for feed in feeds], builds)


def _first_input(g):
    dtype = np.dtype(g.pick(*TYPES) if g.theme is None or g.chance(0.15) else "float32")
    if g.theme == "image":
        sides = [g.extent((2, 3, 5, 6, 7, 8, 9, 13, 22), False) for _ in range(g.pick(0, 1, 1, 1, 1, 1, 2))]
        sides.append(g.extent((2, 3, 7, 8, 9, 12, 15, 16, 16, 17, 24, 33), False))
        return g.input([g.extent((1, 1, 2, 3)), g.pick(*CHANNELS), *sides], dtype)
    if g.theme == "tokens":
        batch = [g.extent(SMALL) for _ in range(g.pick(0, 1, 1, 2))]
        return g.input([*batch, g.extent(), g.pick(4, 8, 12, 17, 24, 32, 48, 70)], dtype)
    if g.chance(0.03):  # Long enough for threads to share one row.
        return g.input([g.extent((100, 8193, 40000))], dtype)
    shape = [g.extent() if axis < 2 else g.extent(SMALL) for axis in range(g.pick(0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5))]
    return g.input(g.rng.sample(shape, len(shape)), dtype)


def _start(g, step):
    for attempt in range(2000):
        g.openness = min(g.openness, 0.6) if attempt > 50 else g.openness  # The step may need fixed extents.
        with contextlib.suppress(Misfit):
            g.pool = [_first_input(g)]
            return g.take(step, *g.pool) if step else g.pool[0]
    raise AssertionError(f"{step.__name__} suits no tensor")


def generate(seed, first_step=None):
    """With a `first_step`, a small graph that starts with it."""
    g = Grower(seed)
    g.theme = next((theme for function, _, theme, _ in STEPS if function is first_step), g.theme)
    x, budget = _start(g, first_step), g.pick(0, 1) if first_step else g.pick(2, 3, 3, 4, 5, 8)
    while budget > 0:
        x, cost = g.grow(x if g.chance(0.85) else g.pick(*g.pool))
        budget -= cost
    # Nothing is grown in vain: whatever no node uses is an output. So are a few values that nodes do use.
    used = {name for node in g.g.nodes for name in names_used_by(node)}
    outputs = dict.fromkeys(y.name for y in g.pool if y is x or y.name not in used or g.chance(0.05))
    build = Build(
        llvm_optimises=seed % 10 == 0,
        tiles=g.pick(None, None, None, None, "x86-64-v2", "x86-64-v4-vnni", "aarch64", "armv7"),
        cache_bytes=g.pick(None, 4096),
        threads=g.pick(1, 1, 2, 3),
    )
    builds = (build, Build(optimised=False)) if seed % 10 == 1 else (build,)
    return assembled(g.g.nodes, g.g.inputs, g.g.initializers, list(outputs), g.feeds, builds)
