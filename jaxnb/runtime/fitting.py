"""Optimized fitting: rows in tiles, and members in batches on threads or devices.

`select_fit_strategy` decides which implementation runs for which input.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Int

from jaxnb.backend.arrays import (
    MIN_SIZE_TO_COMPILE,
    AnyArray,
    get_namespace,
    is_traced,
    round_down_to_power_of_two,
    round_up_row_count,
)
from jaxnb.backend.compilation import compile_function, is_transformed, jit
from jaxnb.backend.execution import get_block_sizes, is_accelerator_backend, is_reference_path
from jaxnb.backend.namespace import is_numpy_backend
from jaxnb.backend.threads import count_free_cores, run_jobs
from jaxnb.backend.xla import branch_on_missing
from jaxnb.core.bags import Bags, Seed, arrange_rows, select_members
from jaxnb.core.data import STATIC, Rows
from jaxnb.core.ensemble import FitInputs, FittedMembers, fit_members
from jaxnb.core.learner import Counting, supports_protocol
from jaxnb.core.settings import check_member_size
from jaxnb.learners.naive_bayes.likelihood import MAX_DENSE_LEVELS
from jaxnb.learners.sequential import Sequential
from jaxnb.runtime.padded_trees import can_pad_fit_inputs, fit_padded_trees
from jaxnb.runtime.sequential import fit_members_sequentially
from jaxnb.runtime.sparse import SparseFitInputs, fit_sparse_members

MEMBER_AXIS = "members"  # The name of the mesh axis over which members are sharded.
# Limit on the size of the members' row weights, summed over all workers.
MAX_BATCH_BYTES = 2**29
CACHE_BYTES = 2**23
MIN_TILE_ROWS = 8
MIN_DRAWS_FOR_THREADS = 2**21
MIN_MATMUL_BOUND_COLUMNS = 256

# An implementation of `jaxnb.core.ensemble.fit_members`.
FitStrategy: TypeAlias = Callable[[FitInputs, Seed, Bags, bool], FittedMembers]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Tiles(Rows):
    """Rows in equal-sized, single-class tiles, so that cost is independent of the class count."""

    size: int = field(default=1, metadata=STATIC)
    # The number of tiles before the trailing padding. None under tracing, because
    # reverse-mode differentiation needs a static trip count.
    n_used_tiles: Int[AnyArray, ""] | None = None

    @property
    def capacity(self) -> int:
        # Up to one tile per class is padding.
        return len(self.rank) - self.size * len(self.class_size)

    @property
    def n_used_rows(self) -> Any:
        return len(self.rank) if self.n_used_tiles is None else self.n_used_tiles * self.size

    def sum_by_class(
        self, function: Callable[..., Any], draws: AnyArray, *per_row: AnyArray
    ) -> Any:
        if not is_traced(self, draws, per_row):
            return super().sum_by_class(function, draws, *per_row)

        def evaluate_tile(tile: Array) -> tuple[Array, Any]:
            label, *rows = (
                lax.dynamic_slice_in_dim(
                    array, tile * self.size, self.size, allow_negative_indices=False
                )
                for array in (self.label, draws, *per_row)
            )
            return label[0], function(label[0], *rows)

        def add_tile(tile: Array, totals: Any) -> Any:
            label, terms = evaluate_tile(tile)
            options: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
            return jax.tree.map(
                lambda total, term: total.at[label].add(term, **options), totals, terms
            )

        _, shapes = jax.eval_shape(evaluate_tile, jnp.int32(0))
        zeros = jax.tree.map(lambda s: jnp.zeros((len(self.class_size), *s.shape), s.dtype), shapes)
        n_tiles = len(self.rank) // self.size if self.n_used_tiles is None else self.n_used_tiles
        return lax.fori_loop(0, n_tiles, add_tile, zeros)

    def map_chunks(self, function: Callable[..., AnyArray], *per_row: Any) -> AnyArray:
        if not is_traced(per_row):
            return function(*per_row)
        tiled = jax.tree.map(lambda array: array.reshape(-1, self.size, *array.shape[1:]), per_row)
        return lax.collapse(lax.map(lambda tile: function(*tile), tiled), 0, 2)


def tile_rows(
    y: AnyArray,
    weight: AnyArray,
    groups: AnyArray | None,
    shape: tuple[int, int, int],
    keep_zero_weight_rows: bool = False,
) -> Rows:
    """Arrange the rows in tiles.

    `shape` has the maximum number of rows, the number of columns and the number of classes.
    """
    n_rows, n_columns, n_classes = shape
    if is_reference_path() or is_numpy_backend():
        return arrange_rows(y, weight, groups, n_classes, n_rows, 1, keep_zero_weight_rows)
    capacity = round_up_row_count(n_rows)
    max_size = get_block_sizes().max_tile_rows * (4 if n_columns <= 16 else 1)
    # A tile has an overhead of about 32 rows, and each class is padded by up to one tile.
    optimal_size = round_down_to_power_of_two(math.isqrt(64 * capacity // n_classes))
    size = min(max(optimal_size, MIN_TILE_ROWS), max_size)
    rows = arrange_rows(y, weight, groups, n_classes, capacity, size, keep_zero_weight_rows)
    if is_transformed():
        return Tiles(**vars(rows), size=size)
    n_used_tiles = (-(-rows.class_size // size)).sum(dtype=np.int32)
    return Tiles(**vars(rows), size=size, n_used_tiles=n_used_tiles)


def fit_family(
    inputs: FitInputs, seeds: Seed, bags: Bags, keep_bags: bool, mesh: Mesh | None
) -> tuple[Any, FittedMembers]:
    """Fit the members and apply the learner's `finish`. Return the shared state and the members."""
    fit = select_fit_strategy(inputs, len(seeds.key), mesh)
    fitted = fit(inputs, seeds, bags, keep_bags)
    shared, members = inputs.learner.finish(inputs.shared, fitted.members)
    return shared, fitted._replace(members=members)


