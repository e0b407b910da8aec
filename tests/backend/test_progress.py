"""The progress line that long-running calls write to stderr."""

import inspect
import io
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, redirect_stderr, suppress
from contextvars import ContextVar
from types import SimpleNamespace

import jax
import pytest

import jaxnb
from jaxnb.backend import progress, threads
from jaxnb.backend.progress import show_progress
from tests.support import KEY, ROOT, TOY_POSTERIOR, TOY_QUERY, TOY_X, TOY_Y, slow


def render_terminal_output(output):
    """Apply the carriage returns in `output`, and return the text that remains visible."""
    lines = []
    for written in output.split("\n"):
        line = ""
        for segment in written.split("\r"):
            line = segment + line[len(segment) :]
        lines.append(line.rstrip())
    return "\n".join(lines)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def wait_for_output(self, pattern):
        wait_until(lambda: re.fullmatch(pattern, render_terminal_output(self.getvalue())))


@contextmanager
def capture_progress(stream=None):
    """Redirect stderr. This is not a fixture because pytest restores stderr before each test."""
    with redirect_stderr(stream or Terminal()) as terminal:
        yield terminal
    assert not progress.active_calls
    assert render_terminal_output(terminal.getvalue()) == ""


@pytest.fixture(autouse=True)
def zero_delay(monkeypatch):
    monkeypatch.setattr(progress, "DISPLAY_DELAY", 0)
    monkeypatch.setattr(progress, "REFRESH_INTERVAL", 0.005)


@show_progress
def run_outer(run_task):
    return run_task()


@show_progress
def run_inner(run_task):
    return run_task()


def test_elapsed_time_updates_while_caller_blocks():
    def wait_for_two_updates():
        for second in (0, 1):
            terminal.wait_for_output(f"jaxnb run_outer: 0:0{second}")

    with capture_progress() as terminal:
        run_outer(wait_for_two_updates)


def test_short_calls_write_nothing_and_start_no_thread(monkeypatch):
    monkeypatch.setattr(progress, "DISPLAY_DELAY", 60)
    with capture_progress() as terminal:
        run_outer(lambda: time.sleep(0.05))
        monkeypatch.delattr(threading.Thread, "start")
        assert [run_outer(lambda: 7) for _ in range(100)] == [7] * 100
    assert terminal.getvalue() == ""
    wait_until(lambda: not progress.progress_display.wake_event.is_set())


def test_non_tty_stream_receives_no_output():
    with capture_progress(io.StringIO()) as file:
        run_outer(lambda: time.sleep(0.05))
    assert file.getvalue() == ""


def test_missing_or_closed_stderr_is_tolerated():
    with open(os.devnull, "w") as closed:
        pass
    for stream in (None, closed, object()):
        with redirect_stderr(stream):
            assert run_outer(lambda: 7) == 7


def test_write_error_affects_neither_call_nor_later_output():
    class BrokenTerminal(Terminal):
        def write(self, text):
            failures.append(text)
            raise BlockingIOError

    def run_task():
        wait_until(lambda: failures)
        return 7

    failures = []
    with redirect_stderr(BrokenTerminal()):
        assert run_outer(run_task) == 7
    with capture_progress() as terminal:
        run_outer(lambda: terminal.wait_for_output("jaxnb run_outer.*"))


def test_notebook_output_goes_to_calling_cell():
    cell, cells = ContextVar("cell", default=None), set()

    class OutStream(Terminal):
        __module__ = "ipykernel.iostream"
        isatty = io.StringIO.isatty

        def write(self, text):
            cells.add(cell.get())
            return super().write(text)

    cell.set("second")
    with capture_progress(OutStream()) as notebook:
        run_outer(lambda: notebook.wait_for_output("jaxnb run_outer.*"))
    assert cells == {"second"}


