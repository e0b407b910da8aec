"""Bagging and the random subspace method: the rows and columns that each member is fitted on.

A member's bag consists of a draw count for each row (`draw_rows`) and a mask of columns
(`Subspace`). Both are functions of the member's `Seed`, so they do not depend on batching, padding
or the number of members.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, Shaped, UInt32

from jaxnb.backend.arrays import AnyArray, get_namespace, jit_if_traced
from jaxnb.backend.namespace import map_broadcasting, vmap, xp
from jaxnb.backend.rng import derive_key, generate_bits
from jaxnb.backend.top_k import compute_top_k_mask, find_top_k_threshold
from jaxnb.core.bootstrap import SAMPLER_FACTORIES, thin_draws
from jaxnb.core.data import Rows
from jaxnb.core.row_layout import sort_rows
from jaxnb.core.settings import Fraction, Settings, count_from_fraction, read_fraction, read_integer

# The independent random streams that are derived from each member's key.
N_STREAMS = 3
ROW_STREAM, COLUMN_STREAM, LEARNER_STREAM = range(N_STREAMS)
BOOTSTRAPS = (*SAMPLER_FACTORIES, "none")
N_FOLDS = 6
DRAWS_PER_BATCH = 2**15  # On NumPy, the intermediate arrays of a batch fit in the CPU cache.
CROSS_FITTED = "folds"  # A `bootstrap` value: each member is fitted on all folds but one.


class Bags(NamedTuple):
    """The rows and columns of each member: the result of `draw`, and the `bags` of `fit`.

    `fit` samples any field that is None.

    Attributes:
        rows: [members, rows]. The number of times that each member drew each row, or any other
            non-negative weights. `fit` multiplies them by the sample weights.
        columns: [members, columns]. A mask of the columns that each member uses. Naive Bayes also
            accepts finite non-negative weights, which multiply the columns' log densities.
    """

    rows: Float[AnyArray, "members rows"] | None = None
    columns: Shaped[AnyArray, "members columns"] | None = None


class Seed(NamedTuple):
    """The random state of one member. The seeds of a family are stacked along a first axis."""

    key: UInt32[AnyArray, " words"]
    member_index: Int[AnyArray, ""]
    family_index: Int[AnyArray, ""]  # Index in `Config.families`.
    # The key that assigns rows to folds, shared by N_FOLDS consecutive members.
    fold_key: UInt32[AnyArray, " words"]

    def derive_key(self, stream: int) -> Key[Array, ""]:
        """Derive the key of `ROW_STREAM`, `COLUMN_STREAM` or `LEARNER_STREAM`."""
        return derive_key(self.key, N_STREAMS * self.family_index + stream)


def make_seeds(keys: UInt32[AnyArray, "members words"], family_index: int) -> Seed:
    """Build the stacked seeds of one family from its members' key data."""
    indices = np.arange(len(keys), dtype=np.int32)
    fold_keys = keys[indices - indices % N_FOLDS]
    return Seed(keys, indices, np.full_like(indices, family_index), fold_keys)


@jit_if_traced("n_classes", "capacity", "multiple", "keep_zero_weight")
def arrange_rows(
    y: AnyArray,
    weight: AnyArray,
    groups: AnyArray | None,
    n_classes: int,
    capacity: int,
    multiple: int,
    keep_zero_weight: bool,
) -> Rows:
    """Lay out the training rows for sampling: `sort_rows`, plus one representative per group.

    The representative is the group's first row of positive weight. A bootstrap samples the
    representatives, and every row takes the draw count of its representative.
    """
    rows = sort_rows(y, weight, n_classes, capacity, multiple, keep_zero_weight)
    if groups is None:
        return rows
    xp = get_namespace(y, weight, groups)
    sort_key = xp.where(weight != 0, groups, np.iinfo(np.int32).max)
    group_order = xp.argsort(sort_key, stable=True).astype(np.int32)
    first_in_group = group_order[xp.searchsorted(sort_key[group_order], sort_key)]
    is_first = first_in_group == xp.arange(len(y), dtype=np.int32)
    is_representative = (is_first & (weight != 0)).astype(weight.dtype)
    representatives = sort_rows(y, is_representative, n_classes, capacity, multiple)
    return replace(
        rows,
        group=representatives.locate_rows(is_representative)[first_in_group[rows.source]],
        representatives=representatives,
    )


