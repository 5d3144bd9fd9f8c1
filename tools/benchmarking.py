"""Times a model in Tensorkiln and in ONNX Runtime.

Each engine has a process of its own, so that its memory is its own. They take turns, so that noise hits both alike
and no idle pool spins beside the other's turn.
"""

from __future__ import annotations

import functools
import multiprocessing
import pickle
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import metadata
from typing import TYPE_CHECKING, Any

import numpy as np

from ..runtime.errors import Error
from ..runtime.model import load
from .clock import time_calls
from .memory import forget_peak, peak_bytes
from .peers import import_onnxruntime
from .steps import first_step

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Feeds = Mapping[str, Any]
OURS, THEIRS = "Tensorkiln", "ONNX Runtime"
_MOST_TURNS, _LEAST_TURN_SECONDS = 5, 0.2
# ONNX Runtime's pool spins for tens of milliseconds after a run.
_PAUSE_SECONDS = 0.1


def benchmark(
    paths: Mapping[str, str], feeds: Feeds, threads: int | None, seconds: float, tick: Callable[[float], None]
) -> dict[str, dict[str, Any]]:
    """By engine, each with its file and for `seconds`. All are Tensorkiln but THEIRS, which may have only an `error`.

    `tick` hears what share is done, at moments when nothing is being timed.
    """
    results: dict[str, dict[str, Any]] = {}
    times: dict[str, list[float]] = {engine: [] for engine in paths}
    turns = max(min(int(seconds / _LEAST_TURN_SECONDS), _MOST_TURNS), 1)
    with ExitStack() as stack:
        workers = {engine: stack.enter_context(_worker()) for engine in paths}

        def ask(engine: str, request: object) -> Any:
            time.sleep(_PAUSE_SECONDS * (len(workers) > 1))
            answer = workers[engine](request)
            if isinstance(answer, str):
                if engine != THEIRS:
                    raise Error(answer)
                results[engine] = {"error": answer}
                del workers[engine]
                return []
            return answer

        for engine, path in paths.items():
            results[engine] = ask(engine, (engine, path, threads, feeds)) or results[engine]
        for turn in range(turns):
            for engine in list(workers):
                times[engine] += ask(engine, seconds / turns)
            tick((turn + 1) / turns)
        for engine in list(workers):
            if memory := ask(engine, None):
                results[engine] |= _statistics(times[engine]) | memory
    return results


def _statistics(times: list[float]) -> dict[str, Any]:
    """Each percentile is the time of a real run."""
    marks = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    latency = {name: float(np.percentile(times, mark, method="inverted_cdf")) for name, mark in marks.items()}
    return {"runs": len(times), "seconds": latency, "runs_per_second": len(times) / sum(times)}


@contextmanager
def _worker() -> Iterator[Callable[[object], Any]]:
    """Answers each request, or gives the text of what went wrong."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()

    def ask(request: object) -> Any:
        try:
            ours.send(request)
            return ours.recv()
        except (EOFError, OSError):
            process.join()
            return f"the process that was being timed died, with the status {process.exitcode}"

    try:
        yield ask
    finally:
        process.kill()
        process.join()
        ours.close()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    try:
        message = pipe.recv_bytes()  # Freed, it would leave a peak that hides as much of the model's memory.
        engine, path, threads, feeds = pickle.loads(message)
        version, start_up = (_onnxruntime if engine == THEIRS else _tensorkiln)(path, threads)
        forget_peak()
        before = peak_bytes()
        start = time.perf_counter()
        call = functools.partial(start_up(), feeds)
        loading = time.perf_counter() - start
        (first,) = time_calls(call, 0)
        time_calls(call, 0)
        pipe.send({"version": version, "load_seconds": loading, "first_run_seconds": first})
        peak = peak_bytes()  # Before the timings take memory of their own.
        while (seconds := pipe.recv()) is not None:
            pipe.send(time_calls(call, seconds))
        pipe.send({"memory_bytes": peak - before})
    except EOFError:
        return
    except Exception as error:
        pipe.send(" ".join(str(error).split()) or type(error).__name__)


Loader = Callable[[], Callable[[Feeds], object]]


def _tensorkiln(path: str, threads: int | None) -> tuple[str, Loader]:
    return metadata.version("tensorkiln"), lambda: first_step(load(path, threads=threads))


def _onnxruntime(path: str, threads: int | None) -> tuple[str, Loader]:
    """With its default optimisations, as its users run it."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, 4

    def start_up() -> Callable[[Feeds], object]:
        return functools.partial(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None)

    return onnxruntime.__version__, start_up
