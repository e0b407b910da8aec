"""Grow the trees of a small table in a standard shape, so that other tables reuse the executable.

Column types and missingness are then runtime data. Loops stop at the last unpadded row, column and
tree. The bags are drawn on NumPy, and a filter runs in the exact shapes.
"""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int, UInt32

from jaxnb.backend.arrays import AnyArray, concatenate_padded_arrays, resize_array
from jaxnb.backend.compilation import is_transformed, jit
from jaxnb.backend.execution import is_default_path
from jaxnb.backend.namespace import use_backend
from jaxnb.backend.rng import get_key_data
from jaxnb.backend.threads import count_free_cores, run_jobs
from jaxnb.backend.xla import ZERO, Index, make_index, read_at, write_at
from jaxnb.core.bags import Bags, Seed, select_members
from jaxnb.core.data import Block
from jaxnb.core.ensemble import FitInputs, FittedMembers
from jaxnb.core.learner import Learner
from jaxnb.core.settings import check_member_size, count_from_fraction
from jaxnb.core.wrapper import get_predictor
from jaxnb.learners.filtered import Filtered
from jaxnb.learners.tree.learner import STATIC_SETTINGS, Nodes, Tree, TreeShared, grow_tree
from jaxnb.learners.tree.nodes import (
    Features,
    compute_node_capacity,
    select_index_dtype,
    trim_nodes,
)
from jaxnb.learners.tree.presorting import PresortedIndices, ValueRanks
from jaxnb.runtime.sequential import draw_bag_weights, split_into_batches

MAX_PADDED_ROWS, PADDED_COLUMNS, MAX_PADDED_CLASSES = 5120, 64, 8
# The largest level count whose codes fit in int8, so that padding keeps the dtype of the codes.
PADDED_LEVELS = 128
MAX_PADDED_TREES = 2000  # The bags of all trees are in memory together.
# Amortizes the dispatch overhead, which exceeds the time of a small tree.
MAX_TREES_PER_CALL = 10
MAX_VALUES_PER_CALL = 2**20  # Limit on the values searched in the root nodes of one call.
# If the root searches at least this many values, a complete numeric table gets a specialized
# executable, which is 20% faster.
MIN_VALUES_TO_SPECIALIZE = 2**13


class PaddedTable(NamedTuple):
    presorted: PresortedIndices
    features: Features
    labels: Int[AnyArray, " rows"]


class TreeBags(NamedTuple):
    """The per-member inputs of tree growth."""

    keys: UInt32[AnyArray, "members words"]
    weights: Float[AnyArray, "members rows"]
    columns: Bool[AnyArray, "members columns"]
    n_drawn: Int[AnyArray, " members"]  # The number of columns that each node draws.


def are_small_trees(learner: Learner, blocks: tuple[Block, ...], n_classes: int) -> bool:
    """Return whether `learner` is a tree, possibly filtered, that fits the padded shapes."""
    tree = learner.learner if type(learner) is Filtered else learner
    if type(tree) is not Tree or not is_default_path() or is_transformed():
        return False
    is_narrow = sum(len(block.columns) for block in blocks) <= PADDED_COLUMNS
    has_few_levels = all(block.depth * block.is_unordered <= PADDED_LEVELS for block in blocks)
    return is_narrow and has_few_levels and n_classes <= MAX_PADDED_CLASSES


def can_pad_trees(
    learner: Learner, blocks: tuple[Block, ...], n_classes: int, n_rows: int, n_members: int
) -> bool:
    if not are_small_trees(learner, blocks, n_classes):
        return False
    return n_rows <= MAX_PADDED_ROWS and n_members <= MAX_PADDED_TREES


def can_pad_fit_inputs(inputs: FitInputs, n_members: int) -> bool:
    blocks, rows = inputs.data.blocks, inputs.data.rows
    return can_pad_trees(inputs.learner, blocks, len(rows.class_size), rows.n_used_rows, n_members)


def fit_padded_trees(
    inputs: FitInputs, seeds: Seed, user_bags: Bags, keep_bags: bool
) -> FittedMembers:
    """Compute the same members as `fit_members_sequentially`."""
    tree, features = cast(Tree, get_predictor(inputs.learner)), Features.from_data(inputs.data)
    capacity = compute_node_capacity(features, len(inputs.data.rows.class_size), tree.max_depth)
    table, n_members = jax.device_put(pad_table(inputs, features)), len(seeds.key)

    drawn = run_jobs(
        lambda indices: draw_tree_bags(inputs, *select_members((seeds, user_bags), indices)),
        split_into_batches(inputs.learner, n_members),
        parallel=True,
    )
    bags, in_bag = jax.tree.map(lambda *results: np.concatenate(results)[:n_members], *drawn)

    def grow_members(indices: np.ndarray) -> Nodes:
        padded_bags, count = pad_bags(select_members(bags, indices)), len(indices)
        with use_backend("jax"):
            grown = grow_trees(*tree.static_settings, table, padded_bags, make_index(count))
        trees = trim_nodes(Nodes._make(np.asarray(array)[:count] for array in grown))
        trees = unpad_trees(trees, features, capacity)
        check_member_size([array[0] for array in trees], n_members)
        return trees

    n_calls = count_free_cores() * -(
        -n_members // (count_free_cores() * choose_trees_per_call(inputs, bags))
    )
    batches = np.array_split(np.arange(n_members), min(n_calls, n_members))
    results = run_jobs(grow_members, batches, parallel=True, unit="batch")
    members = jax.tree.map(concatenate_padded_arrays, *results)
    columns = bags.columns.astype(features.dtype)
    return jax.device_put(FittedMembers(members, columns, in_bag if keep_bags else None))