def select_fit_strategy(inputs: FitInputs, n_members: int, mesh: Mesh | None) -> FitStrategy:
    """Select the implementation of `fit_members` for these inputs. The first match applies."""
    if isinstance(inputs, SparseFitInputs):
        return fit_sparse_members
    if mesh is None and can_pad_fit_inputs(inputs, n_members):
        return fit_padded_trees
    if mesh is None and (is_numpy_backend() or is_reference_path()):
        return fit_reference_members
    if mesh is None and isinstance(inputs.learner, Sequential) and not is_transformed():
        return fit_members_sequentially
    if (member_mesh := select_member_mesh(mesh, n_members, inputs)) is not None:
        return partial(fit_on_devices, member_mesh)
    return fit_on_threads


def fit_reference_members(
    inputs: FitInputs, seeds: Seed, bags: Bags, keep_bags: bool
) -> FittedMembers:
    """Run `fit_members` on NumPy or as one executable, without padding, batches or threads."""
    return jit("keep_bags")(fit_members)(inputs, seeds, bags, keep_bags)


def fit_on_devices(
    mesh: Mesh, inputs: FitInputs, seeds: Seed, bags: Bags, keep_bags: bool
) -> FittedMembers:
    """Shard the members over the devices of `mesh`, in batches that bound the memory use."""
    check_stacked_size(inputs, seeds, bags)
    n_members = len(seeds.key)
    batches = select_members((seeds, bags), assign_member_batches(inputs, n_members, mesh.size))
    return fit_sharded_members(inputs, batches, keep_bags, mesh, n_members)


def fit_on_threads(inputs: FitInputs, seeds: Seed, bags: Bags, keep_bags: bool) -> FittedMembers:
    """Distribute the members over one or more threads, in batches that bound the memory use."""
    check_stacked_size(inputs, seeds, bags)
    learner, data, n_members = inputs.learner, inputs.data, len(seeds.key)
    n_workers = min(choose_thread_count(inputs, n_members), n_members)
    indices = assign_member_batches(inputs, n_members, n_workers)
    # A traced table has not been checked for missing values, which double the matrix products.
    detect_missing = is_traced(data.values) and data.values.size >= MIN_SIZE_TO_COMPILE
    detect_missing &= supports_protocol(learner, Counting) and not data.complete
    n_rows = 0 if learner.is_long_to_compile else len(data.values)
    fit = compile_function(fit_batches, n_rows, "keep_bags", "detect_missing")
    jobs = [select_members((seeds, bags), batches) for batches in np.split(indices, n_workers)]
    results = run_jobs(lambda job: fit(inputs, job, keep_bags, detect_missing), jobs, parallel=True)
    if indices.size == n_members and n_workers == 1:
        return results[0]
    xp = jnp if is_accelerator_backend() else get_namespace(results)
    fitted = jax.tree.map(lambda *leaves: xp.concatenate(leaves)[:n_members], *results)
    return jax.device_put(fitted)


def check_stacked_size(inputs: FitInputs, seeds: Seed, bags: Bags) -> None:
    """Raise if sequential members would be too large when one executable allocates all of them.

    An executable cannot trim the members, so each has the maximum possible size.
    """
    if isinstance(inputs.learner, Sequential):
        first_member = select_members((seeds, bags), np.zeros(1, int))
        shapes = jax.eval_shape(fit_members, inputs, *first_member)
        check_member_size(shapes.members, len(seeds.key))


