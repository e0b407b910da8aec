"""Depth-first growth of one tree, which keeps a subtree's rows in the CPU cache."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxnb.backend.arrays import AnyArray
from jaxnb.backend.double_float import compute_midpoint
from jaxnb.backend.xla import (
    ONE,
    ZERO,
    Flag,
    Index,
    apply_if,
    make_index,
    read_at,
    run_loop,
    to_int32,
    while_loop,
    write_at,
)
from jaxnb.learners.tree.criteria import Objective, Scalar
from jaxnb.learners.tree.histogram import NodeHistogram
from jaxnb.learners.tree.nodes import Features, Nodes, compute_node_capacity
from jaxnb.learners.tree.presorting import (
    MISSING_RANK,
    PresortedIndices,
    Segment,
    build_root_segment,
    partition_segment,
)
from jaxnb.learners.tree.splits import (
    SplitCandidates,
    SplitSearch,
    find_split,
    is_nominal_column,
    make_split_predicate,
)


class PendingNode(NamedTuple):
    """A node that has not been processed yet. The stack of such nodes has one array per field."""

    node_index: Int[Array, "*stack"]
    start: Int[Array, "*stack"]
    stop: Int[Array, "*stack"]
    depth: Int[Array, "*stack"]


class RowAssignment(NamedTuple):
    """The assignment of a node's rows to its children by the best split."""

    right_mask: Bool[Array, " rows"]  # Whether each table row goes to the right child.
    n_left: Index
    weight_difference: Scalar  # The right child's weight minus the left child's.
    has_missing: Flag


class Growth(NamedTuple):
    """The loop state of tree growth: the nodes so far, the stack, and scratch buffers."""

    nodes: Nodes
    n_nodes: Index
    n_entries: Index
    n_codes: Index
    n_rows: Index  # The number of rows in the root.
    stack: PendingNode
    n_pending: Index
    rows: Int[Array, "lists rows"]
    scratch: Int[Array, " rows"]
    right_mask: Bool[Array, " rows"]
    search: SplitSearch
    histogram: NodeHistogram | None


State = tuple[Growth, PendingNode]  # The second element is the next node to process.


def initialize_growth(
    objective: Objective, data: Features, presorted: PresortedIndices, max_depth: int | None
) -> State:
    """Initialize the state with a root node that contains the rows of nonzero weight."""
    n_rows = len(data.exact)
    # NaN weights from invalid traced input are included, so that they propagate.
    root = build_root_segment(presorted, objective.weight != 0)
    growth = Growth(
        nodes=Nodes._make(
            map(jnp.zeros_like, compute_node_capacity(data, objective.n_classes, max_depth))
        ),
        n_nodes=ONE,
        n_entries=ZERO,
        n_codes=ZERO,
        n_rows=root.size,
        stack=PendingNode(*jnp.zeros((4, get_depth_limit(data, max_depth) + 1), jnp.int32)),
        n_pending=ZERO,
        rows=jnp.asarray(root.presorted.rows),
        scratch=jnp.zeros(n_rows, jnp.int32),
        right_mask=jnp.zeros(n_rows, bool),
        search=SplitSearch.allocate_buffers(data),
        histogram=None
        if presorted.value_ranks is None
        else NodeHistogram.allocate_buffers(objective),
    )
    return growth, PendingNode(ZERO, root.start, root.stop, ZERO)


def get_depth_limit(data: Features, max_depth: int | None) -> int:
    return len(data.exact) if max_depth is None else min(max_depth, len(data.exact))


