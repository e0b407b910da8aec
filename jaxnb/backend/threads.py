"""Independent jobs on several threads. NumPy and XLA both release the GIL."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from numbers import Integral
from typing import Any, TypeVar

import jax
import numpy as np

from jaxnb.backend.compilation import is_transformed
from jaxnb.backend.cpu_quota import count_usable_cores
from jaxnb.backend.execution import forced_path, is_reference_path
from jaxnb.backend.interrupts import cancellation, check_interrupt
from jaxnb.backend.namespace import active_backend, use_backend
from jaxnb.backend.progress import count_units, get_current_call, run_within_call
from jaxnb.backend.thread_pool import thread_pool

Job = TypeVar("Job")
Result = TypeVar("Result")

MAX_THREADS = 16
VALUES_PER_BLOCK, MIN_BLOCK_ROWS = 2**16, 64
thread_state = threading.local()


@contextmanager
def limit_threads(n_jobs: int | None) -> Iterator[None]:
    """Limit the number of threads of each call that this thread makes in a `with` block.

    The limit applies to jaxnb's threads, including the calling thread. XLA compiles, and
    parallelizes large operations, on process-wide thread pools that a call cannot limit. The
    environment variable PJRT_NPROC, set before JAX starts, sizes the pool for those operations.

    Args:
        n_jobs: The maximum number of threads. -1 means all cores available to the process, within a
            container's CPU quota, and -2 means all but one. None keeps the current limit. The limit
            of an enclosing block still applies.

    Returns:
        A context manager.

    Examples:
        >>> import jax, jaxnb
        >>> with jaxnb.runtime.limit_threads(1):
        ...     params = jaxnb.fit(jax.random.key(0), [[0], [1], [4], [5]], list("aabb"))
        ...     print(jaxnb.predict(params, [[4]]))
        ['b']
    """
    limit = previous = get_thread_limit()
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral | None) or n_jobs == 0:
        raise ValueError(f"n_jobs is {n_jobs!r}. Pass a number of threads, or -1 for all cores.")
    if n_jobs is not None and n_jobs != -1:
        requested = (
            int(n_jobs) if int(n_jobs) > 0 else max(count_usable_cores() + 1 + int(n_jobs), 1)
        )
        limit = min(requested, previous or requested)
    thread_state.limit = limit
    try:
        yield
    finally:
        thread_state.limit = previous


def get_thread_limit() -> int | None:
    return getattr(thread_state, "limit", None)


def count_free_cores() -> int:
    """Return the number of threads available to this job: 1 if other jobs occupy all cores."""
    return min(count_usable_cores(), get_thread_limit() or MAX_THREADS, MAX_THREADS)


def allocate_threads(n_jobs: int, oversubscribe: bool) -> tuple[int, int | None]:
    """Return the number of worker threads, and the thread limit for nested jobs in each."""
    n_threads = min(count_free_cores(), n_jobs)
    if not oversubscribe:
        return n_threads, 1
    if get_thread_limit() is None:
        return n_jobs, None
    return n_threads, count_free_cores() // n_threads


def can_run_concurrently() -> bool:
    """Return whether fits can run concurrently. Multi-device executables could deadlock."""
    return jax.local_device_count() == 1 and not is_transformed()


def run_jobs(
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    *,
    parallel: bool,
    oversubscribe: bool = False,
    unit: str | None = None,
) -> list[Result]:
    """Return `[function(job) for job in jobs]`, computed on several threads if `parallel`.

    `oversubscribe` is for a few jobs of unequal duration: all start immediately, unless threads are
    limited, and each can run nested parallel jobs. If `unit` is set, the progress line counts the
    completed jobs under that name.
    """
    if len(jobs) <= 1:
        return [function(job) for job in jobs]
    with count_units(unit, len(jobs)) as advance:

        def run_and_count_job(job: Job) -> Result:
            check_interrupt()
            result = function(job)
            advance()
            return result

        if not parallel or count_free_cores() == 1 or is_reference_path():
            return list(map(run_and_count_job, jobs))
        return run_jobs_in_parallel(run_and_count_job, jobs, oversubscribe)


def map_row_blocks(function: Callable[..., Any], matrix: Any, *per_row: Any) -> Any:
    """Compute `function(matrix, *per_row)` on NumPy, in cache-sized blocks of rows."""
    size = max(VALUES_PER_BLOCK // matrix.shape[1], MIN_BLOCK_ROWS)

    def process_block(start: int) -> Any:
        return function(*jax.tree.map(lambda a: a[start : start + size], (matrix, *per_row)))

    return np.concatenate(run_jobs(process_block, range(0, len(matrix), size), parallel=True))


def run_jobs_in_parallel(
    function: Callable[[Job], Result], jobs: Sequence[Job], oversubscribe: bool
) -> list[Result]:
    """Run `jobs` on the calling thread and on workers from the pool.

    The calling thread runs the first job, and waits only for workers that have started, so nested
    calls cannot deadlock on an exhausted pool.
    """
    pending_jobs, results = deque(enumerate(jobs)), list[Any]([None] * len(jobs))
    caller_jobs, caller = deque([pending_jobs.popleft()]), threading.current_thread()
    errors: dict[int, Exception] = {}
    n_threads, limit = allocate_threads(len(jobs), oversubscribe)
    interrupted = cancellation.get() or threading.Event()
    call, backend = get_current_call(), active_backend.get()
    # These settings are thread-local, so each worker must apply them again.
    float_errors = np.geterr()
    x64, device = jax.config.jax_enable_x64, jax.config.jax_default_device  # type: ignore[attr-defined]
    path, checks_nans = forced_path.value, jax.config.jax_debug_nans  # type: ignore[attr-defined]

    def drain_queue() -> None:
        is_caller = threading.current_thread() is caller
        while not errors and not interrupted.is_set():
            try:
                index, job = (caller_jobs if is_caller and caller_jobs else pending_jobs).popleft()
            except IndexError:
                return
            try:
                results[index] = jax.block_until_ready(function(job))
            except Exception as error:
                errors[index] = error

    def run_worker() -> None:
        token = cancellation.set(interrupted)
        try:
            with (
                jax.enable_x64(x64),
                jax.default_device(device),
                forced_path(path),
                use_backend(backend),
                limit_threads(limit),
                jax.debug_nans(checks_nans),
                np.errstate(**float_errors),
            ):
                run_within_call(call, drain_queue)
        finally:
            cancellation.reset(token)

    futures = [thread_pool.submit(run_worker) for _ in range(n_threads - 1)]
    try:
        run_worker()
        for future in futures:
            if future and not future.cancel():
                future.result()
    except BaseException:
        interrupted.set()
        raise
    if errors or interrupted.is_set():
        raise errors[min(errors)] if errors else CancelledError()
    return results
