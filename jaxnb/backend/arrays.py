"""Array functions that dispatch to NumPy for concrete arrays and to JAX for traced arrays.

Preprocessing in NumPy avoids compilation, which dominates the cost of a first call.
"""

import math
import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxnb.backend.compilation import jit
from jaxnb.backend.namespace import xp

if TYPE_CHECKING:
    from typing_extensions import TypeIs


class SparseMatrix(Protocol):
    """The subset of SciPy's CSR interface that jaxnb uses. SciPy provides no type hints for it."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    shape: tuple[int, int]
    dtype: np.dtype
    size: int
    nnz: int
    T: "SparseMatrix"

    def __getitem__(self, index: Any) -> "SparseMatrix": ...

    def __matmul__(self, other: np.ndarray) -> np.ndarray: ...

    def toarray(self) -> np.ndarray: ...

    def tocsr(self) -> "SparseMatrix": ...


AnyArray: TypeAlias = np.ndarray | jax.Array
Matrix: TypeAlias = AnyArray | SparseMatrix  # The numerically encoded values of a table.
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MEDIAN_SAMPLE_SIZE = 3**4
MIN_SIZE_TO_COMPILE = 2**18  # On arrays with fewer elements, NumPy is about as fast as XLA.


def matmul(a: AnyArray, b: AnyArray) -> AnyArray:
    # The default precision on a GPU is TF32, which has only 10 mantissa bits.
    return jnp.matmul(a, b, precision="highest") if is_traced(a, b) else a @ b


def is_traced(*trees: object) -> bool:
    """Return whether any leaf of `trees` is a JAX tracer."""
    for tree in trees:
        if type(tree) is not np.ndarray:  # Fast path: this function is called very often.
            for leaf in jax.tree_util.tree_leaves(tree):
                if isinstance(leaf, Tracer):
                    return True
    return False


def get_namespace(*trees: object) -> ModuleType:
    """Return `jax.numpy` if any leaf of `trees` is traced, and `numpy` otherwise."""
    return jnp if is_traced(*trees) else np


def jit_if_traced(
    *static_argnames: str, size_threshold: int | None = None
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Return a decorator that calls a function under `jit` only if an argument is traced.

    If `size_threshold` is set, `jit` is also used when an argument has more elements than that.
    """

    def decorate_function(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        jitted = jit(*static_argnames)(function)

        @wraps(function)
        def dispatch_call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            is_large = size_threshold and any(
                getattr(leaf, "size", 0) > size_threshold for leaf in jax.tree.leaves(args)
            )
            if is_large or is_traced(*args):
                return jitted(*args)
            return function(*args, **kwargs)

        return dispatch_call

    return decorate_function


def run_conditional(
    condition: AnyArray, true_branch: Callable[[], Result], false_branch: Callable[[], Result]
) -> Result:
    """Run one branch, with `lax.cond` if `condition` is traced."""
    if is_traced(condition):
        return jax.lax.cond(condition, true_branch, false_branch)
    return true_branch() if condition else false_branch()


def get_float_dtype() -> np.dtype:
    """Return float64 if `jax_enable_x64` is set, and float32 otherwise."""
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


def round_down_to_power_of_two(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)


def round_up_row_count(n_rows: int) -> int:
    """Round `n_rows` up to a bucket size, so that similar row counts share an executable."""
    steps_per_doubling = 1 if n_rows <= 4096 else 4 if n_rows <= 65536 else 8
    step = max(64, round_down_to_power_of_two(n_rows - 1) // steps_per_doubling)
    return -(-n_rows // step) * step


def round_up_level_count(n_levels: int) -> int:
    """Round `n_levels` up to a bucket size. Buckets are narrow, as a level costs one column."""
    if n_levels <= 4:
        step = 2
    else:
        steps_per_doubling = 2 if n_levels <= 64 else 8
        step = max(round_down_to_power_of_two(n_levels - 1) // steps_per_doubling, 4)
    return -(-n_levels // step) * step


def concatenate_padded_arrays(*arrays: AnyArray) -> AnyArray:
    """Concatenate along axis 0, zero-padding each other axis to its maximum size."""
    shape = tuple(map(max, zip(*(array.shape[1:] for array in arrays), strict=True)))
    if is_traced(arrays):
        widths = ([(0, 0), *((0, n) for n in np.subtract(shape, a.shape[1:]))] for a in arrays)
        return jnp.concatenate(list(map(jnp.pad, arrays, widths)))
    joined, start = allocate_aligned((sum(map(len, arrays)), *shape), arrays[0].dtype), 0
    joined.fill(0)
    for array in arrays:
        stop = start + len(array)
        joined[slice(start, stop), *map(slice, array.shape[1:])] = array
        start = stop
    return joined


def stack_pair(first: AnyArray, second: AnyArray) -> AnyArray:
    """Stack two arrays along a new second-to-last axis."""
    first, second = first[..., None, :], second[..., None, :]
    if is_traced(first, second):  # XLA's `where` is faster than its `concatenate`.
        return jnp.where(np.array([[[True], [False]]]), first, second)
    return np.concatenate([first, second], -2)


def pad_rows(array: AnyArray, size: int) -> AnyArray:
    """Append rows of zeros up to `size`."""
    if len(array) == size:
        return array
    zeros = np.zeros((size - len(array), *array.shape[1:]), array.dtype)
    return get_namespace(array).concatenate([array, zeros])


def resize_array(array: AnyArray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a NumPy copy of `array`, with each axis truncated or zero-padded to `shape`."""
    resized = allocate_aligned(shape, array.dtype)
    resized.fill(0)
    overlap = tuple(map(slice, map(min, shape, array.shape)))
    resized[overlap] = np.asarray(array)[overlap]
    return resized


def select_evenly_spaced(size: AnyArray | int, count: int = MEDIAN_SAMPLE_SIZE) -> AnyArray:
    """Return `count` evenly spaced indices in `range(size)`, along a new first axis.

    Indices repeat if `count` exceeds `size`.
    """
    xp = get_namespace(size)
    quotient, remainder = xp.divmod(xp.asarray(size, dtype=np.int32)[None], np.int32(count))
    step = xp.arange(count, dtype=np.int32).reshape((count,) + (1,) * (quotient.ndim - 1))
    return step * quotient + step * remainder // count  # `step * size` could overflow int32.


def approximate_median(sample: AnyArray) -> AnyArray:
    """Return an element near the median along axis 0, whose length is 3ⁿ, ignoring NaN.

    Repeated medians of three (the remedian) avoid a sort, which is slow in XLA on a CPU.
    """
    xp = get_namespace(sample)
    while len(sample) > 1:
        third = len(sample) // 3
        a, b, c = sample[:third], sample[third:-third], sample[-third:]
        sample = xp.fmin(xp.fmax(a, b), xp.fmax(xp.fmin(a, b), c))
    return sample[0]


def divide_safely(
    numerator: AnyArray | float, denominator: AnyArray, fill_value: float = 0
) -> AnyArray:
    """Divide, returning `fill_value` where `denominator` is 0, with a finite gradient."""
    xp, is_nonzero = get_namespace(numerator, denominator), denominator != 0
    return xp.where(is_nonzero, numerator / xp.where(is_nonzero, denominator, 1), fill_value)


def compute_observed_mask(x: AnyArray, complete: bool) -> AnyArray:
    """Return 1 where `x` [rows, columns] is observed, and 0 where it is missing.

    If `complete`, the result is one column of ones, which broadcasts.
    """
    xp = get_namespace(x)
    return xp.ones((x.shape[0], 1), x.dtype) if complete else (~xp.isnan(x)).astype(x.dtype)


def fill_missing(x: AnyArray, value: float = 0, complete: bool = False) -> AnyArray:
    xp = get_namespace(x)
    return x if complete else xp.where(xp.isnan(x), value, x)


def segment_sum(values: AnyArray, segment: AnyArray, n_segments: int) -> Any:
    """Sum `values` along axis 0 by `segment`. Segments outside `range(n_segments)` are dropped."""
    if is_traced(values, segment):
        return jax.ops.segment_sum(values, segment, n_segments)
    index = np.asarray(segment)
    if index.size and not 0 <= index.min() <= index.max() < n_segments:
        index = np.where((index >= 0) & (index < n_segments), index, n_segments)
    sums = np.zeros((n_segments + 1, *values.shape[1:]), values.dtype)
    if values.ndim > 1:  # `np.add.at` is ten times faster on vectors.
        index = (index.astype(np.intp)[:, None] * sums[0].size + np.arange(sums[0].size)).ravel()
    np.add.at(sums.reshape(-1), index, np.asarray(values).ravel())
    return sums[:-1]


def stop_gradient(array: AnyArray) -> AnyArray:
    return jax.lax.stop_gradient(array) if is_traced(array) else array


def reject_gradient(message: str, array: Any) -> Any:
    """Return `array` unchanged, but raise `TypeError(message)` if it is differentiated."""

    def raise_type_error(primals: Any, tangents: Any) -> Any:
        raise TypeError(message)

    identity = jax.custom_jvp(lambda array: array)
    identity.defjvp(raise_type_error)
    return identity(array) if is_traced(array) else array


def compute_safe_log(value: AnyArray | float) -> jax.Array:
    """Return log(`value`), which is -inf at 0 but has a finite gradient there."""
    return xp.where(value == 0, -xp.inf, xp.log(xp.where(value == 0, 1, value)))


def compute_clipped_log(probability: AnyArray) -> jax.Array:
    """Return log(max(`probability`, 1e-30)), so that 0 maps to a finite value of about -69."""
    return xp.log(xp.maximum(probability, 1e-30))


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate an uninitialized array with 64-byte alignment, which XLA uses without a copy."""
    n_bytes = math.prod(shape) * dtype.itemsize
    buffer = np.empty(n_bytes + 64, np.uint8)
    start = -buffer.__array_interface__["data"][0] % 64
    return buffer[start : start + n_bytes].view(dtype).reshape(shape)


def view_sparse_rows(
    matrix: SparseMatrix, rows: slice = slice(None), values: np.ndarray | None = None
) -> SparseMatrix:
    """Return a view of the contiguous `rows` of `matrix`, which SciPy's slicing would copy.

    If `values` is passed, it replaces `matrix.data`.
    """
    start, stop, _ = rows.indices(matrix.shape[0])
    data_start, data_stop = matrix.indptr[start], matrix.indptr[stop]
    matrix_type: type = type(matrix)
    view = matrix_type((stop - start, matrix.shape[1]))
    view.data = (matrix.data if values is None else values)[data_start:data_stop]
    view.indices = matrix.indices[data_start:data_stop]
    view.indptr = matrix.indptr[start : stop + 1] - data_start
    return view


def is_sparse(X: object) -> "TypeIs[SparseMatrix]":
    # Avoid importing `scipy.sparse`: if `X` is sparse, the module is already loaded.
    # `issparse` is absent while another thread is still importing the module.
    issparse = getattr(sys.modules.get("scipy.sparse"), "issparse", None)
    return issparse is not None and issparse(X)
