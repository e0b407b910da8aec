"""Impurity criteria, and the exact search for the best split of a sorted sequence of rows.

A criterion maintains one running sum over the rows on one side of a split. `compute_increment`
returns the change when a row is added, given the row's weight w, the weight W_k of its class so
far, and the total weight W so far. `compute_cost` converts the sum to W times the impurity, up to a
constant factor.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.xla import (
    ZERO,
    Flag,
    Index,
    prevent_fusion,
    read_at,
    run_unrolled_loop,
    write_at,
)

Scalar = Float[Array, ""]
T = TypeVar("T")


class Gini(NamedTuple):
    """Gini impurity, as cost = Σ_{j<k} W_j W_k / W = W (1 - Σ_k p_k²) / 2.

    Adding a row increases the sum by w (W - W_k). Unlike 1 - Σ p_k², this has no cancellation.
    """

    @staticmethod
    def from_weights(weight: Float[Array, " rows"]) -> "Gini":
        return Gini()

    def compute_increment(self, row_weight: Scalar, class_weight: Scalar, total: Scalar) -> Scalar:
        return row_weight * (total - class_weight)

    def compute_cost(self, running_sum: Scalar, total: Scalar) -> Scalar:
        return running_sum / total


class Entropy(NamedTuple):
    """Entropy, as cost = W log W - Σ_k W_k log W_k. Integer weights use a look-up table."""

    table: Float[Array, " counts"]  # x log x, for x = 0, 1, 2, ...
    use_table: Bool[Array, ""]

    @staticmethod
    def from_weights(weight: Float[Array, " rows"]) -> "Entropy":
        counts = jnp.arange(2 * len(weight), dtype=weight.dtype)
        table = counts * jnp.log(jnp.maximum(counts, 1))
        return Entropy(table, jnp.all(weight == jnp.round(weight)) & (weight.sum() < len(table)))

    def compute_increment(self, row_weight: Scalar, class_weight: Scalar, total: Scalar) -> Scalar:
        def look_up_increment() -> Scalar:
            def look_up_difference(x: Scalar) -> Scalar:
                before, after = (
                    read_at(self.table, v.astype(jnp.int32)) for v in (x, x + row_weight)
                )
                return after - before

            return look_up_difference(total) - look_up_difference(class_weight)

        def evaluate_increment() -> Scalar:
            # w log((W + w) / (W_k + w)) + W log1p(w / W) - W_k log1p(w / W_k). This form avoids the
            # cancellation of large terms, which would amplify the rounding error in sums of
            # fractional weights.
            def compute_correction(x: Scalar) -> Scalar:
                return jnp.where(x > 0, x * jnp.log1p(row_weight / x), 0)

            increment = row_weight * jnp.log((total + row_weight) / (class_weight + row_weight)) + (
                compute_correction(total) - compute_correction(class_weight)
            )
            return jnp.where(class_weight < total, increment, 0)

        return lax.cond(self.use_table, look_up_increment, evaluate_increment)

    def compute_cost(self, running_sum: Scalar, total: Scalar) -> Scalar:
        return running_sum


Criterion = Gini | Entropy
CRITERIA: dict[str, type[Criterion]] = {"gini": Gini, "entropy": Entropy}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective:
    """The labels, weights, criterion and constraint that determine the cost of a split."""

    y: Int[Array, " rows"]
    weight: Float[Array, " rows"]
    criterion: Criterion
    n_classes: int = field(metadata={"static": True})
    min_leaf_weight: float = field(metadata={"static": True})
    unroll_loops: bool = field(metadata={"static": True})  # Equal to `Features.unroll_loops`.


class SortedRows(NamedTuple):
    """A sequence of rows, sorted by a key. It can be split only where the key increases."""

    size: Index
    get_row: Callable[[Index], Index]
    get_sort_key: Callable[[Index], Index]


class SplitPoint(NamedTuple):
    cost: Scalar
    n_left: Index  # 0 if there is no valid split.


class SideStatistics(NamedTuple):
    """The statistics of the rows that a sweep has accumulated."""

    class_weights: Float[Array, " classes"]
    total: Scalar
    running_sum: Scalar


def is_improvement(cost: Scalar, best: Scalar) -> Flag:
    """Return whether `cost` is below `best` by more than the rounding error of a summation.

    This keeps the selected split independent of the summation order.
    """
    return cost < best * (1 - 16 * float(jnp.finfo(cost.dtype).eps))


def find_best_split_point(
    objective: Objective, sequence: SortedRows, max_cost: Scalar, right_costs: Float[Array, " rows"]
) -> tuple[SplitPoint, Float[Array, " rows"]]:
    """Find the split of lowest cost below `max_cost`. `right_costs` is a scratch buffer.

    Each side is accumulated from its end of the sequence. Subtracting one side from the node's
    total would save a pass, but in float32 it loses the cost of a side with little weight.
    """
    last = sequence.size - 1

    def store_right_cost(n_right: Index, cost: Scalar, right_costs: Array) -> Array:
        return write_at(right_costs, n_right, value=cost)

    def update_best_split(n_left: Index, left_cost: Scalar, best: SplitPoint) -> SplitPoint:
        n_right = sequence.size - n_left
        cost = left_cost + read_at(right_costs, n_right)
        is_allowed = n_right <= max_right_count
        is_allowed &= sequence.get_sort_key(n_left - 1) < sequence.get_sort_key(n_left)
        is_better = is_allowed & is_improvement(cost, best.cost)
        return SplitPoint(
            jnp.where(is_better, cost, best.cost), jnp.where(is_better, n_left, best.n_left)
        )

    max_right_count, right_costs = sweep_rows(
        objective,
        last,
        lambda i: sequence.get_row(last - i),
        store_right_cost,
        right_costs,
        lambda _: max_cost,
    )
    _, best = sweep_rows(
        objective,
        last,
        sequence.get_row,
        update_best_split,
        SplitPoint(max_cost, ZERO),
        lambda best: best.cost,
    )
    return best, right_costs


def sweep_rows(
    objective: Objective,
    n_rows: Index,
    get_row: Callable[[Index], Index],
    visit: Callable[[Index, Scalar, T], T],
    state: T,
    get_bound: Callable[[T], Scalar],
) -> tuple[Index, T]:
    """Call `visit(count, cost, state)` for count = 1, 2, ... rows. Return the last count and state.

    The cost of a side is non-decreasing in `count`, so the sweep stops once it reaches
    `get_bound(state)`.
    """
    weight, criterion = objective.weight, objective.criterion

    def add_row(i: Index, carry: tuple[SideStatistics, T]) -> tuple[SideStatistics, T]:
        (class_weights, total, running_sum), state = carry
        label, row_weight = read_at(objective.y, get_row(i)), read_at(weight, get_row(i))
        # Prevent fusion, so that the read precedes the write.
        class_weight = prevent_fusion(read_at)(class_weights, label)
        side = SideStatistics(
            class_weights=write_at(class_weights, label, value=class_weight + row_weight),
            total=total + row_weight,
            running_sum=running_sum + criterion.compute_increment(row_weight, class_weight, total),
        )
        cost = criterion.compute_cost(side.running_sum, side.total)
        if objective.min_leaf_weight > 0:
            cost = jnp.where(side.total >= objective.min_leaf_weight, cost, jnp.inf)
        return side, visit(i + 1, cost, state)

    def is_below_bound(carry: tuple[SideStatistics, T]) -> Flag:
        side, state = carry
        return (side.total == 0) | (
            criterion.compute_cost(side.running_sum, side.total) < get_bound(state)
        )

    zero = jnp.zeros((), weight.dtype)
    empty = SideStatistics(jnp.zeros(objective.n_classes, weight.dtype), zero, zero)
    run_row_loop = (
        run_unrolled_loop if objective.unroll_loops else partial(run_unrolled_loop, stride=1)
    )
    count, (_, state) = run_row_loop(n_rows, add_row, (empty, state), is_below_bound)
    return count, state