def test_compiling_status_is_shown_and_cleared_after_error():
    def raise_while_tracing(x):
        terminal.wait_for_output(r"jaxnb run_outer: [\d:]+, compiling")
        raise KeyError

    def run_task():
        with pytest.raises(KeyError):
            jax.jit(raise_while_tracing)(1.0)
        terminal.wait_for_output(r"jaxnb run_outer: [\d:]+")

    with capture_progress() as terminal:
        run_outer(run_task)


def test_nested_calls_and_worker_threads_share_outermost_line(monkeypatch):
    monkeypatch.setattr(threads, "count_usable_cores", lambda: 2)
    barrier = threading.Barrier(2, timeout=30)

    def wait_for_fold_count(_):
        terminal.wait_for_output(r"jaxnb run_outer: [\d:]+, 0/2 folds")
        barrier.wait()

    def run_fold(_):
        assert progress.get_current_call().name == "run_outer"
        run_inner(
            lambda: threads.run_jobs(wait_for_fold_count, range(2), parallel=False, unit="batch")
        )

    with capture_progress() as terminal:
        run_outer(lambda: threads.run_jobs(run_fold, range(2), parallel=True, unit="fold"))
    assert "inner" not in terminal.getvalue()


def test_concurrent_calls_are_shown_oldest_first():
    def run_task():
        terminal.wait_for_output("jaxnb run_outer.*")
        other_thread.start()
        wait_until(lambda: len(progress.active_calls) == 2)
        time.sleep(0.05)
        assert "inner" not in terminal.getvalue()

    other_thread = threading.Thread(
        target=run_inner, args=[lambda: terminal.wait_for_output("jaxnb run_inner.*")]
    )
    with capture_progress() as terminal:
        run_outer(run_task)
        other_thread.join()
    assert "inner" in terminal.getvalue()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_exception_clears_progress_line(error):
    def run_task():
        terminal.wait_for_output("jaxnb run_outer.*")
        raise error

    with capture_progress() as terminal, pytest.raises(error):
        run_outer(run_task)


def test_line_is_cleared_when_call_ends_during_redraw(monkeypatch, rng):
    monkeypatch.setattr(progress, "REFRESH_INTERVAL", 0.0002)
    for seconds in rng.uniform(0, 0.001, 300):
        with capture_progress():
            run_outer(lambda: time.sleep(seconds))  # noqa: B023


def test_fit_stream_reports_batch_count():
    def generate_batches():
        for count in ("0 batches", "1 batch", "2 batches"):
            terminal.wait_for_output(rf"jaxnb fit_stream: [\d:]+, {count}")
            yield TOY_X, TOY_Y

    with capture_progress() as terminal:
        jaxnb.fit_stream(KEY, generate_batches(), jaxnb.naive_bayes())


def test_fit_blocks_until_ready_only_when_progress_is_shown(monkeypatch):
    class Pending:
        def block_until_ready(self):
            terminal.wait_for_output("jaxnb fit.*")
            waited.append(True)

    waited, fitted = [], SimpleNamespace(params=Pending())
    monkeypatch.setattr(jaxnb.api, "fit_while_compiling_scorer", lambda *arguments: fitted)
    for stream, expected in [(io.StringIO(), []), (Terminal(), [True])]:
        with capture_progress(stream) as terminal:
            jaxnb.fit(KEY, TOY_X, TOY_Y)
        assert waited == expected


@slow
def test_fit_with_progress_can_be_jitted():
    def compute_score(X):
        return jaxnb.posterior(jaxnb.fit(KEY, X, TOY_Y, jaxnb.naive_bayes()), TOY_QUERY)[0, 1]

    with capture_progress():
        assert jax.jit(compute_score)(TOY_X) == pytest.approx(TOY_POSTERIOR, rel=1e-4)


def test_unit_counter_formats_counts_and_remaining_time():
    count = progress.UnitCounter("batch", 2000, started=0, done=1000, seconds_per_unit=4)
    assert count.format_status(4001) == "1,000/2,000 batches, about 1:06:39 left"
    assert count.format_status(9000) == "1,000/2,000 batches"


