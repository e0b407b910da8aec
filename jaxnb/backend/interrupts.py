"""Cancellation of worker threads after Ctrl-C, and a process exit that does not wait for XLA.

A compilation or an executable that has started cannot be cancelled. It continues in the background
after `KeyboardInterrupt`, and the interpreter's finalization would wait for it, or crash it.
"""

import atexit
import gc
import io
import signal
import sys
import threading
import traceback
from concurrent.futures import CancelledError
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from jax.extend.backend import backends

# The event that cancels the jobs of the current `run_jobs` call, and of the calls nested in it.
cancellation: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)


def check_interrupt() -> None:
    """Raise `CancelledError` in a worker thread if the calling thread was interrupted."""
    if (event := cancellation.get()) and event.is_set():
        raise CancelledError


def is_exiting_on_interrupt() -> bool:
    """Return whether the script ended with an uncaught `KeyboardInterrupt` inside jaxnb or JAX."""
    error = getattr(sys, "last_value", None)
    if not isinstance(error, KeyboardInterrupt) or hasattr(sys, "ps1"):  # A REPL defines `ps1`.
        return False
    frames = traceback.walk_tb(error.__traceback__)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return any(module.startswith(("jax.", "jaxnb.")) for module in modules)


class InterruptedExit:
    """Ends an interrupted process by SIGINT, as Python does, but before the modules are finalized.

    `atexit` deletes its callbacks after it has run them all, so `__del__` follows the user's too.
    """

    clients: Any = None

    def retain_clients(self) -> None:
        """Prevent JAX's exit callback from destroying XLA's clients, which would block."""
        if is_exiting_on_interrupt():
            self.clients = list(backends().values())

    def __del__(self) -> None:
        if self.clients:
            flush_open_files()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)


def flush_open_files() -> None:
    for candidate in gc.get_objects():
        if type(candidate) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):  # The file may be closed.
                candidate.flush()


atexit.register(InterruptedExit().retain_clients)
