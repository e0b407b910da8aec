"""Drop the interactions whose gain is below their penalty, and merge the bins of the others.

Each record has a penalty, which is a small fraction of the training loss. An interaction keeps the
numbers of bins along its two axes that maximize its gain (`segmentation`) minus that penalty.
"""

from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.arrays import AnyArray, divide_safely
from jaxnb.backend.contraction import einsum
from jaxnb.backend.namespace import lax, nn, xp
from jaxnb.learners.additive.controls import Controls
from jaxnb.learners.additive.fitting import Fit
from jaxnb.learners.additive.grid import N_INTERACTION_BINS, Grid
from jaxnb.learners.additive.numeric_bins import MIN_BIN_ROWS
from jaxnb.learners.additive.purification import (
    center_columns,
    count_joint_bins,
    mask_seen_joint_bins,
    move_main_effects,
)
from jaxnb.learners.additive.segmentation import Axes, Options, compute_gain, segment_axes
from jaxnb.learners.additive.tabulation import AdditiveMember, TermTable

# The gain that each record of an interaction must achieve, as a fraction of `compute_loss_scale`.
RECORD_PENALTY = 2e-6
PAIR_PENALTY_IN_RECORDS = 20  # An interaction also lengthens every explanation.
LISTED_PAIR_BONUS_IN_RECORDS = 20_000  # Exceeds the gain of any other use of the budget.
MIN_ROWS_PER_JOINT_BIN = 4
MIN_JOINT_BIN_WEIGHT = 1e-6  # Defines the mean score of joint bins without rows.


def compute_loss_scale(fit: Fit) -> Float[Array, ""]:
    """A proxy for the training loss: about a third of a log loss, or a regression's row count."""
    return xp.minimum(fit.hessian.sum(1, keepdims=True), fit.loss.weight).sum()


def list_pair_options(
    grid: Grid,
    controls: Controls,
    record_penalty: Array,
    pairs: Int[AnyArray, "pairs 2"],
    sums: Float[Array, "pairs interaction_bins interaction_bins logits"],
    hessian: Float[Array, "pairs interaction_bins interaction_bins logits"],
    joint_count: Float[Array, "pairs interaction_bins interaction_bins"],
) -> Options:
    """Option 0 drops an interaction, and the others are all combinations of its axes' group counts.

    `sums` is `hessian` times the scores. The segmentations are those of all first axes, and then
    those of all second axes.
    """

    def stack_axes(tables: Array) -> Array:
        return lax.collapse(xp.concatenate([tables, tables.swapaxes(1, 2)]), 2)

    row_count = stack_axes(joint_count[..., None]).sum(2)
    is_mergeable = xp.arange(N_INTERACTION_BINS)[None] < N_INTERACTION_BINS - 1
    axes = Axes(
        stack_axes(sums),
        stack_axes(hessian),
        row_count,
        xp.broadcast_to(is_mergeable, row_count.shape),
        grid.is_nominal[pairs.T.ravel()],
        xp.zeros_like(row_count),
    )
    max_groups = min(controls.max_bins or N_INTERACTION_BINS, N_INTERACTION_BINS - 1)
    segmentations = segment_axes(axes, max_groups, MIN_BIN_ROWS)

    def multiply_axes(values: Array) -> Array:
        first, second = xp.split(values, 2)
        return lax.collapse(first[:, :, None] * second[:, None], 1)

    # The fractions of the gain that remain after merging each axis are assumed to multiply.
    full_gain = compute_gain(lax.collapse(sums, 1), lax.collapse(hessian, 1))[:, None]
    gain = divide_safely(multiply_axes(xp.maximum(segmentations.gain, 0)), full_gain)
    size = multiply_axes(segmentations.size)
    n_records, n_rows = size.astype(gain.dtype), joint_count.sum((1, 2))[:, None]
    is_allowed = multiply_axes(segmentations.gain > -xp.inf) & xp.any(pairs, 1)[:, None]
    is_allowed &= n_records <= xp.maximum(n_rows / MIN_ROWS_PER_JOINT_BIN, 9)
    value = gain - record_penalty * (n_records + PAIR_PENALTY_IN_RECORDS)
    if controls.pairs:
        # A listed pair is retained, with two or more bins on each axis, wherever that is possible.
        bonus = full_gain + LISTED_PAIR_BONUS_IN_RECORDS * record_penalty
        value = value + xp.where(multiply_axes(segmentations.size > 1), bonus, 0)
    value, size = (
        xp.pad(x, [(0, 0), (1, 0)]) for x in (xp.where(is_allowed, value, -xp.inf), size)
    )
    return Options(value, size, segmentations)


