"""A progress line on stderr for long-running public calls, in a terminal or a notebook.

A call only registers itself in `active_calls`. One daemon thread renders the line, so that it keeps
updating while the caller is blocked in XLA.
"""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import cache, wraps
from threading import get_ident
from typing import Any, ParamSpec, TextIO, TypeVar

import jax

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

DISPLAY_DELAY = 2.0  # Seconds before a call displays its progress line.
REFRESH_INTERVAL = 0.2  # Seconds between updates of the progress line.
# The prefix of JAX's monitoring events for tracing, lowering and XLA compilation.
COMPILE_EVENT_PREFIX = "/jax/core/compile/"


@dataclass(eq=False, slots=True)
class UnitCounter:
    """A thread-safe count of completed work units, such as folds or batches."""

    unit: str
    total: int | None
    started: float
    done: int = 0
    seconds_per_unit: float = 0.0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def increment_count(self) -> None:
        with self.lock:
            self.done += 1
            self.seconds_per_unit = (time.monotonic() - self.started) / self.done

    def format_status(self, now: float) -> str:
        units = self.unit + ("es" if self.unit.endswith("ch") else "s")
        if self.total is None:
            return f"{self.done:,} {self.unit if self.done == 1 else units}"
        remaining_seconds = self.started + self.total * self.seconds_per_unit - now
        status = f"{self.done:,}/{self.total:,} {units}"
        if remaining_seconds >= 1:
            status += f", about {format_duration(remaining_seconds)} left"
        return status


@dataclass(eq=False, slots=True)
class ActiveCall:
    """The progress state of an outermost public call."""

    name: str
    thread_id: int
    started: float
    stream: TextIO
    context: Context  # ipykernel uses the context to route output to the calling notebook cell.
    # The active counters, from outermost to innermost.
    counters: list[UnitCounter] = field(default_factory=list)
    # Names of the compile events in progress.
    active_compilations: list[str] = field(default_factory=list)
    may_be_shown: bool = False

    def is_running(self) -> bool:
        return active_calls.get(self.thread_id) is self

    def format_status(self, now: float) -> str:
        parts = [f"jaxnb {self.name}: {format_duration(now - self.started)}"]
        # A counter is displayed only after a delay, to avoid flicker.
        parts += [
            counter.format_status(now)
            for counter in self.counters[:1]
            if now - counter.started >= DISPLAY_DELAY / 4
        ]
        return ", ".join([*parts, "compiling"] if self.active_compilations else parts)


