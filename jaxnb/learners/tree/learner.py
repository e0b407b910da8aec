"""The weighted CART learner.

A tree is grown depth-first by scalar loops, which XLA's CPU backend compiles to one native kernel
(`jaxnb.backend.xla`). The columns are sorted once (`presorting`). Each node occupies a segment of
every column's presorted indices, and a split partitions those segments stably, so the cost is
proportional to the node's size. If nodes sample few columns, as in a random forest, they sort only
those on demand (`histogram`). They also do so if the table has many tied values, because tied rows
are then merged before they are sorted and searched.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from jaxnb.backend.arrays import AnyArray, get_namespace, is_traced
from jaxnb.backend.compilation import jit
from jaxnb.backend.interrupts import check_interrupt
from jaxnb.backend.namespace import xp
from jaxnb.backend.rng import generate_bits
from jaxnb.backend.xla import ZERO, Scan, compile_as_kernel
from jaxnb.core.data import Block, Data
from jaxnb.core.settings import Fraction, count_from_fraction, read_fraction, read_integer
from jaxnb.learners.sequential import Sequential
from jaxnb.learners.tree.criteria import CRITERIA, Objective
from jaxnb.learners.tree.growth import State, grow_nodes, initialize_growth
from jaxnb.learners.tree.nodes import Features, Forest, Nodes, trim_nodes
from jaxnb.learners.tree.presorting import PresortedIndices, sort_columns
from jaxnb.learners.tree.splits import SplitCandidates

VALUES_PER_CALL = 2**24  # Searching this many values takes under a second.
# With fewer values, node histograms save less than their compile time.
MIN_HISTOGRAM_VALUES = 2**16
TYPICAL_DEPTH = 16  # The approximate number of nodes that contain a given row of a large table.
STATIC_SETTINGS = "criterion", "max_depth", "min_leaf_weight"  # Static under `jit`.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TreeShared:
    presorted: PresortedIndices | None  # `Tree.finish` sets it to None.
    n_classes: int = field(metadata={"static": True})


@dataclass(frozen=True)
class Tree(Sequential[TreeShared, Nodes]):
    """A weighted classification tree, grown until its leaves are pure unless limited.

    Numeric columns split at exact thresholds and nominal ones on sets of levels. Missing values
    go to the side with the lower impurity. Levels and missing values that were absent from a
    node's training rows go to its child of greater weight.

    Attributes:
        criterion: The impurity that splits minimize: "gini" or "entropy".
        max_depth: The maximum number of splits between the root and a leaf.
        min_leaf_weight: The minimum weight of a leaf. A row with the mean sample weight
            contributes 1 each time that it is drawn.
        columns_per_node: The fraction of the member's columns that each node samples, or "sqrt".
            A node samples more if none of these can split it. With None, it searches all columns.

    Examples:
        >>> import jaxnb
        >>> jaxnb.decision_tree(max_depth=3).families[0].learner == Tree(max_depth=3)
        True
    """

    criterion: str = "gini"
    max_depth: int | None = None
    min_leaf_weight: float = 0.0
    columns_per_node: Fraction | None = None

    data_fields: ClassVar = ("columns_per_node",)
    compares: ClassVar[bool] = True
    resamples: ClassVar[bool] = True
    supports_numpy: ClassVar[bool] = True  # Only for scoring: growth is always compiled.

    def __post_init__(self) -> None:
        if not isinstance(self.criterion, str) or self.criterion not in CRITERIA:
            raise ValueError(f"criterion is {self.criterion!r}. Pass one of {tuple(CRITERIA)}.")
        if self.max_depth is not None:
            object.__setattr__(self, "max_depth", read_integer("max_depth", self.max_depth, 0))
        weight = self.min_leaf_weight
        if not isinstance(weight, Real) or not 0 <= weight < math.inf:
            raise ValueError(f"min_leaf_weight is {weight!r}. Pass a finite, non-negative number.")
        object.__setattr__(self, "min_leaf_weight", float(weight))
        if (fraction := self.columns_per_node) is not None:
            fraction = read_fraction("columns_per_node", fraction)
            object.__setattr__(self, "columns_per_node", fraction)

    @property
    def broadcasts(self) -> bool:
        return True

    @property
    def fraction(self) -> Fraction:
        return 1.0 if self.columns_per_node is None else self.columns_per_node

    @property
    def static_settings(self) -> tuple[str, int | None, float]:
        return self.criterion, self.max_depth, self.min_leaf_weight

    def prepare(self, data: Data, y: AnyArray, weight: AnyArray, n_classes: int) -> TreeShared:
        presorted = sort_columns(data.pairs, y, weight, n_classes)
        if self.should_use_histograms(presorted, weight):
            presorted = presorted.to_value_ranks()
        return TreeShared(presorted, n_classes)

    def should_use_histograms(self, presorted: PresortedIndices, weight: AnyArray) -> bool:
        """Return whether nodes should sort columns on demand instead of keeping all presorted."""
        n_columns = len(presorted.rows) - 1
        # Sorting a column costs about twice as much as partitioning it, unless most rows merge.
        if not is_traced(self) and 2 * count_from_fraction(self.fraction, n_columns) <= n_columns:
            return True
        is_large = not is_traced(presorted) and presorted.rows.size >= MIN_HISTOGRAM_VALUES
        return is_large and presorted.estimate_tie_fraction(weight != 0) > 0.5

    def fit(
        self,
        key: Key[Array, ""],
        shared: TreeShared,
        data: Data,
        y: Int[Array, " rows"],
        weight: Float[Array, " rows"],
        columns: Bool[Array, " columns"],
    ) -> Nodes:
        """Grow one tree on the rows of positive weight and the columns in the mask."""
        # Neither the likelihoods nor `n_drawn` is static, so that trees with other settings share
        # the executable.
        n_drawn = count_from_fraction(self.fraction, get_namespace(columns).sum(columns))
        arguments = key, shared, Features.from_data(data), y, weight, columns, n_drawn
        with jax.disable_jit(False):  # These loops would take hours in Python.
            n_searched = 0 if is_traced(arguments) else int(n_drawn) + 1 + len(columns) // 8
            if len(y) * TYPICAL_DEPTH * n_searched < VALUES_PER_CALL:
                return grow_tree(*self.static_settings, None, *arguments, None)
            # An XLA call cannot be interrupted, so a large tree is grown in several calls.
            state = grow_tree(*self.static_settings, 0, *arguments, None)
            while state[0].n_pending.item() >= 0:
                check_interrupt()
                max_rows = max(VALUES_PER_CALL // n_searched, 1)
                state = grow_tree(*self.static_settings, max_rows, *arguments, state)
            return state[0].nodes

    def trim_padding(self, member: Nodes) -> Nodes:
        return trim_nodes(member)

    def finish(self, shared: TreeShared, members: Nodes) -> tuple[TreeShared, Nodes]:
        """Drop the presorted indices and, outside `jit`, the unused node capacity."""
        members = members if is_traced(members) else jax.device_put(trim_nodes(members))
        return replace(shared, presorted=None), members

    def log_scores(
        self, shared: TreeShared, member: Nodes, data: Data
    ) -> Float[Array, "rows classes"]:
        """Return the log class fractions of each row's leaf (uniform if it has no weight)."""
        forest = Forest.from_members(member, data, shared.n_classes)
        leaves = forest.find_leaves(xp.arange(data.values.shape[0], dtype=jnp.int32))
        return forest.compute_log_probabilities(leaves).mT

    def scan(self, shared: TreeShared, members: Nodes, data: Data) -> Scan:
        forest = replace(Forest.from_members(members, data, shared.n_classes), tree=ZERO)
        return Scan(
            lambda forest, tree: replace(forest, tree=tree).compute_scores(),
            forest,
            forest.shape,
            data.values.dtype,
        )

    def convert(
        self, members: Nodes, blocks: tuple[Block, ...], scale: Array, shift: Array
    ) -> Nodes:
        return members  # Thresholds apply to unscaled values.


