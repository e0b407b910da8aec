"""The encoded data that a learner receives: values, column blocks and the row layout."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxnb.backend.arrays import (
    AnyArray,
    divide_safely,
    get_namespace,
    is_traced,
    segment_sum,
    select_evenly_spaced,
    stop_gradient,
)
from jaxnb.backend.double_float import DoubleFloat, to_double_float

STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Block:
    """Columns that share a likelihood, and are processed in one matrix product.

    `columns` is a pytree leaf, so different column indices do not cause recompilation.
    """

    # The name of a built-in likelihood, or a user-defined `Likelihood`.
    likelihood: Hashable = field(metadata=STATIC)
    columns: Int[AnyArray, " columns"]
    levels: Int[AnyArray, " columns"] | None = None  # The level count of each column, if nominal.
    depth: int = field(default=0, metadata=STATIC)  # Level capacity per column; 0 unless nominal.
    ordered: bool = field(default=False, metadata=STATIC)  # Whether the levels are ordinal.
    spans_all_columns: bool = field(default=False, metadata=STATIC)

    @property
    def index(self) -> slice | AnyArray:
        return slice(None) if self.spans_all_columns else self.columns

    @property
    def is_unordered(self) -> bool:
        return self.depth > 0 and not self.ordered


def concatenate_in_column_order(blocks: Sequence[Block], parts: Sequence[AnyArray]) -> AnyArray:
    """Concatenate one array per block along the last axis, in the table's column order."""
    if len(blocks) == 1:
        return parts[0]
    xp = get_namespace(blocks, parts)
    order = xp.argsort(xp.concatenate([block.columns for block in blocks]))
    return xp.concatenate(parts, axis=-1)[..., order]