def grow_nodes(
    objective: Objective,
    data: Features,
    presorted: PresortedIndices,
    candidates: SplitCandidates,
    state: State | None,
    max_depth: int | None,
    max_rows: int | None,
) -> State:
    """Split nodes until all are pure or unsplittable, or until `max_rows` rows were processed."""

    def process_node(state: State) -> State:
        growth, (node_index, start, stop, depth) = state

        def get_segment(growth: Growth) -> Segment:
            return Segment(presorted._replace(rows=growth.rows), start, stop)

        def make_leaf(growth: Growth) -> Growth:
            nodes, n_entries = record_leaf(
                growth.nodes, node_index, growth.n_entries, objective, get_segment(growth)
            )
            return growth._replace(nodes=nodes, n_entries=n_entries)

        def make_split(growth: Growth) -> Growth:
            node, search, left = get_segment(growth), growth.search, growth.n_nodes
            assignment = assign_rows(objective, data, presorted, node, search, growth.right_mask)
            nodes, n_codes = record_split(
                growth, node_index, data, presorted, node.size, assignment
            )
            middle = start + assignment.n_left
            growth = push_node(growth, PendingNode(left + 1, middle, stop, depth + 1))
            growth = push_node(growth, PendingNode(left, start, middle, depth + 1))
            nodes = write_node(nodes, node_index, left=left)
            return growth._replace(
                nodes=nodes, n_nodes=left + 2, n_codes=n_codes, right_mask=assignment.right_mask
            )

        def partition_rows(growth: Growth) -> Growth:
            n_left = read_at(growth.stack.stop, growth.n_pending - 1) - start
            rows, scratch = partition_segment(
                get_segment(growth), growth.right_mask, n_left, growth.scratch
            )
            return growth._replace(rows=rows, scratch=scratch)

        node = get_segment(growth)
        is_shallow = depth < get_depth_limit(data, max_depth)
        should_search = (node.size > 1) & node.has_distinct_values(node.class_column) & is_shallow
        buffers = growth.search, growth.histogram
        search, histogram = find_split(
            objective, data, presorted, candidates, node, node_index, should_search, buffers
        )
        growth = growth._replace(search=search, histogram=histogram)
        growth = apply_if(search.best.cost < jnp.inf, make_split, growth)
        # This data dependency makes XLA finish `make_split` before the rows are partitioned.
        is_split = read_at(growth.nodes.left, node_index) > 0
        growth = apply_if(is_split, partition_rows, growth)
        return pop_node(apply_if(~is_split, make_leaf, growth))

    def has_pending_nodes(carry: tuple[State, Index]) -> Flag:
        is_pending = carry[0][0].n_pending >= 0
        return is_pending if max_rows is None else is_pending & (carry[1] < max_rows)

    def process_next_node(carry: tuple[State, Index]) -> tuple[State, Index]:
        state, n_visited = carry
        return process_node(state), n_visited + state[1].stop - state[1].start

    state = state or initialize_growth(objective, data, presorted, max_depth)
    return while_loop(has_pending_nodes, process_next_node, (state, ZERO))[0]


def push_node(growth: Growth, node: PendingNode) -> Growth:
    fields = zip(growth.stack, node, strict=True)
    stack = PendingNode(
        *(write_at(array, growth.n_pending, value=value) for array, value in fields)
    )
    return growth._replace(stack=stack, n_pending=growth.n_pending + 1)


def pop_node(growth: Growth) -> tuple[Growth, PendingNode]:
    """Remove the top node. An empty stack gets a negative `n_pending`, which ends the growth."""
    top = growth.n_pending - 1
    node = PendingNode(*(read_at(array, top) for array in growth.stack))
    return growth._replace(n_pending=top), node


def record_leaf(
    nodes: Nodes, node_index: Index, n_entries: Index, objective: Objective, node: Segment
) -> tuple[Nodes, Index]:
    """Append the weight of each class in the leaf, and return the new number of entries."""

    def add_row(i: Index, state: tuple) -> tuple:
        labels, weights, count, previous = state
        row = node.get_row(node.class_column, i)
        label = read_at(objective.y, row)
        entry = count - to_int32(label == previous)
        weights = write_at(
            weights, entry, value=read_at(weights, entry) + read_at(objective.weight, row)
        )
        return write_at(labels, entry, value=label), weights, entry + 1, label

    state = nodes.labels, nodes.weights, n_entries, ZERO - 1
    labels, weights, stop, _ = run_loop(0, node.size, add_row, state)
    nodes = nodes._replace(labels=labels, weights=weights)
    return write_node(nodes, node_index, list_start=n_entries, list_stop=stop), stop