@jit(*STATIC_SETTINGS, "max_rows")
def grow_tree(
    criterion: str,
    max_depth: int | None,
    min_leaf_weight: float,
    max_rows: int | None,
    key: Key[Array, ""],
    shared: TreeShared,
    data: Features,
    y: Int[Array, " rows"],
    weight: Float[Array, " rows"],
    columns: Bool[Array, " columns"],
    n_drawn: Int[Array, ""],
    state: State | None,
) -> Any:
    """Grow a complete tree and return its `Nodes`, or advance `state` if `max_rows` is set.

    With `max_rows` 0, return the initial state. With a positive value, return the state after nodes
    with at least that many rows in total were processed.
    """
    impurity = CRITERIA[criterion].from_weights(weight)
    objective = Objective(y, weight, impurity, shared.n_classes, min_leaf_weight, data.unroll_loops)
    n_usable = columns.sum(dtype=jnp.int32)
    candidates = SplitCandidates(
        columns=jnp.argsort(~columns).astype(jnp.int32),
        n_usable=n_usable,
        n_drawn=n_drawn,
        seed=generate_bits(key, jnp.uint32(0)),
    )
    arguments = objective, data, shared.presorted
    if max_rows == 0:
        return compile_as_kernel(partial(initialize_growth, max_depth=max_depth))(*arguments)
    advance: Any = partial(grow_nodes, max_depth=max_depth, max_rows=max_rows)
    if max_rows is None:
        return compile_as_kernel(lambda *inputs: advance(*inputs, None)[0].nodes)(
            *arguments, candidates
        )
    return compile_as_kernel(advance)(*arguments, candidates, state)
