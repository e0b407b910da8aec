"""Ctrl-C cancels worker threads and ends the process."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import CancelledError

import pytest

import jaxnb
from jaxnb.backend.interrupts import cancellation
from jaxnb.learners.tree import learner as tree
from jaxnb.runtime import padded_trees
from tests.support import KEY, make_blobs, slow

TIMEOUT = 120  # Seconds. Without the interrupt, no job below ever ends.

SCRIPT = """
import atexit, signal, sys, threading, time
atexit.register(print, "exit callback")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
import jax, numpy as np
from jaxnb.backend import threads
from jaxnb.backend.compilation import jit
from jaxnb.backend.namespace import lax, use_backend, xp

threads.count_usable_cores = lambda: 2
log = open(sys.argv[1], "w")
log.write("buffered")

SIZE = 10_000  # XLA runs a smaller computation synchronously.

def schedule_interrupt():
    arguments = threading.main_thread().ident, signal.SIGINT
    threading.Timer(0.5, signal.pthread_kill, arguments).start()

@jit()
def loop_forever(x):
    return lax.while_loop(lambda x: x.min() < 2, xp.cos, x)

def run_until_interrupt(backend, n_jobs):
    with use_backend(backend):
        loop_forever(np.full(SIZE, 3, np.float32))  # Compiles, and returns immediately.
        schedule_interrupt()
        jobs = np.zeros((n_jobs, SIZE), np.float32)
        jax.block_until_ready(threads.run_jobs(loop_forever, jobs, parallel=True))

def compile_until_interrupt():
    def block_compilation(event, value, **details):
        if event.endswith("backend_compile_duration"):
            # Like XLA's compiler, this thread now handles no signal and never returns to Python.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            schedule_interrupt()
            time.sleep(10**6)

    jax.monitoring.register_scalar_listener(block_compilation)
    loop_forever(np.full(SIZE, 3, np.float32))
"""


@pytest.mark.parametrize(
    "call",
    [
        "run_until_interrupt('jax', 1)",
        "run_until_interrupt('jax', 2)",
        "run_until_interrupt('numpy', 2)",
        "compile_until_interrupt()",
    ],
)
@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")
@slow
def test_interrupt_ends_process_after_exit_callbacks_and_flush(call, tmp_path):
    log_path = tmp_path / "log"
    command = [sys.executable, "-c", SCRIPT + call, str(log_path)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == -signal.SIGINT, result.stderr
    assert result.stderr.split()[-1] == "KeyboardInterrupt"
    assert result.stdout == "exit callback\n"
    assert log_path.read_text() == "buffered"


@pytest.mark.parametrize(
    "cfg", [pytest.param(jaxnb.decision_tree(), marks=slow), jaxnb.additive(), jaxnb.blend()]
)
def test_fit_is_cancelled_when_event_is_set_midway(cfg, monkeypatch):
    class DelayedEvent(threading.Event):
        remaining_checks = 5

        def is_set(self):
            self.remaining_checks -= 1
            return self.remaining_checks < 0

    monkeypatch.setattr(tree, "VALUES_PER_CALL", 100)
    monkeypatch.setattr(padded_trees, "MAX_PADDED_TREES", 0)
    token = cancellation.set(DelayedEvent())
    try:
        with pytest.raises(CancelledError):
            jaxnb.fit(KEY, *make_blobs(), cfg)
    finally:
        cancellation.reset(token)
