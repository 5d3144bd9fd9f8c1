"""What a call from Python costs, on a model that does next to nothing: python benchmarks/call_cost.py"""

import statistics
import timeit

import numpy as np
import onnx.parser
import tensorkiln

CALLS, ROUNDS = 5000, 21


def negations(count):
    """It has `count` inputs and as many outputs, each of shape [n, 4]."""
    inputs, outputs = (", ".join(f"float[n, 4] {letter}{i}" for i in range(count)) for letter in "xy")
    nodes = "\n".join(f"y{i} = Neg(x{i})" for i in range(count))
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    return onnx.parser.parse_model(f"{header} negations ({inputs}) => ({outputs}) {{ {nodes} }}")


def microseconds(statement, **names):
    return statistics.median(timeit.repeat(statement, number=CALLS, repeat=ROUNDS, globals=names)) / CALLS * 1e6


def main():
    print("tensors in and out  run(feeds)  run(feeds, out=out)")
    for count in (1, 4):
        model = tensorkiln.compile(negations(count))
        feeds = {f"x{i}": np.ones((1, 4), np.float32) for i in range(count)}
        plain = microseconds("model.run(feeds)", model=model, feeds=feeds)
        in_place = microseconds("model.run(feeds, out=out)", model=model, feeds=feeds, out=model.run(feeds))
        print(f"{count:18}  {plain:7.2f} µs  {in_place:16.2f} µs")


if __name__ == "__main__":
    main()
