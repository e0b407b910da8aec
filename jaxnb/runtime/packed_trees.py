"""Score small queries with small trees, using two executables for all such models.

The trees are concatenated into packs of one standard size, and the packs' results are summed.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from operator import call
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxnb.backend.arrays import AnyArray, Matrix, Result, get_float_dtype, resize_array
from jaxnb.backend.compilation import compile_function
from jaxnb.backend.execution import forced_path, spans_devices, use_host_device
from jaxnb.backend.namespace import use_backend
from jaxnb.backend.threads import can_run_concurrently, run_jobs
from jaxnb.backend.xla import Index, Scan, make_index
from jaxnb.core.config import Config, Family
from jaxnb.core.data import Block, Data, count_unordered_levels
from jaxnb.core.ensemble import Model, compute_posterior
from jaxnb.core.pooling import AVERAGING_POOLINGS
from jaxnb.learners.tree.learner import Nodes, Tree, TreeShared
from jaxnb.learners.tree.nodes import VECTOR_WIDTH, Features, compute_node_capacity
from jaxnb.model.params import Params
from jaxnb.runtime.blocks import encode_batch
from jaxnb.runtime.cache import get_bounded_cached_value
from jaxnb.runtime.kernels import ScannedEnsemble
from jaxnb.runtime.padded_trees import (
    MAX_PADDED_CLASSES,
    PADDED_COLUMNS,
    PADDED_LEVELS,
    are_small_trees,
)
from jaxnb.tables.conversion import check_finite
from jaxnb.tables.schema import Schema

NODES_PER_PACK = 2**16
MAX_PACKED_NODES = 2**21  # Limits memory, because the packs are a second copy of the model.
PACKED_BATCH_SIZE, MAX_PACKED_QUERY_ROWS = 1024, 4096

precompiled_signatures: set[Hashable] = set()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pack(ScannedEnsemble):
    """An ensemble whose single member contains the concatenated arrays of several trees, padded."""

    n_trees: Index
    n_classes: Index
    stride: Index  # The capacity of each tree in every array.

    def build_scan(self, data: Data) -> Scan:
        scan = Tree().scan(self.shared, self.members, data)

        def score_tree(arrays: tuple[Any, Array], tree: Index) -> Float[Array, "classes rows"]:
            forest, is_valid_class = arrays
            return jnp.where(is_valid_class[:, None], scan.score(forest, tree), -jnp.inf)

        is_valid_class = jnp.arange(MAX_PADDED_CLASSES, dtype=jnp.int32) < self.n_classes
        shape: Any = self.n_trees, *scan.shape[1:]
        return Scan(
            score_tree,
            (replace(scan.arrays, stride=self.stride), is_valid_class),
            shape,
            scan.dtype,
        )


def supports_packing(family: Family, schema: Schema, matrix: Matrix) -> bool:
    is_small = isinstance(matrix, np.ndarray) and len(matrix) <= MAX_PACKED_QUERY_ROWS
    if not is_small or family.pooling not in AVERAGING_POOLINGS or forced_path.value:
        return False
    return are_small_trees(family.learner, schema.blocks, schema.n_outputs)


def can_pack_trees(params: Params, matrix: Matrix) -> bool:
    """Return whether `params` is one uncalibrated family of trees that packs can score."""
    fitted = params.model.ensembles[0]
    if not params.model.is_single_pool or not supports_packing(
        fitted.family, params.schema, matrix
    ):
        return False
    if spans_devices(params.model):
        return False
    stride = get_tree_stride(fitted.members)
    return stride <= NODES_PER_PACK and stride * len(fitted.columns) <= MAX_PACKED_NODES


def get_tree_stride(trees: Nodes) -> int:
    return max(array.shape[1] for array in trees)


def compute_packed_posterior(params: Params, matrix: Matrix) -> Float[np.ndarray, "rows classes"]:
    (fitted,), n_classes = params.model.ensembles, len(params.model.class_size)
    build_packs = partial(pack_trees, fitted.family, fitted.members, n_classes)
    packs, n_rows = get_bounded_cached_value(params, "packed", build_packs), matrix.shape[0]
    starts = range(0, max(n_rows, 1), PACKED_BATCH_SIZE)
    batches = (range(start, min(start + PACKED_BATCH_SIZE, n_rows)) for start in starts)
    sums = [sum_pack_posteriors(packs, encode_batch(params, matrix, r, len(r))) for r in batches]
    return np.concatenate(sums)[:n_rows, :n_classes] / len(fitted.columns)


def fit_while_compiling_scorer(
    fit: Callable[[], Result], cfg: Config, schema: Schema, matrix: Matrix
) -> Result:
    """Call `fit`. For small trees, a second thread compiles the scorer that `posterior` needs."""
    family = cfg.families[0]
    is_single_pool = len(cfg.families) == 1 and cfg.calibration is None
    if not (is_single_pool and supports_packing(family, schema, matrix) and can_run_concurrently()):
        return fit()
    signature = family.pooling, any(block.is_unordered for block in schema.blocks)
    if signature in precompiled_signatures:
        return fit()
    check_finite(matrix, schema)  # `fit` would raise only after the compilation has finished.
    precompiled_signatures.add(signature)
    jobs: list[Callable[[], Any]] = [fit, partial(compile_packed_posterior, family, schema)]
    return run_jobs(call, jobs, parallel=True, oversubscribe=True)[0]


def compile_packed_posterior(family: Family, schema: Schema) -> None:
    """Compile the packed scorer by scoring one row with a single-leaf tree."""
    row = Data(np.zeros((1, schema.n_columns), get_float_dtype()), schema.blocks, False)
    capacity = compute_node_capacity(Features.from_data(row), MAX_PADDED_CLASSES, max_depth=0)
    leaf = Nodes._make(np.zeros((1, *a.shape), a.dtype) for a in capacity)
    sum_pack_posteriors(pack_trees(family, leaf, MAX_PADDED_CLASSES), row)


def pack_trees(family: Family, trees: Nodes, n_classes: int) -> list[Model]:
    trees, stride = Nodes._make(map(np.asarray, trees)), get_tree_stride(trees)
    standard = Family(Tree(), pooling=family.pooling).erase_data_fields()
    n_trees, step = len(trees.left), NODES_PER_PACK // stride

    def build_pack(first: int) -> Model:
        count = min(step, n_trees - first)

        def concatenate_trees(array: AnyArray) -> np.ndarray:
            trailing_shape = array.shape[2:]
            resized = resize_array(array[first:], (count, stride, *trailing_shape))
            return resize_array(
                resized.reshape(1, -1, *trailing_shape), (1, NODES_PER_PACK, *trailing_shape)
            )

        nodes = Nodes._make(map(concatenate_trees, trees))
        shared = TreeShared(None, MAX_PADDED_CLASSES)
        pack = Pack(standard, shared, nodes, None, *map(make_index, (count, n_classes, stride)))
        return Model((pack,), np.ones(MAX_PADDED_CLASSES, trees.weights.dtype))

    with use_host_device(True):
        return jax.device_put(list(map(build_pack, range(0, n_trees, step))))


def sum_pack_posteriors(packs: list[Model], batch: Data) -> np.ndarray:
    """Sum the posteriors of all trees."""
    levels = resize_array(count_unordered_levels(batch.blocks), (PADDED_COLUMNS,))
    # Category look-ups would double the time for tables with only numeric columns.
    block = Block(
        None, np.arange(PADDED_COLUMNS, dtype=np.int32), levels, PADDED_LEVELS * bool(levels.any())
    )
    values = np.empty((PACKED_BATCH_SIZE, 0), batch.values.dtype)  # Trees read only `exact`.
    data = Data(
        values,
        (block,),
        False,
        exact=resize_array(batch.pairs, (PACKED_BATCH_SIZE, PADDED_COLUMNS, 2)),
    )
    score = compile_function(score_first_rows, 0)
    with use_backend("jax"), use_host_device(True):
        sums = [score(model, data, np.int32(len(batch.values))) for model in packs]
    return np.sum(sums, axis=0)


def score_first_rows(pack: Model, data: Data, n_rows: Index) -> Float[Array, "rows classes"]:
    """Score the blocks that contain the first `n_rows` rows. The other blocks are zero."""
    member_mask = jnp.ones((1, 1), bool)  # It has one entry, so the trees are summed.

    def add_block(index: Array, results: Array) -> Array:
        start = index * VECTOR_WIDTH
        block = data.map_values(lambda a: lax.dynamic_slice_in_dim(a, start, VECTOR_WIDTH))
        sums = compute_posterior(pack, block, member_mask)
        return lax.dynamic_update_slice_in_dim(results, sums, start, 0)

    zeros = jnp.zeros((len(data.values), len(pack.class_size)), data.values.dtype)
    return lax.fori_loop(np.int32(0), (n_rows + VECTOR_WIDTH - 1) // VECTOR_WIDTH, add_block, zeros)