def assign_pair_groups(
    options: Options, option: Int[Array, " pairs"]
) -> Int[Array, "2 pairs interaction_bins"]:
    """Each interaction bin's group on both axes, under the chosen `option` of each pair."""
    n_groups = xp.divmod(xp.maximum(option - 1, 0), options.segmentations.gain.shape[1])
    groups = options.segmentations.assign_groups(xp.concatenate(n_groups) + 1)
    return groups.reshape(2, len(option), N_INTERACTION_BINS)


def sum_by_joint_bin(tables: Array, groups: Int[Array, "2 pairs interaction_bins"]) -> Array:
    """Sum `tables` [pairs, bins, bins, values] into tables that are indexed by `groups`."""
    first, second = nn.one_hot(groups, N_INTERACTION_BINS, dtype=tables.dtype)
    return einsum("pbd,pcbk->pcdk", second, einsum("pac,pabk->pcbk", first, tables))


def expand_joint_bins(tables: Array, groups: Int[Array, "2 pairs interaction_bins"]) -> Array:
    """Give each pair of interaction bins the entry of `tables` for its pair of `groups`."""
    pair = xp.arange(len(tables), dtype=xp.int32)[:, None, None]
    return tables[pair, groups[0][:, :, None], groups[1][:, None]]


def mask_scored_joint_bins(
    grid: Grid, pairs: AnyArray, row_count: Array, is_retained: Bool[Array, " pairs"]
) -> Bool[Array, "pairs interaction_bins interaction_bins"]:
    """Mask the merged joint bins that get a score, given their `row_count`.

    An empty joint bin has the score 0, so that the scorecard can omit it.
    """
    is_seen = mask_seen_joint_bins(grid, pairs, row_count)
    return is_seen & (row_count > 0) & is_retained[:, None, None]


def store_interactions(
    member: AdditiveMember,
    scores: Float[AnyArray, "pairs interaction_bins interaction_bins logits"],
    joint_count: Float[Array, "pairs interaction_bins interaction_bins"],
    groups: Int[Array, "2 pairs interaction_bins"],
    is_retained: Bool[Array, " pairs"],
) -> AdditiveMember:
    """Set the interactions of `member` to `scores`, and clear those that are not retained.

    A merged joint bin's row count is stored in the first non-empty bin of each of its two groups.
    """
    has_rows = xp.stack([joint_count.sum(2), joint_count.sum(1)]) > 0
    is_same_group = (groups[..., None] == groups[:, :, None]) & has_rows[:, :, None]
    is_first = has_rows & (is_same_group.argmax(3) == xp.arange(N_INTERACTION_BINS)[None, None])
    rows = expand_joint_bins(sum_by_joint_bin(joint_count[..., None], groups), groups)[..., 0]
    rows = xp.where(
        is_first[0][:, :, None] & is_first[1][:, None] & (rows >= MIN_BIN_ROWS), rows, 0
    )
    mask = is_retained[:, None, None]
    tables = TermTable._make(
        [
            xp.where(mask[..., None], scores, 0),
            xp.where(mask[..., None], member.interactions.error, 0),
            xp.where(mask, rows, 0),
        ]
    )
    return member._replace(
        pairs=xp.where(is_retained[:, None], member.pairs, 0), interactions=tables
    )


def prune_interactions(
    grid: Grid,
    controls: Controls,
    fit: Fit,
    member: AdditiveMember,
    bins: Int[Array, "columns rows"],
    sample_weight: Float[AnyArray, " rows"],
) -> AdditiveMember:
    """Prune the interactions of a purified `member`, and purify the merged tables."""
    histograms = count_joint_bins(grid, member.pairs, bins, sample_weight, fit.hessian)
    joint_count, hessian = histograms[..., 0], histograms[..., 2:]
    sums = hessian * member.interactions.scores
    penalty = RECORD_PENALTY * compute_loss_scale(fit)
    options = list_pair_options(grid, controls, penalty, member.pairs, sums, hessian, joint_count)
    option = options.value.argmax(1).astype(xp.int32)
    groups, is_retained = assign_pair_groups(options, option), option > 0

    merged_histograms = sum_by_joint_bin(histograms, groups)
    mask = mask_scored_joint_bins(grid, member.pairs, merged_histograms[..., 0], is_retained)
    weight = hessian + MIN_JOINT_BIN_WEIGHT
    sums, weight = (
        sum_by_joint_bin(x, groups) for x in (weight * member.interactions.scores, weight)
    )
    scores = xp.where(mask[..., None], divide_safely(sums, weight), 0)
    member, scores = move_main_effects(grid, member, scores, merged_histograms, mask, groups)
    member = store_interactions(
        member, expand_joint_bins(scores, groups), joint_count, groups, is_retained
    )
    return center_columns(grid, member, bins, sample_weight)
