"""Loop primitives that XLA's CPU backend compiles to a single native function.

XLA normally launches one kernel per operation, which costs far more than an iteration of these
loops. With `compile_as_kernel`, it launches one kernel for the whole function. Code inside a kernel
must follow three rules:

- Read, write and loop only with the functions of this module.
- Use no scatter, sort, random bits, matrix product or long reduction: they call XLA's runtime.
- An iteration that writes to an array may read it only after the write, or to compute the written
  value (under `prevent_fusion`, if that value has a second use). Otherwise XLA may copy the whole
  array in every iteration to preserve the value that is read.

The XLA attributes that `compile_as_kernel` and `prevent_fusion` set are not a public API. Without
them, results are identical but much slower, so run `benchmarks/speed.py` for each new JAX version.
From JAX 0.12, `TF_CPP_MIN_LOG_LEVEL=0 TF_CPP_VMODULE=thunk_emitter=3` logs each function that could
not be compiled as one kernel. Messages about `wrapped_broadcast`, the allocation, are harmless.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from jaxnb.backend import namespace
from jaxnb.backend.execution import is_reference_path

T = TypeVar("T")
Index = Int[Array, ""]
Flag = Bool[Array, ""]


def make_index(value: int) -> Index:
    """Return `value` as an int32 index. A Python integer would become int64 under x64."""
    return cast(Index, np.int32(value))


ZERO, ONE = make_index(0), make_index(1)
ROWS_PER_PASS = 8
IS_XLA_0_12_OR_LATER = jax.__version_info__ >= (0, 12)  # Affects only speed, never results.


def compile_as_kernel(function: Callable[..., T]) -> Callable[..., T]:
    """Request that XLA compile `function` as one kernel. The hint affects only speed.

    Under `vmap`, the calls run sequentially, because batching would turn each write into a scatter.
    """

    @jax.jit
    def run_kernel(*arguments: Any) -> tuple[T, list[Array]]:
        # jaxlib 0.10 aborts if a kernel has an unused argument, so read one element of each.
        return function(*arguments), [leaf.ravel()[0] for leaf in jax.tree.leaves(arguments)]

    def call_with_metadata(*arguments: Any) -> T:
        # Without the barrier, XLA would inline a constant argument and leave its parameter unused.
        result, _ = run_kernel(*lax.optimization_barrier(arguments))
        return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")

    @sequential_vmap
    def run_replicated_kernel(*arguments: Any) -> T:
        """Replicate the kernel on every device: it cannot use collectives, so cannot be sharded."""
        meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments))
        mesh = next((mesh for mesh in meshes if mesh.size > 1 and not mesh.manual_axes), None)
        replicated = PartitionSpec()
        call_kernel = (
            jax.shard_map(
                call_with_metadata,
                mesh=mesh,
                in_specs=replicated,
                out_specs=replicated,
                check_vma=False,
            )
            if mesh
            else call_with_metadata
        )
        return call_kernel(*arguments)

    return function if is_reference_path() else run_replicated_kernel


def prevent_fusion(function: Callable[..., T]) -> Callable[..., T]:
    """Compile `function` as a separate call, which XLA neither fuses nor duplicates."""

    def call_without_fusion(*arguments: Any, **keywords: Any) -> T:
        if is_reference_path() or not any(
            isinstance(a, jax.Array) for a in jax.tree.leaves(arguments)
        ):
            return function(*arguments, **keywords)
        return set_xla_metadata(jax.jit(function)(*arguments, **keywords), inlineable="false")

    return call_without_fusion


def prevent_parallelism(function: Callable[..., T]) -> Callable[..., T]:
    """Exclude `function` from the inter-operation parallelism analysis of XLA 0.12 and later.

    XLA does not emit a single kernel if two independent operations access large arrays, even one
    element each, but the analysis ignores calls. Earlier versions have no such analysis, and calls
    slow them down.
    """
    return prevent_fusion(function) if IS_XLA_0_12_OR_LATER else function


@prevent_parallelism
def read_at(
    array: Shaped[Array | np.ndarray, "..."], *index: Index | int | None
) -> Shaped[Array, "..."]:
    """Return `array[index]`. None selects a whole axis; an out-of-range index is clamped."""
    index += (None,) * (array.ndim - len(index))
    sizes = [size if i is None else 1 for i, size in zip(index, array.shape, strict=True)]
    result_shape = [size for i, size in zip(index, array.shape, strict=True) if i is None]
    return lax.dynamic_slice(array, to_unsigned_indices(index), sizes).reshape(result_shape)


@prevent_parallelism
def write_at(
    array: Shaped[Array, "*shape"], *index: Index, value: ArrayLike
) -> Shaped[Array, "*shape"]:
    """Return `array` with `array[index]` set to `value`. Compiled code updates it in place."""
    update = lax.expand_dims(lax.convert_element_type(value, array.dtype), range(len(index)))
    start = to_unsigned_indices(index + (None,) * (array.ndim - len(index)))
    return lax.dynamic_update_slice(array, update, start)


def to_unsigned_indices(index: tuple[Index | int | None, ...]) -> list[Array]:
    """Convert to uint32, for which JAX and XLA omit the wrapping and clamping of negatives."""
    return [lax.convert_element_type(0 if i is None else i, jnp.uint32) for i in index]


def while_loop(condition: Callable[[T], Flag], step: Callable[[T], T], state: T) -> T:
    return prevent_parallelism(partial(namespace.lax.while_loop, condition, step))(state)


def to_int32(value: ArrayLike) -> Index:
    return namespace.lax.convert_element_type(value, jnp.int32)


def run_loop(start: Index | int, stop: Index | int, step: Callable[[Index, T], T], state: T) -> T:
    """Apply `step(index, state)` for each int32 index in `range(start, stop)`."""
    return while_loop(
        lambda carry: carry[0] < stop,
        lambda carry: (carry[0] + 1, step(*carry)),
        (to_int32(start), state),
    )[1]


def run_unrolled_loop(
    count: Index | int,
    step: Callable[[Index, T], T],
    state: T,
    should_continue: Callable[[T], Flag | bool] = lambda state: True,
    stride: int = 1 if IS_XLA_0_12_OR_LATER else 4,
) -> tuple[Index, T]:
    """Run `run_loop(0, count, ...)` with unrolling. Return the number of steps and the state.

    The loop stops within `stride` steps after `should_continue(state)` becomes false. Before XLA
    0.12, the overhead of an iteration exceeds the cost of a short step, so by default most
    iterations there run several steps.
    """

    def run_strided_loop(stride: int, carry: tuple[Index, T]) -> tuple[Index, T]:
        def run_iteration(carry: tuple[Index, T]) -> tuple[Index, T]:
            start, state = carry
            for offset in range(stride):
                state = step(start + offset, state)
            return start + stride, state

        return while_loop(
            lambda c: (c[0] + stride <= count) & should_continue(c[1]), run_iteration, carry
        )

    return run_strided_loop(
        1, (ZERO, state) if stride == 1 else run_strided_loop(stride, (ZERO, state))
    )


def reduce_rows(combine: Callable[[Array, Array], Array], array: Array) -> Array:
    """Reduce axis 0 with `combine`, keeping the axis. Unlike XLA's reductions, this vectorizes."""

    @prevent_fusion  # If fused, the reduction would be recomputed for each row that uses it.
    def combine_rows(array: Array) -> Array:
        n_first = (len(array) - 1) % ROWS_PER_PASS + 1

        def combine_next_rows(iteration: Index, result: Array) -> Array:
            rows = (
                read_at(array, n_first + iteration * ROWS_PER_PASS + i)
                for i in range(ROWS_PER_PASS)
            )
            return reduce(combine, rows, result)

        result = reduce(combine, (read_at(array, i) for i in range(n_first)))
        n_passes = (len(array) - n_first) // ROWS_PER_PASS
        return run_loop(0, n_passes, combine_next_rows, result) if n_passes else result

    return combine_rows(array)[None]