def test_long_running_public_functions_show_progress():
    modules = jaxnb, jaxnb.stream, jaxnb.onnx, jaxnb.plot
    public = [getattr(module, name) for module in modules for name in module.__all__]
    public += [jaxnb.dask.fit, jaxnb.sklearn.BlendClassifier.fit]
    undecorated = {
        function.__name__
        for function in filter(inspect.isfunction, public)
        if function.__code__ is not run_outer.__code__ and function.__module__ != "jaxnb.presets"
    }
    assert undecorated == {"load_metadata", "oob_error", "start"}


def run_in_pty(script, interrupt_at=None, size=(24, 80), **environment):
    """Run `script` with stderr on a pseudo-terminal, and return its output and exit status."""
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    master_fd, slave_fd = pty.openpty()
    termios.tcsetwinsize(slave_fd, size)
    command, output = [sys.executable, "-c", script], ""
    environment["PYTHON_COLORS"] = "0"  # Python 3.13+ colors tracebacks on a terminal.
    child = subprocess.Popen(command, stderr=slave_fd, cwd=ROOT, env=os.environ | environment)
    os.close(slave_fd)
    try:
        with suppress(OSError):  # Linux raises EIO once the child has exited.
            while select.select([master_fd], [], [], 120)[0]:
                if not (chunk := os.read(master_fd, 4096)):
                    break
                output += chunk.decode()
                if interrupt_at and re.search(interrupt_at, output):
                    child.send_signal(signal.SIGINT)
                    interrupt_at = None
        return output, child.wait(10)
    finally:
        child.kill()
        os.close(master_fd)


SLEEP_SCRIPT = """
import signal, threading, time
from jaxnb.backend.progress import show_progress
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
wait = show_progress(time.sleep)
"""


@slow
def test_first_fit_shows_compiling_status_in_pty():
    output, status = run_in_pty(
        "import jax, jaxnb; from tests.support import make_blobs;"
        "jaxnb.backend.progress.DISPLAY_DELAY = 0.3;"  # The delay is shorter than any first fit.
        "jaxnb.fit(jax.random.key(0), *jax.device_put(make_blobs()), jaxnb.additive())"
    )
    assert re.search(r"jaxnb fit: 0:\d\d, compiling", output)
    assert (render_terminal_output(output), status) == ("", 0)


@slow
def test_interrupt_in_pty_leaves_only_traceback():
    output, status = run_in_pty(SLEEP_SCRIPT + "wait(1); wait(60)", interrupt_at=r"0:(?!02)\d\d")
    assert output.startswith("\rjaxnb sleep: 0:02")
    assert render_terminal_output(output).startswith("Traceback")
    assert render_terminal_output(output).split()[-1] == "KeyboardInterrupt"
    assert status == -signal.SIGINT


@slow
def test_exit_clears_line_of_daemon_thread():
    script = "threading.Thread(target=wait, args=[600], daemon=True).start(); time.sleep(4)"
    output, status = run_in_pty(SLEEP_SCRIPT + script)
    assert "jaxnb sleep" in output
    assert (render_terminal_output(output), status) == ("", 0)


@slow
def test_progress_is_shown_in_zero_size_pty():
    output, status = run_in_pty(SLEEP_SCRIPT + "wait(3.5)", size=(0, 0))
    assert "jaxnb sleep: 0:02" in output
    assert (render_terminal_output(output), status) == ("", 0)


@slow
def test_tqdm_disable_suppresses_progress():
    assert run_in_pty(SLEEP_SCRIPT + "wait(3)", TQDM_DISABLE="1") == ("", 0)


@slow
def test_progress_does_not_set_multiprocessing_start_method():
    set_start_method = "import multiprocessing; multiprocessing.set_start_method('spawn')"
    output, status = run_in_pty(SLEEP_SCRIPT + "wait(3); " + set_start_method)
    assert "jaxnb sleep" in output
    assert status == 0
