"""Fuzzes the importer with atheris. All but success or a `tensorkiln.Error`, soon and in little memory, is a fault.

    python tests/fuzz_importer.py FOLDER [--whole] [-max_total_time=1800 and libFuzzer's other flags]

FOLDER/corpus starts as ONNX's node tests, and FOLDER/faults gets the smallest model for each place that fails.
`--whole` goes on through the passes and the lowering, as far as the text that LLVM would get.
"""

import collections
import os
import random
import resource
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import atheris
import onnx

# What is imported before it is not instrumented, and so stays fast.
import tensorkiln.compiler.ir.tensors
from google.protobuf.message import DecodeError

with atheris.instrument_imports(include=["tensorkiln"], enable_loader_override=False):
    from tensorkiln.compiler.frontend.importer import import_model
from mutations import MAX_SEED_BYTES, Mutator, seeds_of
from tensorkiln.api.compilation import Compilation
from tensorkiln.compiler.ir.verifier import verify
from tensorkiln.targets.registry import host_target

FOLDER, IS_WHOLE = Path(sys.argv[1]), "--whole" in sys.argv
CPU_SECONDS, BYTES = 30 if IS_WHOLE else 10, 3 << 30
outcomes = collections.Counter()


class TooSlow(BaseException):
    pass


def interrupt(*_):
    raise TooSlow


def attempt(data):
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        Compilation(data, host_target()).listing("llvm") if IS_WHOLE else verify(import_model(data, {}).graph)
        outcomes["accepted"] += 1
    except tensorkiln.Error:
        outcomes["refused"] += 1
    except (Exception, TooSlow) as fault:
        outcomes["faults"] += 1
        keep(data, fault)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    if outcomes.total() % 1000 == 0:
        print(f"{dict(outcomes)} in {time.process_time():.0f} CPU-seconds", flush=True)


def keep(data, fault):
    frames = traceback.extract_tb(fault.__traceback__)
    place = next((x for part in ("/ops/", "/compiler/") for x in reversed(frames) if part in x.filename), frames[-1])
    path = FOLDER / "faults" / f"{Path(place.filename).stem}-{place.lineno}-{type(fault).__name__}.onnx"
    if not path.exists() or len(data) < path.stat().st_size:
        path.write_bytes(data)


def mutate(data, max_size, seed):
    rng = random.Random(seed)
    try:
        model = onnx.load_from_string(bytes(data))
    except DecodeError:
        model = None
    if model is None or rng.random() < 0.1:
        return atheris.Mutate(data, max_size)
    for _ in range(rng.choice([1, 1, 2, 3])):
        Mutator(model, rng, lambda: onnx.load_from_string(rng.choice(SEEDS))).mutate()
    mutated = model.SerializeToString()
    return mutated if len(mutated) <= max_size else data


def seeds():
    if not (corpus := FOLDER / "corpus").exists():
        from test_node_cases import generate_cases

        corpus.mkdir(parents=True)
        for name, case in generate_cases().items():
            for number, data in enumerate(seeds_of(case) if "expanded" not in name else []):
                (corpus / f"{name}.{number}.onnx").write_bytes(data)
    return [path.read_bytes() for path in sorted(corpus.glob("*.onnx"))]


SEEDS = seeds()
(FOLDER / "faults").mkdir(exist_ok=True)
warnings.simplefilter("error")
signal.signal(signal.SIGPROF, interrupt)
resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
flags = [
    f"-max_len={2 * MAX_SEED_BYTES}",
    "-len_control=0",
    "-rss_limit_mb=0",
    f"-artifact_prefix={FOLDER}/faults{os.sep}",
]
flags += [x for x in sys.argv[2:] if x != "--whole"]
atheris.Setup([sys.argv[0], str(FOLDER / "corpus"), *flags], attempt, custom_mutator=mutate)
atheris.Fuzz()