def apply_if(condition: Flag, update: Callable[[T], T], state: T) -> T:
    """Apply `update` if `condition` is true. Unlike `lax.cond`, this updates arrays in place."""
    return run_loop(0, to_int32(condition), lambda _, state: update(state), state)


def find_first_index(start: Index, stop: Index, predicate: Callable[[Index], Flag]) -> Index:
    """Return the first index in `range(start, stop)` that satisfies `predicate`, or `stop`."""
    return while_loop(lambda i: (i < stop) & ~predicate(i), lambda i: i + 1, start)


class Scan(NamedTuple):
    """Sequential scoring of members in one kernel, whose working set stays in the CPU cache."""

    # Called as `score(arrays, member_index)`.
    score: Callable[[Any, Index], Float[Array, "classes rows"]]
    arrays: Any
    shape: tuple[int, int, int]  # Members, classes and rows.
    dtype: np.dtype

    def stack_scores(self) -> Float[Array, "members classes rows"]:
        return self.fold_members(
            lambda stacked, member, scores: write_at(stacked, member, value=scores), self.shape
        )

    def fold_members(
        self, step: Callable[..., Array], shape: tuple[int, ...], *extras: Any
    ) -> Array:
        """Apply `step(state, member, scores, *extras)` for each member, starting from zeros."""

        def loop_over_members(arrays: Any, *extras: Any) -> Array:
            def add_member(member: Index, state: Array) -> Array:
                return step(state, member, self.score(arrays, member), *extras)

            return run_loop(0, self.shape[0], add_member, jnp.zeros(shape, self.dtype))

        has_rows = self.shape[2] > 0
        return (
            compile_as_kernel(loop_over_members)(self.arrays, *extras)
            if has_rows
            else jnp.zeros(shape, self.dtype)
        )


@custom_vmap
def has_missing(x: ArrayLike) -> Array:
    return jnp.isnan(x).any()


# Return one unbatched result under `vmap`: `cond` on a batched predicate runs both branches.
has_missing.def_vmap(lambda size, is_batched, x: (has_missing(x), False))


def branch_on_missing(function: Callable[[bool], T], values: ArrayLike) -> T:
    """Return `function(complete)`, where `complete` means no NaN in `values`. Both are compiled."""
    return lax.cond(
        has_missing(lax.stop_gradient(values)),
        *(partial(function, complete) for complete in (False, True)),
    )