def assign_rows(
    objective: Objective,
    data: Features,
    presorted: PresortedIndices,
    node: Segment,
    search: SplitSearch,
    right_mask: Bool[Array, " rows"],
) -> RowAssignment:
    is_right = make_split_predicate(data, presorted, search)

    def add_row(i: Index, assignment: RowAssignment) -> RowAssignment:
        row = node.get_row(node.class_column, i)
        rank = presorted.get_rank(search.best.column, row)
        right = is_right(rank)
        sign = (2 * to_int32(right) - 1).astype(assignment.weight_difference.dtype)
        return RowAssignment(
            right_mask=write_at(assignment.right_mask, row, value=right),
            n_left=assignment.n_left + to_int32(~right),
            weight_difference=assignment.weight_difference + sign * read_at(objective.weight, row),
            has_missing=assignment.has_missing | (False if data.complete else rank == MISSING_RANK),
        )

    empty = RowAssignment(right_mask, ZERO, jnp.zeros_like(search.best.cost), jnp.zeros((), bool))
    return run_loop(0, node.size, add_row, empty)


def record_split(
    growth: Growth,
    node_index: Index,
    data: Features,
    presorted: PresortedIndices,
    size: Index,
    assignment: RowAssignment,
) -> tuple[Nodes, Index]:
    """Store the best split of `size` rows in `nodes`, and return the new number of codes."""
    nodes, n_codes, n_rows, search = growth.nodes, growth.n_codes, growth.n_rows, growth.search
    split, heavier_right = search.best, assignment.weight_difference > 0
    is_right = make_split_predicate(data, presorted, search)
    is_missing_right = is_right(make_index(int(MISSING_RANK)))
    missing_right = jnp.where(assignment.has_missing, is_missing_right, heavier_right)
    below, above = (
        read_at(data.exact, row, split.column) for row in (split.last_left, split.first_right)
    )
    nodes = write_node(
        nodes,
        node_index,
        column=split.column,
        threshold=compute_midpoint(below, above),
        missing_right=missing_right,
    )
    if not data.depth:
        return nodes, n_codes

    # With very uneven weights, the code lists of the lower-weight children could overflow `codes`.
    # Once half of its capacity is used, the child with fewer rows is listed, which cannot overflow.
    is_half_full = 2 * (n_codes + size) > n_rows * (32 - lax.clz(n_rows))
    listed_right = jnp.where(is_half_full, 2 * assignment.n_left >= size, ~heavier_right)
    codes, stop = append_codes(
        nodes.codes, n_codes, data, search, assignment.right_mask, listed_right
    )
    nodes = write_node(nodes._replace(codes=codes), node_index, list_start=n_codes, list_stop=stop)
    return write_node(nodes, node_index, listed_right=listed_right), stop


def append_codes(
    codes: Array,
    n_codes: Index,
    data: Features,
    search: SplitSearch,
    right_mask: Array,
    right: Flag,
) -> tuple[Array, Index]:
    """Append the level codes on one side of a nominal split. A numeric split appends none."""
    column, levels = search.best.column, search.levels

    def append_listed_code(i: Index, state: tuple[Array, Index]) -> tuple[Array, Index]:
        codes, count = state
        row = read_at(levels.rows, i)
        code = read_at(data.exact, row, column, 0)
        is_listed = (read_at(right_mask, row) == right) & ~jnp.isnan(code)
        return write_at(codes, count, value=code), count + to_int32(is_listed)

    n_levels = levels.n_levels * to_int32(is_nominal_column(data, column))
    return run_loop(0, n_levels, append_listed_code, (codes, n_codes))


def write_node(nodes: Nodes, node_index: Index, **fields: AnyArray) -> Nodes:
    updated = {
        name: write_at(getattr(nodes, name), node_index, value=value)
        for name, value in fields.items()
    }
    return nodes._replace(**updated)
