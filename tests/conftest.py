import gc
import os

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from jaxnb.backend import compilation, executable_cache

jax.config.update("jax_numpy_rank_promotion", "raise")  # Reject implicit rank promotion.
jax.config.update("jax_numpy_dtype_promotion", "strict")  # Reject implicit casts.

gc.set_threshold(100_000)  # JAX caches millions of objects, which each full collection visits.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


RUNS_SLOW_TESTS = bool(os.environ.get("JAXNB_SLOW"))
OPTIMIZES_ALL_TESTS = bool(os.environ.get("JAXNB_OPTIMIZE"))
DEFAULT_OPTIMIZATION_LEVEL = compilation.FAST_COMPILE_OPTIONS["xla_backend_optimization_level"]
if not OPTIMIZES_ALL_TESTS:
    # Linux's mapping limit allows about 650 executables.
    executable_cache.MAX_CACHED_EXECUTABLES = 400


def set_optimization(is_enabled):
    jax.config.update("jax_disable_most_optimizations", not is_enabled)
    # Subprocesses inherit the setting through the environment.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(not is_enabled))
    level = DEFAULT_OPTIMIZATION_LEVEL if is_enabled else 0
    compilation.FAST_COMPILE_OPTIONS["xla_backend_optimization_level"] = level


def is_optimized(test):
    return OPTIMIZES_ALL_TESTS or test.get_closest_marker("optimized") is not None


def pytest_collection_modifyitems(items):
    """Optimized tests run first, so that they do not reuse unoptimized executables."""
    items.sort(key=is_optimized, reverse=True)
    for item in items:
        if item.get_closest_marker("slow") and not RUNS_SLOW_TESTS:
            item.add_marker(pytest.mark.skip(reason="slow; set JAXNB_SLOW=1 to run it"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Compilation dominates the run time, so only marked tests use LLVM's optimizer."""
    set_optimization(is_optimized(item))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def compilations():
    """A list with one entry per XLA compilation."""
    events = []

    def record_event(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)