def check_bootstrap(argument: str, value: object) -> None:
    if not isinstance(value, str) or value not in (*BOOTSTRAPS, CROSS_FITTED):
        raise ValueError(f"{argument} is {value!r}. Pass one of {BOOTSTRAPS}.")


def draw_rows(
    seeds: Seed, rows: Rows, bootstrap: str, resamples: bool = False
) -> Shaped[AnyArray, "*members rows"]:
    """Return the number of times that each member draws each row.

    Args:
        seeds: The members' stacked seeds.
        rows: The layout of the training rows. All rows of a group get the same count.
        bootstrap: One of `BOOTSTRAPS`, or `CROSS_FITTED`.
        resamples: Whether sample weights affect the probability that a row is in a bag.

    Returns:
        [members, rows]; or [rows], shared by all members, if `bootstrap` is "none".
    """
    if bootstrap == "none":
        return xp.ones(len(rows.label), xp.uint8)
    sampling_units = rows.representatives or rows

    def broadcast_to_rows(unit_values: AnyArray) -> AnyArray:
        return unit_values if rows.representatives is None else unit_values[..., rows.group]

    def select_training_folds(seed: Seed) -> AnyArray:
        fold_key = seed._replace(key=seed.fold_key).derive_key(ROW_STREAM)
        fold = generate_bits(fold_key, sampling_units.rank) % N_FOLDS
        held_out_fold = seed.member_index.astype(xp.uint32) % N_FOLDS
        return broadcast_to_rows((fold != held_out_fold).astype(xp.uint8))

    if bootstrap == CROSS_FITTED:
        return vmap(select_training_folds)(seeds)
    sample_rows = SAMPLER_FACTORIES[bootstrap](sampling_units)
    keys = seeds.derive_key(ROW_STREAM)
    # The members are sampled sequentially, because XLA's batched scatter is several times slower.
    draws = map_broadcasting(
        lambda key: broadcast_to_rows(sample_rows(key)),
        keys,
        batch_size=max(DRAWS_PER_BATCH // len(rows.rank), 1),
    )
    if not resamples:
        return draws
    ranks = broadcast_to_rows(sampling_units.rank)
    return vmap(thin_draws, (0, 0, None, None))(keys, draws, ranks, rows.weight)


@dataclass(frozen=True)
class Subspace(Settings):
    """Each member samples floor(`fraction` × p) of p columns, at least one, without replacement.

    With `screen`, the p candidates are the `screen` columns that score highest on the member's bag.

    Attributes:
        fraction: In (0, 1], or "sqrt" for floor(√p) columns. It may be traced.
        screen: The number of top-scoring columns to sample from; by default there is no screening.

    Examples:
        >>> print(Subspace(0.29).size(100), Subspace("sqrt").size(30))
        29 5
    """

    fraction: Fraction = 1.0
    screen: int | None = None

    data_fields: ClassVar = ("fraction",)

    def __post_init__(self) -> None:
        if self.screen is not None:
            self.set_fields(screen=read_integer("screen", self.screen, minimum=1))
        self.set_fields(fraction=read_fraction("fraction", self.fraction))

    def is_screening(self, n_columns: int) -> bool:
        return self.screen is not None and self.screen < n_columns

    def size(self, n_columns: int) -> AnyArray:
        """Return the number of columns that each member samples from a table of `n_columns`."""
        return count_from_fraction(self.fraction, min(n_columns, self.screen or n_columns))

    def draw_mask(
        self,
        key: Key[Array, ""],
        n_columns: int,
        scores: Callable[[], Float[AnyArray, " columns"]] | None = None,
    ) -> Bool[Array, " columns"]:
        """Sample a column mask, by selecting the columns with the highest random priorities.

        `scores` returns the screening scores, and is called only if screening applies.
        """
        priority = generate_bits(key, xp.arange(n_columns, dtype=xp.int32))
        if scores and self.is_screening(n_columns):
            is_candidate = compute_top_k_mask(scores(), self.screen or 0)
            priority = xp.where(is_candidate, xp.maximum(priority, 1), 0)
        return priority >= find_top_k_threshold(priority, self.size(n_columns))


def select_members(stacked: Any, indices: np.ndarray) -> Any:
    """Index the first axis of each leaf of `stacked`. Out-of-range `indices` select the last."""
    return jax.tree.map(lambda leaf: leaf[np.minimum(indices, len(leaf) - 1)], stacked)
