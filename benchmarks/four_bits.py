"""Convert the zoo's language model to 4-bit MatMulNBits, with ONNX Runtime's quantizer, for race.py.

    python benchmarks/four_bits.py ZOO DIR && python benchmarks/race.py DIR --engines tensorkiln,onnxruntime

At `accuracy_level` 0 activations are float32. At 4 an engine may round them to 8 bits.
"""

from __future__ import annotations

import argparse
import logging
import shutil
from pathlib import Path

import onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("dir", type=Path)
    args = parser.parse_args()
    logging.disable(logging.INFO)
    source = args.zoo / "smollm2_decode"
    quantizer = MatMulNBitsQuantizer(
        onnx.load(source / "model.onnx"), block_size=32, is_symmetric=True, accuracy_level=4
    )
    quantizer.process()
    model = quantizer.model.model
    settings = [x for node in model.graph.node for x in node.attribute if x.name == "accuracy_level"]
    for level in 0, 4:
        for setting in settings:
            setting.i = level
        (folder := args.dir / f"smollm2_4bit_level{level}").mkdir(parents=True, exist_ok=True)
        onnx.save(model, folder / "model.onnx")
        shutil.copy(source / "inputs.npz", folder)


if __name__ == "__main__":
    main()
