"""Time `torch.compile(backend="tensorkiln")` beside eager PyTorch and Inductor with freezing, in one run.

    python benchmarks/torch_compile.py [resnet50|minilm|vit_base ...] [--engines tensorkiln,eager,inductor]

It needs the extra `zoo`, and Inductor a C++ compiler. Each engine has its own process and 2 threads, and they take
turns. A figure is the median time of one call at float32 and a batch of 1. Eager PyTorch gets images in whichever
memory format is faster for it.
"""

import argparse
import multiprocessing
import statistics
import time

import numpy as np

MODELS = {
    "resnet50": "microsoft/resnet-50",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "vit_base": "google/vit-base-patch16-224",
}
THREADS, ROUNDS, CALLS, PAUSE_S = 2, 5, 5, 0.3


def timed(module, x):
    start = time.perf_counter()
    module(x)
    return time.perf_counter() - start


def serve(engine, name, pipe):
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    if name == "minilm":
        module = transformers.AutoModel.from_pretrained(MODELS[name])
        forms = [torch.randint(1000, 20000, (1, 128))]
    else:
        module = transformers.AutoModelForImageClassification.from_pretrained(MODELS[name])
        forms = [torch.randn(1, 3, 224, 224)]
        if engine == "eager":
            forms.append(forms[0].to(memory_format=torch.channels_last))
    if engine != "eager":
        module = torch.compile(module, backend=engine, options={"freezing": True} if engine == "inductor" else None)
    start = time.perf_counter()
    pipe.send((module(forms[0])[0].numpy(), time.perf_counter() - start))
    while pipe.recv():
        pipe.send(min(statistics.median(timed(module, x) for _ in range(CALLS)) for x in forms))


def race(name, engines):
    spawn, pipes, firsts = multiprocessing.get_context("spawn"), {}, {}
    for engine in engines:
        pipes[engine], theirs = spawn.Pipe()
        spawn.Process(target=serve, args=(engine, name, theirs)).start()
        theirs.close()
        firsts[engine] = pipes[engine].recv()
    turns = {engine: [] for engine in engines}
    for _ in range(ROUNDS):
        for engine, pipe in pipes.items():
            time.sleep(PAUSE_S)
            pipe.send(True)
            turns[engine].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    times = {engine: statistics.median(seconds) for engine, seconds in turns.items()}
    exact, cells = firsts["eager"][0], []
    for engine, (output, first) in firsts.items():
        error = np.linalg.norm(output - exact) / np.linalg.norm(exact)
        cells.append(f"{engine} {times[engine] * 1e3:.3g} ms (error {error:.0e}, first call {first:.0f} s)")
    own = times.pop("tensorkiln")
    print(f"{name:9} {min(times.values()) / own:.2f}x", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--engines", default="tensorkiln,eager,inductor")
    arguments = parser.parse_args()
    for name in arguments.names or MODELS:
        race(name, arguments.engines.split(","))
