"""Writes a keyword spotter in float32, samples to quantize it by, and three clips to try it on.

It has the shape of MLPerf Tiny's DS-CNN. So that nothing need be downloaded, its words are whistles, and only its last
layer is trained. Put your own model and recordings in its place.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import tensorkiln
from onnx import helper, numpy_helper

WORDS = {"up": (1, 8), "down": (8, 1), "level": (4.5, 4.5)}
FRAMES, BANDS, CHANNELS, BLOCKS = 49, 10, 32, 2
random = np.random.default_rng(0)


def spectrogram(word):
    pitch = np.linspace(*WORDS[word], FRAMES)[:, None] + random.normal(0, 0.3)
    energy = np.exp(-((np.arange(BANDS) - pitch) ** 2))
    return np.float32(energy + random.normal(0, 0.05, energy.shape))[None, None]


def network(classifier=None):
    """Without a classifier, it gives the features that one would take."""
    nodes, constants, seeded = [], [], np.random.default_rng(1)

    def add(op, x, *weights, **attributes):
        names = [f"weights{len(constants) + number}" for number in range(len(weights))]
        constants.extend(numpy_helper.from_array(np.float32(w), name) for w, name in zip(weights, names, strict=True))
        nodes.append(helper.make_node(op, [x, *names], [f"{op.lower()}{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def convolve(x, *shape, **attributes):
        weights = seeded.normal(0, np.sqrt(2 / np.prod(shape)), (CHANNELS, *shape))
        return add("Relu", add("Conv", x, weights, **attributes))

    x = convolve("spectrogram", 1, 10, 4, strides=[2, 2], pads=[4, 1, 5, 1])
    for _ in range(BLOCKS):
        x = convolve(convolve(x, 1, 3, 3, group=CHANNELS, pads=[1] * 4), CHANNELS, 1, 1)
    x = add("Flatten", add("AveragePool", x, kernel_shape=[5, 5], strides=[5, 5]))
    if classifier is not None:
        add("MatMul", x, classifier)
    nodes[-1].output[0] = "scores"
    given = helper.make_tensor_value_info("spectrogram", onnx.TensorProto.FLOAT, [1, 1, FRAMES, BANDS])
    result = helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, [1, None])
    graph = helper.make_graph(nodes, "spotter", [given], [result], constants)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])


clips = [spectrogram(word) for _ in range(40) for word in WORDS]
body = tensorkiln.compile(network())
features = np.concatenate([body.run({"spectrogram": clip})["scores"] for clip in clips])
labels = np.tile(np.eye(len(WORDS)), (40, 1))
ridge = features.T @ features + np.eye(features.shape[1])
onnx.save(network(np.linalg.solve(ridge, features.T @ labels)), "float.onnx")
np.savez("samples.npz", spectrogram=np.concatenate(clips))

spoken = ["down", "level", "up"]
Path("clips.bin").write_bytes(np.concatenate([spectrogram(word) for word in spoken]).tobytes())
Path("words.json").write_text(json.dumps(spoken))
