"""Selection of the execution path, the device and the block sizes."""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
from jax.core import Tracer

ExecutionPath: TypeAlias = Literal["numpy", "plain", "products", "loops"]
PATHS = ("numpy", "plain", "products", "loops")

forced_path = jax.make_user_context(None)  # Part of the `jit` cache key of every executable.


class BlockSizes(NamedTuple):
    max_tile_rows: int  # Maximum number of training rows per matrix product.
    values_per_block: int  # Number of score or feature values in memory at a time.
    costly_block_rows: int  # Rows per scoring block for a learner with `is_costly`.


CPU_BLOCK_SIZES = BlockSizes(max_tile_rows=1024, values_per_block=2**17, costly_block_rows=128)
# Large enough to amortize the kernel launch overhead. These values have not been tuned on a GPU.
ACCELERATOR_BLOCK_SIZES = BlockSizes(
    max_tile_rows=32_768, values_per_block=2**26, costly_block_rows=4096
)


def force(path: ExecutionPath | None) -> AbstractContextManager[Any]:
    """Force one execution path for all calls in a `with` block. Results differ only by rounding.

    Args:
        path: "plain" compiles the reference implementation, `jaxnb.core.ensemble`, without padding,
            threads or XLA hints. "products" enables those, and "loops" also enables the CPU scoring
            kernels. "numpy" runs without compilation at any size, except for what needs JAX:
            transformations, a mesh, tree growth, large tree fits, and a user's learner,
            likelihood or pooling. With None, each call selects a path by the size of its arguments.

    Returns:
        A context manager.

    Examples:
        >>> import jax, jaxnb
        >>> with jaxnb.runtime.force("plain"):
        ...     params = jaxnb.fit(jax.random.key(0), [[0], [1], [4], [5]], list("aabb"))
        ...     print(jaxnb.predict(params, [[3]]))
        ['b']
    """
    if path is not None and path not in PATHS:
        raise ValueError(f"path is {path!r}. Pass one of {PATHS}, or None.")
    return forced_path(path)


def is_reference_path() -> bool:
    return forced_path.value == "plain" or jax.config.jax_disable_jit  # type: ignore[attr-defined]


def is_default_path() -> bool:
    """Return whether the calls that use JAX select their own path."""
    return forced_path.value in (None, "numpy") and not is_reference_path()


def choose_path(n_rows: Any, is_on_one_device: bool = True) -> ExecutionPath:
    """Select the execution path for an input of `n_rows` rows.

    "loops" requires a single CPU device. A symbolic `n_rows`, from `jax.export`, selects "plain".
    """
    if is_reference_path() or not isinstance(n_rows, int):
        return "plain"
    if not is_default_path():
        return forced_path.value
    return "loops" if is_on_one_device and not is_accelerator_backend() else "products"


@cache
def get_platform() -> str:
    return jax.default_backend()


def is_accelerator_backend() -> bool:
    return get_platform() != "cpu"


def get_block_sizes() -> BlockSizes:
    return ACCELERATOR_BLOCK_SIZES if is_accelerator_backend() else CPU_BLOCK_SIZES


def is_on_accelerator(array: object) -> bool:
    """Return whether `array` is concrete and in accelerator memory, so a host copy is slow."""
    return (
        is_accelerator_backend() and isinstance(array, jax.Array) and not isinstance(array, Tracer)
    )


def use_host_device(is_needed: bool) -> AbstractContextManager[Any]:
    """Return a context that makes the CPU the default device, if `is_needed`.

    Sequential loops need the CPU, because a GPU would launch a kernel for each iteration.
    """
    if not is_needed or not is_accelerator_backend():
        return nullcontext()
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:
        raise RuntimeError(
            "Trees run on the CPU, but JAX_PLATFORMS excludes the CPU backend. "
            "Add cpu to JAX_PLATFORMS, as in 'cuda,cpu'."
        ) from None


def spans_devices(tree: object) -> bool:
    """Return whether any concrete array in `tree` is placed on several devices."""
    return jax.local_device_count() > 1 and any(
        isinstance(leaf, jax.Array) and len(leaf.devices()) > 1 for leaf in jax.tree.leaves(tree)
    )


def check_not_forked() -> None:
    if get_initial_pid() != os.getpid():
        raise RuntimeError(
            "This process was forked after jaxnb had started JAX, and JAX is not fork-safe. "
            'Start workers with multiprocessing.get_context("spawn"), or call jaxnb only in the '
            "workers."
        )


@cache
def get_initial_pid() -> int:
    """Return the ID of the process that first called this function. A fork inherits the cache."""
    return os.getpid()
