"""Wrappers of `jax.jit` with size-dependent compiler options."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from threading import current_thread, main_thread
from typing import Any, TypeVar
from weakref import WeakSet

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.sharding import PartitionSpec

from jaxnb.backend.executable_cache import get_jitted_function
from jaxnb.backend.execution import forced_path, is_accelerator_backend
from jaxnb.backend.interrupts import check_interrupt
from jaxnb.backend.namespace import is_numpy_backend, use_backend
from jaxnb.backend.progress import get_current_call, run_within_call, show_progress
from jaxnb.backend.thread_pool import thread_pool

Result = TypeVar("Result")

FAST_COMPILE_MAX_ROWS = 1600
# XLA's legacy emitters reduce compile time by a third, and increase run time by up to a third.
FAST_COMPILE_OPTIONS = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_llvm_disable_expensive_passes": True,
    "xla_backend_optimization_level": 1,
    "xla_cpu_parallel_codegen_split_count": 4,  # Each partition adds startup overhead.
}
# By default, GPU scatter-adds have no fixed order, so the same key could produce different models.
DETERMINISTIC_OPTIONS = {"xla_gpu_deterministic_ops": True}
HAS_LEGACY_EMITTERS = jax.__version_info__ < (0, 11)

precompiled: WeakSet[Any] = WeakSet()  # The functions that `compile_on_worker` has compiled.


def jit(*static_argnames: str) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Return a `jax.jit` decorator whose executables are in the bounded `executable_cache`."""
    return lambda function: wraps(function)(compile_function(function, math.inf, *static_argnames))


def compile_function(
    function: Callable[..., Result], n_rows: float, *static_argnames: str
) -> Callable[..., Result]:
    """Wrap `function` as `jit` does, with compiler options chosen for a fit on `n_rows` rows."""

    def call_jitted_function(*arguments: Any) -> Result:
        check_interrupt()
        if is_numpy_backend():
            return call_on_numpy(function, *arguments)
        options = tuple(get_compiler_options(n_rows).items())
        jitted = get_jitted_function(function, static_argnames, options, arguments)
        if jitted not in precompiled and current_thread() is main_thread():
            compile_on_worker(jitted, arguments)
        return jitted(*arguments)

    return call_jitted_function


def compile_on_worker(jitted: Any, arguments: tuple) -> None:
    """Compile outside the main thread, in which JAX 0.12 would defer Ctrl-C until the end."""
    if is_transformed() or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return
    compile_lowered = jitted.lower(*arguments).compile
    if future := thread_pool.submit(partial(run_within_call, get_current_call(), compile_lowered)):
        future.result()
    precompiled.add(jitted)


def call_on_numpy(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` on NumPy arrays, with JAX's result dtypes and silent IEEE 754 exceptions."""

    def convert_argument(leaf: Any) -> Any:
        return np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf

    def convert_result(leaf: Any) -> np.ndarray:
        return np.asarray(leaf, jax.dtypes.canonicalize_dtype(np.result_type(leaf)))

    with np.errstate(all="ignore"):
        return jax.tree.map(convert_result, function(*jax.tree.map(convert_argument, arguments)))


def get_compiler_options(n_rows: float) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if is_accelerator_backend():
        options = DETERMINISTIC_OPTIONS
    elif HAS_LEGACY_EMITTERS and n_rows <= FAST_COMPILE_MAX_ROWS:
        options = FAST_COMPILE_OPTIONS
    # JAX rejects compiler options on a nested `jit`.
    return {} if not options or is_transformed() else options


def is_transformed() -> bool:
    """Return whether the caller is inside `jit`, `vmap` or `grad`."""
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return state != get_opaque_trace_state()


def use_auto_axes(function: Callable[..., Result]) -> Callable[..., Result]:
    """Decorate `function` to use automatic sharding, even if the mesh has explicit axes.

    With explicit axes, every gather and sort would have to specify its output sharding. A table
    that is a JAX array also selects the JAX backend.
    """

    def call_with_auto_axes(*arguments: Any, **keywords: Any) -> Result:
        if (
            jax.device_count() == 1
            and jax.sharding.get_abstract_mesh().empty
            and not is_transformed()
        ):
            return function(*arguments, **keywords)
        leaves, structure = jax.tree.flatten(
            (arguments, keywords), lambda node: isinstance(node, list)
        )
        arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        meshes = (
            jax.sharding.get_abstract_mesh(),
            *(jax.typeof(a).sharding.mesh for a in arrays.values()),
        )
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return function(*arguments, **keywords)

        def call_with_arrays(arrays: dict[int, Any]) -> Result:
            args, kwargs = jax.tree.unflatten(
                structure, (arrays.get(*item) for item in enumerate(leaves))
            )
            return function(*args, **kwargs)

        if not is_transformed():
            with jax.set_mesh(None):
                return call_with_arrays(jax.tree.map(copy_to_default_device, arrays))
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(call_with_arrays, out_sharding=PartitionSpec())(arrays)

    @wraps(function)
    def call_on_backend(*arguments: Any, **keywords: Any) -> Result:
        values = (*arguments, *keywords.values())
        has_jax_table = any(isinstance(value, jax.Array) and value.ndim == 2 for value in values)
        with (
            use_backend("jax") if has_jax_table and forced_path.value != "numpy" else nullcontext()
        ):
            return call_with_auto_axes(*arguments, **keywords)

    # This decorator wraps only public functions, any of which can be long-running.
    return show_progress(call_on_backend)


def copy_to_default_device(array: jax.Array) -> jax.Array:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        key_words = copy_to_default_device(jax.random.key_data(array))
        return jax.random.wrap_key_data(key_words, impl=jax.random.key_impl(array))
    return jnp.asarray(np.asarray(array))
