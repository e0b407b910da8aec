"""Array namespaces that resolve to JAX or to NumPy, so that one source runs on both backends.

Compiling a small job takes seconds, and running it milliseconds. Within `use_backend("numpy")`,
`xp`, `lax` and `nn` resolve to NumPy and to `numpy_lax` and `numpy_nn`, and `jit` calls its
function directly. Everywhere else they are `jax.numpy`, `jax.lax` and `jax.nn`.

Code that uses them must follow NumPy's stricter rules: an index must be in range, indexed updates
use `indexing.at`, and an augmented assignment such as `+=` must not modify an argument.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import jax
import numpy as np

from jaxnb.backend import numpy_lax, numpy_nn

Backend: TypeAlias = Literal["jax", "numpy"]

# None until a call has selected its backend. The namespaces then resolve to JAX.
active_backend: ContextVar[Backend | None] = ContextVar("active_backend", default=None)


@contextmanager
def use_backend(backend: Backend | None) -> Iterator[None]:
    token = active_backend.set(backend)
    try:
        yield
    finally:
        active_backend.reset(token)


def is_numpy_backend() -> bool:
    return active_backend.get() == "numpy"


def make_namespace(jax_module: ModuleType, numpy_module: ModuleType) -> Any:
    """Return an object that forwards each attribute lookup to the module of the active backend."""

    class Namespace:
        def __getattribute__(self, name: str) -> Any:
            return getattr(numpy_module if active_backend.get() == "numpy" else jax_module, name)

    return Namespace()


if TYPE_CHECKING:
    from jax import lax as lax
    from jax import nn as nn
    from jax import numpy as xp
else:
    xp = make_namespace(jax.numpy, np)
    lax = make_namespace(jax.lax, numpy_lax)
    nn = make_namespace(jax.nn, numpy_nn)

__all__ = [
    "Backend",
    "active_backend",
    "is_numpy_backend",
    "lax",
    "nn",
    "use_backend",
    "vmap",
    "xp",
]


def vmap(function: Callable[..., Any], in_axes: Any = 0) -> Callable[..., Any]:
    """`jax.vmap`, for `in_axes` of 0 or None. On NumPy it is a loop."""
    return (numpy_lax.vmap if is_numpy_backend() else jax.vmap)(function, in_axes)


def vmap_broadcasting(
    function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0
) -> Callable[..., Any]:
    """`jax.vmap` of a `function` that broadcasts over an additional leading axis of its arguments.

    On NumPy it is a single call.
    """
    implementation: Any = numpy_lax.vmap_broadcasting if is_numpy_backend() else jax.vmap
    return implementation(function, in_axes, out_axes)


def map_broadcasting(function: Callable[..., Any], *arrays: Any, batch_size: int = 0) -> Any:
    """Map `function`, which must broadcast, sequentially over the first axis of `arrays`.

    On NumPy, each call has `batch_size` elements, or by default all of them.
    """
    if not is_numpy_backend():
        return jax.lax.map(lambda elements: function(*elements), arrays)
    if not 0 < batch_size < len(arrays[0]):
        return function(*arrays)
    starts = range(0, len(arrays[0]), batch_size)
    results = [function(*(array[i : i + batch_size] for array in arrays)) for i in starts]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *results)
