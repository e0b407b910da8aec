"""Cache the values that scoring derives from params, for the lifetime of the params."""

import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxnb.backend.arrays import (
    Result,
    get_float_dtype,
)
from jaxnb.backend.execution import (
    forced_path,
)
from jaxnb.backend.namespace import is_numpy_backend
from jaxnb.model.params import Params

MAX_PADDED_MODELS = 32

# Params are immutable, so values derived from them stay valid for their lifetime.
derived_cache: weakref.WeakKeyDictionary[Params, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
eviction_queue: deque[tuple[weakref.ref[Params], Hashable]] = deque()


def get_cache_key(name: Hashable) -> Hashable:
    """Combine `name` with the settings that affect derived arrays' dtype, values or devices."""
    config: Any = jax.config
    devices = config.jax_default_device, jax.sharding.get_abstract_mesh()
    path = is_numpy_backend(), forced_path.value
    return name, get_float_dtype(), config.jax_default_matmul_precision, path, devices


def get_cached_value(params: Params, name: Hashable, compute: Callable[[], Result]) -> Result:
    """Return the value cached for `params` under `name`, and call `compute` on a cache miss."""
    cache, cache_key = derived_cache.setdefault(params, {}), get_cache_key(name)
    cached = cache.get(cache_key)
    return cache.setdefault(cache_key, compute()) if cached is None else cached


def get_bounded_cached_value(
    params: Params, name: Hashable, compute: Callable[[], Result]
) -> Result:
    """Like `get_cached_value`, with FIFO eviction: packed trees are larger than their params."""

    def compute_with_eviction() -> Result:
        eviction_queue.append((weakref.ref(params), get_cache_key(name)))
        if len(eviction_queue) > MAX_PADDED_MODELS:
            reference, oldest_key = eviction_queue.popleft()
            if (oldest := reference()) is not None:
                derived_cache[oldest].pop(oldest_key, None)
        return compute()

    return get_cached_value(params, name, compute_with_eviction)
