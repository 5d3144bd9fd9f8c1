"""How the time and memory of a compilation grow with the model.

    python benchmarks/scaling.py [FORM...] [--nodes 2000 20000] [--gigabytes 3]

The forms `chain`, `layers`, `residual`, `fan` and `outputs` grow in nodes, and `weights` and `scaled` in bytes.
Each compilation has a process of its own. Time is CPU time, with that of its workers. Memory is the peak resident
set, mapped files included, above that of a process that has compiled one node. Needs Linux.
"""

from __future__ import annotations

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH, WIDE = 32, 4096


class Graph:
    def __init__(self, width: int = WIDTH) -> None:
        self.proto = helper.make_graph([], "scaling", [helper.make_tensor_value_info("x", 1, ["batch", width])], [])
        self.random = np.random.default_rng(0)

    def __len__(self) -> int:
        return len(self.proto.node)

    def add(self, op: str, *inputs: str, **attributes: object) -> str:
        self.proto.node.append(helper.make_node(op, inputs, [name := f"t{len(self)}"], **attributes))
        return name

    def weight(self, *shape: int) -> str:
        name = f"w{len(self.proto.initializer)}"
        self.proto.initializer.append(numpy_helper.from_array(self.random.normal(size=shape).astype("f4"), name))
        return name

    def layer(self, x: str) -> str:
        return self.add("Relu", self.add("Add", self.add("MatMul", x, self.weight(WIDTH, WIDTH)), self.weight(WIDTH)))

    def save(self, outputs: list[str], path: Path) -> None:
        self.proto.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        model = helper.make_model(self.proto, opset_imports=[helper.make_opsetid("", 21)])
        path.write_bytes(model.SerializeToString())


def chain(g: Graph, nodes: int) -> list[str]:
    """Elementwise, in a random order, so that no two kernels are alike."""
    x = "x"
    while len(g) < nodes:
        op = str(g.random.choice(["Add", "Mul", "Max", "Abs", "Neg"]))
        x = g.add(op, x) if op in ("Abs", "Neg") else g.add(op, x, g.weight(WIDTH))
    return [x]


def layers(g: Graph, nodes: int) -> list[str]:
    x = "x"
    while len(g) < nodes:
        y = g.layer(g.add("LayerNormalization", x, g.weight(WIDTH), g.weight(WIDTH)))
        x = g.add("Add", x, g.add("Softmax", g.layer(y)))
    return [x]


def residual(g: Graph, nodes: int) -> list[str]:
    """Like a U-Net or a backward pass: the results of the first half all live until the second half reads them."""
    kept = ["x"]
    while len(g) < nodes * 3 // 7:
        kept.append(g.layer(kept[-1]))
    x = kept.pop()
    for skip in reversed(kept):
        x = g.add("Add", g.layer(x), skip)
    return [x]


def fan(g: Graph, nodes: int) -> list[str]:
    """One tensor feeds every branch, and one Concat joins them."""
    return [g.add("Concat", *outputs(g, nodes), axis=1)]


def outputs(g: Graph, nodes: int) -> list[str]:
    return [g.layer("x") for _ in range(nodes // 3)]


def save_weights(path: Path, gigabytes: float, is_scaled: bool) -> None:
    g, x, size = Graph(WIDE), "x", 4 * WIDE * WIDE
    matrix = g.random.standard_normal((WIDE, WIDE), np.float32)
    with open(path.with_name("weights.bin"), "wb") as file:
        for number in range(round(gigabytes * 1e9 / size)):
            tensor = g.proto.initializer.add(name=f"w{number}", data_type=1, dims=matrix.shape)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in ("location", "weights.bin"), ("offset", file.tell()), ("length", size):
                tensor.external_data.add(key=key, value=str(value))
            file.write((matrix + number).data)
            # As exporters do that leave the folding of constants to the engine.
            weight = g.add("Mul", tensor.name, g.weight()) if is_scaled else tensor.name
            x = g.add("Relu", g.add("MatMul", x, weight))
    g.save([x], path)


BY_NODES: dict[str, Callable[[Graph, int], list[str]]] = {
    form.__name__: form for form in (chain, layers, residual, fan, outputs)
}


def measure(path: str) -> None:
    import tensorkiln

    def cpu_seconds() -> float:
        return sum(os.times()[:4])

    def megabytes(field: str) -> float:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6

    g = Graph()
    g.save([g.add("Relu", "x")], small := Path(path).with_name("small.onnx"))
    tensorkiln.compile(small, cache=False)
    before, start = megabytes("VmRSS"), cpu_seconds()
    tensorkiln.compile(path, cache=False)
    print(cpu_seconds() - start, megabytes("VmHWM") - before)


def measured(path: Path) -> list[float]:
    return [float(x) for x in subprocess.check_output([sys.executable, __file__, "--measure", path]).split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("forms", nargs="*", default=[*BY_NODES, "weights", "scaled"])
    parser.add_argument("--nodes", nargs="+", type=int, default=[2000, 20000])
    parser.add_argument("--gigabytes", type=float, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        for form, nodes in itertools.product([x for x in options.forms if x in BY_NODES], options.nodes):
            (g := Graph()).save(BY_NODES[form](g, nodes), path)
            seconds, megabytes = measured(path)
            each = f"{1e3 * seconds / len(g):6.2f} ms and {1e3 * megabytes / len(g):5.1f} kB a node"
            print(f"{form:<11}{len(g):7,} nodes{seconds:7.1f} s{megabytes:7.0f} MB  {each}", flush=True)
        for form in [x for x in options.forms if x in ("weights", "scaled")]:
            save_weights(path, options.gigabytes, form == "scaled")
            (seconds, megabytes), size = measured(path), path.with_name("weights.bin").stat().st_size / 1e6
            print(
                f"{form:<11}{size:10,.0f} MB{seconds:7.1f} s{megabytes:7.0f} MB  {megabytes / size:6.2f} times its size"
            )


if __name__ == "__main__":
    main()
