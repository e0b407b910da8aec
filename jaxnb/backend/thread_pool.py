"""A pool of daemon threads.

Python joins the threads of a `ThreadPoolExecutor` at exit, so after Ctrl-C the process would wait
for each compilation or executable that a worker has started.
"""

import atexit
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue

from jaxnb.backend.interrupts import is_exiting_on_interrupt

MAX_POOL_THREADS = 32


class DaemonThreadPool:
    """Starts up to `max_threads` threads on demand, and reuses idle ones."""

    def __init__(self, max_threads: int) -> None:
        self.tasks: SimpleQueue[tuple[Future[None], Callable[[], None]]] = SimpleQueue()
        self.unfinished: set[Future[None]] = set()
        self.idle_threads = threading.Semaphore(0)
        self.unstarted_threads = threading.Semaphore(max_threads)
        atexit.register(self.wait_for_tasks)

    def wait_for_tasks(self) -> None:
        """Python can abort if a daemon thread returns from native code during finalization."""
        if not is_exiting_on_interrupt():
            wait([future for future in self.unfinished.copy() if future.running()])

    def submit(self, function: Callable[[], None]) -> Future[None] | None:
        """Schedule `function`. Return None if no thread can start, as during interpreter exit."""
        has_idle_thread = self.idle_threads.acquire(blocking=False)
        if not has_idle_thread and self.unstarted_threads.acquire(blocking=False):
            try:
                threading.Thread(target=self.run_worker, name="jaxnb", daemon=True).start()
            except RuntimeError:
                self.unstarted_threads.release()
                return None
        future: Future[None] = Future()
        self.unfinished.add(future)
        future.add_done_callback(self.unfinished.discard)
        self.tasks.put((future, function))
        return future

    def run_worker(self) -> None:
        while True:
            run_task(*self.tasks.get())
            self.idle_threads.release()


def run_task(future: Future[None], function: Callable[[], None]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            function()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)


thread_pool = DaemonThreadPool(MAX_POOL_THREADS)  # Starting a thread takes as long as a small job.