# Maps a thread ID to the call that the thread started or is a worker for.
active_calls: dict[int, ActiveCall] = {}


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def show_progress(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate `function` to display progress after a delay, unless the call is nested."""
    name = function.__name__

    @wraps(function)
    def call_with_progress(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        thread_id, stream = get_ident(), sys.stderr
        if thread_id in active_calls or not progress_display.is_interactive(stream):
            return function(*arguments, **keywords)
        call = ActiveCall(name, thread_id, time.monotonic(), stream, copy_context())
        try:
            active_calls[thread_id] = call
            progress_display.wake_thread()
            return function(*arguments, **keywords)
        finally:
            # Unregister first and inline: a KeyboardInterrupt inside another Python function could
            # leave the call registered permanently.
            active_calls.pop(thread_id, None)
            if call.may_be_shown:
                progress_display.erase_line(call)

    return call_with_progress


def get_current_call() -> ActiveCall | None:
    return active_calls.get(get_ident())


def block_if_progress_shown(result: Result) -> Result:
    """Block until `result` is ready, if the current call can display progress.

    With JAX's asynchronous dispatch, the wait would otherwise occur after the line is erased.
    """
    return result if get_current_call() is None else jax.block_until_ready(result)


def run_within_call(call: ActiveCall | None, function: Callable[[], None]) -> None:
    """Run `function` on this thread, attributing its progress to `call` from another thread."""
    thread_id = get_ident()
    if call is None or thread_id in active_calls:
        return function()
    try:
        active_calls[thread_id] = call
        return function()
    finally:
        active_calls.pop(thread_id, None)


@contextmanager
def count_units(unit: str | None, total: int | None) -> Iterator[Callable[[], None]]:
    """Yield a callback to invoke after each work unit. Only the outermost counter is displayed."""
    if unit is None or (call := get_current_call()) is None:
        yield lambda: None
        return
    counter = UnitCounter(unit, total, time.monotonic())
    call.counters.append(counter)
    try:
        yield counter.increment_count
    finally:
        call.counters.remove(counter)


def record_compile_start(event: str, value: float, **details: str | int) -> None:
    if event.startswith(COMPILE_EVENT_PREFIX) and (call := get_current_call()):
        call.active_compilations.append(event)


def record_compile_end(event: str, duration_secs: float, **details: str | int) -> None:
    if event.startswith(COMPILE_EVENT_PREFIX) and (call := get_current_call()):
        with suppress(ValueError):  # The event started before the listener was registered.
            call.active_compilations.remove(event)


def is_interactive_stream(stream: Any) -> bool:
    try:
        return type(stream).__module__.startswith("ipykernel.") or bool(stream.isatty())
    except (AttributeError, OSError, ValueError):  # `stream` is None, not a file object, or closed.
        return False


@cache
def get_progress_bar_class() -> type:
    """Return a tqdm subclass, importing tqdm on first use.

    tqdm truncates the line to the terminal width, and positions it below the caller's own bars.
    """
    from tqdm.std import TqdmDefaultWriteLock, tqdm

    class ProgressBar(tqdm):
        monitor_interval = 0  # Disables tqdm's monitor thread.

        def display(self, *arguments: Any, **keywords: Any) -> Any:
            # On an exception, tqdm would not release the lock that all bars share.
            with suppress(OSError, ValueError):
                return super().display(*arguments, **keywords)

    # tqdm's default lock would set the multiprocessing start method as a side effect.
    ProgressBar.set_lock(TqdmDefaultWriteLock.th_lock)
    return ProgressBar


def open_progress_bar(text: str, stream: TextIO) -> Any:
    size = {}
    with suppress(AttributeError, OSError, ValueError):
        # A container can report a terminal size of 0, for which tqdm displays nothing.
        if 0 in os.get_terminal_size(stream.fileno()):
            size = {"ncols": 80, "nrows": 24}
    return get_progress_bar_class()(
        desc=text, bar_format="{desc}", file=stream, leave=False, **size
    )


class ProgressDisplay:
    """The progress line and its rendering thread. It displays the oldest of concurrent calls."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # Reentrant, because a signal handler can call jaxnb.
        self.wake_event = threading.Event()
        self.has_started = self.is_closed = False
        self.displayed: tuple[ActiveCall, Any] | None = None  # The call and its progress bar.
        self.cached_stream_check: tuple[Any, bool] = None, False

    def is_interactive(self, stream: Any) -> bool:
        # The result is cached, because `isatty` is a system call.
        cached_stream, result = self.cached_stream_check
        if stream is not cached_stream:
            result = is_interactive_stream(stream)
            self.cached_stream_check = stream, result
        return result

    def wake_thread(self) -> None:
        if not self.has_started:
            self.start_thread()
        if not self.wake_event.is_set():
            self.wake_event.set()

    def start_thread(self) -> None:
        with self.lock:
            if self.has_started:
                return
            self.has_started = True
        with suppress(RuntimeError):  # Threads cannot start during interpreter shutdown.
            threading.Thread(
                target=self.run_render_loop, name="jaxnb-progress", daemon=True
            ).start()
        # JAX records a scalar when a compilation stage starts, and a duration when it ends.
        jax.monitoring.register_event_duration_secs_listener(record_compile_end)
        jax.monitoring.register_scalar_listener(record_compile_start)
        atexit.register(self.close_display)

    def run_render_loop(self) -> None:
        while self.wake_event.wait():
            # The sleep also limits the wake-up rate during a sequence of short calls.
            time.sleep(REFRESH_INTERVAL)
            # Clear before reading `active_calls`, so that no concurrent wake-up is lost.
            self.wake_event.clear()
            calls = [call for call in active_calls.copy().values() if call.is_running()]
            if calls:
                self.wake_event.set()
            with self.lock, suppress(OSError, ValueError):  # The stream may have been closed.
                if self.is_closed:
                    return
                self.update_display(min(calls, key=lambda call: call.started, default=None))

    def update_display(self, call: ActiveCall | None) -> None:
        if self.displayed and self.displayed[0] is not call:
            self.erase_line()
        if call is None or time.monotonic() - call.started < DISPLAY_DELAY:
            return
        # Set the flag before the check: a call that ends concurrently is then either not rendered,
        # or sees the flag and erases its line.
        call.may_be_shown = True
        if call.is_running():
            call.context.run(self.render_call, call)

    def render_call(self, call: ActiveCall) -> None:
        text = call.format_status(time.monotonic())
        if self.displayed is None:
            self.displayed = call, open_progress_bar(text, call.stream)
        else:
            self.displayed[1].set_description_str(text)

    def erase_line(self, call_to_erase: ActiveCall | None = None) -> None:
        with self.lock, suppress(OSError, ValueError):
            if self.displayed and call_to_erase in (None, self.displayed[0]):
                (call, progress_bar), self.displayed = self.displayed, None
                call.context.run(progress_bar.close)

    def close_display(self) -> None:
        """Stop rendering. Python aborts if a daemon thread is writing to stderr at shutdown."""
        self.is_closed = True
        if self.displayed or active_calls:
            self.erase_line()


progress_display = ProgressDisplay()