def fit_batches(
    inputs: FitInputs, batches: tuple[Seed, Bags], keep_bags: bool, detect_missing: bool = False
) -> FittedMembers:
    """Fit the batches in sequence. With `detect_missing`, branch on whether any value is NaN."""

    def fit_all_batches(complete: bool) -> FittedMembers:
        specialized = replace(inputs, data=replace(inputs.data, complete=complete))

        def fit_batch(batch: tuple[Seed, Bags]) -> FittedMembers:
            return fit_members(specialized, *batch, keep_bags)

        if len(batches[0].key) == 1:
            return fit_batch(jax.tree.map(lambda leaf: leaf[0], batches))
        fitted = lax.map(fit_batch, batches)
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), fitted)

    if detect_missing:
        return branch_on_missing(fit_all_batches, inputs.data.values)
    return fit_all_batches(inputs.data.complete)


def choose_thread_count(inputs: FitInputs, n_members: int) -> int:
    """Use all free cores if random draws or scalar loops dominate the fit, and otherwise one.

    XLA parallelizes large matrix products itself.
    """
    if is_transformed() or is_accelerator_backend():
        return 1
    n_rows, n_columns = inputs.data.values.shape
    has_many_draws = inputs.bootstrap != "none" and n_members * n_rows >= MIN_DRAWS_FOR_THREADS
    is_draw_bound = has_many_draws and n_columns < MIN_MATMUL_BOUND_COLUMNS
    return count_free_cores() if is_draw_bound or not inputs.learner.vectorised else 1


def assign_member_batches(
    inputs: FitInputs, n_members: int, n_workers: int
) -> Int[np.ndarray, "batches batch_size"]:
    """Split the member indices into equal batches, with equally many batches for each worker.

    Indices from `n_members` on are padding.
    """
    values, learner = inputs.data.values, inputs.learner
    # Each batch rereads the table, which for few columns is faster than allocating larger batches.
    cpu_bytes = max(CACHE_BYTES, 2 * values.size * values.dtype.itemsize * n_workers)
    max_bytes = MAX_BATCH_BYTES if is_accelerator_backend() else min(MAX_BATCH_BYTES, cpu_bytes)
    # `count` keeps the draws as uint8, unless it scatters weights for a high-cardinality column.
    max_levels = max(block.depth for block in inputs.data.blocks)
    has_uint8_draws = supports_protocol(learner, Counting) and max_levels <= MAX_DENSE_LEVELS
    member_bytes = len(values) * (1 if has_uint8_draws else values.dtype.itemsize)
    max_batch_size = max(max_bytes // (member_bytes * n_workers), 1) if learner.vectorised else 1
    n_batches = -(-n_members // (n_workers * max_batch_size))
    batch_size = -(-n_members // (n_workers * n_batches))
    return np.arange(n_workers * n_batches * batch_size).reshape(-1, batch_size)


def select_member_mesh(mesh: Mesh | None, n_members: int, arrays: Any) -> Mesh | None:
    """Flatten `mesh` to one axis. By default, use the CPU devices if there are several.

    There is no default sharding if `arrays` are committed to a device or may be, as under a JAX
    transformation or an active mesh.
    """
    if mesh is not None:
        return Mesh(mesh.devices.ravel(), (MEMBER_AXIS,))
    devices = jax.local_devices()[:n_members]
    if len(devices) == 1 or devices[0].platform != "cpu" or is_transformed():
        return None
    is_committed = any(getattr(leaf, "committed", False) for leaf in jax.tree.leaves(arrays))
    if is_committed or not jax.sharding.get_abstract_mesh().empty:
        return None
    return Mesh(np.array(devices), (MEMBER_AXIS,))


@jit("keep_bags", "mesh", "n_members")
def fit_sharded_members(
    inputs: FitInputs, batches: tuple[Seed, Bags], keep_bags: bool, mesh: Mesh, n_members: int
) -> FittedMembers:
    """Run `fit_batches` with the batches sharded and the rows replicated over `mesh`."""
    fitted = jax.shard_map(
        partial(fit_batches, keep_bags=keep_bags),
        mesh=mesh,
        in_specs=(PartitionSpec(), PartitionSpec(MEMBER_AXIS)),
        out_specs=PartitionSpec(MEMBER_AXIS),
        check_vma=False,
    )(inputs, batches)
    return jax.tree.map(lambda leaf: leaf[:n_members], fitted)
