"""The array representation of a fitted tree, and vectorized tree traversal."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, DTypeLike, Float, Int, Shaped

from jaxnb.backend.arrays import AnyArray, round_up_row_count
from jaxnb.backend.double_float import DoubleFloat, is_greater_by_parts
from jaxnb.backend.indexing import gather_elements, write_by_column
from jaxnb.backend.namespace import xp
from jaxnb.backend.xla import ZERO, Index, prevent_parallelism, run_loop, to_int32, while_loop
from jaxnb.core.data import STATIC, Data, count_unordered_levels

# Replaces probability 0 for a class absent from a leaf, so that its logarithm is finite.
MIN_PROBABILITY = 1e-9
VECTOR_WIDTH = 32  # XLA would split a longer reduction, and no longer emit a single kernel.
STEPS_PER_CHECK = 3


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Features:
    """The values and the column metadata that a tree reads from a table."""

    exact: DoubleFloat
    is_nominal: Bool[AnyArray, " columns"]
    # The level capacity of the nominal columns, or 0 if there are none.
    depth: int = field(metadata=STATIC)
    has_numeric_columns: bool = field(metadata=STATIC)
    complete: bool = field(metadata=STATIC)
    dtype: np.dtype = field(metadata=STATIC)  # The dtype of weights and scores.
    # Unrolling makes the split search 5% faster, and its compilation 50% slower.
    unroll_loops: bool = field(default=True, metadata=STATIC)

    @staticmethod
    def from_data(data: Data) -> "Features":
        depths = [block.depth * block.is_unordered for block in data.blocks]
        is_nominal = count_unordered_levels(data.blocks) > 0
        return Features(
            data.pairs, is_nominal, max(depths), 0 in depths, data.complete, data.values.dtype
        )


class Nodes(NamedTuple):
    """One tree, with its root at index 0. Stacked members have a leading axis on every field.

    Leaves and nominal splits have variable-length lists, which are concatenated in shared arrays. A
    node's list is the range from its `list_start` to its `list_stop`.
    """

    left: Int[Array, "*members nodes"]  # The right child follows the left one. 0 marks a leaf.
    column: Int[Array, "*members nodes"]
    threshold: Float[Array, "*members nodes 2"]  # A double-float. Greater values go right.
    missing_right: Bool[Array, "*members nodes"]
    list_start: Int[Array, "*members nodes"]
    list_stop: Int[Array, "*members nodes"]
    # A nominal split lists the sorted codes of one child, normally the child of lower weight. All
    # other codes go to the other child.
    listed_right: Bool[Array, "*members nodes"]
    codes: Int[Array, "*members codes"]
    # A leaf lists only the classes that it contains, which is usually one.
    labels: Int[Array, "*members entries"]
    weights: Float[Array, "*members entries"]


def compute_node_capacity(data: Features, n_classes: int, max_depth: int | None) -> Nodes:
    """Return the array shapes of the largest tree that can be grown on `data`."""
    (n_rows, n_columns), dtype = data.exact.shape[:2], data.dtype
    n_leaves = n_rows if max_depth is None else min(n_rows, 2 ** min(max_depth, 31))
    n_nodes, n_entries = 2 * n_leaves - 1, min(n_rows, n_leaves * n_classes)
    # The smaller children of all splits contain at most n/2 log2(n) rows in total. `codes` has
    # twice that capacity, and `record_split` lists the smaller child once half of it is used.
    n_codes = min((n_leaves - 1) * data.depth, n_rows * n_rows.bit_length())

    def make_shape(length: int, dtype: DTypeLike, *trailing_shape: int) -> Any:
        return jax.ShapeDtypeStruct((length, *trailing_shape), dtype)

    return Nodes(
        left=make_shape(n_nodes, xp.int32),
        column=make_shape(n_nodes, select_index_dtype(n_columns)),
        threshold=make_shape(n_nodes, xp.float32, 2),
        missing_right=make_shape(n_nodes, bool),
        list_start=make_shape(n_nodes, xp.int32),
        list_stop=make_shape(n_nodes, xp.int32),
        listed_right=make_shape(n_nodes, bool),
        # The extra element absorbs the discarded writes of `append_codes`.
        codes=make_shape(n_codes + 1, select_index_dtype(data.depth)),
        labels=make_shape(n_entries, select_index_dtype(n_classes)),
        weights=make_shape(n_entries, dtype),
    )


def select_index_dtype(count: int) -> np.dtype:
    """Return the smallest signed dtype that represents all indices below `count`."""
    return np.min_scalar_type(-max(count, 1))


def trim_nodes(members: Nodes) -> Nodes:
    """Remove the capacity that no member uses, and return NumPy arrays.

    Lengths are rounded up to few distinct values, so that scoring rarely recompiles.
    """
    members = Nodes._make(map(np.asarray, members))
    n_nodes = round_up_row_count(int(members.left.max()) + 2)
    max_list_stop = int(members.list_stop[..., :n_nodes].max())
    lengths = dict.fromkeys(
        ("codes", "labels", "weights"), max(round_up_row_count(max_list_stop), n_nodes)
    )

    def truncate_array(array: np.ndarray, length: int) -> np.ndarray:
        truncated = array[(slice(None),) * (members.left.ndim - 1) + (slice(length),)]
        # A copy, because a view would keep the whole array alive.
        return array if truncated.size == array.size else truncated.copy()

    return Nodes._make(
        truncate_array(a, lengths.get(name, n_nodes)) for name, a in members._asdict().items()
    )


IndexVector = Int[Array, " vector"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Forest:
    """Stacked trees and the rows to score, as flat arrays.

    The arrays are flattened outside the kernel, because inside it XLA would recover the indices
    with integer divisions.
    """

    nodes: Nodes
    data: Features
    tree: Index  # The index of the tree to score, or a column [trees, 1] of indices.
    shape: tuple[int, int, int] = field(metadata={"static": True})  # Trees, classes and rows.
    # The node capacity per tree, if the arrays have trailing padding.
    stride: Index | None = None

    @staticmethod
    def from_members(members: Nodes, data: Data, n_classes: int) -> "Forest":
        """Select all trees of `members`, which is one tree or a stack."""
        batch = members.left.shape[:-1]
        shape = math.prod(batch), n_classes, data.values.shape[0]
        tree: Any = np.arange(shape[0], dtype=np.int32)[:, None] if batch else ZERO
        features = Features.from_data(data)
        features = replace(features, exact=features.exact.ravel())
        return Forest(jax.tree.map(xp.ravel, members), features, tree, shape)

    def read_tree_array(
        self, array: Shaped[Array, " _"], node_indices: IndexVector
    ) -> Shaped[Array, " vector"]:
        length: Index | int = len(array) // self.shape[0]
        if self.stride is not None:
            length = self.stride * (len(array) // len(self.nodes.left))
        return gather_elements(array, self.tree * length + node_indices)

    def compute_scores(self) -> Float[Array, "classes rows"]:
        """Score all rows. They traverse the tree in groups, so that their memory loads overlap."""
        n_rows, dtype = self.shape[2], self.data.dtype
        group_size = min(VECTOR_WIDTH, n_rows)

        def score_group(group: Index, scores: Array) -> Array:
            # The last two groups may overlap.
            first = xp.minimum(group * group_size, n_rows - group_size)
            block = self.compute_log_probabilities(
                self.find_leaves(first + np.arange(group_size, dtype=np.int32))
            )
            return prevent_parallelism(lax.dynamic_update_slice)(scores, block, (ZERO, first))

        return run_loop(0, -(-n_rows // group_size), score_group, xp.zeros(self.shape[1:], dtype))

    def find_leaves(self, rows: IndexVector) -> IndexVector:
        @prevent_parallelism
        def descend_one_level(node_indices: IndexVector) -> IndexVector:
            left = self.read_tree_array(self.nodes.left, node_indices)
            # Branchless, to avoid mispredictions. A child's index is greater than its parent's.
            child = left + to_int32(self.is_right_branch(node_indices, rows))
            return xp.maximum(node_indices, child * to_int32(left > 0))

        def descend_levels(node_indices: IndexVector) -> IndexVector:
            for _ in range(1 if self.data.depth else STEPS_PER_CHECK):
                node_indices = descend_one_level(node_indices)
            return node_indices

        @prevent_parallelism
        def is_unfinished(node_indices: IndexVector) -> Array:
            return self.read_tree_array(self.nodes.left, node_indices).max(initial=0) > 0

        return while_loop(is_unfinished, descend_levels, xp.zeros_like(rows))

    def is_right_branch(
        self, node_indices: IndexVector, rows: IndexVector
    ) -> Bool[AnyArray, " vector"]:
        nodes, columns = self.nodes, to_int32(self.read_tree_array(self.nodes.column, node_indices))
        offset = 2 * (rows * len(self.data.is_nominal) + columns)
        values = gather_elements(self.data.exact, offset)
        residuals = gather_elements(self.data.exact, offset + 1)
        threshold = (
            self.read_tree_array(nodes.threshold, 2 * node_indices),
            self.read_tree_array(nodes.threshold, 2 * node_indices + 1),
        )
        right = is_greater_by_parts((values, residuals), threshold)
        if self.data.depth:
            is_nominal = gather_elements(self.data.is_nominal, columns)
            listed = self.is_listed(node_indices, values.astype(nodes.codes.dtype))
            right = xp.where(
                is_nominal, listed == self.read_tree_array(nodes.listed_right, node_indices), right
            )
        if self.data.complete:
            return right
        return xp.where(
            xp.isnan(values), self.read_tree_array(nodes.missing_right, node_indices), right
        )

    def get_list_ranges(self, node_indices: IndexVector) -> tuple[IndexVector, IndexVector]:
        """Return the start and the length of each node's list."""
        start = self.read_tree_array(self.nodes.list_start, node_indices)
        return start, self.read_tree_array(self.nodes.list_stop, node_indices) - start

    def is_listed(self, node_indices: IndexVector, codes: IndexVector) -> Bool[Array, " vector"]:
        """Look up each code in its node's sorted list, by binary search."""

        def halve_range(state: tuple[IndexVector, IndexVector]) -> tuple[IndexVector, IndexVector]:
            start, size = state
            half = size >> 1
            is_later = self.read_tree_array(self.nodes.codes, start + half) <= codes
            return start + half * to_int32(is_later), size - half

        start, size = while_loop(
            lambda state: state[1].max(initial=0) > 1,
            halve_range,
            self.get_list_ranges(node_indices),
        )
        return (size > 0) & (self.read_tree_array(self.nodes.codes, start) == codes)

    def compute_log_probabilities(self, leaves: IndexVector) -> Float[Array, "classes vector"]:
        """Return log max(W_k / W, `MIN_PROBABILITY`) for the class weights W_k of each leaf."""
        nodes, (start, size), n_classes = self.nodes, self.get_list_ranges(leaves), self.shape[1]

        def read_weights(entry: Index) -> Float[Array, " vector"]:
            return xp.where(entry < size, self.read_tree_array(nodes.weights, start + entry), 0)

        def write_entry(entry: Index, scores: Array) -> Array:
            labels = xp.where(
                entry < size, to_int32(self.read_tree_array(nodes.labels, start + entry)), -1
            )
            log_probability = xp.log(xp.maximum(read_weights(entry) / total, MIN_PROBABILITY))
            return write_by_column(scores, labels, log_probability)

        zeros = xp.zeros(start.shape, nodes.weights.dtype)
        total = run_loop(
            0, size.max(initial=0), lambda entry, total: total + read_weights(entry), zeros
        )
        floor_scores = xp.full(
            (*start.shape[:-1], n_classes, start.shape[-1]), math.log(MIN_PROBABILITY), zeros.dtype
        )
        return run_loop(0, size.max(initial=0), write_entry, floor_scores).astype(self.data.dtype)
