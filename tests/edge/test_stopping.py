"""A Loop that would never end can be stopped, and the model works afterwards."""

import contextlib
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorkiln
from devices import counting_loop
from tensorkiln.runtime.stopping import Stop

FOR_EVER = {"trips": 2**62}


@pytest.fixture(scope="module")
def counter():
    return tensorkiln.compile(counting_loop())


def counts_to(model, trips, stop=None):
    return list(model._run({"trips": trips}, None, stop).values()) == [trips]


@contextlib.contextmanager
def interrupted(handler):
    """By Ctrl-C's signal, every 20 ms."""
    is_over = threading.Event()

    def press():
        while not is_over.wait(0.02):
            signal.raise_signal(signal.SIGINT)

    former, finger = signal.signal(signal.SIGINT, handler), threading.Thread(target=press)
    finger.start()
    try:
        yield
    finally:
        is_over.set()
        finger.join()
        signal.signal(signal.SIGINT, former)


def is_in_a_run(frame):
    return frame.f_code in (tensorkiln.Model.run.__code__, tensorkiln.Model._run.__code__)


def test_ctrl_c_stops_a_loop(counter):
    def handler(number, frame):
        if is_in_a_run(frame):
            signal.default_int_handler(number, frame)

    with interrupted(handler), pytest.raises(KeyboardInterrupt):
        counter.run({"trips": np.array(2**62)})
    assert counts_to(counter, 5)


def test_a_handler_that_returns_lets_the_run_go_on_and_may_use_the_model(counter):
    stop, answers = Stop(), []

    def handler(number, frame):
        if is_in_a_run(frame) and frame.f_locals.get("stop") is stop:
            answers.append(counts_to(counter, 7))
            if len(answers) == 3:
                stop.set()

    with interrupted(handler), pytest.raises(tensorkiln.Error, match="cancelled"):
        counter._run(FOR_EVER, None, stop)
    assert answers[:3] == [True] * 3


def test_a_stop_ends_the_runs_that_share_it_and_no_others(counter):
    shared, other = Stop(), Stop()
    with ThreadPoolExecutor(3) as pool:
        *doomed, spared = (pool.submit(counter._run, FOR_EVER, None, stop) for stop in (shared, shared, other))
        time.sleep(0.15)
        shared.set()
        try:
            assert all("cancelled" in str(run.exception(60)) for run in doomed)
            assert counts_to(counter, 5) and not spared.done()
        finally:
            other.set()
    with pytest.raises(tensorkiln.Error, match="cancelled"):
        counts_to(counter, 0, shared)
    shared.clear()
    assert counts_to(counter, 5, shared)
