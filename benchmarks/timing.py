"""Timing, memory measurement and Markdown table output for the benchmarks."""

import ctypes
import os
import platform
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from joblib import Parallel, delayed

MAX_REPEATS = 30
LONG_JOB_SECONDS = 4


class Timing(NamedTuple):
    """Wall-clock seconds of a job's first call and of its fastest repeated call."""

    first: float
    warm: float


def time_call(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(job())
    return time.perf_counter() - start


def time_job(job: Callable[[], Any], budget_seconds: float = 1.5) -> Timing:
    """Time the first call, then up to `MAX_REPEATS` more calls within `budget_seconds`.

    Worker processes are started in advance, so a job longer than `LONG_JOB_SECONDS` has negligible
    warm-up time and runs only once.
    """
    first = time_call(job)
    if first > LONG_JOB_SECONDS:
        return Timing(first, first)
    return Timing(first, measure_best_time(job, budget_seconds))


def time_jaxnb(job: Callable[[], Any], budget_seconds: float = 1.5) -> Timing:
    """Time the first call and the fastest repeat, after clearing JAX's compilation caches."""
    jax.clear_caches()
    return Timing(time_call(job), measure_best_time(job, budget_seconds))


def measure_best_time(job: Callable[[], Any], budget_seconds: float) -> float:
    times = [time_call(job)]
    while sum(times) < budget_seconds and len(times) < MAX_REPEATS:
        times.append(time_call(job))
    return min(times)


def time_peer(job: Callable[[int], Any]) -> float:
    """Return the warm time of `job(n_jobs)` on one core or on all, whichever is faster."""
    Parallel(n_jobs=-1)(delayed(import_module)("sklearn.ensemble") for _ in range(64))
    parallel_seconds = time_job(lambda: job(-1), budget_seconds=0.4).warm
    # One core can be faster only on short jobs, where the workers' overhead dominates.
    return (
        parallel_seconds
        if parallel_seconds > 1
        else min(parallel_seconds, time_job(lambda: job(1), budget_seconds=0.4).warm)
    )


def time_products(n_rows: int, n_columns: int, n_classes: int, n_members: int) -> float:
    """Time the two matmuls of naive Bayes, each with the faster of XLA and BLAS.

    They are weights @ features for fitting and features @ coefficients for scoring. The time is
    measured on at most 8,192 rows and scaled to `n_rows`.
    """
    block_rows, n_features = min(n_rows, 8192), 2 * n_columns
    shapes = (n_members, block_rows), (block_rows, n_features), (n_features, n_members * n_classes)
    weights, features, coefficients = (np.ones(shape, np.float32) for shape in shapes)
    total_seconds, xla_matmul = 0.0, jax.jit(jax.numpy.matmul)
    for operands in ((weights, features), (features, coefficients)):
        jobs = partial(xla_matmul, *jax.device_put(operands)), partial(np.matmul, *operands)
        total_seconds += min(time_job(job, budget_seconds=0.2).warm for job in jobs)
    return total_seconds * n_rows / block_rows


def read_resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure_peak_memory(job: Callable[[], Any]) -> tuple[Any, int]:
    """Return the result of `job` and the peak increase in resident set size, in bytes."""
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise `job` would reuse memory freed by earlier jobs.
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's high-water mark.
    before = read_resident_bytes("VmRSS")
    return job(), read_resident_bytes("VmHWM") - before


def print_header(*columns: str) -> None:
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "scikit-learn", "numpy"))
    print(f"Python {platform.python_version()}, {packages}, {os.cpu_count()} cores\n")
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(values: Sequence[str]) -> None:
    print("| " + " | ".join(values) + " |", flush=True)


def format_milliseconds(duration: float) -> str:
    return f"{1000 * duration:,.{2 if duration < 0.001 else 1 if duration < 0.1 else 0}f} ms"
