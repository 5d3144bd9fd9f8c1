"""A pool of processes for a compilation, since Python and LLVM's binding each have one lock for all threads.

A worker is a new Python, and not a fork or a child of `multiprocessing`: so it does not matter whether the caller has
threads, lacks a main guard, or is itself a daemonic worker. Workers only help. The caller works too, and takes over
whatever one of them fails to deliver. This file imports no compiler, so that they can start while the caller does.
"""

from __future__ import annotations

import gc
import os
import pickle
import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import IO, Any, Generic, Protocol, TypeVar

from ...runtime import _native
from ...runtime.digests import compiler_digest

T = TypeVar("T")

_MAX_WORKERS = 11
_JOBS_PER_WORKER = 8
# A worker has its next job at hand, since the thread that serves it must wait its turn for the GIL.
_JOBS_IN_FLIGHT = 2
_PRELOADED = f"{__package__.rpartition('.')[0]}.cpu.target"
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
# Shows that a worker runs this very compiler, and that nothing else has written to its output.
_GREETING = repr((__file__, compiler_digest())).encode() + b"\n"


class Store(Protocol):
    """Keeps results from one compilation to the next."""

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, record: bytes) -> None: ...


class Job(Generic[T]):
    """A call that gives the same result wherever it is made. A worker's reply is that result, pickled."""

    def __init__(self, function: Callable[..., T], *arguments: object) -> None:
        self.function = function
        self.arguments = arguments
        self.reply: bytes | None = None
        self.results: list[T] = []

    def run(self) -> None:
        self.results.append(self.function(*self.arguments))


class Pool:
    """Workers take deferred jobs from the back, and then queued ones from the front. The caller does the opposite."""

    def __init__(self, store: Store | None = None, size: int = 0) -> None:
        self.store = store
        self._size = size
        self._deferred: dict[Job, None] = {}
        self._queued: dict[Job, None] = {}
        self._workers: dict[subprocess.Popen[bytes], deque[Job]] = {}
        self._changed = threading.Condition()
        self._is_closed = False

    def defer(self, job: Job[T]) -> Job[T]:
        """For a job that the caller may `withdraw`, to do in another way."""
        return self._add(job, self._deferred)

    def queue(self, job: Job[T]) -> Job[T]:
        return self._add(job, self._queued)

    def withdraw(self, job: Job) -> bool:
        """Whether nobody has done it or is at it. Then its result is the caller's business."""
        with self._changed:
            self._deferred.pop(job, None)
            self._queued.pop(job, None)
            return not job.results and job.reply is None and not self._is_running(job)

    def result(self, job: Job[T]) -> T:
        """Does other jobs while a worker is at this one."""
        while chore := self._next_chore(job):
            chore.run()
        if not job.results:
            assert job.reply
            job.results.append(pickle.loads(job.reply))
        return job.results[0]

    def hire(self, count: int) -> None:
        """Sees to it that there are so many workers, as far as there are cores for them."""
        while len(self._workers) < min(count, self._size):
            try:
                worker = _start()
                self._workers[worker] = deque()
                threading.Thread(target=self._supervise, args=[worker], daemon=True).start()
            except (OSError, RuntimeError):  # There may be no more processes or threads to be had.
                self._size = 0

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._size = 0
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.wait()

    def _add(self, job: Job[T], jobs: dict[Job, None]) -> Job[T]:
        with self._changed:
            jobs[job] = None
            self.hire((len(self._deferred) + len(self._queued)) // _JOBS_PER_WORKER)
            self._changed.notify_all()
        return job

    def _is_running(self, job: Job) -> bool:
        return any(jobs and jobs[0] is job for jobs in self._workers.values())

    def _next_chore(self, awaited: Job) -> Job | None:
        with self._changed:
            while not awaited.results and awaited.reply is None:
                if self.withdraw(awaited):
                    return awaited
                if self._queued:
                    return self._queued.popitem()[0]
                self._changed.wait()
        return None

    def _supervise(self, worker: subprocess.Popen[bytes]) -> None:
        assert worker.stdin and worker.stdout
        jobs = self._workers[worker]
        with suppress(EOFError, OSError, RuntimeError, ValueError, pickle.UnpicklingError), worker.stdout:
            if worker.stdout.readline() != _GREETING:
                worker.stdin.close()
                return
            threading.Thread(target=self._feed, args=[worker.stdin, jobs], daemon=True).start()
            while True:
                reply = pickle.load(worker.stdout)
                with self._changed:
                    jobs.popleft().reply = reply
                    self._changed.notify_all()
        with self._changed:
            self._workers[worker] = deque()  # It has died, so it is at nothing.
            self._changed.notify_all()

    def _feed(self, pipe: IO[bytes], jobs: deque[Job]) -> None:
        with suppress(OSError), pipe:
            while job := self._take(jobs):
                pickle.dump(_pickled((job.function, job.arguments)), pipe)
                pipe.flush()

    def _take(self, jobs: deque[Job]) -> Job | None:
        with self._changed:
            while not self._is_closed:
                if len(jobs) < _JOBS_IN_FLIGHT and (self._deferred or self._queued):
                    job = next(reversed(self._deferred) if self._deferred else iter(self._queued))
                    del (self._deferred or self._queued)[job]
                    jobs.append(job)
                    return job
                self._changed.wait()
        return None


_POOL: ContextVar[Pool | None] = ContextVar("pool", default=None)


def current_pool() -> Pool | None:
    return _POOL.get()


@contextmanager
def pooling(store: Store | None = None) -> Iterator[Pool]:
    """The compilation's pool: the one that is open already, or else a new one."""
    if pool := _POOL.get():
        yield pool
        return
    pool = Pool(store, min(_native.core_count() - 1, _MAX_WORKERS) if _has_python() else 0)
    token = _POOL.set(pool)
    try:
        yield pool
    finally:
        _POOL.reset(token)
        pool.close()


def _pickled(item: object) -> bytes | None:
    try:
        return pickle.dumps(item)
    except (AttributeError, RecursionError, TypeError, pickle.PicklingError):
        return None


def _has_python() -> bool:
    """In a frozen or an embedding application, `sys.executable` would start the application again."""
    name = os.path.basename(sys.executable or "")
    return not hasattr(sys, "frozen") and re.fullmatch(r"python[\d.]*t?(\.exe)?", name, re.IGNORECASE) is not None


def _start() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", _START, *(path for path in sys.path if isinstance(path, str))]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # Its threads spin for a while as NumPy loads.
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, env=environment, **pipes)


def serve() -> None:
    """A worker's life. It ends with its input, and so with the caller."""
    gc.disable()
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    __import__(_PRELOADED)
    replies.write(_GREETING)
    with suppress(EOFError):
        while True:
            replies.flush()
            request = pickle.load(requests)
            reply = None
            with suppress(Exception):  # The caller will meet it too, and report it.
                function, arguments = pickle.loads(request)
                reply = _pickled(function(*arguments))
            pickle.dump(reply, replies)