def count_unordered_levels(blocks: Sequence[Block]) -> Int[AnyArray, " columns"]:
    """Return each column's number of levels, or 0 for a numeric or ordinal column."""
    levels = [0 * b.columns if b.levels is None or not b.is_unordered else b.levels for b in blocks]
    return concatenate_in_column_order(blocks, levels)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Rows:
    """The layout of the training rows.

    Rows are sorted by class. Each class is followed by its rows of weight 0 and its padding.
    """

    source: Int[AnyArray, " rows"]  # Row index in the input table. Padding repeats a real row.
    label: Int[AnyArray, " rows"]
    # Sample weights, scaled so that the positive ones have mean 1.
    weight: Float[AnyArray, " rows"]
    # A row's index among the rows of positive weight, in input order; -1 for other rows. Sampling
    # depends only on the rank, so it is invariant to masked rows, padding and renamed labels.
    rank: Int[AnyArray, " rows"]
    group: Int[AnyArray, " rows"]  # The group ID, equal for rows that are sampled together.
    class_start: Int[AnyArray, " classes"]
    class_size: Int[AnyArray, " classes"]  # The number of rows of positive weight.
    # The first row of each group, if there are groups. A bootstrap samples these rows, and `group`
    # indexes them.
    representatives: "Rows | None" = None
    # Row indices at evenly spaced quantiles of each class's weight in user-supplied bags, if any.
    quantile_rows: Int[AnyArray, "sample classes"] | None = None
    # A numeric target. All rows then have the label 0.
    target: Float[AnyArray, " rows"] | None = None
    offset: Float[AnyArray, "rows classes"] | None = None  # A known term in each row's logits.

    @property
    def capacity(self) -> int:
        """The number of rows including padding, which bounds the number of real rows."""
        return len(self.rank)

    @property
    def n_used_rows(self) -> Any:
        """The index at which the trailing padding starts."""
        return len(self.rank)

    def apply_sample_weight(self, draws: AnyArray) -> Float[AnyArray, "*members rows"]:
        """Multiply the draw counts `draws` by the sample weights."""
        return draws.astype(self.weight.dtype) * self.weight[(None,) * (draws.ndim - 1)]

    def sum_by_class(
        self, function: Callable[..., Any], draws: AnyArray, *per_row: AnyArray
    ) -> Any:
        """Stack `function(label, draws, *per_row)`, a sum over drawn rows, for each class.

        On NumPy, `draws` may have a leading member axis, which precedes the classes in the result.
        """
        classes = np.arange(len(self.class_size), dtype=np.int32)
        if is_traced(self, draws, per_row):

            def sum_class(k: AnyArray) -> Any:
                return function(k, jnp.where(self.label == k, draws, 0), *per_row)

            return jax.vmap(sum_class)(classes)
        class_slices = map(slice, self.class_start, self.class_start + self.class_size)
        sums = [
            function(k, draws[..., rows], *(a[rows] for a in per_row))
            for k, rows in enumerate(class_slices)
        ]
        return jax.tree.map(lambda *parts: np.stack(parts, draws.ndim - 1), *sums)

    def map_chunks(self, function: Callable[..., AnyArray], *per_row: Any) -> AnyArray:
        """Apply `function` to `per_row`. A subclass may split the rows and concatenate results."""
        return function(*per_row)

    def sample_each_class(self) -> Int[AnyArray, "sample classes"]:
        """Return evenly spaced row indices per class. An empty class can give invalid indices."""
        return self.class_start[None] + select_evenly_spaced(self.class_size)

    def attach_bags(self, draws: Float[AnyArray, "members rows"]) -> "Rows":
        """Return a copy with `quantile_rows` computed from the user-supplied `draws`.

        Unlike a bootstrap, such bags can cover only part of a class, so evenly spaced rows would
        not be representative.
        """
        xp, evenly_spaced = get_namespace(self, draws), self.sample_each_class()
        weight = xp.asarray(stop_gradient(self.apply_sample_weight(draws.sum(0))), float)
        total = segment_sum(weight, self.label, len(self.class_size))
        # Weights are normalized per class, so the cumulative sum increases by 1 over each class.
        cumulative_weight = xp.cumsum(divide_safely(weight, total[self.label]))
        quantiles = (xp.arange(len(evenly_spaced), dtype=float) + 0.5) / len(evenly_spaced)
        indices = xp.searchsorted(
            cumulative_weight, xp.cumsum(total > 0, dtype=float)[None] - quantiles[:, None]
        )
        return replace(
            self, quantile_rows=xp.where(total[None] > 0, indices.astype(np.int32), evenly_spaced)
        )

    def sort_by_rank(self) -> Int[AnyArray, " rows"]:
        """Return the indices that restore the input order, with rows of weight 0 last."""
        xp = get_namespace(self.rank)
        return xp.argsort(xp.where(self.rank >= 0, self.rank, len(self.rank)), stable=True)

    def locate_rows(self, weight: AnyArray) -> Int[AnyArray, " input_rows"]:
        """Return each input row's index in this layout. It is undefined where `weight` is 0."""
        rank = get_namespace(self, weight).cumsum(weight != 0, dtype=np.int32) - 1
        return self.sort_by_rank()[rank].astype(np.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Data:
    """Encoded rows.

    Attributes:
        values: The centered and scaled values. A nominal column contains the codes 0..levels-1. A
            missing value is NaN.
        blocks: The columns, grouped by likelihood.
        complete: True if `values` is known to contain no NaN.
        rows: The training rows' labels, weights and groups; None during scoring.
        exact: The unscaled values as double-floats (`jaxnb.backend.double_float`); None unless a
            learner sets `compares`.
    """

    values: Float[AnyArray, "rows columns"]
    blocks: tuple[Block, ...]
    complete: bool = field(metadata=STATIC)
    rows: Rows = cast(Rows, None)  # noqa: RUF009
    exact: DoubleFloat | None = None

    @property
    def pairs(self) -> DoubleFloat:
        """The values as double-floats [rows, columns, 2], for comparing and sorting.

        The last axis is the (high, low) pair, which is unrelated to `additive(pairs=)`. The values
        are unscaled (`exact`) if the learner sets `compares`; otherwise they may be scaled.
        """
        return to_double_float(self.values) if self.exact is None else self.exact

    def map_values(self, function: Callable[[AnyArray], AnyArray]) -> "Data":
        """Return a copy with `function` applied to `values` and `exact`."""
        values, exact = jax.tree.map(function, (self.values, self.exact))
        return replace(self, values=values, exact=exact)