def choose_trees_per_call(inputs: FitInputs, bags: TreeBags) -> int:
    """Choose fewer trees per call if they are slow to grow, as Ctrl-C cannot interrupt a call."""
    data = inputs.data
    # Levels are sorted once per class.
    has_levels = any(block.is_unordered for block in data.blocks)
    passes_per_value = len(data.rows.class_size) if has_levels else 1
    n_searched = int(data.rows.class_size.sum()) * int(bags.n_drawn.max()) * passes_per_value
    return min(max(MAX_VALUES_PER_CALL // n_searched, 1), MAX_TREES_PER_CALL)


def draw_tree_bags(
    inputs: FitInputs, seeds: Seed, user_bags: Bags
) -> tuple[TreeBags, Bool[AnyArray, "members rows"]]:
    """Draw and filter bags in the unpadded shapes. Also return the in-bag mask."""
    keys, bag_weights, masks = draw_bag_weights(inputs, seeds, user_bags)
    learner: Any = inputs.learner
    tree, _, weights = learner.filter_bags(keys, inputs.shared, inputs.data, bag_weights, masks)
    n_drawn = count_from_fraction(tree.fraction, masks.sum(1))
    return TreeBags(get_key_data(keys), weights, masks, n_drawn), bag_weights > 0


@jit(*STATIC_SETTINGS)
def grow_trees(
    criterion: str,
    max_depth: int | None,
    min_leaf_weight: float,
    table: PaddedTable,
    bags: TreeBags,
    count: Index,
) -> Nodes:
    """Grow the trees of the first `count` bags, and stack them."""
    static_settings = criterion, max_depth, min_leaf_weight
    common = TreeShared(table.presorted, MAX_PADDED_CLASSES), table.features, table.labels

    def add_tree(index: Index, trees: Nodes) -> Nodes:
        key, *bag = (read_at(array, index) for array in bags)
        tree = grow_tree(*static_settings, None, key, *common, *bag, None)
        return jax.tree.map(lambda stack, array: write_at(stack, index, value=array), trees, tree)

    capacity = compute_node_capacity(table.features, MAX_PADDED_CLASSES, max_depth)
    empty = Nodes._make(jnp.zeros((len(bags.keys), *a.shape), a.dtype) for a in capacity)
    return lax.fori_loop(ZERO, count, add_tree, empty)


def pad_table(inputs: FitInputs, features: Features) -> PaddedTable:
    rows, n_columns = inputs.data.rows, inputs.data.values.shape[1]
    shared = inputs.shared[1] if isinstance(inputs.learner, Filtered) else inputs.shared
    n_rows = int(rows.n_used_rows)
    padded = replace(
        features,
        exact=resize_array(features.exact, (MAX_PADDED_ROWS, PADDED_COLUMNS, 2)),
        is_nominal=resize_array(features.is_nominal, (PADDED_COLUMNS,)),
    )
    n_searched = n_rows * count_from_fraction(
        cast(Tree, get_predictor(inputs.learner)).fraction, n_columns
    )
    if features.depth or not features.complete or n_searched < MIN_VALUES_TO_SPECIALIZE:
        padded = replace(
            padded,
            depth=PADDED_LEVELS,
            has_numeric_columns=True,
            complete=False,
            unroll_loops=False,
        )
    presorted = pad_presorted_indices(shared.presorted, n_rows, n_columns)
    return PaddedTable(presorted, padded, resize_array(rows.label, (MAX_PADDED_ROWS,)))


def pad_bags(bags: TreeBags) -> TreeBags:
    trailing_shapes = (2,), (MAX_PADDED_ROWS,), (PADDED_COLUMNS,), ()
    return TreeBags._make(
        map(resize_array, bags, [(MAX_TREES_PER_CALL, *shape) for shape in trailing_shapes])
    )


def pad_presorted_indices(
    presorted: PresortedIndices, n_rows: int, n_columns: int
) -> PresortedIndices:
    """Pad the presorted indices. `n_rows` is the index at which the last class's tiles end."""
    rows, ranks, value_ranks, _ = presorted
    shape = PADDED_COLUMNS + 1 if value_ranks is None else 1, MAX_PADDED_ROWS
    if value_ranks is not None:
        widened_ranks = value_ranks.ranks.astype(select_index_dtype(MAX_PADDED_ROWS))
        value_ranks = ValueRanks(
            resize_array(widened_ranks, (MAX_PADDED_ROWS * PADDED_COLUMNS,)),
            resize_array(value_ranks.n_ranks, (PADDED_COLUMNS,)),
        )
    rows = resize_array(rows[rows < n_rows].reshape(len(rows), n_rows), shape)
    return PresortedIndices(
        rows, resize_array(ranks, shape), value_ranks, (make_index(n_rows), make_index(n_columns))
    )


def unpad_trees(trees: Nodes, features: Features, capacity: Nodes) -> Nodes:
    """Truncate `trees` to `capacity`, and clear `listed_right` if no column is nominal."""
    trees = Nodes._make(a[:, : limit.shape[0]] for a, limit in zip(trees, capacity, strict=True))
    return trees._replace(listed_right=trees.listed_right & (features.depth > 0))
