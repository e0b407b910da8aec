"""A least-recently-used cache of jaxnb's executables.

JAX keeps an executable for as long as its Python function exists, and cannot evict a single one.
Each argument signature therefore gets a separate function, whose deletion frees its executable. The
caches of the user's functions are never affected.
"""

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import jax
import numpy as np

# An executable uses megabytes of memory, and up to 100 of the 65,530 memory mappings that Linux
# allows per process.
MAX_CACHED_EXECUTABLES = 256

lock = threading.RLock()  # Reentrant, because a signal handler can call jaxnb.
# A jitted function exists while `recently_used` or `pinned_by_owner` refers to it.
jitted_functions: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
recently_used: OrderedDict[int, Any] = OrderedDict()  # Keyed by `id`.
pinned_by_owner: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()
active_pins: ContextVar[dict[int, Any] | None] = ContextVar("active_pins", default=None)


def get_jitted_function(
    function: Callable[..., Any], static_argnames: tuple[str, ...], options: tuple, arguments: tuple
) -> Callable[..., Any]:
    """Return `function` under `jax.jit`, for calls with the signature of `arguments`."""
    static_indices = find_static_indices(function, static_argnames)
    cache_key = function, static_indices, options, get_signature(arguments, static_indices)
    with lock:
        jitted = jitted_functions.get(cache_key)
        if jitted is None:
            jitted = make_jitted_function(function, static_indices, options)
            jitted_functions[cache_key] = jitted
        recently_used[id(jitted)] = jitted
        recently_used.move_to_end(id(jitted))
        while len(recently_used) > MAX_CACHED_EXECUTABLES:
            recently_used.popitem(last=False)
    if (pins := active_pins.get()) is not None:
        pins[id(jitted)] = jitted
    return jitted


@contextmanager
def pin_executables(owner: Any) -> Iterator[None]:
    """Exempt the executables that this thread calls from eviction, for the lifetime of `owner`."""
    token = active_pins.set(pinned_by_owner.setdefault(owner, {}))
    try:
        yield
    finally:
        active_pins.reset(token)


@cache
def find_static_indices(function: Callable[..., Any], names: tuple[str, ...]) -> tuple[int, ...]:
    return tuple(map(list(inspect.signature(function).parameters).index, names))


def get_signature(arguments: tuple, static_indices: tuple[int, ...]) -> Hashable:
    """Return the static arguments, and the tree structure and the array shapes of the others."""
    static = tuple(value for index, value in enumerate(arguments) if index in static_indices)
    dynamic = [value for index, value in enumerate(arguments) if index not in static_indices]
    leaves, structure = jax.tree_util.tree_flatten(dynamic)
    # Symbolic dimensions of different `jax.export` calls raise an error when compared.
    shapes = (getattr(leaf, "shape", ()) for leaf in leaves)
    sizes = tuple([size for shape in shapes for size in shape if type(size) is int])
    return static, structure, sizes


def make_jitted_function(
    function: Callable[..., Any], static_indices: tuple[int, ...], options: tuple
) -> Any:
    @wraps(function)
    def trace_function(*arguments: Any) -> Any:
        # Under `jax.disable_jit`, arguments remain NumPy arrays, which a tracer cannot index.
        return function(
            *jax.tree.map(
                lambda a: jax.device_put(a) if isinstance(a, np.ndarray) else a, arguments
            )
        )

    return jax.jit(trace_function, static_argnums=static_indices, compiler_options=dict(options))
