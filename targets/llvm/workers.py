"""Compiles units in several processes, since LLVM's binding has one lock for all threads.

A worker is a new Python that imports only this file, and not a fork or a child of `multiprocessing`: so it does not
matter whether the caller has threads, lacks a main guard, or is itself a daemonic worker. Workers only help. The
caller compiles too, and takes over whatever one of them fails to deliver.
"""

from __future__ import annotations

import os
import pickle
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress

import llvmlite
from llvmlite.binding import ffi

from .machine_code import Processor, compile_object

_MAX_WORKERS, _UNITS_PER_WORKER = 7, 3
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
# Shows that a worker runs this very compiler, and that nothing else has written to its output.
_GREETING = repr((__file__, llvmlite.__file__, llvmlite.__version__)).encode() + b"\n"

if hasattr(os, "register_at_fork"):
    # A child would find LLVM locked for ever, by a thread that it does not have.
    _llvm_lock = ffi.lib._lock._lock
    os.register_at_fork(
        before=_llvm_lock.acquire, after_in_parent=_llvm_lock.release, after_in_child=_llvm_lock._at_fork_reinit
    )


def compile_objects(units: Sequence[str], processor: Processor) -> list[bytes]:
    count = min(_spare_cpus(), _MAX_WORKERS, len(units) // _UNITS_PER_WORKER) if _has_python() else 0
    # The longest first, so that nobody waits long at the end.
    order = sorted(range(len(units)), key=lambda number: -len(units[number]))
    jobs: list[Future[bytes | None]] = [Future() for _ in units]
    unclaimed = iter(order)

    def delegate(worker: subprocess.Popen[bytes]) -> None:
        assert worker.stdin and worker.stdout
        with suppress(EOFError, OSError, pickle.UnpicklingError), worker.stdin, worker.stdout:
            for number in unclaimed if worker.stdout.readline() == _GREETING else ():
                reply = None
                try:
                    pickle.dump((units[number], processor), worker.stdin)
                    worker.stdin.flush()
                    reply = pickle.load(worker.stdout)
                finally:
                    jobs[number].set_result(reply)

    with ExitStack() as cleanup:
        with suppress(OSError, RuntimeError):  # There may be no more processes or threads to be had.
            for _ in range(count):
                worker = _start()
                cleanup.callback(worker.wait)
                cleanup.callback(worker.kill)
                threading.Thread(target=delegate, args=[worker], daemon=True).start()
        for number in unclaimed:
            jobs[number].set_result(compile_object(units[number], processor))
        return [job.result() or compile_object(unit, processor) for job, unit in zip(jobs, units, strict=True)]


def _spare_cpus() -> int:
    return (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1) - 1


def _has_python() -> bool:
    """In a frozen or an embedding application, `sys.executable` would start the application again."""
    name = os.path.basename(sys.executable or "")
    return not hasattr(sys, "frozen") and re.fullmatch(r"python[\d.]*t?(\.exe)?", name, re.IGNORECASE) is not None


def _start() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", _START, *(path for path in sys.path if isinstance(path, str))]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def serve() -> None:
    """A worker's life. It ends with its input, and so with the caller."""
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    replies.write(_GREETING)
    with suppress(EOFError):
        while True:
            replies.flush()
            pickle.dump(compile_object(*pickle.load(requests)), replies)
