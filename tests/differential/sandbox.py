"""Checks cases in another process, so that a crash or a hang is one more kind of failure."""

import faulthandler
import gc
import multiprocessing
import signal
from collections import Counter

from differential.comparing import Failure, check, onnx_runtime_results
from support import require_linux
from tensorkiln.compiler.ir import terms

# A hang is measured in CPU time, so that a busy machine raises no alarm. This is for a deadlock.
_REAL_SECONDS = 1800
_CASES_PER_PROCESS = 150


def _serve(connection, other_end, prepare, cpu_seconds):
    other_end.close()
    faulthandler.disable()
    prepare()
    # The process is short-lived, so it saves time by never freeing a term or collecting garbage.
    terms._TERMS = dict(terms._TERMS)
    gc.disable()
    while True:
        try:
            case, asks_onnx_runtime = connection.recv()
        except EOFError:
            return
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        quick = onnx_runtime_results(case) if asks_onnx_runtime else [None] * len(case.feeds)
        connection.send("ONNX Runtime is done")
        connection.send(check(case, quick))


class Sandbox:
    """`prepare` runs in each new process. `tally` counts what was compared."""

    def __init__(self, prepare=lambda: None, cpu_seconds=30, asks_onnx_runtime=True):
        require_linux()
        self._settings, self._process, self._served, self.tally = (prepare, cpu_seconds), None, 0, Counter()
        self._asks_onnx_runtime = asks_onnx_runtime

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def check(self, case):
        """A `Failure`, or None."""
        return self._check(case, self._asks_onnx_runtime)

    def _check(self, case, asks_onnx_runtime):
        self._served += 1
        if self._served % _CASES_PER_PROCESS == 0:
            self._stop()
        if self._process is None:
            context = multiprocessing.get_context("fork")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(
                target=_serve, args=(theirs, self._connection, *self._settings), daemon=True
            )
            self._process.start()
            theirs.close()
        self._connection.send((case, asks_onnx_runtime))
        if self._receive() is None:
            self._stop()
            assert asks_onnx_runtime, "the sandbox cannot start"
            self.tally["crashes of ONNX Runtime"] += 1
            return self._check(case, asks_onnx_runtime=False)
        if (reply := self._receive()) is None:
            status = self._stop()
            return Failure("hang" if -status in (signal.SIGPROF, signal.SIGKILL) else "crash", f"exit status {status}")
        failure, tally = reply
        self.tally += tally
        return failure

    def _receive(self):
        try:
            return self._connection.recv() if self._connection.poll(_REAL_SECONDS) else None
        except (EOFError, ConnectionError):
            return None

    def _stop(self):
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        process.join()
        self._connection.close()
        return process.exitcode
